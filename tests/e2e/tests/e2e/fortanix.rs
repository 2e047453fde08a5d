//! The main job on real input: an unmodified Fortanix EDP program under `ftxsgx-runner`.

use std::collections::BTreeSet;

use e2e::{Lab, Sample};
use machine::Vm;
use xtask::fortanix::FortanixApp;

fn has_part(sample: &Sample, part: &str) -> bool {
    sample.frames.iter().any(|frame| frame.name.contains(part))
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_threaded_rust_program_gets_whole_stacks_and_the_same_output() {
    let app = FortanixApp::build().unwrap();
    let lab =
        Lab::alone().with("RUNNER", app.runner).with("SGXS", app.sgxs).with("NATIVE", app.native);
    lab.here(r#"echo 200 | "$NATIVE" >native.log"#);
    // The runner spins once its input has ended, so that stays open until the work is done.
    let script = r#"
        start alone "$RUNNER" --signature dummy "$SGXS"
        tell alone '200\n'
        await alone ^done
        finish alone

        start app "$RUNNER" --signature dummy "$SGXS"
        await app ^ready
        start profiler sgxprof record -F 1999 -p ${pid[app]} --summary summary.json
        await profiler ^Recording
        tell app '200\n'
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
