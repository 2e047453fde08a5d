//! Reads that bring no page back into the EPC.

use std::cell::Cell;
use std::sync::Arc;

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::memory::{Memory, ReadError};

use super::access::*;
use super::{EnclaveReadError, ProcessMemory};

/// Tells whether a page of an enclave is certainly in the EPC.
pub type Residence = Arc<dyn Fn(Addr) -> bool + Send + Sync>;

pub(super) fn is_resident(residence: &Residence, at: Addr, len: usize) -> bool {
    let pages = at.page_start().0..at.0.saturating_add(len as u64);
    pages.step_by(PAGE as usize).all(|page| residence(Addr(page)))
}

/// Why a read has failed although the address may be a good one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The page is not known to be in the EPC.
    Evicted,
    /// The machine pages, and there is no safe way to read.
    Unsafe,
    Gone,
}

/// A process's memory without the evicted pages of its enclaves. It remembers what has kept it from
/// reading.
pub struct ResidentMemory<'a> {
    process: &'a ProcessMemory,
    /// With this, it is an ended enclave's memory alone.
    ended: Option<&'a AnyMirrorMemory>,
    residence: &'a Residence,
    obstacle: Cell<Option<Obstacle>>,
}

impl<'a> ResidentMemory<'a> {
    pub fn new(process: &'a ProcessMemory, residence: &'a Residence) -> Self {
        Self { process, ended: None, residence, obstacle: Cell::new(None) }
    }

    pub(super) fn of_ended(self, mirror: &'a AnyMirrorMemory) -> Self {
        Self { ended: Some(mirror), ..self }
    }

    /// The first obstacle since the previous call.
    pub fn take_obstacle(&self) -> Option<Obstacle> {
        self.obstacle.take()
    }

    fn read_ended(
        &self,
        mirror: &AnyMirrorMemory,
        at: Addr,
        into: &mut [u8],
    ) -> Result<(), EnclaveReadError> {
        if !mirror.spans().cover(&(at..at.plus(into.len() as u64))) {
            return Err(EnclaveReadError::Failed(ReadError::Unreadable));
        }
        self.process.access.check_for_imminent_paging();
        if self.process.enclave_reads_could_hang() {
            return Err(EnclaveReadError::Skipped);
        }
        self.process.require_resident(Some(self.residence), at, into.len())?;
        mirror.read(at, into).map_err(EnclaveReadError::Failed)
    }
}

impl Memory for ResidentMemory<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let result = match self.ended {
            Some(mirror) => self.read_ended(mirror, at, into),
            None => self.process.read_sparing(Some(self.residence), at, into),
        };
        let obstacle = match result {
            Err(EnclaveReadError::Evicted) => Some(Obstacle::Evicted),
            Err(EnclaveReadError::Skipped) => Some(Obstacle::Unsafe),
            Err(EnclaveReadError::Failed(ReadError::Gone)) => Some(Obstacle::Gone),
            _ => None,
        };
        self.obstacle.set(self.obstacle.get().or(obstacle));
        Ok(result?)
    }
}
