//! Everything that the pipeline asks of the machine, so that a test can script the answers.
//!
//! A process can end at any moment, so most answers are optional or may be empty.

mod linux;
#[cfg(any(test, feature = "testing"))]
pub mod scripted;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use linux::Linux;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{KernelPid, Pid, Task, ThreadName, Tid, Time};
use sgxprof_core::image::Image;
use sgxprof_core::mapping::{Mapping, Permissions};
use sgxprof_os::cgroup::Cgroup;
use sgxprof_os::target_fs::Root;

use crate::enclave_memory::ProcessMemory;

/// Where a process comes from.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub parent: Pid,
    pub birth: Birth,
    /// The time of its birth, which may be up to 10 ms early.
    pub born: Time,
}

/// Tells a process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Birth(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct OwnIds {
    /// The id that a process has in its own PID namespace.
    pub pid: Pid,
    /// The owner of the files that it creates.
    pub user: u32,
}

pub trait Machine: Send + Sync {
    fn now(&self) -> Time;
    fn own_pid(&self) -> Pid;
    fn vdso(&self) -> Option<Arc<Image>>;

    fn processes(&self) -> Vec<Pid>;
    /// The id that eBPF programs know the process by, if we can tell.
    fn kernel_pid(&self, pid: Pid) -> Option<KernelPid>;
    fn origin(&self, pid: Pid) -> Option<Origin>;
    fn own_ids(&self, _pid: Pid) -> Option<OwnIds> {
        None
    }
    /// The threads with their names. The main thread is listed for as long as any other lives.
    fn threads(&self, pid: Pid) -> Vec<(Tid, ThreadName)>;
    fn has_thread(&self, task: Task) -> bool {
        self.threads(task.pid).iter().any(|(tid, _)| *tid == task.tid)
    }
    fn has_main_thread_ended(&self, pid: Pid) -> bool;
    fn cpu_time(&self, pid: Pid) -> Option<Duration>;
    fn is_in_cgroup(&self, pid: Pid, cgroup: &Cgroup) -> bool;
    fn container(&self, pid: Pid) -> Option<String>;
    /// Whether it is a mirror of some enclave, and so no target.
    fn is_mirror(&self, pid: Pid) -> bool;

    // The rest can wait for a lock that the process holds, or for its file system.

    fn mappings(&self, pid: Pid) -> Vec<(Mapping, Permissions)>;
    fn open_memory(&self, pid: Pid) -> Option<Arc<ProcessMemory>>;
    fn program(&self, pid: Pid) -> Option<PathBuf>;
    fn command_line(&self, pid: Pid) -> Vec<PathBuf>;
    fn root(&self, pid: Pid) -> io::Result<Root>;
    /// While this is open, the mounts below its root outlast the process.
    fn mount_namespace(&self, _pid: Pid) -> Option<File> {
        None
    }
    /// A path of ours that leads to the file of this mapping, even if that has been deleted.
    fn mapped_file(&self, pid: Pid, mapping: &Range<Addr>) -> PathBuf;
    /// Paths of ours that lead to the first of the files that it has open.
    fn open_files(&self, pid: Pid, most: usize) -> Vec<PathBuf>;
}
