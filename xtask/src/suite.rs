//! `cargo xtask check` and `cargo xtask test`: the lints, the set-up and the tests.

use std::num::NonZero;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use machine::Vm;

use crate::browser::Browser;
use crate::fortanix::{FortanixApp, in_app};
use crate::gramine::DebugGramine;
use crate::privilege::is_root;
use crate::process::{Run, cargo, on_path};
use crate::readers::Reader;
use crate::tools::Perf;
use crate::{conda, ebpf, release};

/// Tests that need something which the suite cannot set up.
struct Prerequisite {
    /// Part of these tests' names, and of no other's in the workspace.
    tests: &'static str,
    needs: &'static str,
    is_met: fn() -> bool,
}

const PREREQUISITES: &[Prerequisite] = &[
    Prerequisite { tests: "this_machine::", needs: "root", is_met: is_root },
    Prerequisite {
        tests: "gramine::installed::",
        needs: "Gramine, with gramine-sgx and gramine-direct on PATH",
        is_met: || {
            ["gramine-sgx", "gramine-direct"].into_iter().all(|tool| on_path(tool).is_some())
        },
    },
    Prerequisite {
        tests: "::with_profiler::",
        needs: "a debug build of Gramine, with its prefix in $SGXPROF_DEBUG_GRAMINE",
        is_met: || DebugGramine::find().is_ok(),
    },
    Prerequisite {
        tests: "::with_conda::",
        needs: "micromamba on PATH, to fetch programs from conda-forge",
        is_met: conda::is_available,
    },
    Prerequisite {
        tests: "::with_musl::",
        needs: "musl-gcc on PATH",
        is_met: || on_path("musl-gcc").is_some(),
    },
    Prerequisite {
        tests: "intel_sdk::installed::",
        needs: "the Intel SGX SDK in $SGX_SDK, its libsgx_urts, and openssl",
        is_met: || std::env::var_os("SGX_SDK").is_some() && on_path("openssl").is_some(),
    },
    Prerequisite {
        tests: "intel_sdk::without_avx::",
        needs: "an Intel SGX SDK whose AEX-Notify needs no AVX or BMI2, in $SGX_SDK_WITHOUT_AVX",
        is_met: || std::env::var_os("SGX_SDK_WITHOUT_AVX").is_some(),
    },
    Prerequisite {
        tests: "open_enclave::installed::",
        needs: "Open Enclave, with oeedger8r and oesign on PATH, and openssl",
        is_met: || ["oeedger8r", "oesign", "openssl"].into_iter().all(|it| on_path(it).is_some()),
    },
    Prerequisite {
        tests: "ego::installed::",
        needs: "EGo, with ego and ego-go on PATH",
        is_met: || ["ego", "ego-go"].into_iter().all(|it| on_path(it).is_some()),
    },
    Prerequisite {
        tests: "golang::installed::",
        needs: "Go 1.21 or later on PATH",
        is_met: || on_path("go").is_some(),
    },
];

/// Part of the names of the tests that take many minutes each.
const LONG: &str = "::long::";

/// A slow unit test. The end-to-end test of the large page runs it, and fails if it does.
const RUN_BY_ANOTHER_TEST: &str = "a_million_samples_fit_a_small_page";

/// The end-to-end test that `check` runs. It records an enclave, and checks every stack.
const ONE_BOOT: &str = "parking::nearly_every_chain_is_whole_where_the_clock_counts_instructions";

/// How much of each failure is repeated at the end of the output.
const MAX_PANIC_LINES: usize = 6;
const MAX_PANIC_WIDTH: usize = 240;

/// A name for the user, and the work.
type Step<'a> = (&'static str, &'a dyn Fn() -> Result<()>);

const LINTS: [Step; 3] =
    [("rustfmt", &rustfmt), ("eBPF object", &ebpf::check), ("clippy", &clippy)];

/// The quick check: the lints, the tests that need no root and no emulator, and one boot.
pub fn check() -> Result<()> {
    let tests: [Step; 3] =
        [("set-up", &set_up_recording), ("unit tests", &unit_tests), ("one boot", &one_boot)];
    run_steps(&[LINTS, tests].concat())
}

/// The whole check, or only the tests whose names hold one of the `filters`.
pub fn test(filters: &[String], long: bool) -> Result<()> {
    let tests: Step = ("tests", &|| tests(filters, long));
    if filters.is_empty() {
        run_steps(&[&LINTS[..], &[("set-up", &set_up_everything), tests]].concat())
    } else {
        run_steps(&[tests])
    }
}

/// Goes on after a failed step, so that one run shows everything that is wrong.
fn run_steps(steps: &[Step]) -> Result<()> {
    let mut failed = Vec::new();
    for (name, work) in steps {
        eprintln!("\n== {name}");
        let start = Instant::now();
        match work() {
            Ok(()) => eprintln!("== {name}: ok in {:.0?}", start.elapsed()),
            Err(error) => {
                eprintln!("== {name}: FAILED: {error:#}");
                failed.push(*name);
            }
        }
    }
    ensure!(failed.is_empty(), "these steps failed: {}", failed.join(", "));
    Ok(())
}

fn rustfmt() -> Result<()> {
    cargo().args(["fmt", "--all", "--check"]).run()?;
    in_app(&mut cargo()).args(["fmt", "--check"]).run()
}

fn clippy() -> Result<()> {
    let deny = |clippy: &mut Command| clippy.args(["--", "--deny", "warnings"]).run();
    deny(cargo().args(["clippy", "--workspace", "--all-targets"]))?;
    // The feature of the eBPF crate builds only for its own target, which the next run covers.
    let all_features = ["--all-targets", "--all-features", "--exclude", "sgxprof-ebpf"];
    deny(cargo().args(["clippy", "--workspace"]).args(all_features))?;
    deny(&mut ebpf::clippy()?)?;
    deny(in_app(&mut cargo()).args(["clippy", "--all-targets"]))
}

/// Builds and fetches what it takes to record a test enclave and to read the file.
fn set_up_recording() -> Result<()> {
    release::sgxprof()?;
    release::enclave_host()?;
    Perf::usual()?;
    Vm::new().prepare()
}

/// A test fetches and builds what it lacks. Doing it first shows the progress, and keeps the
/// compiler from competing with the emulated machines.
fn set_up_everything() -> Result<()> {
    set_up_recording()?;
    release::unparked_control()?;
    Perf::newest()?;
    Reader::set_up()?;
    Browser::set_up()?;
    eprintln!("Building the Fortanix EDP program");
    FortanixApp::build().map(drop)
}

/// Runs every test that is not marked as ignored. The replays are among them.
fn unit_tests() -> Result<()> {
    cargo().args(["test", "--workspace", "--no-fail-fast", "--", "--format=terse"]).run()
}

fn one_boot() -> Result<()> {
    let e2e = || {
        let mut test = cargo_test(&["--test", "e2e"]);
        test.args(["--exact", ONE_BOOT]);
        test
    };
    // A filter that matches no test would pass.
    let listed = e2e().arg("--list").capture()?;
    ensure!(listed.contains(ONE_BOOT), "there is no end-to-end test {ONE_BOOT}");
    e2e().run()
}

/// `cargo test`, ready for filters and the harness's options. `targets` are cargo's, such as `--test`.
pub(crate) fn cargo_test(targets: &[&str]) -> Command {
    let mut test = cargo();
    test.args(["test", "--workspace", "--no-fail-fast"]).args(targets);
    // A guest takes 2 GiB and mostly keeps one core busy.
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(8);
    test.args(["--", "--include-ignored"]).arg(format!("--test-threads={threads}"));
    test
}

fn tests(filters: &[String], long: bool) -> Result<()> {
    let mut test = cargo_test(&[]);
    test.args(filters).args(if long { &[][..] } else { &["--skip", LONG] });
    if filters.is_empty() {
        test.args(["--skip", RUN_BY_ANOTHER_TEST]);
    }
    let unmet: Vec<_> = PREREQUISITES.iter().filter(|row| !(row.is_met)()).collect();
    test.args(unmet.iter().flat_map(|row| ["--skip", row.tests]));
    let mut output = Vec::new();
    let outcome = test.run_and_keep(&mut output);
    // The test harness only counts them as filtered out. Said last, this is not scrolled away.
    for Prerequisite { tests, needs, .. } in unmet {
        eprintln!("SKIPPED: the tests in {tests} need {needs}");
    }
    if !long {
        eprintln!("SKIPPED: the tests in {LONG} take about an hour, and need --long");
    }
    if outcome.is_err() {
        panics(&output).for_each(|line| eprintln!("{line:.MAX_PANIC_WIDTH$}"));
    }
    outcome
}

/// The first lines of each panic in the tests' `output`.
fn panics(output: &[String]) -> impl Iterator<Item = &String> {
    let starts = (0..output.len()).filter(|line| output[*line].contains(" panicked at "));
    starts.flat_map(|start| {
        output[start..].iter().take_while(|line| !line.is_empty()).take(MAX_PANIC_LINES)
    })
}
