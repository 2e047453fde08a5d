//! The main job on real input: an unmodified Fortanix EDP program under `ftxsgx-runner`.

use std::collections::BTreeSet;

use e2e::{Lab, Sample, counted};
use machine::Vm;

use crate::findings::{expect_finding, expect_none};

fn has_part(sample: &Sample, part: &str) -> bool {
    sample.frames.iter().any(|frame| frame.name.contains(part))
}

/// Whether the chain is whole from the runner, through the entry code, to the program's `function`.
fn is_whole_to(sample: &Sample, function: &str) -> bool {
    let mut chain = sample.user_chain().into_iter();
    ["coenter", "sgx_entry", function].iter().all(|part| chain.any(|name| name.contains(part)))
        && !sample.has("[cut]")
}

/// Records one task of the program, from before its first call to its end.
fn record_calls(vm: Vm, options: &str, task: &str) -> Lab {
    record_calls_in(lab(), vm, options, task)
}

fn lab() -> Lab {
    let app = e2e::fortanix_app();
    Lab::new().with("RUNNER", app.runner).with("SGXS", app.sgxs)
}

fn record_calls_in(lab: Lab, vm: Vm, options: &str, task: &str) -> Lab {
    // On the counted clock, a wait for a host file takes any time.
    let script = format!(
        r#"
        cache_program "$RUNNER"
        start app "$RUNNER" --signature dummy "$SGXS"
        await app ^ready
        start profiler sgxprof record {options} -p ${{pid[app]}} --summary summary.json
        await profiler ^Recording
        tell app '{task}\n'
        await app ^done
        finish app
        finish profiler
        cat profiler.log
        "#
    );
    lab.in_guest(vm, &script);
    lab
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_threaded_rust_program_gets_whole_stacks_and_the_same_output() {
    let app = e2e::fortanix_app();
    let lab =
        Lab::alone().with("RUNNER", app.runner).with("SGXS", app.sgxs).with("NATIVE", app.native);
    lab.here(r#"echo compress 200 | "$NATIVE" >native.log"#);
    // The runner spins once its input has ended, so that stays open until the work is done.
    let script = r#"
        start alone "$RUNNER" --signature dummy "$SGXS"
        tell alone 'compress 200\n'
        await alone ^done
        finish alone

        start app "$RUNNER" --signature dummy "$SGXS"
        await app ^ready
        start profiler sgxprof record -F 1999 -p ${pid[app]} --summary summary.json
        await profiler ^Recording
        tell app 'compress 200\n'
        await app ^done
        finish app
        finish profiler
    "#;
    // The runner starts a worker thread for each CPU.
    lab.in_guest(Vm::new().cpus(2).slow_clock(), script);
    assert_eq!(lab.read("app.log").lines().count(), 4);
    assert_eq!(lab.read("app.log"), lab.read("alone.log"));
    assert_eq!(lab.read("app.log"), lab.read("native.log"));

    let profile = lab.profile("perf.data");
    let in_image = |file: &str| file.ends_with("/fortanix-app");
    let inside = profile.only(|sample| {
        sample.has("[enclave]") || sample.frames.iter().any(|frame| in_image(&frame.file))
    });
    let inside = inside.at_least(200);
    assert!(inside.samples.len() * 2 > profile.samples.len(), "{}", profile.commonest());
    inside.expect(95.0, "whole, from the runner through the entry code to the program", |sample| {
        let first_inside = sample.frames.iter().find(|frame| in_image(&frame.file));
        first_inside.is_some_and(|frame| frame.name == "sgx_entry")
            && has_part(sample, "coenter")
            && has_part(sample, "fortanix_app::archive")
            && !sample.has("[cut]")
    });
    inside.expect(30.0, "in the compressor", |sample| has_part(sample, "miniz_oxide::deflate::"));
    inside.expect(1.0, "in the decompressor", |sample| has_part(sample, "miniz_oxide::inflate::"));
    let one_tcs = inside.only(|sample| has_part(sample, "first_worker"));
    let threads: BTreeSet<_> = one_tcs.samples.iter().map(|sample| sample.tid).collect();
    assert!(threads.len() >= 2, "the TCS has stayed on {threads:?}");
    assert_eq!(lab.summary("summary.json").enclaves[0].runtime.as_deref(), Some("fortanix-edp"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn usercalls_of_four_threads_on_two_cpus_are_counted_exactly() {
    let lab = record_calls(Vm::new().cpus(2).slow_clock(), "-e ocall,ecall", "count 20000");
    let events = lab.summary("summary.json").events;
    assert_eq!(events["ocall"].row("call", "insecure_time").count, 20_000);
    assert_eq!(events["ocall"].row("call", "launch_thread").count, 4);
    assert_eq!(events["ecall"].count, None);
    assert!(events["ecall"].not_measured[0].contains("enters once"), "{:?}", events["ecall"]);
}

/// A runner that is linked statically does not find the vDSO either.
#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn usercalls_are_counted_without_the_vdso() {
    let lab = lab();
    lab.here(r#"sed s/__vdso_sgx_enter/__none_sgx_enter/g "$RUNNER" >runner; chmod +x runner"#);
    let runner = lab.path("runner");
    let lab = record_calls_in(lab.with("RUNNER", runner), counted(), "-e ocall", "count 1000");
    assert_eq!(
        lab.summary("summary.json").events["ocall"].row("call", "insecure_time").count,
        1000
    );
    let calls = lab.profile("perf.data").only(|sample| sample.has("[ocall insecure_time]"));
    calls.at_least(20).expect(90.0, "whole, with no frame in the vDSO", |sample| {
        is_whole_to(sample, "boundary::read_clock")
            && sample.frames.iter().all(|frame| frame.file != "[vdso]")
    });
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn few_stacks_stand_for_many_usercalls() {
    let lab = record_calls(counted(), "-e ocall -F 999", "count 100000");
    let ocall = &lab.summary("summary.json").events["ocall"];
    let exact = ocall.row("call", "insecure_time");
    assert_eq!(exact.count, 100_000);

    let profile = lab.profile("perf.data").event("ocall");
    let stacks = profile.only(|sample| sample.user_leaf() == "[ocall insecure_time]");
    let stacks = stacks.at_least(1500);
    assert!(stacks.samples.len() < 10_000, "{} stacks", stacks.samples.len());
    stacks.expect(99.0, "whole", |sample| is_whole_to(sample, "boundary::read_clock"));
    // That many give a standard deviation below 3%.
    let estimate = 100.0 * stacks.seconds() / (exact.nanos.unwrap() as f64 / 1e9);
    println!("the stacks add up to {estimate:.1}% of the exact time");
    assert!((87.0..113.0).contains(&estimate));
    expect_finding(
        &lab,
        "perf.data",
        "short_ocalls",
        &["insecure_time (100,000 calls", "boundary::read_clock"],
    );
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_few_long_usercalls_outrank_many_quick_ones_and_are_all_kept() {
    let lab = record_calls(counted(), "-e ocall --slow 50ms", "rank 10000");
    let ocall = &lab.summary("summary.json").events["ocall"];
    let [quick, long] = ["insecure_time", "wait"].map(|name| ocall.row("call", name));
    assert_eq!((quick.count, long.count), (10_000, 10));
    assert!(long.nanos > quick.nanos, "{:#?}", ocall.rows);
    // The standard library changes each timeout by up to a tenth.
    assert!((900_000_000..1_150_000_000).contains(&long.nanos.unwrap()), "{long:?}");
    assert!(long.p50_nanos > quick.p99_nanos.map(|nanos| 100 * nanos), "{:#?}", ocall.rows);

    let profile = lab.profile("perf.data").event("ocall");
    let slow = profile.only(|sample| sample.has("[ocall wait]") && sample.period_ns >= 50_000_000);
    assert_eq!((slow.samples.len(), ocall.slow_missed), (10, 0), "{}", slow.commonest());
    slow.expect(100.0, "under the nap", |sample| is_whole_to(sample, "boundary::nap"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn threads_that_wait_for_a_lock_name_their_caller() {
    let lab = record_calls(counted(), "-e ocall", "contend 5");
    let waits = lab.profile("perf.data").only(|sample| sample.user_leaf() == "[ocall wait]");
    let seconds = |function| waits.only(|sample| is_whole_to(sample, function)).seconds();
    let [holding, blocked] = ["boundary::nap", "boundary::take_lock"].map(seconds);
    println!("{holding:.3} s with the lock, {blocked:.3} s waiting for it");
    // Each thread holds it for 50 ms. On average 3.5 others wait meanwhile, or up to 7 if it is fair.
    assert!((0.36..0.55).contains(&holding), "{}", waits.commonest());
    assert!((3.0..8.0).contains(&(blocked / holding)), "{}", waits.commonest());
    expect_finding(&lab, "perf.data", "contended_lock", &["boundary::take_lock"]);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_program_that_works_sleeps_and_joins_gets_no_finding() {
    let lab = record_calls(counted(), "-e all", "compress 40");
    assert!(lab.summary("summary.json").events["ocall"].row("call", "wait").count >= 80);
    expect_none(&lab, "perf.data");
}
