//! One sample's frames while they are put together.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_core::cause::Cause;
use sgxprof_core::enclave::StateError;
use sgxprof_core::interpreted::InterpretedFrame;
use sgxprof_core::interpreter::{FrameNotes, PlacedFrame};
use sgxprof_core::marker::Marker;
use sgxprof_core::sample::{Code, Frame};
use sgxprof_core::sampler::{Boundary, Ocall, Splice, WhyUnread};
use sgxprof_core::unwind::{FrameSearch, NativeFrame, Pc};

use crate::images::ProcessCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Native(NativeFrame),
    /// An index into the stack's interpreted frames.
    Interpreted(usize),
    Marker(Marker),
}

/// The frames go from the leaf to the root.
#[derive(Debug, Default)]
pub struct CallStack {
    pub kernel: Vec<Addr>,
    pub user: Vec<Entry>,
    /// The innermost reason why it is not whole.
    pub flaw: Option<Cause>,
    /// How many of the user frames come before the first one that was unwound.
    pub added_leaves: usize,
    /// Whether the OCALL that the reader found has turned out to be another thread's.
    pub is_others_ocall: bool,
    /// The capture's search, once it has been through the whole stack.
    pub search: Option<FrameSearch>,
    /// What the reader and the builder have noted of an interpreter's frames.
    pub notes: FrameNotes,
    interpreted: Vec<InterpretedFrame>,
}

impl CallStack {
    /// Empties it, and adds the markers for what the thread was doing.
    pub(super) fn begin(&mut self, boundary: Boundary) {
        self.kernel.clear();
        self.user.clear();
        self.notes.clear();
        (self.flaw, self.is_others_ocall) = (None, false);
        match boundary {
            Boundary::Exiting | Boundary::InOcall(Ocall { splice: Splice::Exit, .. }) => {
                self.mark(Marker::Eexit)
            }
            Boundary::Outside | Boundary::InOcall(_) | Boundary::Inside { entering: false, .. } => {
            }
            Boundary::Inside { entering: true, .. } => self.mark(Marker::Eenter),
            Boundary::Unread(why) => self.mark_unread(why),
        }
        self.added_leaves = self.user.len();
    }

    pub(super) fn mark(&mut self, marker: Marker) {
        self.user.push(Entry::Marker(marker));
    }

    fn mark_unread(&mut self, why: WhyUnread) {
        use StateError::{Paging, Production, ReadLimit};
        if !matches!(why, WhyUnread::State(Production | ReadLimit | Paging)) {
            self.mark(Marker::Unconfirmed);
        }
        self.mark(Marker::Enclave);
        self.flaw.get_or_insert(why.into());
    }

    /// A library OS's stack begins in its enclave. The host's, whose frames are the last ones from
    /// `start` on, ends in one of several labels of `entry_code`, which would split each call path
    /// in as many. So that frame is dropped, unless the thread is running it.
    pub(super) fn drop_entry_frame(
        &mut self,
        start: usize,
        entry_code: &Range<Addr>,
        boundary: &mut Boundary,
    ) {
        let Some(Entry::Native(root)) = self.user[start..].last() else { return };
        let is_only_frame = self.user.len() == start + 1;
        let is_entry = entry_code.contains(&root.pc.for_lookup());
        if let (true, Boundary::InOcall(Ocall { splice: splice @ Splice::Found, .. })) =
            (is_entry, &mut *boundary)
        {
            *splice = Splice::FoundOrRoot;
        }
        match (is_entry, boundary) {
            // The thread has yet to enter, or serves the exitless calls of others.
            (false, Boundary::InOcall(Ocall { entry: Err(_), splice })) => *splice = Splice::Found,
            (false, _) | (_, Boundary::Outside) => {}
            (_, Boundary::InOcall(Ocall { splice: Splice::FoundOrRoot, .. })) if is_only_frame => {}
            _ => self.user.truncate(self.user.len() - 1),
        }
    }

    /// Moves an OCALL's enclave frames, which follow the host's `len` ones, to their place.
    pub(super) fn splice(&mut self, ocall: Ocall, (len, host_flaw): (usize, Option<Cause>)) {
        if let Err(why) = ocall.entry {
            self.mark_unread(why);
        }
        // The frames up to a cut are all that the search can have seen.
        let sound = len - usize::from(host_flaw.is_some()).min(len);
        let found = self.search.and_then(|search| search.result()).filter(|index| *index < sound);
        match (ocall.splice, found) {
            (Splice::Leaf, _) => {
                self.added_leaves = ocall.entry.map_or(self.user.len() - len, |_| 0);
                self.user.rotate_left(len);
            }
            (_, Some(index)) => self.user[index..].rotate_left(len - index),
            (Splice::FoundOrRoot | Splice::Exit, None) => {}
            (Splice::Found, None) => {
                self.user.truncate(len);
                self.flaw = host_flaw;
                self.is_others_ocall = true;
            }
        }
    }

    /// Replaces all frames, since the time went to one of our own probes.
    pub fn give_to_profiler(&mut self) {
        self.kernel.clear();
        self.user.clear();
        self.mark(Marker::Profiler);
        (self.flaw, self.added_leaves) = (None, 1);
    }

    pub fn add_leaf(&mut self, function: Addr) {
        self.user.insert(0, Entry::Native(Pc::Interrupted(function).into()));
        self.added_leaves += 1;
    }

    pub fn native_frames(&self) -> Vec<NativeFrame> {
        let native =
            |entry: &Entry| if let Entry::Native(frame) = entry { Some(*frame) } else { None };
        self.user.iter().filter_map(native).collect()
    }

    /// Puts each frame before the native one that runs it, or in its place if that `is_generated`.
    /// Those whose native frames were cut off follow the marker of the cut, if there is just one.
    pub fn insert_interpreted(
        &mut self,
        mut placed: Vec<PlacedFrame>,
        is_generated: impl Fn(Addr) -> bool,
    ) {
        const CUT: Entry = Entry::Marker(Marker::Cut);
        placed.sort_by_key(|frame| frame.native.unwrap_or(usize::MAX));
        let has_one_cut = self.user.iter().filter(|entry| **entry == CUT).count() == 1;
        let mut waiting = placed.iter().enumerate().peekable();
        let mut merged = Vec::with_capacity(self.user.len() + placed.len());
        let mut add_frames_of = |native: Option<usize>, merged: &mut Vec<Entry>| {
            let before = merged.len();
            while let Some((index, _)) = waiting.next_if(|(_, frame)| frame.native == native) {
                merged.push(Entry::Interpreted(index));
            }
            merged.len() > before
        };
        let mut native = 0;
        for &entry in &self.user {
            if let Entry::Native(frame) = entry {
                let has_frames = add_frames_of(Some(native), &mut merged);
                native += 1;
                if has_frames && is_generated(frame.pc.for_lookup()) {
                    continue;
                }
            }
            merged.push(entry);
            if entry == CUT && has_one_cut {
                add_frames_of(None, &mut merged);
            }
        }
        self.user = merged;
        self.interpreted = placed.into_iter().map(|placed| placed.frame).collect();
    }

    /// The user frames, each with its code. `visit` sees each range of code at least once.
    pub fn frames<'a>(
        &'a self,
        process: &'a ProcessCode,
        mut visit: impl FnMut(&Code),
    ) -> Vec<Frame<'a>> {
        let mut code: Option<&Code> = None;
        let frame = |entry: &Entry| match *entry {
            Entry::Marker(marker) => Frame::Marker(marker),
            Entry::Interpreted(index) => Frame::Interpreted(&self.interpreted[index]),
            Entry::Native(frame) => {
                let at = frame.pc.for_lookup();
                if !code.is_some_and(|code| code.range.contains(&at)) {
                    code = process.regions.at(at).and_then(|region| region.code.as_ref());
                    code.into_iter().for_each(&mut visit);
                }
                Frame::Native { at, code }
            }
        };
        self.user.iter().map(frame).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The frames of a host stack 1, 2, 3 and an enclave's 8, 9, whose search has passed `found`.
    fn spliced(splice: Splice, found: Option<usize>, host_flaw: Option<Cause>) -> Vec<u64> {
        let entry = |at| Entry::Native(Pc::Return(Addr(at)).into());
        let (user, search) =
            ([1, 2, 3, 8, 9].map(entry).into(), found.map(FrameSearch::found_after));
        let mut stack = CallStack { user, search, ..CallStack::default() };
        stack.splice(Ocall { entry: Ok(Addr(9)), splice }, (3, host_flaw));
        stack.user.iter().map(|own| (0..10).find(|at| entry(*at) == *own).unwrap()).collect()
    }

    #[test]
    fn an_ocalls_caller_goes_between_its_handler_and_the_frame_that_entered() {
        assert_eq!(spliced(Splice::Found, Some(2), None), [1, 2, 8, 9, 3]);
        assert_eq!(spliced(Splice::Leaf, None, None), [8, 9, 1, 2, 3]);
        assert_eq!(spliced(Splice::FoundOrRoot, None, None), [1, 2, 3, 8, 9]);
    }

    /// A library OS's host frames, of which 3 is its entry code and 0 a cut, and its enclave's 8, 9.
    fn rooted(host: &[u64], splice: Splice) -> Vec<u64> {
        let entry = |at| match at {
            0 => Entry::Marker(Marker::Cut),
            _ => Entry::Native(Pc::Interrupted(Addr(at)).into()),
        };
        let mut stack =
            CallStack { user: host.iter().copied().map(entry).collect(), ..CallStack::default() };
        let mut boundary = Boundary::InOcall(Ocall { entry: Ok(Addr(9)), splice });
        stack.drop_entry_frame(0, &(Addr(3)..Addr(4)), &mut boundary);
        let (Boundary::InOcall(ocall), len) = (boundary, stack.user.len()) else { panic!() };
        stack.user.extend([8, 9].map(entry));
        stack.splice(ocall, (len, None));
        stack.user.iter().map(|own| (0..10).find(|at| entry(*at) == *own).unwrap()).collect()
    }

    #[test]
    fn the_entry_code_proves_a_library_oss_ocall_and_shows_only_while_it_runs() {
        assert_eq!(rooted(&[1, 2, 3], Splice::Found), [1, 2, 8, 9]);
        assert_eq!(rooted(&[3], Splice::Found), [3, 8, 9]);
        assert_eq!(rooted(&[3], Splice::Exit), [8, 9]);
        assert_eq!(rooted(&[3], Splice::Leaf), [8, 9]);
        assert_eq!(rooted(&[1, 0], Splice::Found), [1, 0]);
        assert_eq!(rooted(&[1, 2], Splice::Found), [1, 2]);
    }

    #[test]
    fn a_caller_that_may_be_another_threads_is_left_out() {
        assert_eq!(spliced(Splice::Found, None, None), [1, 2, 3]);
        assert_eq!(spliced(Splice::Found, Some(2), Some(Cause::REMAPPED)), [1, 2, 3]);
    }
}
