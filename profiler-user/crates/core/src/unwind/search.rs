//! Finds, during a walk, the frame that holds some address of the stack.

use super::frame::{FrameState, Register};
use super::rule::{Cfa, Rule};
use crate::addr::{Addr, PAGE};
use crate::memory::Memory;

/// How far below rsp a thread may write: the red zone, and a call's return address.
const BELOW_RSP: u64 = 136;

/// A step by an unusual rule that leads further than this has gone to another stack.
const MAX_UNUSUAL_FRAME: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameSearch {
    start: Addr,
    len: u64,
    /// Whether the frame's rbp must be the address.
    is_frame_pointer: bool,
    passed: usize,
    found: bool,
}

impl FrameSearch {
    pub fn holding(start: Addr) -> Self {
        Self { start, len: 1, is_frame_pointer: false, passed: 0, found: false }
    }

    pub(crate) fn with_frame_pointer(at: Addr) -> Self {
        Self { is_frame_pointer: true, ..Self::holding(at) }
    }

    pub(crate) fn touching_page(at: Addr) -> Self {
        Self { len: PAGE + BELOW_RSP, ..Self::holding(at.page_start()) }
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn found_after(passed: usize) -> Self {
        Self { passed, found: true, ..Self::holding(Addr(0)) }
    }

    /// How many frames lie further in than the one that was found.
    pub fn result(&self) -> Option<usize> {
        self.found.then_some(self.passed)
    }

    /// `frame` has the stack from `sp` up to `caller_sp`.
    pub(super) fn visit(
        &mut self,
        frame: &mut FrameState,
        rule: Option<&Rule>,
        [sp, caller_sp]: [Addr; 2],
        stack: &impl Memory,
    ) {
        if self.found {
            return;
        }
        let is_usual = rule.is_none_or(|rule| {
            !rule.is_signal_frame
                && matches!(rule.cfa, Cfa::Offset(Register::RSP | Register::RBP, _))
        });
        self.found = (is_usual || caller_sp <= sp.plus(MAX_UNUSUAL_FRAME))
            && sp < self.start.plus(self.len)
            && self.start < caller_sp
            && (!self.is_frame_pointer || frame.value(Register::RBP, stack) == Ok(self.start.0));
        self.passed += usize::from(!self.found);
    }
}
