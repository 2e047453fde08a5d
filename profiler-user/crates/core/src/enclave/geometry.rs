//! Finds an enclave's base and SSA frame size, which only its unreadable SECS states.
//!
//! An enclave's size is a power of two and its base is aligned to it, so the base is the TCS
//! address rounded down to some power of two. A frame is some number of pages. The right pair is
//! the one whose frame holds the host's rsp and rbp as the exit showed them.

use std::time::Duration;

use super::{Aex, ExitedThread, GprSgx, MAX_NESTED_EXITS, StateError, Tcs};
use crate::addr::{Addr, EnclaveOffset, PAGE};
use crate::hash::slot_of;
use crate::ids::{Pid, Time};
use crate::memory::Memory;

/// The largest frame that is tried. With AMX, a frame needs 3 pages.
const MAX_FRAME_PAGES: u64 = 32;

/// User space has at most this many address bits.
const ADDRESS_BITS: u32 = 56;

const REMEMBERED_THREADS: usize = 1024;

/// The pause after a search that found nothing, which bounds the cost of a wild TCS.
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

/// How many processes can have such a pause at once.
const PAUSED_PROCESSES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub base: Addr,
    pub frame_size: u64,
}

impl Geometry {
    fn locate(self, offset: EnclaveOffset) -> Addr {
        self.base.plus(offset.0)
    }

    pub(super) fn register_area(self, ssa: Addr, index: u32) -> GprSgx {
        GprSgx(ssa.plus((u64::from(index) + 1) * self.frame_size).minus(GprSgx::LEN))
    }

    /// Whether an enclave at this base can reach `at`: it is no larger than the base's alignment.
    fn can_hold(self, at: Addr) -> bool {
        let largest = 1 << self.base.0.trailing_zeros().min(ADDRESS_BITS);
        at.above(self.base).is_some_and(|offset| offset < largest)
    }

    /// The thread's state, if the latest frame under this geometry is the one of `aex`.
    fn try_on(self, aex: Aex, tcs: &Tcs, exits: u32, memory: &impl Memory) -> Option<ExitedThread> {
        let ssa = self.locate(tcs.ssa);
        let (rip, host) = self.register_area(ssa, exits - 1).rip_and_host(memory).ok()?;
        (host == [aex.host_sp, aex.host_bp] && self.can_hold(rip)).then(|| ExitedThread {
            geometry: self,
            entry: self.locate(tcs.entry),
            exits,
            ssa,
            latest_rip: rip,
        })
    }
}

#[derive(Clone, Copy)]
struct KnownThread {
    pid: Pid,
    at: Addr,
    tcs: Tcs,
    geometry: Geometry,
}

/// Remembers each thread's geometry, in a table of fixed size. What it remembers is checked
/// against every exit, so an enclave may be replaced by another at the same address.
pub struct SsaLocator {
    known: Box<[Option<KnownThread>]>,
    failed: [Option<(Pid, Time)>; PAUSED_PROCESSES],
}

impl Default for SsaLocator {
    fn default() -> Self {
        Self { known: vec![None; REMEMBERED_THREADS].into(), failed: [None; _] }
    }
}

impl SsaLocator {
    /// Whether this TCS has been read before, and so was that of a debug enclave.
    pub(crate) fn knows(&self, pid: Pid, tcs: Addr) -> bool {
        self.known[Self::slot(pid, tcs)].is_some_and(|known| (known.pid, known.at) == (pid, tcs))
    }

    fn slot(pid: Pid, tcs: Addr) -> usize {
        slot_of::<REMEMBERED_THREADS>(tcs.0 ^ u64::from(pid.0))
    }

    pub(crate) fn locate(
        &mut self,
        pid: Pid,
        aex: Aex,
        now: Time,
        memory: &impl Memory,
    ) -> Result<ExitedThread, StateError> {
        let exits = Tcs::frames_in_use(aex.tcs, memory)?;
        if exits > MAX_NESTED_EXITS {
            return Err(StateError::NotFound);
        }
        let slot = &mut self.known[Self::slot(pid, aex.tcs)];
        if let Some(known) = slot.filter(|known| (known.pid, known.at) == (pid, aex.tcs))
            && let Some(exited) = known.geometry.try_on(aex, &known.tcs, exits, memory)
        {
            return Ok(exited);
        }

        if self.failed.iter().flatten().any(|(of, at)| *of == pid && now.since(*at) < SEARCH_PAUSE)
        {
            return Err(StateError::NotFound);
        }
        let tcs = Tcs::read(aex.tcs, memory)?;
        let Some(exited) = search(aex, &tcs, exits, memory) else {
            let oldest = self.failed.iter_mut().min_by_key(|failure| failure.map(|(_, at)| at));
            *oldest.expect("it has places") = Some((pid, now));
            return Err(StateError::NotFound);
        };
        *slot = Some(KnownThread { pid, at: aex.tcs, tcs, geometry: exited.geometry });
        Ok(exited)
    }
}

/// A host thread leaves the same rsp and rbp in every SSA frame that it has entered with, so
/// several pairs can match: a later frame of this TCS, or a frame of a neighbouring enclave. Both
/// take a larger frame or a lower base than the truth, hence the order of the search.
fn search(aex: Aex, tcs: &Tcs, exits: u32, memory: &impl Memory) -> Option<ExitedThread> {
    let largest_offset = tcs.ssa.max(tcs.entry).0.max(PAGE);
    let mut first = None;
    let mut previous = None;
    for bits in largest_offset.ilog2() + 1..=ADDRESS_BITS {
        let base = Addr(aex.tcs.0 >> bits << bits);
        if previous.replace(base) == Some(base) {
            continue;
        }
        let found = (1..=MAX_FRAME_PAGES)
            .filter_map(|pages| {
                Geometry { base, frame_size: pages * PAGE }.try_on(aex, tcs, exits, memory)
            })
            .find(|exited| earlier_frames_are_real(exited, memory));
        if found.is_some_and(|exited| has_own_gs_base(&exited, tcs, memory)) {
            return found;
        }
        first = first.or(found);
    }
    first
}

/// With nested exits, too small a frame size can put the latest frame on an earlier one. It then
/// puts the earlier frames inside an XSAVE image.
fn earlier_frames_are_real(exited: &ExitedThread, memory: &impl Memory) -> bool {
    (0..exited.exits - 1).all(|index| {
        let saved = exited.geometry.register_area(exited.ssa, index).rip_and_host(memory);
        saved.is_ok_and(|(rip, [ursp, _])| ursp != 0 && rip.0 != 0 && exited.geometry.can_hold(rip))
    })
}

/// EENTER sets GS to base + OGSBASE, and an AEX saves it. That settles the base, unless the
/// enclave has moved GS.
fn has_own_gs_base(exited: &ExitedThread, tcs: &Tcs, memory: &impl Memory) -> bool {
    let area = exited.geometry.register_area(exited.ssa, exited.exits - 1);
    memory.word(area.0.plus(GprSgx::GS_BASE)) == Ok(exited.geometry.locate(tcs.gs_base).0)
}
