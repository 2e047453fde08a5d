//! Notices that an enclave has loaded other code over an image.
//!
//! A library OS does that on `dlopen` within one mapping, so the kernel has nothing to report.
//! Samples are recorded after they were taken, so one look at memory vouches for all before it.

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::{InMemory, MappedImage};
use sgxprof_core::mapping::Backing;
use sgxprof_core::memory::Memory;
use sgxprof_core::sampler::Generation;
use sgxprof_os::clock;

use crate::enclave_memory::ProcessMemory;
use crate::processes::{Process, Ready, Region};

/// A word of memory that tells one image from another.
#[derive(Clone, Copy, Debug)]
pub struct Witness {
    at: Addr,
    word: u64,
    checked: Time,
}

impl Witness {
    /// `None` where the kernel reports every change.
    pub fn of(
        image: Option<&MappedImage>,
        backing: &Backing,
        memory: Option<&ProcessMemory>,
    ) -> Option<Self> {
        let placed = image.filter(|_| backing.is_enclave())?;
        let at = placed.bias().apply(placed.image.headers.telling_word()?);
        Some(Self { at, word: memory?.word(at).ok()?, checked: clock::now() })
    }
}

/// Whether the code at `pc` is known to have been what the process's map says, at `time`. If it
/// has been replaced, the map forgets it.
#[inline]
pub fn is_still_loaded(
    process: &mut Process,
    pc: Addr,
    time: Time,
    generation: &mut Generation,
) -> bool {
    let Some(region) = process.space.at_mut(pc) else { return true };
    if let (Some(Ready { image: Some(placed), witness: Some(witness), .. }), Some(memory)) =
        (&mut region.ready, &process.memory)
        && witness.checked < time
    {
        witness.checked = clock::now();
        if is_replaced(placed, witness, pc, memory) {
            *region = Region { ready: None, not_before: clock::now(), ..region.clone() };
            generation.advance();
        }
    }
    region.not_before <= time
}

/// Memory that is unreadable or zero has been given up, and so holds no other code.
#[cold]
fn is_replaced(placed: &MappedImage, witness: &Witness, pc: Addr, memory: &ProcessMemory) -> bool {
    let differs = |at, expected| memory.word(at).is_ok_and(|word| word != 0 && word != expected);
    let (at, mut in_file) = (Addr(pc.0 & !7), [0; 8]);
    let code_differs = placed.image.read(placed.bias().remove(at), &mut in_file).is_some()
        && differs(at, u64::from_le_bytes(in_file));
    // A breakpoint changes code too. Only a smaller image's header on top of this one is proof.
    let header = || placed.image.headers.header_address().map(|it| placed.bias().apply(it));
    let is_covered =
        || InMemory::find(pc, header()?.plus(1), memory).filter(|(it, _)| it.bias != placed.bias());
    differs(witness.at, witness.word) || (code_differs && is_covered().is_some())
}
