//! What the kernel offers, and how it schedules the readers.

use sgxprof_live::bpf::Refusal;
use sgxprof_live::enclave_memory::read_problem::ReadProblem;

use super::{Facts, Verdict};

pub fn programs(facts: Facts) -> Verdict {
    let machine = facts.machine;
    match &facts.trials.programs {
        Ok(_) if machine.kernel.has_btf => {
            Verdict::ok("the eBPF programs load, and the kernel has BTF")
        }
        Ok(_) => Verdict::warning(
            "the eBPF programs load, but the kernel has no BTF",
            "To record all events, use a kernel with CONFIG_DEBUG_INFO_BTF.",
        ),
        Err(_) if facts.is_ordinary_user() => facts.untried("loading the eBPF programs"),
        Err(why) => match &facts.trials.refusal {
            Some(refusal @ (Refusal::Forbidden(_) | Refusal::NoSuchCall(_))) => {
                let has_filter = machine.rights.has_seccomp;
                let sign = if has_filter { "; a seccomp filter is in force" } else { "" };
                Verdict::failed(refusal.cause() + sign, refusal.fix() + ".")
            }
            None if facts.trials.view.is_ok() => {
                Verdict::failed(why, "Use Linux 5.10 or later, with CONFIG_BPF_EVENTS.")
            }
            _ => facts.untried("loading the eBPF programs"),
        },
    }
}

pub fn symbols(facts: Facts) -> Verdict {
    let level = facts.machine.rights.kptr_restrict;
    let setting = level.map_or("unknown".into(), |level| level.to_string());
    let hidden = format!("hidden, so kernel frames get no names; kptr_restrict is {setting}");
    match level {
        _ if facts.machine.kernel.shows_addresses => {
            Verdict::ok(format!("readable; kptr_restrict is {setting}"))
        }
        Some(2..) => Verdict::warning(hidden, "Run `sysctl kernel.kptr_restrict=1` as root."),
        _ if facts.is_ordinary_user() => facts.untried("reading the kernel's addresses"),
        _ => Verdict::warning(hidden, "Give sgxprof CAP_SYSLOG, and a readable /proc/kallsyms."),
    }
}

/// Returns the word of a list that the kernel has put in brackets.
fn chosen(list: &str) -> Option<&str> {
    list.split(' ').find_map(|word| word.strip_prefix('[')?.strip_suffix(']'))
}

pub fn lockdown(facts: Facts) -> Verdict {
    const LIFT: &str = "Boot with lockdown=integrity, which does not limit recording.";
    const COST: &str = "eBPF may not read kernel memory, so `-e epc` cannot be recorded";
    let mode = facts.machine.security.lockdown.as_deref().and_then(chosen);
    match (mode, facts.programs().map(|programs| programs.may_read_kernel)) {
        (Some("confidentiality"), _) => Verdict::warning(format!("confidentiality: {COST}"), LIFT),
        (Some(mode), _) => Verdict::ok(mode),
        (None, Some(true)) => Verdict::ok("eBPF may read the kernel's memory"),
        (None, Some(false)) => Verdict::warning(format!("as under confidentiality: {COST}"), LIFT),
        (None, None) => facts.untried("securityfs does not show the mode, and testing it"),
    }
}

pub fn preemption(facts: Facts) -> Verdict {
    match &facts.trials.preemption {
        None => {
            Verdict::ok("the kernel preempts, so enclaves can be read safely during EPC paging")
        }
        Some(ReadProblem { cause, fix }) => Verdict::warning(cause, fix),
    }
}

pub fn mirrors(facts: Facts) -> Verdict {
    match &facts.trials.mirrors {
        _ if facts.is_ordinary_user() => facts.untried("entering a target's cgroup"),
        None => Verdict::ok(
            "during EPC paging, an enclave can be read through a second mapping (a mirror)",
        ),
        Some(ReadProblem { cause, fix }) => Verdict::warning(
            format!("enclave stacks are not read during EPC paging, since {cause}"),
            fix,
        ),
    }
}

pub fn real_time(facts: Facts) -> Verdict {
    let Some(timers) = facts.timers() else {
        return facts.untried("starting the threads that read enclave stacks");
    };
    let cpus = Vec::from_iter(timers.unpinned.iter().map(ToString::to_string)).join(", ");
    let troubles = [
        (
            timers.realtime_refused,
            "real-time priority is refused, so more samples stay [unconfirmed]".into(),
            "Give sgxprof CAP_SYS_NICE, and a cgroup with real-time budget (cpu.rt_runtime_us).",
        ),
        (
            !cpus.is_empty(),
            format!("sgxprof may not run on CPU {cpus}, so samples there stay [unconfirmed]"),
            "Run sgxprof in a cpuset that has the target's CPUs.",
        ),
    ];
    let present = troubles.into_iter().filter(|(is_there, ..)| *is_there);
    let (findings, fixes): (Vec<String>, Vec<_>) =
        present.map(|(_, finding, fix)| (finding, fix)).unzip();
    match findings.is_empty() {
        true => Verdict::ok(
            "the threads that read enclave stacks are pinned to their CPUs and have SCHED_FIFO",
        ),
        false => Verdict::warning(findings.join("; "), fixes.join(" ")),
    }
}
