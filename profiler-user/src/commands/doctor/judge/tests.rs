use std::io::ErrorKind;

use sgxprof_core::ids::Cpu;
use sgxprof_live::bpf::Call;
use sgxprof_live::enclave_memory::obstacle::Obstacle;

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
    (cpu.epc_bytes, cpu.online) = (128 << 20, 2);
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
    let check = checks(change).into_iter().find(|it| it.id == id).unwrap();
    let text = format!("{} {}", check.finding, check.fix.as_deref().unwrap_or_default());
    assert!(check.status == status && text.contains(said), "{check:?}");
}

fn programs(trials: &mut Trials) -> &mut Programs {
    trials.programs.as_mut().unwrap()
}

#[test]
fn a_healthy_machine_passes_every_check() {
    let checks = checks(|_, _| {});
    assert!(checks.iter().all(|it| it.status == Status::Ok), "{checks:#?}");
    assert!(ESSENTIAL.iter().all(|id| checks.iter().any(|it| it.id == *id)));
}

#[test]
fn without_root_nothing_fails_and_nothing_untried_is_ok() {
    let checks = checks(without_root);
    let ok = checks.iter().filter(|it| it.status == Status::Ok).map(|it| &*it.id);
    let need_no_root = ["sgx", "pid namespace", "ptrace", "security modules", "preemption"];
    assert_eq!(Vec::from_iter(ok), need_no_root);
    assert_eq!(Status::worst(checks.iter().map(|it| it.status)), NotChecked);
}

#[test]
fn missing_sgx_is_put_down_to_its_cause() {
    expect("sgx", Failed, "Intel CPU", |it, _| it.cpu.has_sgx = false);
    expect("sgx", Failed, "virtual", |it, _| (it.cpu.has_sgx, it.cpu.is_virtual) = (false, true));
    expect("sgx", Failed, "turned off", |it, _| it.cpu.has_sgx1 = false);
    expect("sgx", Failed, "EPC", |it, _| it.cpu.epc_bytes = 0);
    expect("sgx", Warning, "Launch Control", |it, _| it.cpu.has_flc = false);
    expect("enclave", Failed, "EINIT", |_, it| it.enclave = Some(Err("EINIT failed".into())));
}

#[test]
fn a_missing_device_is_put_down_to_its_cause() {
    const GONE: Option<ErrorKind> = Some(ErrorKind::NotFound);
    expect("driver", Failed, "5.11", |it, _| it.driver.refusal = GONE);
    expect("driver", Failed, "nosgx", |it, _| {
        (it.driver.refusal, it.kernel.command_line) = (GONE, "ro nosgx".into());
    });
    expect("driver", Warning, "--device", |it, _| {
        (it.driver.refusal, it.driver.is_running) = (GONE, true);
    });
    expect("driver", Warning, "isgx", |it, _| {
        (it.driver.refusal, it.driver.out_of_tree) = (GONE, Some("isgx"));
    });
    expect("driver", Failed, "remount,exec", |it, _| it.driver.is_noexec = true);
}

#[test]
fn a_refusal_of_root_is_put_down_to_its_cause() {
    fn refuse(trials: &mut Trials, refusal: Refusal) {
        (trials.programs, trials.refusal) = (Err(refusal.to_string()), Some(refusal));
    }
    expect("privileges", Failed, "without CAP_BPF", |_, it| {
        refuse(it, Refusal::Capabilities("CAP_BPF".into()));
    });
    expect("privileges", Failed, "user namespace", |_, it| refuse(it, Refusal::UserNamespace));
    expect("kernel", NotChecked, "failed first", |_, it| refuse(it, Refusal::UserNamespace));
    expect("kernel", Failed, "filter is in force", |machine, trials| {
        machine.rights.has_seccomp = true;
        refuse(trials, Refusal::Forbidden(Call::Bpf));
    });
    expect("kernel", Failed, "5.10", |_, it| it.programs = Err("EINVAL".into()));
    expect("event cpu", Failed, "EPERM", |_, it| it.programs = Err("EPERM".into()));
    expect("event aex", NotChecked, "failed first", |_, it| it.programs = Err("EPERM".into()));
    expect("perf events", Failed, "paranoid is 3", |_, it| refuse(it, Refusal::Paranoid(3)));
    expect("locked memory", Failed, "64 KiB", |machine, trials| {
        machine.rights.memlock_bytes = Some(64 << 10);
        refuse(trials, Refusal::RingsDoNotFit(64 << 10));
    });
    expect("ptrace", Warning, "CAP_SYS_PTRACE", |it, _| it.rights.capabilities = !(1 << 19));
}

#[test]
fn security_modules_count_only_where_they_confine() {
    const ID: &str = "security modules";
    fn labelled(machine: &mut Machine, selinux: Option<bool>, label: &str) {
        let it = &mut machine.security;
        (it.selinux_enforces, it.has_apparmor) = (selinux, selinux.is_none());
        it.label = Some(label.into());
    }
    expect(ID, Warning, "ausearch", |it, _| labelled(it, Some(true), "u:r:container_t:s0"));
    expect(ID, Status::Ok, "SELinux", |it, _| labelled(it, Some(true), "u:r:unconfined_t:s0"));
    expect(ID, Status::Ok, "permissive", |it, _| labelled(it, Some(false), "u:r:container_t:s0"));
    expect(ID, Warning, "docker-default", |it, _| labelled(it, None, "docker-default (enforce)"));
    expect(ID, Status::Ok, "AppArmor", |it, _| labelled(it, None, "unconfined"));
    expect("ptrace", Failed, "reboot", |machine, trials| {
        without_root(machine, trials);
        (machine.security.ptrace_scope, trials.memory) = (Some(3), Err("EACCES".into()));
    });
}

#[test]
fn what_would_keep_a_recording_from_reading_is_a_warning() {
    fn obstacle() -> Option<Obstacle> {
        Some(Obstacle { cause: "a cause".into(), fix: "A fix.".into() })
    }
    expect("preemption", Warning, "a cause A fix.", |_, it| it.preemption = obstacle());
    expect("mirrors", Warning, "a cause A fix.", |_, it| it.mirrors = obstacle());
}

#[test]
fn a_partial_event_is_a_warning_and_a_missing_one_a_failure() {
    expect("event epc", Warning, "Linux 6.0", |_, it| {
        let why = "the kernel allows no kprobe on sgx_encl_alloc_backing".into();
        programs(it).gaps.insert(Event::Epc, Gap::Part("evictions", why));
    });
    expect("event ocall", Failed, "debug registers", |_, it| {
        let why = "hardware breakpoints do not fire on this machine".into();
        programs(it).gaps.insert(Event::Ocall, Gap::All(why));
    });
    expect("real-time", Warning, "CPU 2, 3", |_, it| {
        programs(it).timers = Ok(Timers { unpinned: vec![Cpu(2), Cpu(3)], ..Timers::default() });
    });
}
