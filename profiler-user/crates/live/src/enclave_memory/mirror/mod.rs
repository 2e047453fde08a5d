//! A process of ours that maps a target's enclaves, and does nothing else.
//!
//! While the SGX driver reads a page, it holds the process's `mmap_lock`, and spins until ksgxd has
//! finished with that page or has freed another. ksgxd needs the same lock, and queues behind any thread
//! that calls `mmap` meanwhile. Then all three wait for good, and no signal ends the spin. A mirror has
//! no such thread.

mod charge;
mod child;
mod manager;

use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Task, Tid, Time};
use sgxprof_os::procfs::device;
use sgxprof_os::{clock, procfs};

pub use self::charge::{is_kept_out_of_cgroups, may_stay_in_own_cgroup};
use self::child::MirrorAnswer;
pub use self::child::borrow_devices;
pub use self::manager::MirrorManager;
use super::access::{MappedMirror, MirrorProcess};
use super::linux::LinuxMirrorMemory;
use super::read_problem::NoMirror;

/// This variable holds the target's id, and makes sgxprof run as its mirror.
const TARGET_VARIABLE: &str = "SGXPROF_MIRROR_OF";
/// This variable is set if the mirror may map the enclaves from our own cgroup.
const MAY_STAY_VARIABLE: &str = "SGXPROF_MIRROR_MAY_STAY";
/// This one holds the starts and ends of ranges, and makes sgxprof run as the mirror of an ended enclave. Its
/// name begins with that of the first, so that either shows a mirror.
const ENDED_VARIABLE: &str = "SGXPROF_MIRROR_OF_ENDED";
const OWN_PROGRAM: &str = "/proc/self/exe";
const NAME: &std::ffi::CStr = c"sgxprof-mirror";

/// A running mirror. It ends when this is dropped, when the target ends, or when we die.
#[derive(Debug)]
pub struct Mirror {
    /// This is `None` only while the mirror is dropped.
    child: Option<Child>,
    pid: Pid,
    answer: ChildStdout,
    began: Time,
    target: Pid,
    descriptors: Vec<RawFd>,
}

impl Mirror {
    pub(super) fn start(target: Pid) -> Result<Self, NoMirror> {
        let descriptors = device::descriptors(target);
        if device::is_isgx() {
            return Err(NoMirror::Isgx);
        } else if descriptors.is_empty() {
            return Err(NoMirror::Closed);
        }
        let mut command = Command::new(OWN_PROGRAM);
        command.env(TARGET_VARIABLE, target.to_string()).stdin(Stdio::piped());
        command.envs(may_stay_in_own_cgroup().then_some((MAY_STAY_VARIABLE, "")));
        Self::spawn(command, target, descriptors)
    }

    /// A mirror of the enclave of `device`, which no process but ours has any more. It maps those of
    /// the ranges that can be this enclave's.
    pub(super) fn of_ended(device: OwnedFd, ranges: &[Range<Addr>]) -> Result<Self, NoMirror> {
        let ends = ranges.iter().flat_map(|range| [range.start.0, range.end.0]);
        let mut command = Command::new(OWN_PROGRAM);
        command
            .env(ENDED_VARIABLE, Vec::from_iter(ends.map(|at| at.to_string())).join(" "))
            .stdin(device);
        Self::spawn(command, procfs::own_pid(), Vec::new())
    }

    fn spawn(mut command: Command, target: Pid, descriptors: Vec<RawFd>) -> Result<Self, NoMirror> {
        // A process group of its own keeps Ctrl-C from the mirror, since we still read after that.
        command.stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut child = command.spawn().map_err(log_failure)?;
        let (pid, answer) = (Pid(child.id()), child.stdout.take().ok_or(NoMirror::Failed)?);
        Ok(Self { child: Some(child), pid, answer, began: clock::now(), target, descriptors })
    }

    /// Whether a process is a mirror, of this sgxprof or of another. A name alone proves nothing.
    pub fn is(pid: Pid) -> bool {
        let is_trusted = |owner| owner == 0 || owner == nix::unistd::geteuid().as_raw();
        let has_variable = |all: Vec<u8>| {
            all.split(|byte| *byte == 0)
                .any(|variable| variable.starts_with(TARGET_VARIABLE.as_bytes()))
        };
        procfs::thread_name(Task { pid, tid: pid.main_thread() })
            .is_some_and(|name| name.bytes() == NAME.to_bytes())
            && fs::metadata(procfs::entry(pid, "")).is_ok_and(|folder| is_trusted(folder.uid()))
            && fs::read(procfs::entry(pid, "environ")).is_ok_and(has_variable)
    }

    /// Does a mirror's job, if this process was started as one.
    pub fn serve() -> Option<ExitCode> {
        let result = if let Ok(ends) = std::env::var(ENDED_VARIABLE) {
            let ends = Vec::from_iter(ends.split(' ').flat_map(str::parse).map(Addr));
            child::serve_ended(ends.as_chunks().0.iter().map(|[start, end]| *start..*end))
        } else {
            let target = Pid(std::env::var(TARGET_VARIABLE).ok()?.parse().ok()?);
            child::serve(target, std::env::var_os(MAY_STAY_VARIABLE).is_some())
        };
        Some(result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
    }
}

impl MirrorProcess for Mirror {
    fn has_answered(&self, patience: Duration) -> bool {
        let left = self.began.plus(patience).since(clock::now());
        let mut answer = [PollFd::new(self.answer.as_fd(), PollFlags::POLLIN)];
        poll(&mut answer, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) == Ok(1)
    }

    fn take_answer(&mut self) -> Result<MappedMirror, NoMirror> {
        let mut byte = [0];
        self.answer.read_exact(&mut byte).map_err(log_failure)?;
        let is_in_own_cgroup = match MirrorAnswer::decode(byte[0]) {
            MirrorAnswer::Mapped { is_in_own_cgroup } => is_in_own_cgroup,
            MirrorAnswer::Refused(why) => return Err(why),
        };
        let memory = Arc::new(LinuxMirrorMemory::open(self.pid).map_err(log_failure)?);
        Ok(MappedMirror { memory, is_in_own_cgroup })
    }

    fn has_targets_enclaves(&self) -> bool {
        let (target, own) = (procfs::live_thread(self.target), device::descriptors(self.pid));
        let is_same = |(theirs, ours): (&RawFd, &RawFd)| {
            is_same_file((target, *theirs), (self.pid.main_thread(), *ours))
        };
        own.len() == self.descriptors.len() && self.descriptors.iter().zip(&own).all(is_same)
    }

    fn descriptors(&self) -> &[RawFd] {
        &self.descriptors
    }

    fn is_in_targets_cgroup(&self) -> bool {
        charge::share_cgroup(self.pid, self.target)
    }
}

/// Whether two threads' descriptors are the same open file.
pub fn is_same_file((one, its): (Tid, RawFd), (other, others): (Tid, RawFd)) -> bool {
    const KCMP_FILE: libc::c_int = 0;
    let [its, others] = [its, others].map(|fd| fd as libc::c_ulong);
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, one.0, other.0, KCMP_FILE, its, others) == 0 }
}

fn log_failure(error: std::io::Error) -> NoMirror {
    log::info!("the helper process that maps enclaves has failed: {error}");
    NoMirror::Failed
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // If the mirror was the last to hold an enclave, it takes seconds to end, so another thread waits.
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = thread::Builder::new().name("sgxprof-reap".into()).spawn(move || child.wait());
        }
    }
}
