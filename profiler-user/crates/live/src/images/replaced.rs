//! Notices that an enclave has loaded other code over an image, or over generated code.
//!
//! A library OS does that on `dlopen` within one mapping, so the kernel has nothing to report.
//! Samples are built after they were taken, so one look at memory covers all that came before it.

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::{ImageInMemory, MappedImage};
use sgxprof_core::memory::Memory;

use super::process::ProcessCode;
use super::regions::Region;
use super::search::Wanted;
use crate::enclave_memory::ProcessMemory;

/// How a change to a region's code would be noticed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Watch {
    /// The kernel reports it, or nothing can be compared.
    Nothing,
    Image(ImageFingerprint),
    /// Each page is looked at by itself. No image begins below `floor`.
    Generated {
        floor: Addr,
    },
}

/// A word of memory that tells one image from another.
#[derive(Clone, Copy, Debug)]
pub(super) struct ImageFingerprint {
    at: Addr,
    word: u64,
    checked: Time,
}

impl Watch {
    pub fn word(at: Option<Addr>, memory: &ProcessMemory, checked: Time) -> Self {
        let word = |at| Some(ImageFingerprint { at, word: memory.word(at).ok()?, checked });
        at.and_then(word).map_or(Self::Nothing, Self::Image)
    }
}

impl ProcessCode {
    /// Makes sure that the region at `pc` held at `time` what we think, and returns it. If its
    /// code has been replaced, it is unresolved again, and its `not_before` is now.
    #[inline]
    pub fn revalidate(&mut self, pc: Addr, time: Time) -> Option<&Region> {
        let (_, region) = self.regions.get_mut(pc)?;
        let (Some(code), Some(memory)) = (&region.code, self.memory.as_deref()) else {
            return Some(region);
        };
        let now = || self.machine.now();
        let is_replaced = match (&mut region.watch, &code.image) {
            (Watch::Image(fingerprint), Some(image)) if fingerprint.checked < time => {
                fingerprint.checked = now();
                is_replaced(image, fingerprint, region.is_displaced, pc, memory)
            }
            (&mut Watch::Generated { floor }, _)
                if !self.searches.holds_generated(pc.page_start(), time, now, memory) =>
            {
                // Without the budget for a search, nothing is known of the page.
                self.budget.begin(now()).is_none_or(|began| {
                    let wanted = Wanted { address: pc, floor, sampled: time };
                    let found = self.searches.find(wanted, now(), memory);
                    self.budget.end(began, now());
                    found.is_some()
                })
            }
            _ => false,
        };
        if is_replaced {
            let cleared = self.generation.advance();
            *region = Region { cleared, ..Region::unresolved(region.backing.clone(), now()) };
        }
        Some(region)
    }
}

/// Memory that is unreadable or zero has been given up, and so holds no other code.
#[cold]
fn is_replaced(
    mapped: &MappedImage,
    fingerprint: &ImageFingerprint,
    is_displaced: bool,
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
    differs(fingerprint.at, fingerprint.word)
        || (code_differs && (is_displaced || is_covered().is_some()))
}
