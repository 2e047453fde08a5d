//! `cargo xtask replays`: records the traces of `tests/replays` anew, and rewrites their stacks.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use machine::{Vm, target_dir, workspace_root};

use crate::process::{Run, cargo};
use crate::workloads::{Workloads, c_compiler};

/// Debug information would hold this machine's paths.
const NO_DEBUG_INFORMATION: &str = "-g0";

const FREESTANDING: &str = "-std=gnu11 -O2 -Wall -Wextra -fno-optimize-sibling-calls \
    -fasynchronous-unwind-tables -ffreestanding -nostdlib -fno-stack-protector -static -fno-pie \
    -no-pie -Wl,--build-id,--eh-frame-hdr,-Ttext-segment=0x10000000";

/// Each workload's file, and its other arguments for the compiler.
const WORKLOADS: [(&str, Workloads, &[&str]); 8] = [
    ("enclave.elf", Workloads::Enclave, &[]),
    ("enclave-fp.elf", Workloads::EnclaveWithFramePointers, &[]),
    ("enclave-no-tables.elf", Workloads::EnclaveWithoutTables, &[]),
    ("garbage.elf", Workloads::Enclave, &["-DGARBAGE", "garbage.c", "garbage.S"]),
    ("labels.elf", Workloads::Enclave, &["-DLABELS", "labels.c"]),
    ("first.so", Workloads::Plugin, &["-DNAME=in_first"]),
    ("second.so", Workloads::Plugin, &["-DNAME=in_second"]),
    ("program32", Workloads::Program32, &[]),
];

/// The same for the programs of `tests/replays/programs`.
const PROGRAMS: [(&str, &str); 3] = [
    ("host", "-fno-omit-frame-pointer host.c host.S"),
    ("before-exec", "-fomit-frame-pointer processes.c"),
    ("after-exec", "-fomit-frame-pointer -DAFTER_EXEC processes.c"),
];

/// Record the replays anew on the emulated machine, and rewrite their expected stacks
#[derive(clap::Args)]
pub struct Options {
    /// Record only the traces of these names
    traces: Vec<String>,
    /// Keep the traces, and rewrite only the stacks
    #[arg(long, conflicts_with = "traces")]
    stacks_only: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if !options.stacks_only {
        record(&options.traces)?;
    }
    cargo().args(["test", "--package", "replays"]).env("SGXPROF_REWRITE_STACKS", "1").run()
}

fn record(names: &[String]) -> Result<()> {
    // Without this, signing the enclaves would take most of the emulated machine's time.
    let fast_signing = "profile.dev.package.num-bigint.opt-level=2";
    cargo().args(["build", "--package", "replays", "--config", fast_signing]).run()?;
    let recorder = target_dir().join("debug/record-traces");

    let scratch = tempfile::tempdir_in(target_dir())?;
    let (programs, traces) = (scratch.path().join("programs"), scratch.path().join("traces"));
    fs::create_dir(&programs)?;
    fs::create_dir(&traces)?;
    build_programs(&programs)?;
    let command = [recorder.as_os_str(), "record".as_ref(), programs.as_ref(), traces.as_ref()];
    let command = command.into_iter().chain(names.iter().map(OsStr::new));
    Vm::new().count_instructions().stream_output().run(command)?.success()?;
    let kept = workspace_root().join("tests/replays/traces");
    Command::new(&recorder).arg("compress").args([traces, kept]).run()
}

fn build_programs(folder: &Path) -> Result<()> {
    for (name, workloads, arguments) in WORKLOADS {
        workloads.build_as(&folder.join(name), &[arguments, &[NO_DEBUG_INFORMATION]].concat())?;
    }
    for (name, arguments) in PROGRAMS {
        c_compiler()
            .current_dir(workspace_root().join("tests/replays/programs"))
            .args(FREESTANDING.split(' ').chain(arguments.split(' ')))
            .arg("-o")
            .arg(folder.join(name))
            .run()?;
    }
    Ok(())
}
