//! Finds the thread state of a sampled thread.
//!
//! In an enclave the FS base says which one it is. Elsewhere it is the one whose frames lead into
//! the sampled stack. Neither needs the GIL, thread-local storage or a thread id of the host.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::frames::Walk;
use super::layout::{FrameKind, Layout, NEXT_THREAD};
use crate::addr::Addr;
use crate::hash::slot_of;
use crate::interpreter::{FrameNotes, MissingFrames};
use crate::memory::Memory;

const REMEMBERED_THREADS: usize = 4096;

/// A remembered state has a hash of its thread in these top bits, which no address uses.
const HASH_BITS: u32 = 17;

/// The most thread states, interpreters and frames that one search looks at.
const MAX_STEPS: u32 = 16_384;

/// For every so many steps of a search that failed, one later search is left out.
const STEPS_PER_SKIPPED_SEARCH: u32 = 32;

/// Up to 3.10, this much of two native frames is searched for a pointer to their Python frame.
const MAX_SEARCHED_BYTES: usize = 2048;

pub struct Threads {
    /// `_PyRuntime`.
    runtime: Addr,
    remembered: Box<[AtomicU64]>,
    searches_to_skip: AtomicU32,
}

/// How well a thread state's frames fit the sampled stack, from the best on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    /// The evaluator's innermost frame is not among them. It is just beginning or ending, or else
    /// it belongs to the thread's state in another interpreter.
    AllButInnermost,
    /// The native stack is cut before any of them.
    Unknown,
}

impl Threads {
    pub fn new(runtime: Addr) -> Self {
        let remembered = (0..REMEMBERED_THREADS).map(|_| AtomicU64::new(0)).collect();
        Self { runtime, remembered, searches_to_skip: AtomicU32::new(0) }
    }

    /// Notes the frames of the walk's thread.
    pub fn read_frames(&self, walk: &Walk, notes: &mut FrameNotes) -> Result<(), MissingFrames> {
        let thread = walk.thread;
        let key = thread.fs_base.map_or(thread.tid.0.into(), |base| base.0);
        let slot = &self.remembered[slot_of::<REMEMBERED_THREADS>(key)];
        // A state that was freed and has gone to another thread has that thread's id.
        let entry = |state: Addr| {
            let id = walk.pointer(state, walk.layout.thread_id).ok()?;
            let hash = slot_of::<{ 1 << HASH_BITS }>(key ^ id.0.rotate_left(23)) as u64;
            let is_own = thread.fs_base.is_none_or(|base| base == id);
            is_own.then_some(state.0 | hash << (u64::BITS - HASH_BITS))
        };
        let remembered = slot.load(Relaxed);
        let state = Addr(remembered << HASH_BITS >> HASH_BITS);
        if remembered != 0 && entry(state) == Some(remembered) {
            match note_if_fitting(walk, state, notes) {
                Ok(Fit::AllButInnermost) if self.has_several_interpreters(walk) => {}
                Ok(_) => return Ok(()),
                Err(MissingFrames::TooDeep) => return Err(MissingFrames::TooDeep),
                Err(_) => {}
            }
            notes.clear();
        }
        let evaluating = walk.evaluator.frames(thread.native).take(2).count();
        let may_be_found = evaluating > 0 || thread.fs_base.is_some();
        match may_be_found.then(|| self.search(walk)).flatten() {
            Some(state) => {
                slot.store(entry(state).unwrap_or(0), Relaxed);
                note_if_fitting(walk, state, notes).map(drop)
            }
            // It runs no Python, or only just begins to.
            None if evaluating == 0 || !walk.evaluator.is_exact => Ok(()),
            None if evaluating == 1 && walk.evaluator.frames(thread.native).next() == Some(0) => {
                Err(MissingFrames::Unconfirmed)
            }
            None => Err(MissingFrames::Inconsistent),
        }
    }

    /// Before 3.12, `_PyRuntime` names the thread that is shutting it down, just before its list.
    pub fn is_finalizing(&self, layout: &Layout, memory: &dyn Memory) -> bool {
        memory.word(self.runtime.plus(layout.lists.first_interpreter).minus(16)) != Ok(0)
    }

    fn has_several_interpreters(&self, walk: &Walk) -> bool {
        let lists = walk.layout.lists;
        let first = walk.pointer(self.runtime, lists.first_interpreter);
        first.and_then(|first| walk.pointer(first, lists.next_interpreter)) != Ok(Addr(0))
    }

    /// Other threads change the lists meanwhile, so nothing is taken from them on trust.
    fn search(&self, walk: &Walk) -> Option<Addr> {
        if self.searches_to_skip.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return None;
        }
        let (lists, fs_base) = (walk.layout.lists, walk.thread.fs_base);
        let follow = |record, offset| walk.pointer(record, offset).ok().filter(|it| it.0 != 0);
        // A stale pointer on the stack can make a second state seem to fit.
        let may_be_misled = walk.layout.frame.kind == FrameKind::Object && fs_base.is_none();
        let (mut best, mut is_tied, mut budget) = (None, false, MAX_STEPS);
        let mut interpreter = follow(self.runtime, lists.first_interpreter);
        let mut state = interpreter.and_then(|first| follow(first, lists.first_thread));
        while let (Some(current), 1..) = (interpreter, budget) {
            budget -= 1;
            let Some(candidate) = state else {
                interpreter = follow(current, lists.next_interpreter);
                state = interpreter.and_then(|next| follow(next, lists.first_thread));
                continue;
            };
            if fs_base.is_none_or(|base| follow(candidate, walk.layout.thread_id) == Some(base))
                && let Some(fit) = fit_of(walk, candidate, &mut budget)
                && (fit != Fit::Unknown || fs_base.is_some())
            {
                if fit == Fit::Exact && !may_be_misled {
                    return Some(candidate);
                }
                match best {
                    Some((better, _)) if better < fit => {}
                    Some((same, _)) if same == fit => is_tied = true,
                    _ => (best, is_tied) = (Some((fit, candidate)), false),
                }
            }
            state = follow(candidate, NEXT_THREAD);
        }
        let found = best.filter(|_| !is_tied).map(|(_, state)| state);
        if found.is_none() {
            self.searches_to_skip.store((MAX_STEPS - budget) / STEPS_PER_SKIPPED_SEARCH, Relaxed);
        }
        found
    }
}

fn note_if_fitting(walk: &Walk, state: Addr, notes: &mut FrameNotes) -> Result<Fit, MissingFrames> {
    let innermost = walk.innermost(state)?;
    let anchor = walk.note_frames(innermost, notes)?;
    fit(walk, innermost, anchor).ok_or(MissingFrames::Inconsistent)
}

/// The same fit without the frames, for a state that may be another thread's.
fn fit_of(walk: &Walk, state: Addr, budget: &mut u32) -> Option<Fit> {
    let innermost = walk.innermost(state).ok()?;
    let has_anchors = walk.layout.frame.kind != FrameKind::Object;
    let anchor = has_anchors.then(|| walk.first_anchor(innermost, budget)).flatten();
    let is_own = walk.thread.fs_base.is_some();
    // Without any frame it would fit every thread that is entering the evaluator.
    let has_frames = anchor.map_or(!has_anchors && innermost != Addr(0), |anchor| {
        walk.evaluator.holding(anchor, walk.thread.native, 0).is_some()
    });
    fit(walk, innermost, anchor).filter(|_| has_frames || is_own)
}

/// `anchor` is the state's first record on a native stack.
fn fit(walk: &Walk, innermost: Addr, anchor: Option<Addr>) -> Option<Fit> {
    let (thread, evaluator) = (walk.thread, walk.evaluator);
    let holder = match anchor {
        Some(anchor) => evaluator.holding(anchor, thread.native, 0),
        None if walk.layout.frame.kind != FrameKind::Object || innermost == Addr(0) => None,
        None if thread.fs_base.is_some() => evaluator.frames(thread.native).next(),
        None => evaluator.frames(thread.native).take(2).find(|at| points_to(walk, *at, innermost)),
    };
    let inside = evaluator.frames(thread.native).take_while(|index| Some(*index) != holder);
    match (holder, inside.take(2).count()) {
        (Some(_), inside) if inside == 0 || !evaluator.is_exact => Some(Fit::Exact),
        (None, inside) if !thread.is_whole && (inside < 2 || !evaluator.is_exact) => {
            Some(Fit::Unknown)
        }
        (_, 1) => Some(Fit::AllButInnermost),
        _ => None,
    }
}

/// Whether a frame of the evaluator, or its caller's, has a pointer to a Python frame. The caller
/// needs that afterwards, so it is in one of the two or in a register that the evaluator has saved.
fn points_to(walk: &Walk, index: usize, frame: Addr) -> bool {
    let native = walk.thread.native;
    let (start, end) = (native[index].sp, native[(index + 2).min(native.len() - 1)].sp);
    let mut buffer = [[0; 8]; MAX_SEARCHED_BYTES / 8];
    let words = (end.above(start).unwrap_or(0) as usize / 8).min(buffer.len());
    let words = &mut buffer[..words];
    walk.memory.read(start, words.as_flattened_mut()).is_ok()
        && words.contains(&frame.0.to_le_bytes())
}
