//! The state that an asynchronous exit (AEX) left in an enclave, found by the architecture alone.
//! Layouts are those of the Intel SDM, vol. 3D, "Enclave Access Control and Data Structures".

mod geometry;
#[cfg(test)]
pub mod tests;

pub use geometry::{Geometry, SsaLocator};

use crate::addr::{Addr, EnclaveOffset, PAGE};
use crate::memory::{Memory, ReadError};
use crate::unwind::{FrameState, Pc};

/// The deepest nesting of exits that is followed. Runtimes use two frames.
pub(crate) const MAX_NESTED_EXITS: u32 = 8;

/// What the kernel sees of an AEX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aex {
    pub tcs: Addr,
    /// The host's rsp and rbp, which the CPU took from the SSA's URSP and URBP.
    pub host_sp: u64,
    pub host_bp: u64,
}

/// Why the state that an exit saved cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateError {
    /// EDBGRD refuses the TCS: this is a production enclave.
    Production,
    /// The process has ended.
    Gone,
    /// CSSA is 0, so the thread has resumed or left.
    Resumed,
    /// No SSA frame holds this exit.
    NotFound,
    /// Too many words have been read from this enclave recently.
    ReadLimit,
    /// The EPC is short, and there is no mirror to read the enclave through.
    Paging,
}

impl From<ReadError> for StateError {
    fn from(error: ReadError) -> Self {
        if error == ReadError::Gone { Self::Gone } else { Self::NotFound }
    }
}

/// The fields of a TCS that never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tcs {
    pub ssa: EnclaveOffset,
    pub entry: EnclaveOffset,
    pub fs_base: EnclaveOffset,
    pub gs_base: EnclaveOffset,
}

impl Tcs {
    const OSSA: u64 = 16;
    const CSSA: u64 = 24;

    pub fn read(at: Addr, memory: &impl Memory) -> Result<Self, ReadError> {
        Ok(Self::with_cssa(at, memory)?.0)
    }

    /// Reads a TCS whose CSSA is 0. Between an AEX and its ERESUME, a thread that has saved its
    /// state for an OCALL has yet to leave for it, or has come back.
    pub(crate) fn read_uninterrupted(at: Addr, memory: &impl Memory) -> Option<Self> {
        let (tcs, cssa) = Self::with_cssa(at, memory).ok()?;
        (cssa == 0).then_some(tcs)
    }

    /// EDBGRD faults past the first 72 bytes of a TCS; this reads up to byte 64.
    pub(crate) fn with_cssa(at: Addr, memory: &impl Memory) -> Result<(Self, u32), ReadError> {
        let [ssa, cssa, entry, _aep, fs_base, gs_base] =
            memory.words(at.plus(Self::OSSA))?.map(EnclaveOffset);
        Ok((Self { ssa, entry, fs_base, gs_base }, cssa.0 as u32))
    }

    /// The addresses for the TCS at `at`, in a runtime that puts each SSA right after its TCS. That
    /// gives the base, even where a simulator has moved all offsets alike.
    pub(crate) fn located_by_ssa(&self, at: Addr) -> TcsAddresses {
        let base = at.plus(PAGE).minus(self.ssa.0);
        let [entry, fs_base, gs_base] =
            [self.entry, self.fs_base, self.gs_base].map(|offset| base.plus(offset.0));
        TcsAddresses { entry, fs_base, gs_base }
    }

    /// Reads CSSA, which is the number of SSA frames in use. An AEX fills frame CSSA and then
    /// counts it.
    fn frames_in_use(at: Addr, memory: &impl Memory) -> Result<u32, StateError> {
        let word = memory.word(at.plus(Self::CSSA)).map_err(|error| match error {
            ReadError::Gone => StateError::Gone,
            _ => StateError::Production,
        })?;
        match (word as u32, (word >> 32) as u32) {
            (0, _) => Err(StateError::Resumed),
            (cssa, nssa) if cssa > nssa => Err(StateError::NotFound),
            (cssa, _) => Ok(cssa),
        }
    }
}

/// The places in a process that a TCS names.
pub(crate) struct TcsAddresses {
    pub entry: Addr,
    pub fs_base: Addr,
    /// Every runtime keeps its record of the thread here.
    pub gs_base: Addr,
}

/// Whether a page of a debug enclave is a TCS: the one kind of which EDBGRD reads only the start.
pub fn is_tcs(page: Addr, memory: &impl Memory) -> bool {
    memory.word(page.plus(PAGE - 8)).is_err() && memory.word(page.plus(Tcs::OSSA)).is_ok()
}

/// The register area at the end of an SSA frame, by its address.
#[derive(Clone, Copy, Debug)]
struct GprSgx(Addr);

impl GprSgx {
    const LEN: u64 = 184;
    const RIP: u64 = 136;
    const FS_BASE: u64 = 168;
    const GS_BASE: u64 = 176;

    /// Reads rip, URSP and URBP, which lie side by side.
    fn rip_and_host(self, memory: &impl Memory) -> Result<(Addr, [u64; 2]), ReadError> {
        let [rip, ursp, urbp] = memory.words(self.0.plus(Self::RIP))?;
        Ok((Addr(rip), [ursp, urbp]))
    }

    /// The saved registers, of which none is read until a rule needs it.
    fn frame(self, rip: Addr) -> FrameState {
        FrameState::saved_as_in_ssa(Pc::Interrupted(rip), self.0)
    }
}

/// An enclave thread that is out of its enclave after one AEX, or after several nested ones.
#[derive(Clone, Copy, Debug)]
pub struct ExitedThread {
    pub geometry: Geometry,
    /// Where EENTER starts this thread.
    pub entry: Addr,
    /// The number of nested exits, which the TCS calls CSSA.
    pub exits: u32,
    ssa: Addr,
    latest_rip: Addr,
}

impl ExitedThread {
    /// Reads the FS base of the code that was first interrupted. An exception handler starts with
    /// the FS base that the TCS states.
    pub fn fs_base(&self, memory: &impl Memory) -> Result<Addr, ReadError> {
        memory.word(self.geometry.register_area(self.ssa, 0).0.plus(GprSgx::FS_BASE)).map(Addr)
    }

    /// The interrupted contexts, latest first. Each but the last is in an exception handler.
    pub fn contexts(
        &self,
        memory: &impl Memory,
    ) -> impl Iterator<Item = Result<FrameState, ReadError>> {
        (0..self.exits).rev().map(|index| {
            let area = self.geometry.register_area(self.ssa, index);
            let is_latest = index + 1 == self.exits;
            Ok(area.frame(if is_latest { self.latest_rip } else { area.rip_and_host(memory)?.0 }))
        })
    }
}
