//! The options by which `record` and `stat` are told what to measure.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use sgxprof_core::units::{Pids, pids};
use sgxprof_os::cgroup::Cgroup;

use crate::target::Target;

#[derive(clap::Args, Debug)]
pub struct TargetArgs {
    /// Profile every process that has an enclave, now or later (the default).
    /// Unlike perf's -a, this leaves all other processes out
    #[arg(short, long, group = "target")]
    pub all: bool,

    /// Profile these processes and their children, with or without an enclave
    #[arg(short, long, value_name = "PID[,PID]", value_parser = pids, group = "target")]
    pub pid: Vec<Pids>,

    /// Profile the processes in this cgroup and its descendants, with or without an enclave
    #[arg(long, value_name = "PATH", group = "target")]
    pub cgroup: Option<PathBuf>,

    /// Profile the processes in the container whose id begins like this
    #[arg(long, value_name = "ID", group = "target")]
    pub container: Option<String>,

    /// Run and profile this command and its children, and exit with its status
    #[arg(trailing_var_arg = true, group = "target")]
    pub command: Vec<OsString>,
}

impl TargetArgs {
    pub fn target(&self) -> Result<Target> {
        match (&self.cgroup, &self.container) {
            _ if !self.command.is_empty() => Target::of_command(&self.command),
            (Some(path), _) => Cgroup::named(path).map(Target::Cgroup),
            (_, Some(id)) => Cgroup::of_container(id).map(Target::Cgroup),
            (None, None) => Target::of_pids(&self.pid),
        }
    }
}
