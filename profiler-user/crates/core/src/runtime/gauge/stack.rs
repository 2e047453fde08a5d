//! Finds how deep stacks have been, by the lowest word that no longer has its first value.

use std::ops::Range;

use crate::addr::{Addr, PAGE};
use crate::memory::Memory;

/// What both SDKs fill a stack with when they build an enclave.
const SDK_FILL: u64 = 0xcccc_cccc_cccc_cccc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    /// Its pages that exist. It grows down from the end.
    pub range: Range<Addr>,
    /// The values that a word has until it is used.
    pub fill: &'static [u64],
    /// Why it may have been deeper than its words show.
    pub doubt: Option<&'static str>,
}

impl Stack {
    pub(crate) const ZEROS: &[u64] = &[0];
    pub(crate) const FILLED: &[u64] = &[SDK_FILL];
    /// A page that SGX2 adds to a filled stack has zeros.
    pub(crate) const GROWN: &[u64] = &[0, SDK_FILL];

    /// How far the lowest used word of one page lies below the stack's end.
    fn depth_in(&self, page: Addr, memory: &dyn Memory) -> Result<Option<u64>, ()> {
        let words = Memory::words::<{ PAGE as usize / 8 }>(&memory, page).map_err(drop)?;
        let lowest = words.iter().position(|word| !self.fill.contains(word));
        Ok(lowest.and_then(|index| self.range.end.above(page.plus(8 * index as u64))))
    }
}

/// The result of a search through some stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackSearch {
    pub depth: u64,
    /// Whether every page below that depth has been read.
    pub is_complete: bool,
}

impl StackSearch {
    /// Searches all stacks side by side, downwards from a depth that is `known` to have been
    /// reached. A large frame can leave pages unused, so only the end of a stack ends its search.
    /// Before each page, `go_on` hears how many levels of pages have shown nothing.
    pub fn run(
        stacks: &[Stack],
        known: u64,
        memory: &dyn Memory,
        mut go_on: impl FnMut(u64) -> bool,
    ) -> Self {
        let mut search = Self { depth: known, is_complete: true };
        let mut unused_levels = 0;
        for level in known / PAGE + 1.. {
            let pages = stacks.iter().filter_map(|stack| {
                let Range { start, end } = stack.range;
                (end.above(start)? / PAGE >= level).then(|| (stack, end.minus(level * PAGE)))
            });
            let (mut pages, before) = (pages.peekable(), search.depth);
            if pages.peek().is_none() {
                break;
            }
            for (stack, page) in pages {
                if !go_on(unused_levels) {
                    return Self { is_complete: false, ..search };
                }
                match stack.depth_in(page, memory) {
                    Ok(depth) => search.depth = search.depth.max(depth.unwrap_or(0)),
                    Err(()) => search.is_complete = false,
                }
            }
            unused_levels = if search.depth > before { 0 } else { unused_levels + 1 };
        }
        search
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::fake::FakeMemory;

    #[test]
    fn the_deepest_word_of_any_stack_is_found_across_unused_pages() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..30 {
            let (mut memory, mut stacks, mut deepest) = (FakeMemory::default(), Vec::new(), 0);
            for number in 1..=random.u64(1..4) {
                let (end, size) = (Addr(number << 20), random.u64(1..8) * PAGE);
                memory.put(end.minus(size), &vec![0xcc; size as usize]);
                let depth = 8 * random.u64(1..=size / 8);
                memory.put_words(end.minus(depth), &[0]);
                deepest = deepest.max(depth);
                stacks.push(Stack {
                    range: end.minus(size)..end,
                    fill: Stack::FILLED,
                    doubt: None,
                });
            }
            let found = StackSearch::run(&stacks, random.u64(..=deepest), &memory, |_| true);
            assert_eq!(found, StackSearch { depth: deepest, is_complete: true });
        }
    }

    #[test]
    fn a_search_that_is_cut_short_or_misses_a_page_is_not_complete() {
        let mut memory = FakeMemory::default();
        memory.put(Addr(PAGE), &[0; 4 * PAGE as usize]);
        memory.put_words(Addr(5 * PAGE - 16), &[1]);
        memory.put_words(Addr(PAGE), &[1]);
        let from = |start| [Stack { range: Addr(start)..Addr(5 * PAGE), fill: &[0], doubt: None }];
        let short = StackSearch::run(&from(PAGE), 0, &memory, |unused| unused < 2);
        assert_eq!(short, StackSearch { depth: 16, is_complete: false });
        let with_hole = StackSearch::run(&from(0), 0, &memory, |_| true);
        assert_eq!(with_hole, StackSearch { depth: 4 * PAGE, is_complete: false });
    }
}
