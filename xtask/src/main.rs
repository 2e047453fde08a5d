//! The command line of `cargo xtask`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xtask::workloads::Workloads;
use xtask::{bench, demo, dist, ebpf, fuzz, matrix, privilege, release, suite};

/// Sets up, builds, runs and tests sgxprof
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Profile the demo enclave, on SGX if present, else emulated; or run `sgxprof ARGS` here
    Run {
        /// Arguments for sgxprof, which runs under sudo if it needs to
        #[arg(trailing_var_arg = true)]
        args: Vec<OsString>,
    },
    /// Run the lints, the unit tests, the replays and one recording on the emulated machine
    Check,
    /// Run the lints and all tests, and set up what they need
    Test {
        /// Skip the lints, and run only the tests whose names hold one of these
        filters: Vec<String>,
        /// Include the soak and the installs, which take about an hour
        #[arg(long)]
        long: bool,
    },
    Matrix(matrix::Options),
    Replays(xtask::replays::Options),
    /// Measure the targets for speed and memory
    Bench {
        /// The default is all of them
        parts: Vec<bench::Part>,
    },
    /// Fuzz the parsers with libFuzzer
    Fuzz {
        /// The time for each target
        #[arg(default_value_t = 60)]
        seconds: u32,
        /// The default is all of them
        targets: Vec<String>,
    },
    /// Build a static binary, a .tar.gz, a .deb and an .rpm, and print their paths
    Dist,
    Vm(machine::VmArgs),
    /// Rebuild the checked-in eBPF object
    Ebpf {
        /// Only check that it was built from today's sources
        #[arg(long)]
        check: bool,
    },
    /// Build the test enclaves, their loader and the test programs, and print their paths
    Workloads,
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Run { args } if args.is_empty() => demo::run()?,
        Task::Run { args } => match privilege::become_sgxprof(&release::sgxprof()?, &args)? {},
        Task::Check => suite::check()?,
        Task::Test { filters, long } => suite::test(&filters, long)?,
        Task::Replays(options) => xtask::replays::run(&options)?,
        Task::Matrix(options) => matrix::run(&options)?,
        Task::Bench { parts } => bench::run(&parts)?,
        Task::Fuzz { seconds, targets } => fuzz::run(seconds, &targets)?,
        Task::Dist => dist::run()?,
        Task::Vm(args) => return args.run(),
        Task::Ebpf { check: true } => ebpf::check()?,
        Task::Ebpf { check: false } => ebpf::build()?,
        Task::Workloads => {
            println!("{}", release::enclave_host()?.display());
            for workloads in Workloads::ALL {
                println!("{}", workloads.build()?.display());
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
