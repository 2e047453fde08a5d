//! Gives interpreted frames their addresses.
//!
//! Each language has 4 GiB of addresses, since samply counts an image's in 32 bits. A function has a
//! *slot* of 4 KiB in them, with two bytes for each of its frames. So perf sees one symbol for all of
//! a function's lines. A frame's address is odd, since some readers step back from a return address.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::interpreted::{InterpretedFrame, InterpretedFunction, Language};

use super::definition::{Definition, Function};

/// A recording tells them by their positions here, so a new one goes last.
const LANGUAGES: [Language; 3] = [Language::Python, Language::Java, Language::Jit];

const START: Addr = Addr(0x8001_0000_0000);
const LANGUAGE_BYTES: u64 = 1 << 32;
const SLOT_BYTES: u64 = 1 << 12;
pub const FRAME_BYTES: u64 = 2;

/// Beyond one of these limits, further frames of a file share the function `[other]`.
const MAX_SLOTS: u64 = 500_000;
const MAX_FRAMES: usize = 2_000_000;
const MAX_TEXT_BYTES: usize = 128 << 20;

const MAX_RECENT: usize = 1 << 16;

fn index_of(language: Language) -> usize {
    LANGUAGES.iter().position(|listed| *listed == language).expect("all are listed")
}

pub fn addresses_of(language: Language) -> Range<Addr> {
    let start = START.plus(index_of(language) as u64 * LANGUAGE_BYTES);
    start..start.plus(LANGUAGE_BYTES)
}

#[inline]
pub fn language_at(at: Addr) -> Option<Language> {
    LANGUAGES.get((at.above(START)? / LANGUAGE_BYTES) as usize).copied()
}

#[inline]
pub fn is_interpreted(at: Addr) -> bool {
    language_at(at).is_some()
}

pub fn slot_of(at: Addr) -> Addr {
    Addr(at.0 & !(SLOT_BYTES - 1))
}

/// A frame, with the address of its function in our own memory.
type RecentKey = (usize, Option<NonZeroU32>, bool, bool);

/// The addresses that one file has given.
#[derive(Default)]
pub struct Slots {
    /// It saves hashing the names. The function is kept so that no other gets its address.
    recent: FxHashMap<RecentKey, (Addr, Arc<InterpretedFunction>)>,
    frames: HashMap<InterpretedFrame, Addr>,
    latest_frames: HashMap<Arc<InterpretedFunction>, Addr>,
    used: [u64; LANGUAGES.len()],
    text_bytes: usize,
}

impl Slots {
    /// What the file lacks for the address is added to `new`.
    #[inline]
    pub fn address_of(&mut self, frame: &InterpretedFrame, new: &mut Vec<Definition>) -> Addr {
        let InterpretedFrame { function, line, is_inlined, in_enclave } = frame;
        let key = (Arc::as_ptr(function).addr(), *line, *is_inlined, *in_enclave);
        if let Some((at, _)) = self.recent.get(&key) {
            return *at;
        }
        let at = self.frames.get(frame).copied().unwrap_or_else(|| self.add_or_share(frame, new));
        if self.recent.len() >= MAX_RECENT {
            self.recent.clear();
        }
        self.recent.insert(key, (at, Arc::clone(function)));
        at
    }

    fn add_or_share(&mut self, frame: &InterpretedFrame, new: &mut Vec<Definition>) -> Addr {
        if self.used.iter().sum::<u64>() < MAX_SLOTS
            && self.frames.len() < MAX_FRAMES
            && self.text_bytes < MAX_TEXT_BYTES
        {
            return self.add(frame, new);
        }
        let name = "[other]".into();
        let function =
            InterpretedFunction { name, file: None, first_line: None, ..*frame.function };
        let other = InterpretedFrame { function: function.into(), line: None, ..*frame };
        self.frames.get(&other).copied().unwrap_or_else(|| self.add(&other, new))
    }

    fn add(&mut self, frame: &InterpretedFrame, new: &mut Vec<Definition>) -> Addr {
        let InterpretedFrame { function, line, is_inlined, in_enclave } = frame;
        let next = self.latest_frames.get(function).map(|latest| latest.plus(FRAME_BYTES));
        let at = next.filter(|next| next.0 % SLOT_BYTES > FRAME_BYTES).unwrap_or_else(|| {
            // The first slot stays empty, for the headers of the ELF file.
            let used = &mut self.used[index_of(function.language)];
            *used += 1;
            let slot = addresses_of(function.language).start.plus(*used * SLOT_BYTES);
            let function = Function::of(function);
            self.text_bytes += function.text_bytes();
            new.push(Definition::Function { at: slot, function });
            slot.plus(1)
        });
        new.push(Definition::Frame { at, line: *line, inlined: *is_inlined, enclave: *in_enclave });
        self.latest_frames.insert(Arc::clone(function), at);
        self.frames.insert(frame.clone(), at);
        at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_with_many_lines_takes_a_second_slot_and_beyond_the_limit_all_share_one() {
        let (mut slots, mut new) = (Slots::default(), Vec::new());
        let mut at = |slots: &mut Slots, name, line| {
            slots.address_of(&InterpretedFrame::example(name, "a.py", line), &mut new).0 - START.0
        };
        assert_eq!([at(&mut slots, "f", 1), at(&mut slots, "g", 1)], [0x1001, 0x2001]);
        let lines = Vec::from_iter((1..=2049).map(|line| at(&mut slots, "f", line)));
        assert_eq!(
            [lines[0], lines[1], lines[2047], lines[2048]],
            [0x1001, 0x1003, 0x1fff, 0x3001]
        );
        slots.text_bytes = MAX_TEXT_BYTES;
        assert_eq!(["h", "i", "g"].map(|name| at(&mut slots, name, 1)), [0x4001, 0x4001, 0x2001]);
    }
}
