//! Completes a capture: unwinds the stacks that its reader could only copy, and adds the markers.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_core::cause::Cause;
use sgxprof_core::enclave::StateError;
use sgxprof_core::marker::Marker;
use sgxprof_core::memory::{Copied, Memory, ReadError};
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::sampler::{
    Boundary, Capture, Generation, Ocall, PartEnd, RawStack, Splice, StackPart, WhyUnread,
};
use sgxprof_core::unwind::{End, FrameSearch, Pc, Register, Target, Unwinder};

use crate::processes::{Process, Region};

/// One sample's frames, from the leaf to the root.
#[derive(Debug, Default)]
pub struct Chain {
    pub kernel: Vec<Addr>,
    pub user: Vec<Pc>,
    /// The innermost reason why it is not whole.
    pub flaw: Option<Cause>,
    /// How many of the user frames are markers ahead of the first real one.
    pub leading_markers: usize,
    /// Whether the OCALL that the reader found has turned out to be another thread's.
    pub is_others_ocall: bool,
    /// The capture's, once it has been through the whole stack.
    pub search: Option<FrameSearch>,
}

impl Chain {
    fn mark(&mut self, marker: Marker) {
        self.user.push(Pc::Interrupted(marker.address()));
    }

    fn mark_hidden(&mut self, hidden: WhyUnread) {
        if !matches!(
            hidden,
            WhyUnread::State(StateError::Production | StateError::ReadLimit | StateError::Paging)
        ) {
            self.mark(Marker::Unconfirmed);
        }
        self.mark(Marker::Enclave);
        self.flaw.get_or_insert(hidden.into());
    }

    /// Moves an OCALL's enclave frames, which follow the host's `len` ones, to their place.
    fn splice(&mut self, ocall: Ocall, (len, host_flaw): (usize, Option<Cause>)) {
        if let Err(hidden) = ocall.entry {
            self.mark_hidden(hidden);
        }
        // The frames up to a cut are all that the search can have seen.
        let sound = len - usize::from(host_flaw.is_some()).min(len);
        let found = self.search.and_then(|search| search.result()).filter(|index| *index < sound);
        match (ocall.splice, found) {
            (Splice::Leaf, _) => {
                self.leading_markers = ocall.entry.map_or(self.user.len() - len, |_| 0);
                self.user.rotate_left(len);
            }
            (_, Some(index)) => self.user[index..].rotate_left(len - index),
            (Splice::FoundOrRoot, None) => {}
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
        (self.flaw, self.leading_markers) = (None, 1);
    }

    pub fn is_the_profilers(&self) -> bool {
        self.user == [Pc::Interrupted(Marker::Profiler.address())]
    }

    /// Makes `function` the leaf.
    pub fn end_in(&mut self, function: Addr) {
        self.user.insert(0, Pc::Interrupted(function));
        self.leading_markers += 1;
    }
}

/// Looks at a process's code on behalf of one sample.
pub trait CodeFinder {
    /// Makes the region at `at` ready, if there is one and the process has time left for that.
    fn resolve(&mut self, process: &mut Process, at: Addr);

    fn is_still_loaded(&mut self, process: &mut Process, at: Addr) -> bool;
}

pub struct Assembler {
    call_graph: CallGraph,
    unwinder: Unwinder,
    pub chain: Chain,
}

impl Assembler {
    pub fn new(call_graph: CallGraph) -> Self {
        Self { call_graph, unwinder: Unwinder::new(call_graph.method()), chain: Chain::default() }
    }

    /// Fills the chain.
    pub fn assemble(
        &mut self,
        capture: &Capture,
        process: &mut Process,
        code: &mut impl CodeFinder,
    ) {
        self.begin(capture.header.boundary);
        let mut frames = &capture.frames[..];
        let mut copies = raw_stacks(capture);
        let (mut in_enclave, mut host) = (0, (0, None));
        self.chain.search = capture.header.search;
        for &StackPart { place, frames: count, end } in &capture.parts {
            let own = frames.split_off(..usize::from(count)).unwrap_or_default();
            if place == Place::Kernel {
                self.chain.kernel.extend(own.iter().map(|pc| pc.addr()));
                continue;
            }
            let (entry, earlier) = match capture.header.boundary {
                Boundary::Inside { entry, .. }
                | Boundary::InOcall(Ocall { entry: Ok(entry), .. })
                    if place == Place::Enclave =>
                {
                    (Some(entry), in_enclave)
                }
                _ => (None, 0),
            };
            let start = self.chain.user.len();
            let current = self.take_frames(own, capture.header.generation, process, code);
            let copy = if end == PartEnd::Copied { copies.next() } else { None };
            let is_searched =
                (place == Place::Host) == matches!(capture.header.boundary, Boundary::InOcall(_));
            self.unwinder.search = self.chain.search.filter(|_| is_searched);
            let flaw = match (end, copy) {
                (PartEnd::Is32Bit, _) => Some(Cause::IS_32_BIT),
                (PartEnd::NoRoom, _) => Some(Cause::RULES_NOT_READY),
                _ if !current => Some(Cause::REMAPPED),
                (_, Some(copy)) => self.resume(copy, earlier + own.len(), entry, process, code),
                (PartEnd::Cut(cut), _) => Some(cut.into()),
                (PartEnd::Unconfirmed, _) => Some(Cause::HOST_UNCONFIRMED),
                (PartEnd::Whole | PartEnd::Copied, _) => None,
            };
            self.chain.search = self.unwinder.search.or(self.chain.search);
            let flaw = self.vouch(start, process, code).or(flaw);
            in_enclave += if place == Place::Enclave { self.chain.user.len() - start } else { 0 };
            if let Some(flaw) = flaw.filter(|_| self.call_graph != CallGraph::None) {
                self.chain.flaw.get_or_insert(flaw);
                self.chain.mark(Marker::Cut);
            }
            if place == Place::Host {
                host = (self.chain.user.len(), self.chain.flaw);
            }
        }
        if let Boundary::InOcall(ocall) = capture.header.boundary {
            self.chain.splice(ocall, host);
        }
    }

    fn begin(&mut self, boundary: Boundary) {
        let chain = &mut self.chain;
        chain.kernel.clear();
        chain.user.clear();
        chain.flaw = None;
        chain.is_others_ocall = false;
        match boundary {
            Boundary::Outside | Boundary::InOcall(_) | Boundary::Inside { entering: false, .. } => {
            }
            Boundary::Inside { entering: true, .. } => chain.mark(Marker::Eenter),
            Boundary::Exiting => chain.mark(Marker::Eexit),
            Boundary::Unread(hidden) => chain.mark_hidden(hidden),
        }
        chain.leading_markers = chain.user.len();
    }

    /// Takes a reader's frames for as long as each lies in code that the reader knew. From the
    /// first that does not, the reader went on by the rules of code that had been replaced.
    fn take_frames(
        &mut self,
        frames: &[Pc],
        generation: Generation,
        process: &mut Process,
        code: &mut impl CodeFinder,
    ) -> bool {
        let mut known = Range::default();
        frames.iter().all(|pc| {
            self.chain.user.push(*pc);
            let at = pc.for_lookup();
            if !known.contains(&at) {
                let is_known =
                    |it: &&Region| it.ready.as_ref().is_some_and(|it| it.since <= generation);
                let Some(region) = process.space.at(at).filter(is_known) else {
                    code.resolve(process, at);
                    return false;
                };
                known = region.range.clone();
            }
            true
        })
    }

    /// Checks the frames from `start` on against the enclave's code, and names those that have no
    /// image. From one whose code may have been replaced, neither names nor callers are sure.
    fn vouch(
        &mut self,
        start: usize,
        process: &mut Process,
        code: &mut impl CodeFinder,
    ) -> Option<Cause> {
        let mut sound = Range::default();
        for index in start..self.chain.user.len() {
            let at = self.chain.user[index].for_lookup();
            if sound.contains(&at) {
                continue;
            }
            let is_unseen = |it: &Region| it.ready.is_none() && it.backing.is_enclave();
            let doubt = match code.is_still_loaded(process, at) {
                true => {
                    process.space.at(at).is_some_and(is_unseen).then_some(Cause::RULES_NOT_READY)
                }
                false => Some(Cause::REMAPPED),
            };
            if doubt.is_some() {
                self.chain.user.truncate(index);
                if index == start {
                    self.chain.mark(Marker::Enclave);
                }
                return doubt;
            }
            let has_image = |it: &Region| it.ready.as_ref().is_some_and(|it| it.image.is_some());
            match process.space.at(at) {
                Some(it) if !has_image(it) && it.backing.is_enclave() => {
                    self.chain.user[index] = Pc::Interrupted(Marker::Jit.address());
                }
                region => sound = region.map(|it| it.range.clone()).unwrap_or_default(),
            }
        }
        None
    }

    fn resume(
        &mut self,
        copy: RawStack,
        earlier: usize,
        entry: Option<Addr>,
        process: &mut Process,
        code: &mut impl CodeFinder,
    ) -> Option<Cause> {
        let mut frame = *copy.frame;
        let sp = frame.known(Register::RSP).map(Addr).unwrap_or_default();
        let stack = Copied { start: sp, bytes: copy.bytes };
        let user = &mut self.chain.user;
        let start = user.len();
        loop {
            let target =
                Target { map: &process.space, stack: &stack, code: &MachineCode(process), entry };
            match self.unwinder.walk(&mut frame, earlier + user.len() - start, &target, user) {
                End::Whole => return None,
                End::Cut(cut) => return Some(cut.into()),
                End::NotReady => code.resolve(process, frame.pc.for_lookup()),
            }
            if process.space.at(frame.pc.for_lookup()).is_some_and(|it| it.ready.is_none()) {
                user.push(frame.pc);
                return Some(Cause::RULES_NOT_READY);
            }
        }
    }
}

pub fn raw_stacks(capture: &Capture) -> impl Iterator<Item = RawStack<'_>> {
    let mut bytes = &capture.bytes[..];
    capture.copies.iter().map_while(move |copy| {
        Some(RawStack { frame: &copy.frame, bytes: bytes.split_off(..copy.len as usize)? })
    })
}

/// Code from its file, or else from the process.
pub struct MachineCode<'a>(pub &'a Process);

impl Memory for MachineCode<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.0.space.read(at, into).or_else(|_| self.0.memory.as_deref().read(at, into))
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::mapping::{Backing, Mapping};
    use sgxprof_core::sampler::StackCopy;
    use sgxprof_core::unwind::{Frame, Method};

    use super::*;

    /// The frames of a host chain 1, 2, 3 and an enclave's 8, 9, whose search has passed `found`.
    fn spliced(splice: Splice, found: Option<usize>, host_flaw: Option<Cause>) -> Vec<u64> {
        let user = [1, 2, 3, 8, 9].map(|it| Pc::Return(Addr(it))).into();
        let mut chain =
            Chain { user, search: found.map(FrameSearch::found_after), ..Chain::default() };
        chain.splice(Ocall { entry: Ok(Addr(9)), splice }, (3, host_flaw));
        chain.user.iter().map(|pc| pc.addr().0).collect()
    }

    /// That of a process which has no time left.
    struct Overdrawn;

    impl CodeFinder for Overdrawn {
        fn resolve(&mut self, _: &mut Process, _: Addr) {}

        fn is_still_loaded(&mut self, _: &mut Process, _: Addr) -> bool {
            true
        }
    }

    #[test]
    fn code_that_nobody_has_looked_at_gets_a_marker_and_no_name() {
        let mut process = Process::running(sgxprof_os::procfs::own_pid());
        process.space.map(Mapping { range: Addr(0x1000)..Addr(0x2000), backing: Backing::Enclave });
        let frame = Frame::new(Pc::Interrupted(Addr(0x1800)));
        let capture = Capture {
            parts: vec![StackPart { place: Place::Enclave, frames: 0, end: PartEnd::Copied }],
            copies: vec![StackCopy { frame, len: 0 }],
            ..Capture::default()
        };
        let mut assembler = Assembler::new(CallGraph::Unwind(Method::Auto));
        assembler.assemble(&capture, &mut process, &mut Overdrawn);
        let markers = [Marker::Enclave, Marker::Cut].map(|it| Pc::Interrupted(it.address()));
        assert_eq!(assembler.chain.user, markers);
        assert_eq!(assembler.chain.flaw, Some(Cause::RULES_NOT_READY));
    }

    #[test]
    fn an_ocalls_caller_goes_between_its_handler_and_the_frame_that_entered() {
        assert_eq!(spliced(Splice::Found, Some(2), None), [1, 2, 8, 9, 3]);
        assert_eq!(spliced(Splice::Leaf, None, None), [8, 9, 1, 2, 3]);
        assert_eq!(spliced(Splice::FoundOrRoot, None, None), [1, 2, 3, 8, 9]);
    }

    #[test]
    fn a_caller_that_may_be_another_threads_is_left_out() {
        assert_eq!(spliced(Splice::Found, None, None), [1, 2, 3]);
        assert_eq!(spliced(Splice::Found, Some(2), Some(Cause::REMAPPED)), [1, 2, 3]);
    }
}
