//! Runs the profiler with the privileges that it needs. Cargo itself never runs under sudo.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::on_path;

/// The subcommands that load eBPF programs or read other processes.
const PRIVILEGED: [&str; 4] = ["record", "top", "list", "doctor"];

pub fn is_root() -> bool {
    // SAFETY: geteuid takes nothing and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// A command that runs `program` as root.
pub fn as_root(program: &Path) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let sudo = on_path("sudo").context("profiling takes root, and sudo is not installed")?;
    let mut command = Command::new(sudo);
    command.arg("--").arg(program);
    Ok(command)
}

/// Replaces this process with the profiler, so that signals and the exit status are the profiler's.
pub fn become_sgxprof(sgxprof: &Path, args: &[OsString]) -> Result<Infallible> {
    let mut command = match needs_root(args) {
        true => as_root(sgxprof)
            .with_context(|| format!("run {} as root yourself", sgxprof.display()))?,
        false => Command::new(sgxprof),
    };
    Err(command.args(args).exec()).context("cannot start sgxprof")
}

fn needs_root(args: &[OsString]) -> bool {
    let own = || args.iter().filter_map(|arg| arg.to_str()).take_while(|&arg| arg != "--");
    let subcommand = own().find(|arg| !arg.starts_with('-'));
    subcommand.is_some_and(|name| PRIVILEGED.contains(&name))
        && !own().any(|arg| arg == "-h" || arg == "--help")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_profiling_asks_for_root() {
        let asks =
            |line: &str| needs_root(&line.split(' ').map(OsString::from).collect::<Vec<_>>());
        for line in ["record", "-v record -a", "record -- ls --help"] {
            assert!(asks(line), "{line}");
        }
        for line in ["--version", "record --help", "help record", "report -i record"] {
            assert!(!asks(line), "{line}");
        }
    }
}
