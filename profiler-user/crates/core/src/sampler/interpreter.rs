//! Adds an interpreter's frames to a capture, while the thread is still parked.

use std::cell::Cell;

use super::{PartEnd, Process, Sampler};
use crate::addr::Addr;
use crate::interpreter::ParkedThread;
use crate::memory::{Memory, ReadError};
use crate::place::Place;

/// Counts the words that are read, for an enclave's account.
pub(super) struct CountedMemory<'a, M> {
    pub memory: Option<&'a M>,
    pub words: &'a Cell<u64>,
}

impl<M: Memory> Memory for CountedMemory<'_, M> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.words.update(|words| words + into.len().div_ceil(8) as u64);
        self.memory.read(at, into)
    }
}

impl Sampler {
    /// Follows the parts of `place`, which must be the capture's last. Returns whether it has
    /// read any memory, which the caller must then confirm.
    #[inline]
    pub(super) fn read_interpreter<M: Memory>(
        &mut self,
        place: Place,
        fs_base: impl FnOnce() -> Option<Addr>,
        process: &Process<M>,
    ) -> bool {
        let Some(reader) = process.interpreter_in(place) else { return false };
        let capture = &mut self.capture;
        let parts = || capture.parts.iter().rev().take_while(|part| part.place == place);
        let frames: usize = parts().map(|part| usize::from(part.frames)).sum();
        let thread = ParkedThread {
            tid: capture.header.task.tid,
            fs_base: fs_base(),
            native: &capture.frames[capture.frames.len() - frames..],
            is_whole: parts().all(|part| part.end == PartEnd::Whole),
        };
        let before = self.interpreter_words.get();
        let memory = CountedMemory { memory: process.memory, words: &self.interpreter_words };
        capture.header.interpreter =
            Some(reader.read_thread(&thread, &memory, &mut capture.interpreted));
        self.interpreter_words.get() != before
    }
}
