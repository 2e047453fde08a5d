//! Follows a thread state's chain of Python frames.

use super::evaluator::Evaluator;
use super::layout::{FrameKind, FrameLayout, Layout};
use crate::addr::Addr;
use crate::interpreter::{FrameNotes, MissingFrames, ParkedThread, RawFrame};
use crate::memory::{Memory, ReadError};
use crate::unwind::MAX_FRAMES;

/// From 3.14 the low bits of a frame's pointer to its code say how the reference is counted.
const TAG_BITS: u64 = 3;
/// `FRAME_OWNED_BY_CSTACK`, and from 3.14 `FRAME_OWNED_BY_INTERPRETER`.
const FIRST_ENTRY_OWNER: u8 = 3;
/// In 3.11, where a `_PyCFrame` has its innermost frame. The `_PyCFrame` before follows.
const CFRAME_INNERMOST: u64 = 8;

impl From<ReadError> for MissingFrames {
    fn from(_: ReadError) -> Self {
        Self::Inconsistent
    }
}

/// One reading of a parked thread.
pub struct Walk<'a> {
    pub layout: &'a Layout,
    pub evaluator: &'a Evaluator,
    pub thread: &'a ParkedThread<'a>,
    pub memory: &'a dyn Memory,
}

impl Walk<'_> {
    pub fn pointer(&self, record: Addr, offset: u64) -> Result<Addr, ReadError> {
        self.memory.word(record.plus(offset)).map(Addr)
    }

    /// The innermost frame of a thread state, or in 3.11 its innermost `_PyCFrame`.
    pub fn innermost(&self, state: Addr) -> Result<Addr, ReadError> {
        let innermost = self.pointer(state, self.layout.innermost)?;
        match self.layout.frame.kind {
            FrameKind::WithEntryFrames { has_cframe: true, .. } => self.pointer(innermost, 0),
            _ => Ok(innermost),
        }
    }

    /// Notes the frames from `innermost` on, all but their versions. Returns the address of the
    /// first record on the native stack, if there is one.
    pub fn note_frames(
        &self,
        innermost: Addr,
        notes: &mut FrameNotes,
    ) -> Result<Option<Addr>, MissingFrames> {
        let noted = match self.layout.frame.kind {
            FrameKind::Object => self.note_until(innermost, Addr(0), Addr(0), notes).map(|()| None),
            FrameKind::UnderCFrame => self.note_cframes(innermost, notes).map(|()| Some(innermost)),
            FrameKind::WithEntryFrames { owner, has_base_frame, .. } => {
                self.note_with_entries(innermost, (owner, has_base_frame), notes)
            }
        };
        // A stale pointer can lead in a circle while a frame is being linked.
        match noted {
            Err(MissingFrames::TooDeep) if self.is_circular(innermost) => {
                Err(MissingFrames::Inconsistent)
            }
            noted => noted,
        }
    }

    fn is_circular(&self, innermost: Addr) -> bool {
        let first = match self.layout.frame.kind {
            FrameKind::UnderCFrame => self.pointer(innermost, CFRAME_INNERMOST).ok(),
            _ => Some(innermost),
        };
        let caller = |at: &Addr| self.pointer(*at, self.layout.frame.caller).ok();
        let mut chain = std::iter::successors(first, caller).skip(MAX_FRAMES / 2);
        chain.next().is_none_or(|passed| chain.take(MAX_FRAMES / 2).any(|at| at == passed))
    }

    /// Returns a frame and its caller, in two reads and three words.
    fn frame(&self, at: Addr, anchor: Addr) -> Result<(RawFrame, Addr), ReadError> {
        let FrameLayout { kind, code, caller, instruction } = self.layout.frame;
        let (word, pair) = (
            |offset| self.memory.word(at.plus(offset)),
            |offset| (&self.memory).words::<2>(at.plus(offset)),
        );
        let ([code, caller], instruction) = match kind {
            FrameKind::Object => (pair(caller).map(|[a, b]| [b, a])?, word(instruction)?),
            FrameKind::UnderCFrame => {
                let [caller, instruction] = pair(caller)?;
                ([word(code)?, caller], instruction)
            }
            FrameKind::WithEntryFrames { .. } => (pair(code)?, word(instruction)?),
        };
        let function = Addr(code & !TAG_BITS);
        Ok((RawFrame { anchor, function, version: 0, position: instruction }, Addr(caller)))
    }

    fn note_until(
        &self,
        mut at: Addr,
        end: Addr,
        anchor: Addr,
        notes: &mut FrameNotes,
    ) -> Result<(), MissingFrames> {
        while at != end {
            let (frame, caller) = self.frame(at, anchor)?;
            notes.push(frame)?;
            at = caller;
        }
        Ok(())
    }

    fn note_cframes(&self, mut cframe: Addr, notes: &mut FrameNotes) -> Result<(), MissingFrames> {
        let read =
            |at: Addr| (&self.memory).words(at.plus(CFRAME_INNERMOST)).map(|it| it.map(Addr));
        let [mut innermost, mut before] = read(cframe)?;
        for _ in 0..MAX_FRAMES {
            // The last one is part of the thread state, and has no frames.
            if before == Addr(0) {
                return Ok(());
            }
            let next = read(before)?;
            self.note_until(innermost, next[0], cframe, notes)?;
            (cframe, [innermost, before]) = (before, next);
        }
        Err(MissingFrames::TooDeep)
    }

    fn note_with_entries(
        &self,
        mut at: Addr,
        (owner, has_base_frame): (u64, bool),
        notes: &mut FrameNotes,
    ) -> Result<Option<Addr>, MissingFrames> {
        let native = self.thread.native;
        let stack_pointers = || native.iter().map(|frame| frame.sp);
        let stack =
            stack_pointers().min().unwrap_or_default()..stack_pointers().max().unwrap_or_default();
        let (mut first_entry, mut anchored, mut from) = (None, 0, 0);
        for _ in 0..2 * MAX_FRAMES {
            if at == Addr(0) {
                // A frame without an entry frame after it has just been taken out of the chain.
                let is_complete = anchored == notes.frames.len();
                return is_complete.then_some(first_entry).ok_or(MissingFrames::Inconsistent);
            }
            // Where the native stack is known, an entry frame's address gives it away.
            let holder = stack.contains(&at).then(|| self.evaluator.holding(at, native, from));
            from = holder.flatten().unwrap_or(from);
            if holder.flatten().is_some() || (!self.thread.is_whole && self.is_entry(at, owner)?) {
                notes.frames[anchored..].iter_mut().for_each(|frame| frame.anchor = at);
                (first_entry, anchored) = (first_entry.or(Some(at)), notes.frames.len());
                at = self.pointer(at, self.layout.frame.caller)?;
                continue;
            }
            let (frame, caller) = self.frame(at, Addr(0))?;
            if !(has_base_frame && caller == Addr(0)) && notes.push(frame).is_err() {
                // The last stretch has no end, but it must be that of the next native frame.
                let next = self.evaluator.frames(native).find(|it| anchored == 0 || *it > from);
                let anchor = next.map(|index| native[index].sp).unwrap_or_default();
                notes.frames[anchored..].iter_mut().for_each(|frame| frame.anchor = anchor);
                break;
            }
            at = caller;
        }
        Err(MissingFrames::TooDeep)
    }

    fn is_entry(&self, frame: Addr, owner: u64) -> Result<bool, ReadError> {
        let mut byte = [0];
        self.memory.read(frame.plus(owner), &mut byte).map(|()| byte[0] >= FIRST_ENTRY_OWNER)
    }

    /// The first record on a native stack, of a thread that may well be another one. It takes one
    /// word for each frame, and at most `*budget`.
    pub fn first_anchor(&self, innermost: Addr, budget: &mut u32) -> Option<Addr> {
        if self.layout.frame.kind == FrameKind::UnderCFrame {
            return Some(innermost);
        }
        let mut at = innermost;
        while self.evaluator.holding(at, self.thread.native, 0).is_none() {
            *budget = budget.checked_sub(1).filter(|_| at != Addr(0))?;
            at = self.pointer(at, self.layout.frame.caller).ok()?;
        }
        Some(at)
    }
}
