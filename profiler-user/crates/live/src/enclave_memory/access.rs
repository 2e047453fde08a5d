//! Everything that [`ProcessMemory`](super::ProcessMemory) asks of the machine, so that a test can
//! script the answers. The rules on what may be read when are all above this interface.

use std::fmt::Debug;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Tid, Time};
use sgxprof_core::memory::ReadError;

use super::maps::TooManyMappings;
use super::read_problem::NoMirror;
use super::spans::Spans;

// The product has only the implementation for Linux. It names that type, so that a reader's calls
// are inlined. Only a build for tests chooses at run time.
cfg_select! {
    any(test, feature = "testing") => {
        pub type AnyAccess = dyn ProcessAccess;
        pub type AnyMirrorMemory = dyn MirrorMemory;
    }
    _ => {
        pub type AnyAccess = super::linux::LinuxAccess;
        pub type AnyMirrorMemory = super::linux::LinuxMirrorMemory;
    }
}

/// One process, and the machine that it runs on.
pub trait ProcessAccess: Debug + Send + Sync {
    // Readers call these, so they take no lock and allocate nothing.

    /// Whether the process has ended, or has called `exec`.
    fn is_gone(&self) -> bool;
    /// Reads an enclave in the process itself, which is safe only on a machine that has never paged.
    fn read_directly(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError>;
    /// Reads ordinary memory. It fails for an enclave, a device, and the gap below the stack.
    fn read_ordinary(&self, thread: Tid, at: Addr, into: &mut [u8]) -> Result<(), ReadError>;
    fn has_sgx_driver(&self) -> bool;
    /// Finds the span that holds this address now.
    fn find_span(&self, thread: Tid, at: Addr) -> Result<Option<Range<Addr>>, TooManyMappings>;

    /// Whether a page may have been evicted since the machine started. It makes no system call.
    fn has_paged_since_boot(&self) -> bool;
    /// Whether a page may have been evicted since sgxprof started. It makes no system call.
    fn has_paged_since_start(&self) -> bool;
    /// Brings those two answers up to date, if ksgxd has run.
    fn check_for_paging(&self);
    /// Whether ksgxd has slept for long enough to take the paging as over.
    fn is_paging_over(&self) -> bool;
    /// Whether the kernel preempts now. It is false until `find_out_preemption` has returned.
    fn is_known_to_preempt(&self) -> bool;

    // Only ordinary threads call the rest.

    fn now(&self) -> Time;
    /// Like `check_for_paging`, but it also notices that ksgxd is waiting for a CPU.
    fn check_for_imminent_paging(&self);
    /// Returns whether the kernel preempts. The first call can take some tenths of a second.
    fn find_out_preemption(&self) -> bool;
    /// The main thread, or another one if that has ended.
    fn live_thread(&self) -> Tid;
    fn spans(&self) -> Spans;
    /// The descriptors by which the process has the SGX device open. Each is one enclave.
    fn descriptors(&self) -> Vec<RawFd>;
    /// Copies those of these descriptors with which an enclave outlasts the process.
    fn borrow_descriptors(&self, _numbers: &[RawFd]) -> Vec<(RawFd, OwnedFd)> {
        Vec::new()
    }
    /// Returns at once, although the mirror takes a time that grows with the enclaves.
    fn start_mirror(&self) -> Result<Box<dyn MirrorProcess>, NoMirror>;
    /// Whether a mirror outside the target's memory cgroup still does no harm.
    fn may_mirror_in_own_cgroup(&self) -> bool;
    /// Records for the user's notice why an enclave of this process has gone unread.
    fn report_missing_mirror(&self, why: NoMirror);
}

/// A mirror that has been started. It ends when this is dropped.
pub trait MirrorProcess: Debug + Send {
    /// Whether its answer has arrived. It waits for that until the mirror is `patience` old.
    fn has_answered(&self, patience: Duration) -> bool;
    fn take_answer(&mut self) -> Result<MappedMirror, NoMirror>;
    /// The target's descriptors of the SGX device at the time when the mirror started.
    fn descriptors(&self) -> &[RawFd];
    /// Whether each of its descriptors is still the same open file as the target's.
    fn has_targets_enclaves(&self) -> bool;
    fn is_in_targets_cgroup(&self) -> bool;
}

/// The answer of a mirror that has mapped the enclaves.
#[derive(Debug)]
pub struct MappedMirror {
    pub memory: Arc<AnyMirrorMemory>,
    /// Whether it has had to stay in our own memory cgroup, while the target is in another.
    pub is_in_own_cgroup: bool,
}

/// What readers can read in a mirror.
pub trait MirrorMemory: Debug + Send + Sync {
    /// The spans that it has mapped. No other address may be read.
    fn spans(&self) -> &Spans;
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError>;
    /// Whether the mirror has ended.
    fn is_gone(&self) -> bool;
}
