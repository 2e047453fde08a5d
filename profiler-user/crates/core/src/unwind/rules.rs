//! All that the unwinder knows of one image, and of where images lie in a process.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::addr::{Addr, Bias, ElfAddr, find_in_ranges};
use crate::address_map::AddressMap;
use crate::memory::Memory;
use crate::unwind::derived::{DerivedRules, MAX_FUNCTION_BYTES};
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
    /// Each function comes with the rules that its code gives, once a walk has needed them.
    plain: Box<[(PlainFunction, OnceLock<DerivedRules>)]>,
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
            plain: plain.into_iter().map(|function| (function, OnceLock::new())).collect(),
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
        self.eh_frame.heap_bytes() + size_of_val(&*self.plain) + corrections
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
        self.plain_at(at).map(|(function, _)| function)
    }

    fn plain_at(&self, at: ElfAddr) -> Option<&(PlainFunction, OnceLock<DerivedRules>)> {
        find_in_ranges(&self.plain, at, |(function, _)| function.range.clone())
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

impl MappedRules {
    /// The plain function at `at`, if it makes no frame.
    fn frameless(&self, at: Addr) -> Option<(Range<Addr>, &OnceLock<DerivedRules>)> {
        let (function, derived) = self.rules.plain_at(self.bias.remove(at))?;
        function.framed_from.is_none().then(|| (self.bias.apply_range(&function.range), derived))
    }

    pub(super) fn awaits_derived_rules(&self, at: Addr) -> bool {
        self.frameless(at).is_some_and(|(_, derived)| derived.get().is_none())
    }

    pub(super) fn derive_rules(&self, at: Addr, code: &impl Memory) {
        let Some((Range { start, end }, derived)) = self.frameless(at) else { return };
        let derive = || {
            let len = end.above(start).filter(|len| *len <= MAX_FUNCTION_BYTES)?;
            let mut bytes = vec![0; len as usize];
            code.read(start, &mut bytes).ok().map(|()| DerivedRules::from_code(&bytes))
        };
        derived.get_or_init(|| derive().unwrap_or_default());
    }

    pub(super) fn derived_rule_at(&self, at: Addr) -> Option<Rule> {
        let (function, derived) = self.frameless(at)?;
        derived.get()?.rule_at(at.above(function.start)?)
    }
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
