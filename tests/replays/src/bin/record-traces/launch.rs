//! Starts a run's program.
//!
//! The recorder builds an enclave itself, and hands it to `programs/host.c`. So the recorded process
//! holds no code of a C library's or of Rust's, and a replay can unwind all of its stack.

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};
use clap::Parser;
use enclave_host::{Enclave, Layout, Placement};
use sgxprof_core::mapping::Backing;
use sgxprof_os::procfs;

use crate::FOLDER;
use crate::runs::Program;

/// Each page is read at each tick, so a stack is no larger than it has to be.
const USUAL_STACK: [&str; 2] = ["--stack-pages", "1"];

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct EnclaveOptions {
    image: String,
    workload: String,
    #[arg(long, default_value = "0")]
    parameter: String,
    #[arg(long)]
    plugin: Vec<String>,
    #[arg(long)]
    base_zero: bool,
    /// Leave the image's file out of the trace
    #[arg(long)]
    no_file: bool,
    #[command(flatten)]
    layout: Layout,
}

/// Returns the process, which has called `exec`, and the files that belong into its trace.
pub fn launch(program: &Program) -> Result<(Child, Vec<PathBuf>)> {
    let (mut command, files) = match program {
        Program::Enclave(words) => {
            let words = USUAL_STACK.into_iter().chain(words.split(' '));
            host_command(EnclaveOptions::try_parse_from(words)?)?
        }
        Program::Ordinary(files) => {
            let files: Vec<_> = files.split(' ').map(path_of).collect();
            (Command::new(&files[0]), files)
        }
    };
    Ok((command.env_clear().spawn()?, files))
}

fn path_of(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

fn host_command(options: EnclaveOptions) -> Result<(Command, Vec<PathBuf>)> {
    let (host, image) = (path_of("host"), path_of(&options.image));
    let plan = options.layout.plan(&fs::read(&image)?)?;
    let placement = if options.base_zero { Placement::AtZero } else { Placement::Anywhere };
    let enclave = Enclave::load(&plan, placement)?;

    let mut command = Command::new(&host);
    command.args([&options.workload, &options.parameter]).arg(&image);
    for (mapping, permissions) in procfs::mappings(procfs::own_pid()) {
        if mapping.backing == Backing::Enclave {
            let protection = u8::from(permissions.readable)
                | u8::from(permissions.writable) << 1
                | u8::from(permissions.executable) << 2;
            let (start, end) = (mapping.range.start.0, mapping.range.end.0);
            command.args(["map", &start.to_string(), &end.to_string(), &protection.to_string()]);
        }
    }
    let mut files = vec![host];
    files.extend((!options.no_file).then_some(image));
    for plugin in &options.plugin {
        command.arg("plugin").arg(path_of(plugin));
        files.push(path_of(plugin));
    }
    for tcs in enclave.threads() {
        command.args(["thread", &tcs.0.to_string()]);
    }
    let device = procfs::device::descriptors(procfs::own_pid()).pop().context("no SGX device")?;
    // SAFETY: the descriptor is that of `enclave`, which is still alive.
    command.stdin(unsafe { BorrowedFd::borrow_raw(device) }.try_clone_to_owned()?);
    Ok((command, files))
}
