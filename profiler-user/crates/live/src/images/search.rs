//! The search for an image's header below an instruction, where no runtime has listed one.

use std::ops::Range;

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::Time;
use sgxprof_core::image::ImageInMemory;
use sgxprof_core::memory::Memory;

use crate::tuning::FAILED_SEARCH_LIFE;

/// How far below an instruction its image's header is looked for. Each page costs a read, and may
/// have to be paged in.
const SEARCH_BYTES: u64 = 512 << 20;

/// The most headers that one search passes. Programs load some hundreds of images.
const MAX_PASSED_HEADERS: usize = 4096;

/// A search that found no image for its address.
#[derive(Debug)]
struct Failed {
    pages: Range<Addr>,
    /// The headers of the other images that lie in those pages, from the top down.
    headers: Vec<Addr>,
    time: Time,
}

/// What has been searched in one process.
#[derive(Debug, Default)]
pub struct Searches(Vec<Failed>);

impl Searches {
    /// New code has been mapped at `range`.
    pub fn forget(&mut self, range: &Range<Addr>) {
        self.0.retain(|failed| failed.pages.end <= range.start || range.end <= failed.pages.start);
    }

    /// The image whose code holds `address`, and the pages of that code.
    pub fn find<'a, M: Memory>(
        &mut self,
        address: Addr,
        floor: Addr,
        now: Time,
        memory: &'a M,
    ) -> Option<(ImageInMemory<'a, M>, Range<Addr>)> {
        self.0.retain(|failed| now.since(failed.time) < FAILED_SEARCH_LIFE);
        let holding = |header| ImageInMemory::holding(address, header, memory);
        let below = self.0.iter().filter(|failed| failed.pages.start <= address);
        let passed =
            below.clone().flat_map(|failed| &failed.headers).filter(|header| **header <= address);
        if let Some(found) = passed.max().copied().and_then(holding) {
            return Some(found);
        }

        let floor = below.map(|failed| failed.pages.end).fold(floor, Addr::max);
        let floor = floor.max(Addr(address.0.saturating_sub(SEARCH_BYTES)));
        let page = address.page_start();
        if floor > page {
            return None;
        }
        let mut headers = Vec::new();
        let candidates =
            ImageInMemory::headers_below(address, floor, memory).take(MAX_PASSED_HEADERS);
        let found = candidates.inspect(|header| headers.push(*header)).find_map(holding);
        if found.is_none() {
            self.0.push(Failed { pages: floor..page.plus(PAGE), headers, time: now });
        }
        found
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

    /// 200 images of two pages, with a huge one in their middle. Returns each one's code.
    fn load_images(memory: &mut FakeMemory) -> Vec<Range<Addr>> {
        let mut next = BASE;
        let load = |index: u8| {
            let len = if index == 100 { HUGE } else { 2 * PAGE };
            let code = Extent { offset: FileOffset(0), address: ElfAddr(0), len };
            memory.put(next, &stub::names_only(&BuildId::new(&[index; 20]), code, &[]));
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
            let (found, pages) = searches.find(code.end.minus(1), BASE, Time(0), &memory).unwrap();
            assert_eq!((found.build_id, pages), (Some(BuildId::new(&[index; 20])), code));
        }
    }

    #[test]
    fn images_that_a_failed_search_has_passed_are_still_found() {
        let mut memory = FakeMemory::default();
        let (mut searches, images) = (Searches::default(), load_images(&mut memory));
        assert!(searches.find(images[200].end, BASE, Time(0), &memory).is_none());
        for code in images {
            memory.reads.take();
            assert_eq!(searches.find(code.end.minus(1), BASE, Time(1), &memory).unwrap().1, code);
            assert!(memory.reads.get() < 10);
        }
    }

    #[test]
    fn a_search_that_fails_is_bounded_and_not_repeated() {
        let mut memory = FakeMemory::default();
        let (mut searches, jit) =
            (Searches::default(), load_images(&mut memory)[200].end.plus(1 << 30));
        let mut reads = |address: Addr, now: Time| {
            assert!(searches.find(address, BASE, now, &memory).is_none());
            memory.reads.take() as u64
        };
        assert_eq!(reads(jit, Time(0)), SEARCH_BYTES / PAGE + 1);
        assert_eq!(
            [jit, jit.minus(PAGE), jit.plus(2 * PAGE)].map(|address| reads(address, Time(1))),
            [0, 0, 2]
        );
        assert!(
            reads(jit, Time(1).plus(FAILED_SEARCH_LIFE)) > 0,
            "an image may have been loaded since"
        );
    }
}
