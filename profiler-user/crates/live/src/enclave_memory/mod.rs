//! A process's memory, read only in ways that cannot harm it.
//!
//! | An address in | Is read |
//! |---|---|
//! | an enclave, on a machine that has never evicted a page | through the process's `/proc/pid/mem` |
//! | an enclave, on any other machine | through that of a [`Mirror`], or not at all |
//! | the gap below the main thread's stack | not at all |
//! | anything else | by a call that the kernel refuses for devices and enclaves |
//!
//! So an enclave's memory that we have not heard of yet goes unread.

mod access;
mod held;
mod linux;
mod maintenance;
mod maps;
mod mirror;
mod pressure;
pub mod read_problem;
mod resident;
mod sample;
#[cfg(any(test, feature = "testing"))]
pub mod scripted;
mod spans;
mod stack_gap;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Pid;
use sgxprof_core::memory::{Memory, ReadError};

use self::access::*;
pub use self::held::HeldEnclave;
use self::linux::LinuxAccess;
use self::maintenance::{Maintenance, MaintenanceSchedule};
pub use self::mirror::Mirror;
pub(crate) use self::pressure::has_paged_since_start;
pub use self::resident::{Obstacle, Residence, ResidentMemory};
pub use self::sample::SampleMemory;
use self::spans::Spans;
use crate::snapshot::Snapshot;
use crate::tuning::USUAL_MIRROR_START;

/// Where the enclaves are, and the mirror that they can be read through.
#[derive(Debug, Default)]
struct EnclaveLayout {
    spans: Spans,
    mirror: Option<Arc<AnyMirrorMemory>>,
}

#[derive(derive_more::Debug)]
pub struct ProcessMemory {
    pid: Pid,
    access: Box<AnyAccess>,
    layout: Snapshot<EnclaveLayout>,
    /// Whether an enclave is known to lie outside the spans.
    has_new_span: AtomicBool,
    /// Whether a read outside the spans has failed since the last review.
    has_failed_read: AtomicBool,
    skipped_reads: AtomicU64,
    maintenance: Mutex<Maintenance>,
    schedule: MaintenanceSchedule,
    #[debug(skip)]
    residence: OnceLock<Residence>,
}

enum EnclaveReadError {
    Failed(ReadError),
    /// There is no safe way to read the address now.
    Skipped,
    /// The read could page something in, and the caller does not want that.
    Evicted,
}

impl From<EnclaveReadError> for ReadError {
    fn from(error: EnclaveReadError) -> Self {
        match error {
            EnclaveReadError::Failed(error) => error,
            EnclaveReadError::Skipped | EnclaveReadError::Evicted => Self::Unreadable,
        }
    }
}

impl ProcessMemory {
    pub fn open(pid: Pid) -> io::Result<Self> {
        Ok(Self::new(pid, Box::new(LinuxAccess::open(pid)?)))
    }

    fn new(pid: Pid, access: Box<AnyAccess>) -> Self {
        let memory = Self {
            pid,
            access,
            layout: Snapshot::default(),
            has_new_span: AtomicBool::new(false),
            has_failed_read: AtomicBool::new(false),
            skipped_reads: AtomicU64::new(0),
            maintenance: Mutex::default(),
            schedule: MaintenanceSchedule::default(),
            residence: OnceLock::new(),
        };
        memory.update_schedule(&memory.maintenance.lock());
        memory
    }

    /// Whether no enclave may be read now, because the machine could hang. The first call on a
    /// machine that has paged can take some tenths of a second.
    #[inline]
    pub fn enclave_reads_could_hang(&self) -> bool {
        self.access.has_paged_since_boot()
            && !self.access.find_out_preemption()
            && self.read_could_spin()
    }

    /// Whether, on a machine that has paged, a read could now keep its CPU from ksgxd for good.
    #[inline]
    fn read_could_spin(&self) -> bool {
        !self.access.is_known_to_preempt() && !self.access.is_paging_over()
    }

    /// Whether the machine has paged since sgxprof started. It makes no system call.
    #[inline]
    pub fn has_paged_since_start(&self) -> bool {
        self.access.has_paged_since_start()
    }

    /// How many reads were skipped because they were not safe. They say nothing of the enclave.
    pub fn skipped_reads(&self) -> u64 {
        self.skipped_reads.load(Relaxed)
    }

    /// Whether the process has ended, or has left the program whose memory this is.
    pub fn is_gone(&self) -> bool {
        self.access.is_gone()
    }

    /// From now on, ordinary threads skip every read that could page something in.
    pub fn spare_evicted_pages(&self, residence: Residence) {
        let _ = self.residence.set(residence);
    }

    fn require_resident(
        &self,
        residence: Option<&Residence>,
        at: Addr,
        len: usize,
    ) -> Result<(), EnclaveReadError> {
        let may_be_evicted = self.access.has_paged_since_boot()
            && residence.is_some_and(|residence| !resident::is_resident(residence, at, len));
        if may_be_evicted { Err(EnclaveReadError::Evicted) } else { Ok(()) }
    }

    /// Reads at an address that `span` holds.
    #[inline]
    fn read_enclave(
        &self,
        layout: &EnclaveLayout,
        span: &Range<Addr>,
        at: Addr,
        into: &mut [u8],
    ) -> Result<(), EnclaveReadError> {
        use EnclaveReadError::{Failed, Skipped};
        let range = at..at.plus(into.len() as u64);
        if range.end > span.end {
            return Err(Failed(ReadError::Unreadable));
        }
        if !self.access.has_paged_since_boot() {
            return self.access.read_directly(at, into).map_err(Failed);
        }
        let mirror = layout.mirror.as_ref().filter(|mirror| mirror.spans().cover(&range));
        match mirror.filter(|_| !self.read_could_spin()).map(|mirror| mirror.read(at, into)) {
            Some(result @ (Ok(()) | Err(ReadError::Unreadable))) => result.map_err(Failed),
            _ if self.is_gone() => Err(Failed(ReadError::Gone)),
            _ => {
                self.skipped_reads.fetch_add(1, Relaxed);
                Err(Skipped)
            }
        }
    }

    fn read_outside_enclaves(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let result = match self.access.read_ordinary(self.pid.main_thread(), at, into) {
            // A process whose main thread has ended answers only to the id of another thread.
            Err(ReadError::Gone) => self.access.read_ordinary(self.access.live_thread(), at, into),
            result => result,
        };
        // Its id may mean another program by now.
        if self.is_gone() { Err(ReadError::Gone) } else { result }
    }

    /// This is for ordinary threads: it can review the spans, and wait a little for a mirror.
    fn read_sparing(
        &self,
        residence: Option<&Residence>,
        at: Addr,
        into: &mut [u8],
    ) -> Result<(), EnclaveReadError> {
        let review = || self.review_if_due(&mut self.maintenance.lock(), Duration::ZERO);
        if self.has_new_span.load(Relaxed) {
            review();
        }
        if self.layout.load().spans.at(at).is_none() {
            let result = self.read_outside_enclaves(at, into);
            let may_be_new = result == Err(ReadError::Unreadable) && self.access.has_sgx_driver();
            if !(may_be_new && review()) {
                return result.map_err(EnclaveReadError::Failed);
            }
        }
        self.access.check_for_imminent_paging();
        if self.access.has_paged_since_boot() {
            self.advance_mirror(&mut self.maintenance.lock(), USUAL_MIRROR_START);
        }
        let layout = self.layout.load();
        let span = layout.spans.at(at).ok_or(EnclaveReadError::Failed(ReadError::Unreadable))?;
        self.require_resident(residence, at, into.len())?;
        let result = self.read_enclave(&layout, span, at, into);
        if matches!(result, Err(EnclaveReadError::Skipped)) {
            self.advance_mirror(&mut self.maintenance.lock(), Duration::ZERO);
        }
        result
    }
}

impl Memory for ProcessMemory {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let result = self.read_sparing(self.residence.get(), at, into);
        if matches!(result, Err(EnclaveReadError::Evicted)) {
            self.skipped_reads.fetch_add(1, Relaxed);
        }
        Ok(result?)
    }
}
