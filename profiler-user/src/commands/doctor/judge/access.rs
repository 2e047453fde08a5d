//! Whether this process is allowed what a recording does.

use sgxprof_core::text::memory_size;
use sgxprof_live::bpf::{Capability, Refusal, SystemCall};
use sgxprof_os::procfs;

use super::{Facts, Verdict};

pub fn capabilities(facts: Facts) -> Verdict {
    const GRANT: &str =
        "Grant the missing capabilities, or run sgxprof with sudo or in a privileged container.";
    let rights = &facts.machine.rights;
    if facts.is_ordinary_user() && !rights.in_user_namespace {
        let fix = Refusal::OrdinaryUser.fix() + ".";
        return Verdict::warning("neither root nor the capabilities that recording needs", fix);
    }
    let is_relevant =
        |refusal: &Refusal| matches!(refusal, Refusal::UserNamespace | Refusal::Capabilities(_));
    facts.refused(is_relevant).unwrap_or_else(|| match rights.lacks(&Capability::USUAL) {
        None => Verdict::ok("sgxprof has all the capabilities that recording uses"),
        Some(names) => Verdict::warning(format!("without {names}"), GRANT),
    })
}

pub fn perf_events(facts: Facts) -> Verdict {
    let is_relevant = |refusal: &Refusal| match refusal {
        Refusal::Forbidden(call) | Refusal::NoSuchCall(call) => *call == SystemCall::PerfEventOpen,
        other => matches!(other, Refusal::Paranoid(_)),
    };
    let level = facts.machine.rights.perf_event_paranoid;
    let setting = level.map_or("unknown".into(), |level| level.to_string());
    let setting = format!("perf_event_paranoid is {setting}");
    facts.refused(is_relevant).unwrap_or_else(|| match facts.timers() {
        Some(_) => Verdict::ok(format!("perf events open on every CPU; {setting}")),
        None => facts.untried(&format!("{setting}; opening a perf event")),
    })
}

pub fn locked_memory(facts: Facts) -> Verdict {
    let Some(limit) = facts.machine.rights.memlock_bytes.map(memory_size) else {
        return Verdict::ok("no limit");
    };
    let is_relevant =
        |refusal: &Refusal| matches!(refusal, Refusal::MapsDoNotFit(_) | Refusal::RingsDoNotFit(_));
    facts.refused(is_relevant).unwrap_or_else(|| match facts.timers() {
        Some(_) => {
            Verdict::ok(format!("the sample buffers can be mapped, with a limit of {limit}"))
        }
        None => facts.untried("mapping the sample buffers"),
    })
}

pub fn pid_namespace(facts: Facts) -> Verdict {
    match (&facts.trials.view, facts.machine.rights.in_pid_namespace) {
        (Err(why), _) => {
            let (finding, fix) = why.split_once(". ").unwrap_or((why, "Mount /proc"));
            Verdict::failed(finding, format!("{fix}."))
        }
        (_, false) => Verdict::ok("sgxprof runs in the host's PID namespace"),
        (_, true) => Verdict::warning(
            "not the host's: only processes in this namespace and in those below it can be recorded",
            procfs::HOST_PID_ADVICE,
        ),
    }
}

pub fn ptrace(facts: Facts) -> Verdict {
    const NO_ATTACH: i32 = 3;
    let scope = facts.machine.security.ptrace_scope;
    let yama = scope.map_or("no Yama".into(), |scope| format!("Yama's ptrace_scope is {scope}"));
    let lacking = facts.machine.rights.lacks(&Capability::TO_READ);
    match &facts.trials.memory {
        Ok(()) => match lacking.filter(|_| !facts.is_ordinary_user()) {
            None => Verdict::ok(format!("another process's memory can be read; {yama}")),
            Some(names) => Verdict::warning(
                format!("only this user's own processes can be read; {yama}"),
                format!("Give sgxprof {names}."),
            ),
        },
        Err(_) if scope == Some(NO_ATTACH) => Verdict::failed(
            format!("{yama}, so not even root may read an enclave"),
            "Set kernel.yama.ptrace_scope to 2 or less in /etc/sysctl.d, and reboot.",
        ),
        Err(_) if facts.is_ordinary_user() => facts.untried(&format!("{yama}; reading a process")),
        Err(why) => Verdict::failed(
            format!("{why}; {yama}"),
            lacking.map_or("Allow sgxprof to use ptrace in SELinux or AppArmor.".into(), |names| {
                format!("Give sgxprof {names}.")
            }),
        ),
    }
}

pub fn security_modules(facts: Facts) -> Verdict {
    let security = &facts.machine.security;
    let label = security.label.as_deref().unwrap_or("an unknown label");
    let is_unconfined = label.contains("unconfined") || label.contains(":spc_t:");
    let (finding, fix) = match security.selinux_enforces {
        Some(true) if !is_unconfined => (
            format!("SELinux confines sgxprof as {label}"),
            "Allow it bpf, perf_event and ptrace of its targets; `ausearch -m avc` shows denials.",
        ),
        Some(true) => return Verdict::ok("SELinux does not confine sgxprof"),
        Some(false) => return Verdict::ok("SELinux is permissive"),
        None if !security.has_apparmor => return Verdict::ok("no sign of SELinux or AppArmor"),
        None if is_unconfined || label.ends_with("(complain)") => {
            return Verdict::ok("AppArmor does not confine sgxprof");
        }
        None => (
            format!("AppArmor confines sgxprof as {label}"),
            "Allow it ptrace of its targets, or run it with --security-opt apparmor=unconfined.",
        ),
    };
    Verdict::warning(format!("{finding}, which may hide other processes"), fix)
}
