//! A process with no enclave gives an ordinary profile, on the kernel that runs the tests.

use e2e::{CpuMode, Lab, Sample};
use xtask::tools::Perf;

use crate::shares::{SHARES, whole_from};

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_program_gets_an_ordinary_profile() {
    let lab = Lab::new();
    // A real CPU need not run the three loops equally fast. Stock perf samples the same run, and
    // so tells what their shares were.
    Perf::usual().unwrap().write_launcher(&lab.path("perf")).unwrap();
    let perf =
        "./perf record -q --no-buildid-cache --no-bpf-event --sample-cpu -e cpu-clock -F 4001";
    let with_reference = format!("-F 4999 -- {perf} -o reference.data program shares 2.5");
    let runs = [
        &with_reference,
        "--call-graph fp -- program-fp shares 0.5",
        "--call-graph dwarf -- program shares 0.5",
        "-- program odd_frames 0.5",
    ];
    let [auto, fp, dwarf, odd] = lab.record_by(runs, |script| lab.here(script));
    assert!(
        auto.summary.enclaves.is_empty() && auto.summary.samples.enclave == 0,
        "{:?}",
        auto.summary
    );
    // How much time the kernel takes depends on what else the machine does.
    let [auto, fp, dwarf, odd] = [auto, fp, dwarf, odd]
        .map(|run| run.profile.only(|sample| sample.mode == CpuMode::User).at_least(100));
    let is_program = |sample: &Sample| sample.command == "program" && sample.mode == CpuMode::User;
    let [auto, reference] =
        [auto, lab.profile("reference.data")].map(|all| all.only(is_program).at_least(1000));
    for (leaf, _) in SHARES {
        let [ours, perfs] =
            [&auto, &reference].map(|all| all.percent(|sample| sample.user_leaf() == leaf));
        println!("{leaf}: {ours:.2}%, and {perfs:.2}% by perf");
        assert!(perfs > 5.0 && (ours - perfs).abs() <= 3.0, "{}", auto.commonest());
    }
    auto.expect(98.0, "whole from _start", |sample| {
        sample.frames[0].name == "_start" && whole_from("main", sample)
    });
    fp.expect(95.0, "whole from main", |sample| whole_from("main", sample));
    dwarf.expect(95.0, "whole from main", |sample| whole_from("main", sample));
    odd.expect(95.0, "whole from main", |sample| {
        sample.chain_from("main")
            == ["main", "odd_frames", "cfa_by_expression", "cfa_in_r12", "odd_leaf"]
    });
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn xtask_run_passes_its_arguments_on() {
    let lab = Lab::new();
    let mut cargo = xtask::process::cargo();
    cargo.args(["xtask", "run", "--", "record", "-o"]).arg(lab.path("perf.data"));
    cargo.args(["--", "sh", "-c", "exit 9"]).env("PERF_BUILDID_DIR", lab.path(".debug"));
    let output = cargo.output().unwrap();
    assert_eq!(output.status.code(), Some(9), "{output:?}");
    assert!(lab.path("perf.data").is_file());
}
