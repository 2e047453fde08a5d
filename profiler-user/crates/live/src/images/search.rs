//! The search for an image's header below an instruction, where no runtime has listed one.
//!
//! Generated code has no header, and a library OS can load an image over it without the kernel
//! knowing. So one word is kept of each page in or near which such code has run. While that stays the same,
//! no image has taken the page, and none reaches across it: a search from further up ends there.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::address_map::AddressMap;
use sgxprof_core::ids::Time;
use sgxprof_core::image::ImageInMemory;
use sgxprof_core::memory::Memory;

use crate::tuning::FAILED_SEARCH_LIFE;

/// How far below an instruction its image's header is looked for. Each page costs a read, and may
/// have to be paged in.
const SEARCH_BYTES: u64 = 512 << 20;

/// This far below an instruction, only a search that came after the sample counts. Few images have
/// code further from their header.
const FRESH_BYTES: u64 = 8 << 20;

/// The most headers that one search passes. Programs load some hundreds of images.
const MAX_PASSED_HEADERS: usize = 4096;

/// This is 1 GiB of generated code. Beyond it, what is known of a process starts afresh.
const MAX_REMEMBERED_PAGES: usize = 1 << 18;

/// A word of generated code.
#[derive(Debug)]
struct KeptWord {
    at: Addr,
    word: u64,
    checked: Time,
}

/// An instruction of a sample.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub address: Addr,
    /// No image begins below this.
    pub floor: Addr,
    pub sampled: Time,
}

/// What has been searched in one process.
#[derive(Debug, Default)]
pub struct Searches {
    /// When pages were last searched.
    searched: AddressMap<Addr, Option<Time>>,
    /// The headers that lay in those pages.
    headers: BTreeSet<Addr>,
    /// By page.
    generated: BTreeMap<Addr, KeptWord>,
}

impl Searches {
    /// Code has been mapped at `range`. Generated code only changes its rights that way.
    pub fn forget(&mut self, range: &Range<Addr>) {
        if range.is_empty() || self.generated.range(range.clone()).next().is_some() {
            return;
        }
        if self.searched.get(range.start).is_some() {
            self.searched.insert(Addr(range.start.0.saturating_sub(SEARCH_BYTES))..range.end, None);
        }
    }

    /// Whether generated code has run in `page`, and was still there at `sampled`. Memory that can no
    /// longer be read holds no other code.
    #[inline]
    pub fn holds_generated(
        &mut self,
        page: Addr,
        sampled: Time,
        now: impl FnOnce() -> Time,
        memory: &impl Memory,
    ) -> bool {
        let Some(kept) = self.generated.get_mut(&page) else { return false };
        if kept.checked < sampled {
            kept.checked = now();
            if let Ok(word) = memory.word(kept.at)
                && word != kept.word
            {
                self.generated.remove(&page);
                return false;
            }
        }
        true
    }

    /// The image whose code holds the address, and the pages of that code.
    pub fn find<'a, M: Memory>(
        &mut self,
        wanted: Wanted,
        now: Time,
        memory: &'a M,
    ) -> Option<(ImageInMemory<'a, M>, Range<Addr>)> {
        let (page, at) = (wanted.address.page_start(), Addr(wanted.address.0 & !7));
        if self.holds_generated(page, wanted.sampled, || now, memory) {
            return None;
        }
        if self.generated.len() + self.headers.len() > MAX_REMEMBERED_PAGES {
            *self = Self::default();
        }
        let mut floor = wanted.floor.max(Addr(page.0.saturating_sub(SEARCH_BYTES))).min(page);
        while let Some((&below, _)) = self.generated.range(floor..page).next_back() {
            if self.holds_generated(below, wanted.sampled, || now, memory) {
                floor = below.plus(PAGE);
            }
        }
        let found = self.step_down(Wanted { floor: floor.page_start(), ..wanted }, now, memory);
        if found.is_none()
            && let Ok(word @ 1..) = memory.word(at)
        {
            self.generated.insert(page, KeptWord { at, word, checked: now });
        }
        found
    }

    fn step_down<'a, M: Memory>(
        &mut self,
        Wanted { address, floor, sampled }: Wanted,
        now: Time,
        memory: &'a M,
    ) -> Option<(ImageInMemory<'a, M>, Range<Addr>)> {
        let holding = |header| ImageInMemory::holding(address, header, memory);
        let fresh_from = Addr(address.0.saturating_sub(FRESH_BYTES)).page_start();
        let (mut end, mut headers_left) = (address.page_start().plus(PAGE), MAX_PASSED_HEADERS);
        while end > floor && headers_left > 0 {
            let top = end.minus(PAGE);
            let (start, searched) = match self.searched.get(top) {
                Some((range, time)) => (range.start, *time),
                None => (self.searched.before(top).next().map_or(floor, |(it, _)| it.end), None),
            };
            let is_near = end > fresh_from;
            let pages = start.max(floor).max(if is_near { fresh_from } else { floor })..end;
            let counts =
                |time| time >= sampled || (!is_near && now.since(time) < FAILED_SEARCH_LIFE);
            let found = if searched.is_some_and(counts) {
                self.headers.range(pages.clone()).next_back().copied().and_then(holding)
            } else {
                self.headers.extract_if(pages.clone(), |_| true).for_each(drop);
                let mut passed = ImageInMemory::headers_below(top, pages.start, memory);
                let found = passed.by_ref().take(headers_left).find_map(|header| {
                    headers_left -= 1;
                    self.headers.insert(header);
                    holding(header)
                });
                self.searched.insert(pages.clone(), found.is_none().then_some(now));
                found
            };
            if found.is_some() {
                return found;
            }
            end = pages.start;
        }
        None
    }

    /// The part of `pages` around `address` that has no image's code. A search has failed there.
    pub fn without_images(
        &mut self,
        pages: Range<Addr>,
        wanted @ Wanted { address, .. }: Wanted,
        now: Time,
        memory: &impl Memory,
    ) -> Range<Addr> {
        let below = self.headers.range(..address).next_back();
        let below = below.and_then(|header| ImageInMemory::at(*header, memory));
        let code_ends = below.iter().flat_map(|image| {
            image.headers.code().map(|code| image.bias.apply(code.addresses().end).page_end())
        });
        let start = code_ends.filter(|end| *end <= address).fold(pages.start, Addr::max);
        let floor = address.page_start().plus(PAGE).min(pages.end);
        self.step_down(Wanted { address: pages.end.minus(1), floor, ..wanted }, now, memory);
        let end = self.headers.range(floor..pages.end).next().copied().unwrap_or(pages.end);
        // This search then also serves the first sample in each of the other pages.
        for at in (start.page_end().0..end.0).step_by(PAGE as usize).map(Addr) {
            if let Entry::Vacant(entry) = self.generated.entry(at)
                && let Ok(word @ 1..) = memory.word(at)
            {
                entry.insert(KeptWord { at, word, checked: now });
            }
        }
        start..end
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::addr::{ElfAddr, FileOffset};
    use sgxprof_core::image::{BuildId, Extent, stub};
    use sgxprof_core::memory::fake::FakeMemory;

    use super::*;

    const BASE: Addr = Addr(1 << 40);
    const HUGE: u64 = 400 << 20;

    fn at(address: Addr, sampled: u64) -> Wanted {
        Wanted { address, floor: BASE, sampled: Time(sampled) }
    }

    fn image(id: u8, len: u64) -> Vec<u8> {
        let code = Extent { offset: FileOffset(0), address: ElfAddr(0), len };
        stub::names_only(&BuildId::new(&[id; 20]), code, &[])
    }

    /// 200 images of two pages, with a huge one in their middle. Returns each one's code.
    fn load_images(memory: &mut FakeMemory) -> Vec<Range<Addr>> {
        let mut next = BASE;
        let load = |index: u8| {
            let len = if index == 100 { HUGE } else { 2 * PAGE };
            memory.put(next, &image(index, len));
            next = next.plus(len);
            next.minus(len)..next
        };
        (0..=200).map(load).collect()
    }

    #[test]
    fn a_huge_image_among_200_others_is_found_from_its_end() {
        let mut memory = FakeMemory::default();
        let mut searches = Searches::default();
        for (index, code) in (0..).zip(load_images(&mut memory)) {
            let (found, pages) = searches.find(at(code.end.minus(1), 0), Time(0), &memory).unwrap();
            assert_eq!((found.build_id, pages), (Some(BuildId::new(&[index; 20])), code));
        }
    }

    #[test]
    fn images_that_a_failed_search_has_passed_are_still_found() {
        let mut memory = FakeMemory::default();
        let (mut searches, images) = (Searches::default(), load_images(&mut memory));
        assert!(searches.find(at(images[200].end, 0), Time(0), &memory).is_none());
        for code in images {
            memory.reads.take();
            let found = searches.find(at(code.end.minus(1), 0), Time(1), &memory);
            assert_eq!(found.unwrap().1, code);
            assert!(memory.reads.get() < 10);
        }
    }

    #[test]
    fn a_search_that_fails_is_bounded_and_only_its_start_is_repeated() {
        let (memory, mut searches) = (FakeMemory::default(), Searches::default());
        let code = BASE.plus(1 << 30);
        // Each search also tries to keep a word.
        let mut pages_read = |address: Addr, sampled: Time| {
            assert!(searches.find(at(address, sampled.0), sampled, &memory).is_none());
            memory.reads.take() as u64 - 1
        };
        assert_eq!(pages_read(code, Time(1)), SEARCH_BYTES / PAGE + 1);
        assert_eq!([code, code.plus(2 * PAGE)].map(|code| pages_read(code, Time(1))), [0, 2]);
        assert_eq!(pages_read(code, Time(2)), FRESH_BYTES / PAGE + 1);
        assert_eq!(pages_read(code, Time(2).plus(FAILED_SEARCH_LIFE)), SEARCH_BYTES / PAGE + 1);
    }

    /// Memory with generated code in this many pages from `BASE` on.
    fn code_cache(pages: u64) -> FakeMemory {
        let mut memory = FakeMemory::default();
        (0..pages).for_each(|page| memory.put(BASE.plus(page * PAGE), &[0x90; 8]));
        memory
    }

    #[test]
    fn a_page_of_generated_code_costs_one_word_a_round() {
        let (memory, mut searches) = (code_cache(2000), Searches::default());
        let mut random = fastrand::Rng::with_seed(1);
        let mut reads_of_round = |round: u64| {
            for _ in 0..500 {
                let wanted = at(BASE.plus(random.u64(..2000) * PAGE), round);
                assert!(searches.find(wanted, Time(round), &memory).is_none());
            }
            memory.reads.take()
        };
        let reads = Vec::from_iter((0..30).map(&mut reads_of_round));
        assert!(reads[0] <= 2500 && reads[29] <= 500, "{reads:?}");
    }

    #[test]
    fn the_first_sample_in_a_page_of_a_known_block_costs_one_word() {
        let (memory, mut searches) = (code_cache(64), Searches::default());
        let page = |number| BASE.plus(number * PAGE);
        assert!(searches.find(at(page(5), 0), Time(0), &memory).is_none());
        searches.without_images(page(0)..page(64), at(page(5), 0), Time(0), &memory);
        memory.reads.take();
        assert!(searches.find(at(page(60), 1), Time(1), &memory).is_none());
        assert_eq!(memory.reads.get(), 1);
    }

    #[test]
    fn an_image_that_is_loaded_among_generated_code_is_found() {
        let page = |number| BASE.plus(number * PAGE);
        for (header, was_sampled) in [(4, true), (4, false), (1, true), (6, true)] {
            let (mut memory, mut searches) = (code_cache(10), Searches::default());
            for number in [0, 2, 5, 9].into_iter().chain(was_sampled.then_some(6)) {
                assert!(searches.find(at(page(number), 1), Time(1), &memory).is_none());
            }
            memory.put(page(header), &vec![0xc3; (8 - header as usize) * PAGE as usize]);
            memory.put(page(header), &image(1, (8 - header) * PAGE));
            let found = searches.find(at(page(6), 2), Time(2), &memory);
            assert_eq!(found.map(|(_, code)| code), Some(page(header)..page(8)));
            assert!(searches.find(at(page(9), 2), Time(2), &memory).is_none());
        }
    }

    #[test]
    fn generated_code_ends_at_the_images_around_it() {
        let (mut memory, mut searches) = (code_cache(10), Searches::default());
        let page = |number| BASE.plus(number * PAGE);
        for header in [1, 7, 9] {
            memory.put(page(header), &image(1, 2 * PAGE));
        }
        assert!(searches.find(at(page(4), 0), Time(0), &memory).is_none());
        let rest = searches.without_images(page(0)..page(12), at(page(4), 0), Time(0), &memory);
        assert_eq!(rest, page(3)..page(7));
    }
}
