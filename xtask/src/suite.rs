//! `cargo xtask test`: the lints, the set-up and the tests.

use std::num::NonZero;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use machine::Vm;

use crate::fortanix::{FortanixApp, in_app};
use crate::privilege::is_root;
use crate::process::{Run, cargo};
use crate::tools::Perf;
use crate::{ebpf, release};

/// The module of the tests that profile on the machine that runs them.
const NEED_ROOT: &str = "this_machine::";

/// Goes on after a failed step, so that one run shows everything that is wrong.
pub fn run(filters: &[String]) -> Result<()> {
    let mut failed = Vec::new();
    let mut step = |name: &'static str, work: &dyn Fn() -> Result<()>| {
        eprintln!("\n== {name}");
        let start = Instant::now();
        match work() {
            Ok(()) => eprintln!("== {name}: ok in {:.0?}", start.elapsed()),
            Err(error) => {
                eprintln!("== {name}: FAILED: {error:#}");
                failed.push(name);
            }
        }
    };
    if filters.is_empty() {
        step("rustfmt", &rustfmt);
        step("eBPF object", &ebpf::check);
        step("clippy", &clippy);
        step("set-up", &set_up);
    }
    step("tests", &|| tests(filters));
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
    deny(cargo().args(["clippy", "--package", "sgxprof", "--all-targets", "--all-features"]))?;
    deny(&mut ebpf::clippy()?)?;
    deny(in_app(&mut cargo()).args(["clippy", "--all-targets"]))
}

/// A test fetches and builds what it lacks. Doing it first shows the progress, and keeps the
/// compiler from competing with the emulated machines.
fn set_up() -> Result<()> {
    release::sgxprof()?;
    release::unparked_control()?;
    release::enclave_host()?;
    Perf::usual()?;
    Perf::newest()?;
    eprintln!("Building the Fortanix EDP program");
    FortanixApp::build()?;
    eprintln!("Starting the emulated machine once");
    Vm::new().run(["true"])?.success().map(drop)
}

fn tests(filters: &[String]) -> Result<()> {
    let mut test = cargo();
    test.args(["test", "--workspace", "--no-fail-fast", "--", "--include-ignored"]).args(filters);
    // A guest takes 2 GiB and mostly keeps one core busy.
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(8);
    test.arg(format!("--test-threads={threads}"));
    if !is_root() {
        eprintln!("SKIPPED: the tests in {NEED_ROOT} profile on this machine, which takes root");
        test.args(["--skip", NEED_ROOT]);
    }
    test.run()
}
