//! A process's code as a sorted list, which needs no lock and no allocation to search.

use std::cell::Cell;
use std::ops::Range;

use super::{CodeLookup, CodeMap, MappedRules};
use crate::addr::{Addr, find_in_ranges};

#[derive(Clone, Debug)]
pub struct CodeRange {
    pub range: Range<Addr>,
    pub image: Option<MappedRules>,
}

/// Searches a sorted list for one walk. Most callers lie in the same image as their callee, so it
/// tries the previous answer first.
pub struct RecentFirst<'a> {
    sorted: &'a [CodeRange],
    recent: Cell<Option<&'a CodeRange>>,
}

impl<'a> RecentFirst<'a> {
    pub fn new(sorted: &'a [CodeRange]) -> Self {
        Self { sorted, recent: Cell::new(None) }
    }
}

impl CodeMap for RecentFirst<'_> {
    #[inline(always)]
    fn code_at(&self, at: Addr) -> CodeLookup<'_> {
        if !self.recent.get().is_some_and(|code| code.range.contains(&at)) {
            self.recent.set(find_in_ranges(self.sorted, at, |code| code.range.clone()));
        }
        // An address that is not listed may have been mapped since the snapshot.
        self.recent.get().map_or(CodeLookup::NotReady, |code| {
            code.image.as_ref().map_or(CodeLookup::Bare, CodeLookup::Image)
        })
    }
}
