//! The uprobes at which a process makes switchless calls.
//!
//! The kernel waits for RCU grace periods to set one, and for several to remove one. So that happens
//! after the breakpoints are set, and under no lock.

use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::Result;
use aya::programs::ProgramFd;
use sgxprof_core::ids::Pid;
use sgxprof_os::procfs;
use sgxprof_os::target_fs::Root;

use super::{PerfEvent, Probe};

/// They are removed when this is dropped. They outlast an `exec`.
#[derive(Default)]
pub struct Uprobes {
    _events: Vec<PerfEvent>,
}

impl Uprobes {
    /// Sets those of `probes` that have a place in a file.
    pub fn set(pid: Pid, root: &Root, probes: &[Probe], program: &ProgramFd) -> Result<Self> {
        let in_files = probes.iter().filter_map(|probe| probe.in_file.as_ref());
        let set = |(path, offset): &(PathBuf, _)| {
            let file = root.open(&root.inside(path))?;
            PerfEvent::uprobe(procfs::live_thread(pid), &file, *offset, program.as_fd())
        };
        Ok(Self { _events: in_files.map(set).collect::<Result<_>>()? })
    }
}
