//! Merges a walk's reads of enclave memory, by what earlier walks needed.
//!
//! A read costs as much as several further words, and the sooner a reader is done, the less
//! likely its thread is pulled away. But every word costs an EDBGRD, so blind read-ahead would
//! lose on large frames. A stack is used much the same way from one sample to the next: this
//! remembers, for each address at which a read began, how far the closely spaced reads then went.

use std::cell::{Cell, RefCell};

use crate::addr::Addr;
use crate::hash::slot_of;
use crate::memory::{CopiedMemory, Memory, ReadError};

/// The most unwanted bytes between two reads that are merged.
const MAX_GAP: u64 = 48;

const MAX_RUN: u64 = 1024;
const REMEMBERED_RUNS: usize = 2048;

/// Reads that climb from `start` with small gaps, within one page.
#[derive(Clone, Copy, Default)]
struct Run {
    start: Addr,
    len: u64,
}

impl Run {
    fn slot(start: Addr) -> usize {
        slot_of::<REMEMBERED_RUNS>(start.0)
    }

    fn extended(self, at: Addr, len: u64) -> Option<Self> {
        let skip = at.above(self.start).filter(|skip| *skip <= self.len + MAX_GAP)?;
        let len = self.len.max(skip + len);
        (self.len > 0 && len <= MAX_RUN.min(self.start.left_in_page()))
            .then_some(Self { len, ..self })
    }
}

/// What is kept from one sample to the next: lengths only, never content.
pub struct PrefetchTable {
    runs: Box<[Run]>,
    buffer: Box<[u8]>,
}

impl Default for PrefetchTable {
    fn default() -> Self {
        Self {
            runs: vec![Run::default(); REMEMBERED_RUNS].into(),
            buffer: vec![0; MAX_RUN as usize].into(),
        }
    }
}

struct State<'a> {
    prefetch: &'a mut PrefetchTable,
    /// What the buffer holds.
    held: Run,
    /// What has been asked for.
    wanted: Run,
}

/// `memory` for one try at one sample.
pub struct ReadAhead<'a, M> {
    memory: &'a M,
    state: RefCell<State<'a>>,
    /// The words that have been read from `memory`.
    pub words: Cell<u64>,
}

impl<'a, M> ReadAhead<'a, M> {
    pub fn new(memory: &'a M, prefetch: &'a mut PrefetchTable) -> Self {
        Self {
            memory,
            state: RefCell::new(State { prefetch, held: Run::default(), wanted: Run::default() }),
            words: Cell::new(0),
        }
    }
}

impl State<'_> {
    fn remember(&mut self) {
        if self.wanted.len > 0 {
            self.prefetch.runs[Run::slot(self.wanted.start)] = self.wanted;
        }
    }

    #[inline]
    fn held(&self) -> CopiedMemory<'_> {
        CopiedMemory {
            start: self.held.start,
            bytes: &self.prefetch.buffer[..self.held.len as usize],
        }
    }
}

impl<M: Memory> ReadAhead<'_, M> {
    #[inline]
    fn fetch(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.words.update(|words| words + into.len().div_ceil(8) as u64);
        self.memory.read(at, into)
    }

    /// Notes the read, and if it begins a run that has been longer, reads all of that.
    #[inline(always)]
    fn prepare(&self, state: &mut State, at: Addr, len: u64) {
        match state.wanted.extended(at, len) {
            Some(longer) => state.wanted = longer,
            None if at
                .above(state.held.start)
                .is_some_and(|skip| skip.saturating_add(len) <= state.held.len) => {}
            None => {
                state.remember();
                state.wanted = Run { start: at, len };
                let usual = state.prefetch.runs[Run::slot(at)];
                if usual.start == at && (len + 1..=MAX_RUN).contains(&usual.len) {
                    let read = self.fetch(at, &mut state.prefetch.buffer[..usual.len as usize]);
                    state.held = read.map(|()| usual).unwrap_or_default();
                }
            }
        }
    }
}

impl<M: Memory> Memory for ReadAhead<'_, M> {
    #[inline(always)]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let state = &mut *self.state.borrow_mut();
        self.prepare(state, at, into.len() as u64);
        state.held().read(at, into).or_else(|_| self.fetch(at, into))
    }
}

impl<M> Drop for ReadAhead<'_, M> {
    fn drop(&mut self) {
        self.state.get_mut().remember();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::fake::FakeMemory;

    /// The reads and the words that a second walk over `frames` return addresses takes.
    fn cost_of_second_walk(frames: u64, frame_size: u64) -> (usize, usize) {
        let (mut memory, mut prefetch) = (FakeMemory::default(), PrefetchTable::default());
        memory.put(Addr(0x1000), &[1; 0x1000]);
        for _ in 0..2 {
            memory.reads.set(0);
            memory.words_read.set(0);
            let merged = ReadAhead::new(&memory, &mut prefetch);
            assert!(
                (0..frames).all(|frame| merged.word(Addr(0x1000 + frame * frame_size)).is_ok())
            );
        }
        (memory.reads.get(), memory.words_read.get())
    }

    #[test]
    fn small_frames_are_read_at_once_and_large_ones_word_by_word() {
        assert_eq!(cost_of_second_walk(10, 16), (1, 19));
        assert_eq!(cost_of_second_walk(10, 160), (10, 10));
    }

    #[test]
    fn every_read_gives_what_memory_holds_now() {
        let mut random = fastrand::Rng::with_seed(9);
        let (mut memory, mut prefetch) = (FakeMemory::default(), PrefetchTable::default());
        for _ in 0..500 {
            memory.put(Addr(0x1e00), &[(); 0x200].map(|()| random.u8(..)));
            let merged = ReadAhead::new(&memory, &mut prefetch);
            let mut at = Addr(0x1e00 + 8 * random.u64(..4));
            for _ in 0..30 {
                assert_eq!(merged.words::<2>(at), memory.words::<2>(at));
                at = at.offset(8 * random.i64(-2..9));
            }
        }
    }
}
