//! Keeps an enclave for a last read after its process has let go of it.
//!
//! The driver removes an enclave's pages when its last descriptor is closed. So we borrow one while
//! the enclave runs, and afterwards hand it to a mirror.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use sgxprof_core::addr::Addr;
use sgxprof_os::procfs;

use super::access::*;
use super::mirror::{self, Mirror};
use super::{ProcessMemory, Residence, ResidentMemory};
use crate::tuning::SLOW_MIRROR_START;

/// The most enclaves of one process that are held.
const MAX_HELD: usize = 64;

#[derive(Debug)]
pub struct HeldEnclave {
    device: OwnedFd,
    /// The process's own descriptor.
    number: RawFd,
}

impl ProcessMemory {
    /// Adds the enclaves that are not held yet, as far as we may borrow their descriptors.
    pub fn hold_enclaves(&self, held: &mut Vec<HeldEnclave>) {
        let is_held = |number: &RawFd| held.iter().any(|enclave| enclave.number == *number);
        let mut numbers = self.access.descriptors();
        numbers.retain(|number| !is_held(number));
        numbers.truncate(MAX_HELD - held.len());
        let new = self.access.borrow_descriptors(&numbers);
        let new = new.into_iter().map(|(number, device)| HeldEnclave { device, number });
        // The process's id may mean another program by now, or we may not be allowed to compare.
        held.extend(new.filter(|enclave| !enclave.has_ended(self)));
    }
}

impl HeldEnclave {
    /// Whether the process has closed its own descriptor, or has ended.
    pub fn has_ended(&self, process: &ProcessMemory) -> bool {
        let ours = (procfs::own_pid().main_thread(), self.device.as_raw_fd());
        process.is_gone()
            || !mirror::is_same_file((process.access.live_thread(), self.number), ours)
    }

    /// Shows `read` those of the ranges that are this enclave's, and then lets go of it.
    pub fn read_last(
        self,
        ranges: &[Range<Addr>],
        (process, residence): (&ProcessMemory, &Residence),
        read: impl FnOnce(&ResidentMemory),
    ) {
        if let Ok(mut mirror) = Mirror::of_ended(self.device, ranges)
            && mirror.has_answered(SLOW_MIRROR_START)
            && let Ok(mapped) = mirror.take_answer()
        {
            read(&ResidentMemory::new(process, residence).of_ended(mapped.memory.as_ref()));
        }
    }
}
