//! `sgxprof doctor`: what this machine can record, and the fix for what it cannot.
//! docs/commands.md describes the output.
//!
//! `machine` reads the settings, and `trials` tries what a recording does. `judge` turns their
//! results into checks, without touching the system.

mod check;
mod child;
mod judge;
mod machine;
mod self_test;
mod text;
mod trials;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use sgxprof_os::limits::Limits;
use sgxprof_os::terminal;
use sgxprof_os::terminal::Screen;

use self::check::{Check, Status};
use self::child::Role;
use self::machine::Machine;
use self::self_test::SelfTest;
use self::trials::Trials;

const FORMAT_VERSION: u32 = 1;

/// Check whether this machine can record enclaves, and say how to fix what is missing
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo sgxprof doctor                check the CPU, driver, kernel and each event
  sudo sgxprof doctor --self-test    profile a built-in enclave, for a bug report
  sgxprof doctor --json              what can be checked without root, for a script

Exit status: 0 if nothing failed, 1 if something did, 3 if something could not be checked.")]
pub struct DoctorOptions {
    /// Also record a built-in enclave, and compare with its known profile. This takes a few seconds
    #[arg(long)]
    self_test: bool,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Diagnosis {
    version: u32,
    sgxprof: &'static str,
    cpu: String,
    kernel: String,
    /// The worst status of any check, or of the self-test.
    status: Status,
    checks: Vec<Check>,
    self_test: Option<SelfTest>,
}

impl Diagnosis {
    fn new(machine: &Machine, checks: Vec<Check>, self_test: Option<SelfTest>) -> Self {
        let of_checks = checks.iter().map(|check| check.status);
        Self {
            version: FORMAT_VERSION,
            sgxprof: env!("CARGO_PKG_VERSION"),
            cpu: machine.cpu.description.clone(),
            kernel: machine.kernel.description.clone(),
            status: Status::worst(of_checks.chain(self_test.as_ref().map(|test| test.status))),
            checks,
            self_test,
        }
    }
}

pub fn run(options: &DoctorOptions) -> Result<ExitCode> {
    if let Some(role) = Role::given() {
        return role.run().map(|()| ExitCode::SUCCESS);
    }
    Limits::raise();
    let machine = Machine::read();
    let checks = judge::all(&machine, &Trials::make(&machine));
    let self_test = options.self_test.then(|| SelfTest::run(&checks));
    let diagnosis = Diagnosis::new(&machine, checks, self_test);
    terminal::print(&match options.json {
        true => serde_json::to_string_pretty(&diagnosis)? + "\n",
        false => text::of(&diagnosis, Screen::of_stdout()),
    })?;
    Ok(diagnosis.status.exit_code().into())
}
