//! All that the unwinder knows of one image, and of where images lie in a process.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::addr::{Addr, Bias, ElfAddr, find_in_ranges};
use crate::unwind::eh_frame::{EhFrame, Interpreter};
use crate::unwind::rule::Rule;
use crate::unwind::{Correction, Cut};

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
    /// The ELF entry point.
    pub entry: ElfAddr,
    pub is_vdso: bool,
    pub corrections: Box<[(Range<ElfAddr>, Correction)]>,
}

impl Rules {
    /// `plain` must be sorted.
    pub fn new(eh_frame: EhFrame, plain: Vec<PlainFunction>, entry: ElfAddr) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = RulesId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Self {
            id,
            eh_frame,
            plain: plain.into(),
            entry,
            is_vdso: false,
            corrections: Box::default(),
        }
    }

    /// `None` if nothing covers `at`.
    pub(super) fn rule_at(
        &self,
        at: ElfAddr,
        interpreter: &mut Interpreter,
    ) -> Option<Result<Rule, Cut>> {
        let stated = self.eh_frame.rule_at(at, interpreter);
        let correction = self.corrections.iter().find(|(range, _)| range.contains(&at));
        correction.map(|(_, correction)| correction.apply(stated)).or(stated)
    }

    pub fn plain_function_at(&self, at: ElfAddr) -> Option<&PlainFunction> {
        find_in_ranges(&self.plain, at, |function| function.range.clone())
    }

    pub fn function_at(&self, at: ElfAddr) -> Option<Range<ElfAddr>> {
        let plain = || self.plain_function_at(at).map(|function| function.range.clone());
        self.eh_frame.function_at(at).or_else(plain)
    }
}

/// An image's rules at its place in a process.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub rules: Arc<Rules>,
    pub bias: Bias,
}

/// What lies at an address.
#[derive(Clone, Copy, Debug)]
pub enum Code<'a> {
    Image(&'a Loaded),
    /// Code that belongs to no image that we can read, such as a JIT's.
    Bare,
    /// Nobody has looked yet.
    NotReady,
    /// No code.
    Nothing,
}

pub trait CodeMap {
    fn code_at(&self, at: Addr) -> Code<'_>;
}
