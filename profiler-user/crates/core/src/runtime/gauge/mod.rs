//! Reads how much of its heap, its stacks and its threads an enclave has used.
//!
//! Each runtime leaves marks that never go back: a counter of the heap's peak, stacks that are
//! filled with one value until they are used, and slots for threads that show their first use. So
//! one read tells of the enclave's whole past, however late it comes.

mod stack;

use std::ops::Range;
use std::path::Path;

pub use self::stack::{Stack, StackSearch};
use crate::addr::Addr;
use crate::memory::Memory;
use crate::usage::{EnclaveUsage, Figure, Resource};

pub(super) const PRODUCTION: &str = "the CPU lets nobody read a production enclave";
pub(super) const SIMULATED: &str = "a simulation has no EPC";
pub(super) const NO_FILE: &str = "the enclave's signed file is not found, or has been replaced";

/// One enclave, as its runtime describes it.
pub struct GaugedEnclave {
    /// What is configured. A peak that cannot be read has its reason already.
    pub usage: EnclaveUsage,
    /// The addresses that the gauge reads within the enclave. It is absent if there is nothing to
    /// read after the enclave's end.
    pub range: Option<Range<Addr>>,
    /// Whether the process can end it, and load another in its place.
    pub is_replaceable: bool,
    pub gauge: Box<dyn Gauge>,
}

/// A method returns `None` if it cannot tell. It may take a page that it cannot read for one that
/// was never added, so the caller must know whether a read has been refused.
pub trait Gauge: Send {
    /// The heap's peak, in the terms of its setting.
    fn heap(&self, memory: &dyn Memory) -> Option<u64>;

    /// The stacks that have been used, and whose size the setting decides.
    fn stacks(&self, memory: &dyn Memory) -> Option<Vec<Stack>>;

    /// The slots for threads that have been used.
    fn threads(&self, memory: &dyn Memory) -> Option<Figure>;

    /// How many slots the host knows to be needed now. It reads no enclave.
    fn threads_now(&self, _memory: &dyn Memory) -> Option<u64> {
        None
    }
}

/// A resource whose peak is still to be read.
pub(super) fn resource(setting: &str, configured: Figure) -> Resource {
    Resource { peak: Figure::default(), configured, setting: Some(setting.into()) }
}

pub(super) fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().into_owned())
}
