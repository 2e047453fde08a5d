//! The eBPF programs load on Linux 5.10 and later.

use e2e::{Lab, counted};
use machine::Vm;

use crate::shares::{expect_true_periods, whole_from, whole_in_enclave};

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn linux_5_10_profiles_a_process_without_an_enclave() {
    let lab = Lab::new();
    let [run] = lab.record(counted().kernel("5.10"), ["-- program shares 1"]);
    expect_true_periods(&run.profile, &run.output);
    run.profile.at_least(400).expect(98.0, "whole", |sample| whole_from("main", sample));
}

fn profiles_an_enclave(kernel: &str) {
    let lab = Lab::new();
    let [run] = lab.record(
        counted().kernel(kernel),
        [r#"-F 1999 -- enclave-host "$ENCLAVE" shares --seconds 0.5"#],
    );
    run.profile.workers().at_least(200).expect(99.0, "whole", whole_in_enclave);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn linux_6_1_profiles_an_enclave() {
    profiles_an_enclave("6.1");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn linux_7_profiles_an_enclave() {
    profiles_an_enclave("7");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn verbose_shows_the_log_of_the_ebpf_programs() {
    let lab = Lab::new();
    let script = "
        sgxprof record -v -- program shares 0.5 2>verbose
        sgxprof record -- program shares 0.5 2>quiet
    ";
    lab.in_guest(Vm::new().kernel("6.12").cpus(1), script);
    let logged = "first tick on CPU 0";
    assert!(lab.read("verbose").contains(logged), "{}", lab.read("verbose"));
    assert!(!lab.read("quiet").contains(logged), "{}", lab.read("quiet"));
}
