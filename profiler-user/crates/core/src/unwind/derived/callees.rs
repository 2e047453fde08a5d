//! Finds the functions that never return, such as `exit`. What follows a call to one is other code,
//! with another depth of stack.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Decoder, DecoderError, DecoderOptions};

use super::ImageCode;
use crate::addr::ElfAddr;
use crate::unwind::flow::Flow;

/// `__assert_fail` calls `abort`, which calls `_Exit`.
const MAX_DEPTH: u32 = 3;
const MAX_INSTRUCTIONS_OF_FUNCTION: usize = 1024;
const MAX_INSTRUCTIONS: usize = 1 << 22;

pub struct Callees<'a> {
    pub code: &'a dyn ImageCode,
    /// By address and depth.
    known: BTreeMap<(u64, u32), bool>,
    instructions_left: usize,
}

impl<'a> Callees<'a> {
    pub fn new(code: &'a dyn ImageCode) -> Self {
        Self { code, known: BTreeMap::new(), instructions_left: MAX_INSTRUCTIONS }
    }

    /// It is true wherever there is doubt.
    pub fn may_return(&mut self, function: u64) -> bool {
        self.at_depth(function, 0)
    }

    fn at_depth(&mut self, function: u64, depth: u32) -> bool {
        if depth == MAX_DEPTH {
            return true;
        }
        self.known.get(&(function, depth)).copied().unwrap_or_else(|| {
            let may_return = self.exhaust_paths(function, depth).is_none();
            self.known.insert((function, depth), may_return);
            may_return
        })
    }

    /// Returns `None` at the first path that may lead back to the caller.
    fn exhaust_paths(&mut self, function: u64, depth: u32) -> Option<()> {
        let (mut pending, mut seen) = (vec![function], BTreeSet::new());
        let mut buffer = [0; 256];
        while let Some(start) = pending.pop() {
            // A read fails if it reaches beyond its segment.
            let mut lengths = [buffer.len(), 64, 16].into_iter();
            let len = lengths
                .find(|len| self.code.read_code(ElfAddr(start), &mut buffer[..*len]).is_some())?;
            let mut decoder = Decoder::with_ip(64, &buffer[..len], start, DecoderOptions::NONE);
            while !seen.contains(&decoder.ip()) {
                let (at, instruction) = (decoder.ip(), decoder.decode());
                if decoder.last_error() == DecoderError::NoMoreBytes && at != start {
                    pending.push(at);
                    break;
                }
                seen.insert(at);
                self.instructions_left = (self.instructions_left.checked_sub(1))
                    .filter(|_| seen.len() <= MAX_INSTRUCTIONS_OF_FUNCTION)?;
                match Flow::of(&instruction) {
                    Flow::Return | Flow::IndirectJump | Flow::Invalid => return None,
                    Flow::Stop => break,
                    Flow::Call(Some(callee)) if !self.at_depth(callee, depth + 1) => break,
                    Flow::Next | Flow::Call(_) => {}
                    Flow::Branch(target) => pending.push(target),
                    Flow::Jump(target) => {
                        pending.push(target);
                        break;
                    }
                }
            }
        }
        Some(())
    }
}
