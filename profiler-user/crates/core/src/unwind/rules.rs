//! All that the unwinder knows of one image, and of where images lie in a process.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::addr::{Addr, Bias, ElfAddr, find_in_ranges};
use crate::address_map::AddressMap;
use crate::unwind::derived::{ImageCode, Pieces};
use crate::unwind::eh_frame::{CfiContext, EhFrame};
use crate::unwind::rule::Rule;
use crate::unwind::{Correction, CutReason};

/// A function that has a symbol but no `.eh_frame` entry.
#[derive(Clone, Debug)]
pub struct PlainFunction {
    pub range: Range<ElfAddr>,
    /// The first instruction at which rbp points at this function's frame, if it makes one.
    pub framed_from: Option<ElfAddr>,
}

/// Tells one image's rules from every other's, past or future.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RulesId(pub u64);

/// An image's unwind rules. They are held in our own memory, so a reader never waits for a disk.
#[derive(Debug)]
pub struct Rules {
    pub id: RulesId,
    pub eh_frame: EhFrame,
    plain: Box<[PlainFunction]>,
    /// The rules that code gives where the image states none, once a walk has needed them.
    pub(super) pieces: Pieces,
    /// The ELF entry point.
    pub entry: ElfAddr,
    pub is_vdso: bool,
    corrections: AddressMap<ElfAddr, Correction>,
}

impl Rules {
    /// `plain` must be sorted.
    pub fn new(eh_frame: EhFrame, plain: Vec<PlainFunction>, entry: ElfAddr) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = RulesId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Self {
            id,
            eh_frame,
            pieces: Pieces::new(&plain),
            plain: plain.into(),
            entry,
            is_vdso: false,
            corrections: AddressMap::default(),
        }
    }

    /// Where corrections overlap, the first one holds.
    pub(crate) fn correct(&mut self, corrections: Vec<(Range<ElfAddr>, Correction)>) {
        self.corrections = corrections.into_iter().rev().collect();
    }

    pub fn heap_bytes(&self) -> usize {
        let corrections =
            self.corrections.iter().count() * size_of::<(Range<ElfAddr>, Correction)>();
        self.eh_frame.heap_bytes()
            + size_of_val(&*self.plain)
            + self.pieces.heap_bytes()
            + corrections
    }

    /// Returns `None` if nothing covers `at`.
    pub(super) fn rule_at(
        &self,
        at: ElfAddr,
        cfi: &mut CfiContext,
    ) -> Option<Result<Rule, CutReason>> {
        let stated = self.eh_frame.rule_at(at, cfi);
        self.corrections.get(at).map(|(_, correction)| correction.apply(stated)).or(stated)
    }

    pub(crate) fn plain_function_at(&self, at: ElfAddr) -> Option<&PlainFunction> {
        find_in_ranges(&self.plain, at, |function| function.range.clone())
    }

    pub fn function_at(&self, at: ElfAddr) -> Option<Range<ElfAddr>> {
        let plain = || self.plain_function_at(at).map(|function| function.range.clone());
        self.eh_frame.function_at(at).or_else(plain)
    }
}

/// An image's rules at its place in a process.
#[derive(Clone, Debug)]
pub struct MappedRules {
    pub rules: Arc<Rules>,
    pub bias: Bias,
}

/// What lies at an address.
#[derive(Clone, Copy, Debug)]
pub enum CodeLookup<'a> {
    Image(&'a MappedRules),
    /// Code that belongs to no image that we can read, such as a JIT's.
    Bare,
    /// Nobody has looked yet.
    NotReady,
    /// No code is mapped there.
    Nothing,
}

pub trait CodeMap {
    fn code_at(&self, at: Addr) -> CodeLookup<'_>;

    /// All code of the image at `at`, if the map has its file. Only a part of it may be mapped there.
    fn image_code(&self, _at: Addr) -> Option<Box<dyn ImageCode + '_>> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_overlapping_corrections_holds() {
        let mut random = fastrand::Rng::with_seed(12);
        for _ in 0..2000 {
            let mut place = || ElfAddr(random.u64(..20));
            let given: Vec<_> = (0..5).map(|n| (place()..place(), Correction::Deeper(n))).collect();
            let mut rules = Rules::new(EhFrame::default(), Vec::new(), ElfAddr(0));
            rules.correct(given.clone());
            for at in (0..20).map(ElfAddr) {
                let found = rules.corrections.get(at).map(|(_, correction)| correction);
                let first = given.iter().find(|(range, _)| range.contains(&at));
                assert_eq!(found, first.map(|(_, correction)| correction), "{at:?} in {given:?}");
            }
        }
    }
}
