//! Samples at and across the enclave's boundary: transitions, host code, the kernel and nested exits.

use e2e::{CpuMode, Lab, Sample, counted};
use machine::Vm;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn slow_transitions_are_named_and_keep_their_host_chain() {
    let lab = Lab::new();
    let runs = ["", "--own-enclu"].map(|door| {
        let workload = "empty --parameter 4000 --rounds-per-ecall 1 --seconds 1";
        format!(r#"-F 1999 -- enclave-host "$ENCLAVE" {workload} {door}"#)
    });
    let vm = counted().slow_transitions(Vm::TRANSITION_COST);
    for run in lab.record(vm, runs.each_ref().map(String::as_str)) {
        let named = |sample: &Sample, marker| {
            sample.above_whole_host_chain().is_some_and(|chain| chain == [marker])
        };
        // A call is two transitions of 4,000 instructions, and about 400 others.
        let workers = run.profile.workers().at_least(1500);
        workers.expect(35.0, "[eenter]", |sample| named(sample, "[eenter]"));
        workers.expect(35.0, "[eexit]", |sample| named(sample, "[eexit]"));
        workers
            .expect(90.0, "either", |sample| named(sample, "[eenter]") || named(sample, "[eexit]"));
        workers.expect(99.0, "the host's chain is whole", |sample| {
            sample.has("host_thread") && !sample.has("[cut]")
        });
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn time_in_the_host_is_sampled_beside_time_in_the_enclave() {
    let lab = Lab::new();
    let [run] =
        lab.record(counted(), [r#"-F 1999 -- enclave-host "$ENCLAVE" ocalls --seconds 0.5"#]);
    let inside = |sample: &Sample| sample.is_whole("ocalls work_inside");
    let outside = |sample: &Sample| {
        sample.chain_from("host_thread") == ["host_thread", "host_ecall", "host_ocall_work"]
    };
    let workers = run.profile.workers().at_least(800);
    workers.expect(15.0, "in the enclave", inside);
    workers.expect(40.0, "in the host", outside);
    workers.expect(98.0, "either, in user mode", |sample| {
        (inside(sample) || outside(sample)) && sample.mode == CpuMode::User
    });
    assert!(run.summary.samples.host >= workers.count(outside) * 9 / 10, "{:?}", run.summary);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn kernel_time_after_an_exit_sits_above_the_enclave_frames_that_caused_it() {
    let lab = Lab::new();
    let [run] =
        lab.record(counted(), [r#"-F 1999 -- enclave-host "$ENCLAVE" page_faults --seconds 0.5"#]);
    run.profile.expect(100.0, "the mode is the leaf's", |sample| {
        (sample.mode == CpuMode::Kernel) == sample.frames.last().unwrap().is_kernel()
    });
    run.profile.expect(100.0, "no user frame above a kernel frame", |sample| {
        sample.frames.is_sorted_by_key(|frame| frame.is_kernel())
    });
    let workers = run.profile.workers().at_least(800);
    workers.expect(80.0, "in the kernel", |sample| sample.mode == CpuMode::Kernel);
    let faults = workers.only(|sample| sample.has("handle_mm_fault")).at_least(300);
    faults.expect(99.0, "above the function that faulted", |sample| {
        sample.is_whole("page_faults touch_pages")
    });
    // The host unmaps the pages during an OCALL, which is no exit of the enclave's code.
    let unmapping = workers.only(|sample| sample.has("__x64_sys_munmap")).at_least(10);
    unmapping
        .expect(100.0, "not charged to the faulting function", |sample| !sample.has("touch_pages"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_exit_from_an_exception_handler_shows_both_levels() {
    let lab = Lab::new();
    let runs = ["", "--ssa-frame-pages 2 --far-ssa"]
        .map(|layout| format!(r#"-- enclave-host "$ENCLAVE" exceptions --seconds 0.5 {layout}"#));
    for run in lab.record(counted(), runs.each_ref().map(String::as_str)) {
        run.profile.workers().at_least(200).expect(98.0, "the handler above the interrupted code", |sample| {
            sample.is_whole("exceptions raise_exception enclave_entry enclave_exception handle_exception handler_leaf")
        });
    }
}
