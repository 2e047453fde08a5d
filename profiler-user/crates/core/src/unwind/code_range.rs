//! A process's code as a sorted list, which needs no lock and no allocation to search.

use std::ops::Range;

use super::{CodeLookup, CodeMap, MappedRules};
use crate::addr::{Addr, find_in_ranges};

#[derive(Clone, Debug)]
pub struct CodeRange {
    pub range: Range<Addr>,
    pub image: Option<MappedRules>,
}

impl CodeMap for [CodeRange] {
    fn code_at(&self, at: Addr) -> CodeLookup<'_> {
        // An address that is not listed may have been mapped since the snapshot.
        find_in_ranges(self, at, |code| code.range.clone()).map_or(CodeLookup::NotReady, |code| {
            code.image.as_ref().map_or(CodeLookup::Bare, CodeLookup::Image)
        })
    }
}
