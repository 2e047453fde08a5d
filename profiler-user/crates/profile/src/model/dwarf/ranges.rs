//! Address ranges that may overlap, and which of them are those of code that exists.
//!
//! A linker that discards a function keeps its DWARF, and puts a stand-in where its addresses were.
//! GNU ld writes 0, or 1 in a list of ranges. lld does the same, or writes -1 or -2 if it is asked to.
//! gold takes the discarded section to lie at 0, and writes each address's offset within it. The
//! lengths stay, so a large function reaches from 0 over the real code of a position-independent image.

use std::ops::Range;

use sgxprof_core::addr::ElfAddr;
use sgxprof_core::image::{Extent, Sections};

/// The executable sections of an image. Its executable segment will not do, since that can begin at 0.
pub struct LiveCode(RangeMap<()>);

impl LiveCode {
    pub fn of(sections: &Sections) -> Self {
        let executable = sections.headers.iter().filter(|section| section.is_executable());
        let ranges = executable.map(|section| (Extent::of_section(section).addresses(), ()));
        Self(RangeMap::new(ranges.collect()))
    }

    /// Returns `None` if the range begins at a stand-in, or where no code is.
    pub fn live(&self, begin: u64, end: u64) -> Option<Range<ElfAddr>> {
        let is_live = 1 < begin && begin < end && self.0.at(ElfAddr(begin)).next().is_some();
        is_live.then_some(ElfAddr(begin)..ElfAddr(end))
    }
}

pub struct RangeMap<T> {
    /// They are sorted by their starts.
    items: Vec<(Range<ElfAddr>, T)>,
    /// For each item, the highest end of it and those before it.
    reach: Vec<ElfAddr>,
}

impl<T> RangeMap<T> {
    pub fn new(mut items: Vec<(Range<ElfAddr>, T)>) -> Self {
        items.sort_by_key(|(range, _)| range.start);
        let reach = items.iter().scan(ElfAddr(0), |reach, (range, _)| {
            *reach = range.end.max(*reach);
            Some(*reach)
        });
        Self { reach: reach.collect(), items }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn into_ranges(self) -> impl Iterator<Item = Range<ElfAddr>> {
        self.items.into_iter().map(|(range, _)| range)
    }

    /// Returns the items that hold the address, from the latest start to the earliest.
    pub fn at(&self, at: ElfAddr) -> impl Iterator<Item = &(Range<ElfAddr>, T)> + Clone {
        let begun = self.items.partition_point(|(range, _)| range.start <= at);
        let ended = self.reach.partition_point(|reach| *reach <= at).min(begun);
        self.items[ended..begun].iter().rev().filter(move |item| at < item.0.end)
    }
}
