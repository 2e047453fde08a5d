//! What a reader leaves of a sample's interpreted frames.

use super::MissingFrames;
use crate::addr::Addr;
use crate::memory::{CopiedMemory, Memory, ReadError};
use crate::unwind::MAX_FRAMES;

/// The most that one sample copies of functions that are new to us.
pub const MAX_COPIED_BYTES: usize = 16 << 10;

/// Each piece begins with its address and its length.
const PIECE_HEADER: usize = 16;

/// One frame. Only its interpreter knows what the last two numbers mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawFrame {
    /// An address on the native stack, within the frame that runs this one.
    pub anchor: Addr,
    /// The interpreter's record of the function.
    pub function: Addr,
    /// Tells that record from earlier and later ones at its address.
    pub version: u64,
    pub position: u64,
}

#[derive(Clone, Debug, Default)]
pub struct FrameNotes {
    /// From the leaf on.
    pub frames: Vec<RawFrame>,
    pub copied: CopiedPieces,
}

impl FrameNotes {
    /// Makes notes that never have to grow.
    pub fn with_full_capacity() -> Self {
        let copied = CopiedPieces(Vec::with_capacity(MAX_COPIED_BYTES));
        Self { frames: Vec::with_capacity(MAX_FRAMES), copied }
    }

    pub fn push(&mut self, frame: RawFrame) -> Result<(), MissingFrames> {
        let has_room = self.frames.len() < MAX_FRAMES;
        has_room.then(|| self.frames.push(frame)).ok_or(MissingFrames::TooDeep)
    }

    pub fn clear(&mut self) {
        self.frames.clear();
        self.copied.0.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.copied.0.is_empty()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.frames) + self.copied.0.len()
    }
}

/// Pieces of memory that may be freed before a worker gets to them, such as a function's name.
#[derive(Clone, Debug, Default)]
pub struct CopiedPieces(pub Vec<u8>);

impl CopiedPieces {
    /// Returns the bytes, unless they are unreadable or there is no room for them.
    pub fn copy(&mut self, at: Addr, len: usize, memory: &dyn Memory) -> Option<&[u8]> {
        let (before, start) = (self.0.len(), self.0.len() + PIECE_HEADER);
        let end = start.checked_add(len).filter(|end| *end <= MAX_COPIED_BYTES)?;
        self.0.extend([at.0, len as u64].map(u64::to_le_bytes).as_flattened());
        self.0.resize(end, 0);
        if memory.read(at, &mut self.0[start..]).is_err() {
            self.0.truncate(before);
        }
        self.0.get(start..)
    }

    fn pieces(&self) -> impl Iterator<Item = CopiedMemory<'_>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let header: &[u8; PIECE_HEADER] = rest.split_off(..PIECE_HEADER)?.try_into().ok()?;
            let [start, len]: [u64; 2] = bytemuck::must_cast(*header);
            Some(CopiedMemory { start: Addr(start), bytes: rest.split_off(..len as usize)? })
        })
    }
}

/// A read must lie within one piece.
impl Memory for CopiedPieces {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let is_held = self.pieces().any(|piece| piece.read(at, into).is_ok());
        is_held.then_some(()).ok_or(ReadError::NotCopied)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::fake::FakeMemory;

    #[test]
    fn pieces_keep_what_memory_held_and_never_outgrow_their_room() {
        let (mut memory, mut notes) = (FakeMemory::default(), FrameNotes::with_full_capacity());
        memory.put(Addr(0x1000), &[7; 0x2000]);
        assert_eq!(notes.copied.copy(Addr(0x1008), 8, &memory), Some(&[7; 8][..]));
        assert_eq!(notes.copied.copy(Addr(0x2ffc), 8, &memory), None);
        while notes.copied.copy(Addr(0x2000), 1000, &memory).is_some() {}
        assert_eq!(notes.copied.0.capacity(), MAX_COPIED_BYTES);

        memory.put(Addr(0x1000), &[9; 0x20]);
        assert_eq!(notes.copied.word(Addr(0x1008)), Ok(0x0707_0707_0707_0707));
        assert_eq!(notes.copied.word(Addr(0x1010)), Err(ReadError::NotCopied));
    }
}
