//! Our own namespaces, and so how much of the machine `/proc` shows us.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};

use super::Status;

pub const HOST_PID_ADVICE: &str = "To see all processes, run sgxprof on the host, or give its container --pid=host (hostPID in Kubernetes).";

#[derive(Clone, Copy, Debug)]
pub enum Namespace {
    Pid,
    User,
    Cgroup,
}

impl Namespace {
    /// Returns the inode of our namespace of this kind, unless it is the initial one. The inodes of the
    /// initial namespaces are fixed in Linux's `proc_ns.h`.
    pub fn inode_unless_initial(self) -> Option<u32> {
        let (link, initial) = match self {
            Self::Pid => ("/proc/self/ns/pid", 0xefff_fffc),
            Self::User => ("/proc/self/ns/user", 0xefff_fffd),
            Self::Cgroup => ("/proc/self/ns/cgroup", 0xefff_fffb),
        };
        Some(fs::metadata(link).ok()?.ino() as u32).filter(|inode| *inode != initial)
    }
}

/// Fails unless `/proc` numbers processes as system calls and perf events do. If it did not, we
/// would read one process for another.
pub fn check_proc_mount() -> Result<()> {
    // This has our id in each namespace from that of /proc down to ours. A kernel may have no namespaces.
    let status = Status::own();
    let ids = status.as_ref().and_then(|status| status.field("NSpid").or(status.field("Pid")));
    ensure!(
        ids == Some(&std::process::id().to_string()),
        "/proc is missing, or belongs to another PID namespace. Mount this namespace's /proc, as \
         `unshare --mount-proc` and `nsenter --mount` do"
    );
    Ok(())
}

/// Returns words to follow a message that something does not exist, if it may only be out of our sight.
pub fn namespace_hint() -> String {
    let note = |_| format!(". Or it is outside sgxprof's PID namespace. {HOST_PID_ADVICE}");
    Namespace::Pid.inode_unless_initial().map(note).unwrap_or_default()
}
