use std::io::ErrorKind;

use sgxprof_core::ids::Cpu;
use sgxprof_live::bpf::SystemCall;
use sgxprof_live::enclave_memory::read_problem::ReadProblem;

use super::*;
use crate::commands::doctor::check::Status;
use crate::commands::doctor::check::Status::{Failed, NotChecked, Warning};
use crate::commands::doctor::trials::Gap;

type Change = fn(&mut Machine, &mut Trials);

/// The checks of a healthy machine after `change`.
pub fn checks(change: Change) -> Vec<Check> {
    let mut machine = Machine::default();
    let cpu = &mut machine.cpu;
    (cpu.has_sgx, cpu.has_sgx1, cpu.has_flc) = (true, true, true);
    cpu.epc_bytes = 128 << 20;
    (machine.kernel.has_btf, machine.kernel.shows_addresses) = (true, true);
    (machine.rights.is_root, machine.rights.capabilities) = (true, u64::MAX);
    machine.rights.perf_event_paranoid = Some(3);
    let programs =
        Programs { may_read_kernel: true, timers: Ok(Timers::default()), gaps: [].into() };
    let mut trials = Trials {
        enclave: Some(Ok(())),
        memory: Ok(()),
        view: Ok(()),
        preemption: None,
        mirrors: None,
        programs: Ok(programs),
        refusal: None,
    };
    change(&mut machine, &mut trials);
    all(&machine, &trials)
}

pub fn without_root(machine: &mut Machine, trials: &mut Trials) {
    (machine.rights.is_root, machine.rights.capabilities) = (false, 0);
    (machine.rights.memlock_bytes, machine.kernel.shows_addresses) = (Some(8 << 20), false);
    machine.driver.refusal = Some(ErrorKind::PermissionDenied);
    (trials.enclave, trials.programs) = (None, Err("recording needs root".into()));
}

#[track_caller]
fn expect(id: &str, status: Status, said: &str, change: Change) {
    let check = checks(change).into_iter().find(|check| check.id == id).unwrap();
    let text = format!("{} {}", check.finding, check.fix.as_deref().unwrap_or_default());
    assert!(check.status == status && text.contains(said), "{check:?}");
}

fn programs(trials: &mut Trials) -> &mut Programs {
    trials.programs.as_mut().unwrap()
}

#[test]
fn a_healthy_machine_passes_every_check() {
    let checks = checks(|_, _| {});
    assert!(checks.iter().all(|check| check.status == Status::Ok), "{checks:#?}");
    assert!(ESSENTIAL.iter().all(|id| checks.iter().any(|check| check.id == *id)));
}

#[test]
fn without_root_nothing_fails_and_nothing_untried_is_ok() {
    let checks = checks(without_root);
    let ok = checks.iter().filter(|check| check.status == Status::Ok).map(|check| &*check.id);
    let need_no_root = ["sgx", "pid namespace", "ptrace", "security modules", "preemption"];
    assert_eq!(Vec::from_iter(ok), need_no_root);
    assert_eq!(Status::worst(checks.iter().map(|check| check.status)), NotChecked);
}

#[test]
fn missing_sgx_is_put_down_to_its_cause() {
    expect("sgx", Failed, "Intel CPU", |machine, _| machine.cpu.has_sgx = false);
    expect("sgx", Failed, "virtual", |machine, _| {
        (machine.cpu.has_sgx, machine.cpu.is_virtual) = (false, true)
    });
    expect("sgx", Failed, "turned off", |machine, _| machine.cpu.has_sgx1 = false);
    expect("sgx", Failed, "EPC", |machine, _| machine.cpu.epc_bytes = 0);
    expect("sgx", Warning, "Launch Control", |machine, _| machine.cpu.has_flc = false);
    expect("enclave", Failed, "EINIT", |_, trials| {
        trials.enclave = Some(Err("EINIT failed".into()))
    });
}

#[test]
fn a_missing_device_is_put_down_to_its_cause() {
    const GONE: Option<ErrorKind> = Some(ErrorKind::NotFound);
    expect("driver", Failed, "5.11", |machine, _| machine.driver.refusal = GONE);
    expect("driver", Failed, "nosgx", |machine, _| {
        (machine.driver.refusal, machine.kernel.command_line) = (GONE, "ro nosgx".into());
    });
    expect("driver", Warning, "--device", |machine, _| {
        (machine.driver.refusal, machine.driver.is_running) = (GONE, true);
    });
    expect("driver", Warning, "isgx", |machine, _| {
        (machine.driver.refusal, machine.driver.out_of_tree) = (GONE, Some("isgx"));
    });
    expect("driver", Failed, "remount,exec", |machine, _| machine.driver.is_noexec = true);
}

#[test]
fn a_refusal_of_root_is_put_down_to_its_cause() {
    fn refuse(trials: &mut Trials, refusal: Refusal) {
        (trials.programs, trials.refusal) = (Err(refusal.to_string()), Some(refusal));
    }
    expect("privileges", Failed, "lacks CAP_BPF", |_, trials| {
        refuse(trials, Refusal::Capabilities("CAP_BPF".into()));
    });
    expect("privileges", Failed, "user namespace", |_, trials| {
        refuse(trials, Refusal::UserNamespace)
    });
    expect("kernel", NotChecked, "failed first", |_, trials| {
        refuse(trials, Refusal::UserNamespace)
    });
    expect("kernel", Failed, "filter is in force", |machine, trials| {
        machine.rights.has_seccomp = true;
        refuse(trials, Refusal::Forbidden(SystemCall::Bpf));
    });
    expect("kernel", Failed, "5.10", |_, trials| trials.programs = Err("EINVAL".into()));
    expect("event cpu", Failed, "EPERM", |_, trials| trials.programs = Err("EPERM".into()));
    expect("event aex", NotChecked, "failed first", |_, trials| {
        trials.programs = Err("EPERM".into())
    });
    expect("perf events", Failed, "paranoid is 3", |_, trials| {
        refuse(trials, Refusal::Paranoid(3))
    });
    expect("locked memory", Failed, "64 KiB", |machine, trials| {
        machine.rights.memlock_bytes = Some(64 << 10);
        refuse(trials, Refusal::RingsDoNotFit(64 << 10));
    });
    expect("ptrace", Warning, "CAP_SYS_PTRACE", |machine, _| {
        machine.rights.capabilities = !(1 << 19)
    });
}

#[test]
fn security_modules_count_only_where_they_confine() {
    const ID: &str = "security modules";
    fn labelled(machine: &mut Machine, selinux: Option<bool>, label: &str) {
        let security = &mut machine.security;
        (security.selinux_enforces, security.has_apparmor) = (selinux, selinux.is_none());
        security.label = Some(label.into());
    }
    expect(ID, Warning, "ausearch", |machine, _| {
        labelled(machine, Some(true), "u:r:container_t:s0")
    });
    expect(ID, Status::Ok, "SELinux", |machine, _| {
        labelled(machine, Some(true), "u:r:unconfined_t:s0")
    });
    expect(ID, Status::Ok, "permissive", |machine, _| {
        labelled(machine, Some(false), "u:r:container_t:s0")
    });
    expect(ID, Warning, "docker-default", |machine, _| {
        labelled(machine, None, "docker-default (enforce)")
    });
    expect(ID, Status::Ok, "AppArmor", |machine, _| labelled(machine, None, "unconfined"));
    expect("ptrace", Failed, "reboot", |machine, trials| {
        without_root(machine, trials);
        (machine.security.ptrace_scope, trials.memory) = (Some(3), Err("EACCES".into()));
    });
}

#[test]
fn what_would_keep_a_recording_from_reading_is_a_warning() {
    fn problem() -> Option<ReadProblem> {
        Some(ReadProblem { cause: "a cause".into(), fix: "A fix.".into() })
    }
    expect("preemption", Warning, "a cause A fix.", |_, trials| trials.preemption = problem());
    expect("mirrors", Warning, "a cause A fix.", |_, trials| trials.mirrors = problem());
}

#[test]
fn a_partial_event_is_a_warning_and_a_missing_one_a_failure() {
    expect("event epc", Warning, "Linux 6.0", |_, trials| {
        let why = "the kernel allows no kprobe on sgx_encl_alloc_backing".into();
        programs(trials).gaps.insert(Event::Epc, Gap::Part("evictions", why));
    });
    expect("event ocall", Failed, "debug registers", |_, trials| {
        let why = "hardware breakpoints do not fire on this machine".into();
        programs(trials).gaps.insert(Event::Ocall, Gap::All(why));
    });
    expect("real-time", Warning, "CPU 2, 3", |_, trials| {
        programs(trials).timers =
            Ok(Timers { unpinned: vec![Cpu(2), Cpu(3)], ..Timers::default() });
    });
}
