//! The records of `perf record -z`.
//!
//! They are one zstd frame, which perf never ends and cuts into pieces at any byte. The decoder holds
//! back the last window of a frame until that ends, so the records come out later than they went in.

use std::collections::VecDeque;

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::raw::{HEAD_LEN, stated_len};

/// That of perf's highest level.
const MAX_WINDOW_BYTES: u64 = 128 << 20;

/// A magic number, and flags for a frame that states nothing but its window, which follows.
const FRAME_START: [u8; 5] = [0x28, 0xb5, 0x2f, 0xfd, 0];
const BLOCK_HEAD_LEN: usize = 3;
const EMPTY_LAST_BLOCK: [u8; BLOCK_HEAD_LEN] = [1, 0, 0];

pub enum Next<'a> {
    Record(&'a [u8]),
    /// perf had read every CPU's buffer once more.
    Round,
    NeedsInput,
    Damaged,
}

#[derive(Default)]
pub struct Decompressor {
    decoder: FrameDecoder,
    /// It is absent outside a frame.
    window: Option<u64>,
    input: VecDeque<u8>,
    output: Vec<u8>,
    /// How much of `output` has been handed out, and how much came before it.
    used: usize,
    earlier: u64,
    /// Where in the whole output the rounds end.
    rounds: VecDeque<u64>,
}

impl Decompressor {
    pub fn feed(&mut self, piece: &[u8]) {
        self.input.extend(piece);
    }

    /// Whether anything is held back.
    pub fn is_active(&self) -> bool {
        self.window.is_some()
    }

    /// Until the window has filled, nothing tells how much it holds. Rounds only save memory, so
    /// those up to then are dropped.
    pub fn end_round(&mut self) {
        let released = self.earlier + self.output.len() as u64;
        let end = self.window.filter(|_| released > 0).map(|window| released + window);
        if self.rounds.back() != end.as_ref() {
            self.rounds.extend(end);
        }
    }

    /// Releases all that is held back. It returns whether the input has ended with a whole block.
    pub fn end_input(&mut self) -> bool {
        let is_whole = self.input.is_empty();
        self.input.clear();
        if self.is_active() {
            self.feed(&EMPTY_LAST_BLOCK);
        }
        is_whole
    }

    pub fn has_rest(&self) -> bool {
        self.used < self.output.len()
    }

    pub fn next(&mut self) -> Next<'_> {
        loop {
            if self.rounds.pop_front_if(|end| *end <= self.earlier + self.used as u64).is_some() {
                return Next::Round;
            }
            let (start, left) = (self.used, self.output.len() - self.used);
            match stated_len(&self.output[start..]) {
                Some(..HEAD_LEN) => return Next::Damaged,
                Some(len) if len <= left => {
                    self.used += len;
                    return Next::Record(&self.output[start..self.used]);
                }
                _ => match self.decode() {
                    Some(true) => {}
                    Some(false) => return Next::NeedsInput,
                    None => return Next::Damaged,
                },
            }
        }
    }

    /// Decodes a frame's head or one block, and returns whether the input had all of it. A block
    /// grows to 128 KiB at most, whereas a whole piece could grow to gigabytes.
    fn decode(&mut self) -> Option<bool> {
        let input = &*self.input.make_contiguous();
        if self.window.is_none() {
            let Some([start @ .., size]) = input.first_chunk::<6>() else { return Some(false) };
            let power = 1 << (10 + (size >> 3));
            let window = power + power / 8 * u64::from(size & 7);
            (*start == FRAME_START && window <= MAX_WINDOW_BYTES).then_some(())?;
            self.decoder = FrameDecoder::new();
            self.decoder.init(&mut self.input).ok()?;
            self.window = Some(window);
            return Some(true);
        }
        let Some(&[low, middle, high]) = input.first_chunk() else { return Some(false) };
        let head = u32::from_le_bytes([low, middle, high, 0]) as usize;
        let repeats_one_byte = head >> 1 & 3 == 1;
        if input.len() < BLOCK_HEAD_LEN + if repeats_one_byte { 1 } else { head >> 3 } {
            return Some(false);
        }
        let one = BlockDecodingStrategy::UptoBlocks(1);
        if self.decoder.decode_blocks(&mut self.input, one).ok()? {
            self.window = None;
        }
        self.earlier += self.output.drain(..std::mem::take(&mut self.used)).len() as u64;
        self.decoder.collect_to_writer(&mut self.output).ok().map(|_| true)
    }
}
