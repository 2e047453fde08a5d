//! Notices that an enclave has loaded other code over an image.
//!
//! A library OS does that on `dlopen` within one mapping, so the kernel has nothing to report.
//! Samples are built after they were taken, so one look at memory covers all that came before it.

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::{ImageInMemory, MappedImage};
use sgxprof_core::memory::Memory;

use super::process::ProcessCode;
use super::regions::Region;
use crate::enclave_memory::ProcessMemory;

/// A word of memory that tells one image from another.
#[derive(Clone, Copy, Debug)]
pub(super) struct ImageFingerprint {
    at: Addr,
    word: u64,
    checked: Time,
}

impl ImageFingerprint {
    pub fn of(mapped: &MappedImage, memory: &ProcessMemory, now: Time) -> Option<Self> {
        let at = mapped.bias().apply(mapped.image.headers.distinctive_word()?);
        Some(Self { at, word: memory.word(at).ok()?, checked: now })
    }
}

impl ProcessCode {
    /// Makes sure that the region at `pc` held at `time` what we think, and returns it. If its
    /// image has been replaced, it is unresolved again, and its `not_before` is now.
    #[inline]
    pub fn revalidate(&mut self, pc: Addr, time: Time) -> Option<&Region> {
        let (_, region) = self.regions.get_mut(pc)?;
        if let (Some(fingerprint), Some(code), Some(memory)) =
            (&mut region.fingerprint, &region.code, &self.memory)
            && fingerprint.checked < time
            && let Some(image) = &code.image
        {
            fingerprint.checked = self.machine.now();
            if is_replaced(image, fingerprint, pc, memory) {
                *region = Region::unresolved(region.backing.clone(), self.machine.now());
                self.generation.advance();
            }
        }
        Some(region)
    }
}

/// Memory that is unreadable or zero has been given up, and so holds no other code.
#[cold]
fn is_replaced(
    mapped: &MappedImage,
    fingerprint: &ImageFingerprint,
    pc: Addr,
    memory: &ProcessMemory,
) -> bool {
    let differs = |at, expected| memory.word(at).is_ok_and(|word| word != 0 && word != expected);
    let (at, mut in_file) = (Addr(pc.0 & !7), [0; 8]);
    let code_differs = mapped.image.read(mapped.bias().remove(at), &mut in_file).is_some()
        && differs(at, u64::from_le_bytes(in_file));
    // A breakpoint changes code too. Only a smaller image's header on top of this one is proof.
    let header = || mapped.image.headers.header_address().map(|at| mapped.bias().apply(at));
    let is_covered = || {
        ImageInMemory::find(pc, header()?.plus(1), memory)
            .filter(|(found, _)| found.bias != mapped.bias())
    };
    differs(fingerprint.at, fingerprint.word) || (code_differs && is_covered().is_some())
}
