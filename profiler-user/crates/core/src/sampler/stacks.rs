//! Reads the stacks of one sample, and keeps only what is known to belong together.

use std::cell::Cell;
use std::sync::Arc;

use sgxprof_ebpf::counters::Kind;
use sgxprof_ebpf::thread::ThreadState;

use super::host_stack::{HostStack, ResultBuffers, host_frame, unchanged};
use super::interpreter::CountedMemory;
use super::library_os::{KnownProgram, MAX_FILE_DEPTH};
use super::read_ahead::{PrefetchTable, ReadAhead};
use super::{
    Boundary, Capture, InterpreterView, MAX_COPY_BYTES, MAX_KERNEL_FRAMES, Parking, PartEnd,
    SamplingLimits, StackCopy, StackPart, View, WhyUnconfirmed, WhyUnread,
};
use crate::addr::Addr;
use crate::enclave::{Aex, SsaLocator, StateError, Tcs};
use crate::ids::Pid;
use crate::interpreter::{FrameReader, GeneratedFrames, MissingFrames};
use crate::label::{LabelPlan, MissingLabel};
use crate::memory::{Memory, ReadError};
use crate::place::{CallGraph, Place};
use crate::runtime::{LibraryOs, Runtime};
use crate::sampler::record::{RawSample, UserState};
use crate::unwind::{
    CodeRange, CutReason, FrameSearch, FrameState, NativeFrame, Pc, RecentFirst, StackEnd,
    UnwindMethod, Unwinder, WalkInput,
};

/// Under paging a read sleeps on the enclave's lock, and the thread runs meanwhile.
const TRIES: u32 = 3;

/// CSSA, and the saved rip with the host's rsp and rbp.
const WORDS_TO_LOCATE: u64 = 4;

const REMEMBERED_PROCESSES: usize = 64;

pub struct Sampler {
    pub(super) call_graph: CallGraph,
    pub(super) unwinder: Unwinder,
    /// The frames of a walk that is made only for its registers.
    pub(super) passed: Vec<NativeFrame>,
    /// What the latest processes with a library OS run, each in its id's place.
    pub(super) programs: [KnownProgram; REMEMBERED_PROCESSES],
    locator: SsaLocator,
    /// It is absent only while it is in use.
    workspace: Option<(PrefetchTable, Arc<SamplingLimits>)>,
    /// The latest processes that have proved to have a production enclave, each in its id's place.
    production: [Option<Pid>; REMEMBERED_PROCESSES],
    pub capture: Capture,
    /// Whether a stack may be copied for a worker to unwind.
    pub may_copy: bool,
    pub may_read_enclaves: bool,
    /// Whether the sample is a tick in the kernel, where its thread may hold its `mmap_lock`.
    is_kernel_tick: bool,
    /// All the words that have been read of interpreters and of programs' names.
    pub(super) interpreter_words: Cell<u64>,
}

/// The process of a sample. Until its worker has begun, it has neither code nor memory.
pub struct Process<'a, M> {
    pub(super) code: &'a [CodeRange],
    pub memory: Option<&'a M>,
    pub runtime: Option<&'static dyn Runtime>,
    pub label: Option<&'a LabelPlan>,
    library_os: Option<&'a LibraryOs>,
    interpreter: Option<&'a InterpreterView>,
}

impl<'a, M> Process<'a, M> {
    pub fn new<V>(view: Option<&'a View<V>>, memory: Option<&'a M>) -> Self {
        Self {
            code: view.map_or(&[], |view| &view.code),
            memory,
            runtime: view.and_then(|view| view.runtime),
            label: view.map(|view| &view.label).filter(|plan| plan.is_on),
            library_os: view.and_then(|view| view.library_os.as_deref()),
            interpreter: view.and_then(|view| view.interpreter.as_ref()),
        }
    }

    pub(super) fn library_os_in(&self, place: Place) -> Option<&'a LibraryOs> {
        self.library_os.filter(|os| os.place == place)
    }

    pub(super) fn interpreter_in(&self, place: Place) -> Option<&'a dyn FrameReader> {
        self.interpreter.filter(|view| view.place == place).map(|view| &*view.reader)
    }
}

impl Sampler {
    pub fn new(call_graph: CallGraph, limits: Arc<SamplingLimits>) -> Self {
        Self {
            call_graph,
            unwinder: Unwinder::for_reader(call_graph.method()),
            passed: Vec::with_capacity(MAX_FILE_DEPTH),
            programs: [KnownProgram::default(); _],
            locator: SsaLocator::default(),
            workspace: Some((PrefetchTable::default(), limits)),
            production: [None; _],
            capture: Capture::with_full_capacity(),
            may_copy: true,
            may_read_enclaves: true,
            is_kernel_tick: false,
            interpreter_words: Cell::new(0),
        }
    }

    /// Fills the capture's parts and its boundary. `at` is what the programs know of the thread.
    pub fn sample<M: Memory>(
        &mut self,
        sample: &RawSample,
        at: ThreadState,
        process: &Process<M>,
        parking: &mut impl Parking,
    ) {
        self.capture.truncate(0);
        self.capture.header.boundary = Boundary::Outside;
        self.capture.header.interpreter =
            process.interpreter.map(|_| Err(MissingFrames::Unconfirmed));
        self.is_kernel_tick = sample.in_kernel && sample.event.is_none();
        if sample.in_kernel {
            self.kernel_part(sample);
        }
        let Some(user) = &sample.user else { return };
        if user.is_32_bit {
            self.capture.frames.push(user.frame.pc.into());
            self.capture.parts.push(StackPart {
                place: Place::Host,
                frames: 1,
                end: PartEnd::Is32Bit,
            });
            return;
        }
        self.capture.header.aep = user.aex.map(|_| user.frame.pc.addr());
        // Around an exception's handler, the registers are no longer those of the exit.
        let traced = Aex { tcs: Addr(at.tcs), host_sp: at.host_sp, host_bp: at.host_bp };
        if let Some(aex) = if sample.is(Kind::Aex) { Some(traced) } else { user.aex } {
            match self.enclave_and_host_parts(sample, user, aex, process, parking) {
                Ok(()) => return,
                Err(why) => self.capture.header.boundary = Boundary::Unread(why),
            }
        } else if user.after_eexit && sample.event.is_none() {
            let os = self.rooted_in_enclave(process);
            // Gramine calls an OCALL's handler through rbx, so that begins with the same registers.
            if os.is_none_or(|os| os.entry_code.contains(&user.frame.pc.addr())) {
                self.capture.header.boundary = Boundary::Exiting;
            }
            if os.is_some() {
                return self.parts_outside(sample, at, user, process, parking);
            }
        } else {
            return self.parts_outside(sample, at, user, process, parking);
        }
        self.host_part_alone(user, process, parking);
    }

    /// The library OS, if its threads' stacks begin in the enclave and are to be unwound.
    pub(super) fn rooted_in_enclave<'a, M>(
        &self,
        process: &Process<'a, M>,
    ) -> Option<&'a LibraryOs> {
        let unwinds = matches!(self.call_graph, CallGraph::Unwind(_));
        process.library_os_in(Place::Enclave).filter(|_| unwinds)
    }

    /// Call this when enclaves may no longer be read, since the failed reads then prove nothing.
    pub fn stop_reading_enclaves(&mut self) {
        (self.may_read_enclaves, self.production) = (false, [None; _]);
        (self.capture.header.label, self.capture.header.search) = (None, None);
    }

    /// Whether the capture met code whose rules, or a label whose route, a worker has yet to load.
    pub fn awaits_rules(&self) -> bool {
        matches!(self.call_graph, CallGraph::Unwind(_)) && !self.capture.copies.is_empty()
            || self
                .capture
                .header
                .label
                .is_some_and(|label| label.value == Err(MissingLabel::NotReady))
    }

    fn kernel_part(&mut self, sample: &RawSample) {
        let frames = &mut self.capture.frames;
        frames.push(Pc::Interrupted(sample.ip).into());
        let callers = sample.kernel_frames().take(MAX_KERNEL_FRAMES).skip(1);
        frames.extend(callers.map(|at| NativeFrame::from(Pc::Return(at))));
        let part =
            StackPart { place: Place::Kernel, frames: frames.len() as u16, end: PartEnd::Whole };
        self.capture.parts.push(part);
    }

    fn enclave_and_host_parts<M: Memory>(
        &mut self,
        sample: &RawSample,
        user: &UserState,
        aex: Aex,
        process: &Process<M>,
        parking: &mut impl Parking,
    ) -> Result<(), WhyUnread> {
        let memory = process.memory.ok_or(WhyUnread::NotAttached)?;
        self.may_read_enclaves.then_some(()).ok_or(WhyUnread::State(StateError::Paging))?;
        let certain = self.capture.parts.len();
        let mut why = WhyUnconfirmed::Late;
        for _ in 0..TRIES {
            // A later exit is as good a sample of the enclave, but not the cause of this kernel time
            // or event.
            let too_late =
                (sample.in_kernel || sample.event.is_some()) && !parking.since_the_tick();
            if let Some(why) = parking.lost().or(too_late.then_some(why)) {
                return Err(self.unconfirmed(why, aex.tcs, memory));
            }
            let fault = sample.event.filter(|_| sample.is(Kind::Fault) || sample.is(Kind::Touch));
            self.capture.header.search =
                fault.map(|fault| FrameSearch::touching_page(Addr(fault.detail)));
            let read = self.enclave_parts(sample, aex, process, memory);
            let search = self.capture.header.search.take();
            if read.is_ok() && self.needs_host_part() {
                // The SSA has shown rsp and rbp to be as they were, but after a later entry the
                // host's stack need not be.
                let window = parking.since_the_tick().then_some(user);
                let stack = HostStack::new(window, Some(memory));
                self.part(Place::Host, host_frame(user), None, &stack, process);
                self.read_interpreter(Place::Host, || None, process);
            }
            self.capture.header.search = search;
            let confirmed = parking.confirm();
            if read.is_err() || confirmed.is_err() {
                self.capture.header.label = None;
                self.capture.truncate(certain);
                self.capture.header.search = None;
            }
            // A thread that has run on since the tick may have destroyed its debug enclave.
            let may_be_destroyed = read == Err(StateError::Production)
                && !parking.since_the_tick()
                && self.locator.knows(sample.task.pid, aex.tcs);
            match confirmed {
                Ok(()) if may_be_destroyed => return Err(WhyUnread::Unconfirmed(why)),
                Ok(()) => return self.confirmed(read.map_err(WhyUnread::State)),
                Err(cause) => why = cause,
            }
        }
        Err(self.unconfirmed(why, aex.tcs, memory))
    }

    /// Notes what a read has shown of the enclave while its thread was parked.
    pub(super) fn confirmed<T>(&mut self, read: Result<T, WhyUnread>) -> Result<T, WhyUnread> {
        if matches!(read, Err(WhyUnread::State(StateError::Production))) {
            let pid = self.capture.header.task.pid;
            self.production[pid.0 as usize % REMEMBERED_PROCESSES] = Some(pid);
        }
        read
    }

    /// Nothing of a production enclave could have been read in any case. An unreadable TCS proves
    /// one only while its thread is parked: once that has run on, the enclave may be gone.
    pub(super) fn unconfirmed(
        &self,
        why: WhyUnconfirmed,
        tcs: Addr,
        memory: &impl Memory,
    ) -> WhyUnread {
        let pid = self.capture.header.task.pid;
        match self.production[pid.0 as usize % REMEMBERED_PROCESSES] == Some(pid)
            && Tcs::read(tcs, memory) == Err(ReadError::Unreadable)
        {
            true => WhyUnread::State(StateError::Production),
            false => WhyUnread::Unconfirmed(why),
        }
    }

    /// A raw stack or a lone instruction leaves no room for a second one.
    fn needs_host_part(&self) -> bool {
        matches!(self.call_graph, CallGraph::Unwind(_))
            || matches!(self.capture.header.boundary, Boundary::Inside { entering: true, .. })
    }

    fn enclave_parts<M: Memory>(
        &mut self,
        sample: &RawSample,
        aex: Aex,
        process: &Process<M>,
        memory: &M,
    ) -> Result<(), StateError> {
        let exited = self.locator.locate(sample.task.pid, aex, sample.time, memory)?;
        let (geometry, entry) = (exited.geometry, exited.entry);
        if let Some(plan) = process.label {
            self.capture.header.label = plan.read(exited.fs_base(memory)?, entry, memory);
        }
        let contexts =
            if matches!(self.call_graph, CallGraph::Unwind(_)) { exited.exits } else { 1 };
        let mut contexts = exited.contexts(memory).take(contexts as usize).enumerate();
        self.with_read_ahead(memory, entry, |sampler, stack| {
            contexts.try_for_each(|(nesting, frame)| {
                let frame = frame?;
                let entering = nesting == 0 && frame.pc.addr() == entry;
                if nesting == 0 {
                    sampler.capture.header.boundary =
                        Boundary::Inside { geometry, entry, entering };
                }
                if !entering {
                    sampler.part(Place::Enclave, frame, Some(entry), stack, process);
                }
                if sampler.rooted_in_enclave(process).is_some()
                    && nesting + 1 == exited.exits as usize
                {
                    sampler.add_ocalls_caller(aex.tcs, entering, stack, process);
                }
                Ok::<_, StateError>(())
            })?;
            sampler.read_program(Place::Enclave, process);
            sampler.read_interpreter(Place::Enclave, || exited.fs_base(memory).ok(), process);
            Ok(())
        })
    }

    /// Lets `work` read the enclave whose entry point is `entry`, unless that has been read too much.
    pub(super) fn with_read_ahead<M>(
        &mut self,
        memory: &M,
        entry: Addr,
        work: impl FnOnce(&mut Self, &ReadAhead<M>) -> Result<(), StateError>,
    ) -> Result<(), StateError> {
        let (mut prefetch, limits) = self.workspace.take().expect("calls do not nest");
        let (pid, now) = (self.capture.header.task.pid, self.capture.header.time);
        // The stacks of first touches come in bursts, but their number has a limit of its own.
        let is_free =
            self.capture.header.event.is_some_and(|event| event.key.kind == Kind::Touch as u32);
        let account =
            (!is_free).then(|| limits.account(pid, entry, now).ok_or(StateError::ReadLimit));
        let result = account.transpose().and_then(|account| {
            let stack = ReadAhead::new(memory, &mut prefetch);
            let before = self.interpreter_words.get();
            let result = work(self, &stack);
            if let Some(account) = account {
                let of_interpreter = self.interpreter_words.get() - before;
                account.charge(stack.words.get() + of_interpreter + WORDS_TO_LOCATE, now);
            }
            result
        });
        self.workspace = Some((prefetch, limits));
        result
    }

    /// The host's stack when no enclave state goes with it.
    pub(super) fn host_part_alone<M: Memory>(
        &mut self,
        user: &UserState,
        process: &Process<M>,
        parking: &mut impl Parking,
    ) {
        let frame = host_frame(user);
        let (certain, search) = (self.capture.parts.len(), self.capture.header.search);
        // For the other modes the kernel has copied all that is wanted.
        let may_go_deeper =
            matches!(self.call_graph, CallGraph::Unwind(_)) && parking.since_the_tick();
        if let Some(memory) = process.memory.filter(|_| may_go_deeper) {
            // The kernel's copy ends early at the top of a stack, or at a page that was never touched.
            // Those are usual only in the large frames with which a program starts.
            let task = self.capture.header.task;
            let may_have_more = user.stack.bytes.len()
                >= self.call_graph.host_window_bytes().into()
                || task.tid == task.pid.main_thread();
            let copies_live = may_have_more && !self.is_kernel_tick;
            let stack = HostStack { copies_live, ..HostStack::new(Some(user), Some(memory)) };
            let innermost = self.capture.frames.len();
            self.part(Place::Host, frame, None, &stack, process);
            let results = if self.is_kernel_tick {
                ResultBuffers::of(user, &self.capture.frames[innermost..])
            } else {
                self.read_program(Place::Host, process);
                ResultBuffers::default()
            };
            let read_frames = self.read_interpreter(Place::Host, || None, process);
            if !(stack.read_live.get() || read_frames)
                || (unchanged(user.stack, &results, memory) && parking.confirm().is_ok())
            {
                return;
            }
            self.capture.truncate(certain);
            self.capture.header.search = search;
        }
        self.part(Place::Host, frame, None, &HostStack::<M>::new(Some(user), None), process);
        if let Some(StackPart { end: end @ PartEnd::Cut(CutReason::CopyTooShort), .. }) =
            self.capture.parts.last_mut()
        {
            *end = PartEnd::Unconfirmed;
        }
    }

    /// The capture's search goes on in this part.
    pub(super) fn part<M: Memory>(
        &mut self,
        place: Place,
        mut frame: FrameState,
        entry: Option<Addr>,
        stack: &impl Memory,
        process: &Process<M>,
    ) {
        let Capture { header, parts, frames, interpreted, .. } = &mut self.capture;
        let start = frames.len();
        let with_files = process.library_os_in(place).map(|os| (os, frame));
        let end =
            match self.call_graph {
                CallGraph::None => {
                    frames.push(frame.pc.into());
                    PartEnd::Whole
                }
                CallGraph::Dwarf(bytes) => self.copy(frame, stack, bytes.into(), start),
                CallGraph::Unwind(_) => {
                    // Nested exits share one limit of frames.
                    let same_place = parts.iter().filter(|part| part.place == place);
                    let found = same_place.map(|part| usize::from(part.frames)).sum();
                    let map = &RecentFirst::new(process.code);
                    let target = WalkInput { map, stack, code: &process.memory, entry };
                    self.unwinder.search = header.search;
                    let memory =
                        &CountedMemory { memory: process.memory, words: &self.interpreter_words };
                    let mut generated = (process.interpreter_in(place))
                        .map(|reader| GeneratedFrames { reader, memory, notes: interpreted });
                    let generated = generated.as_mut().map(|generated| generated as _);
                    let end =
                        self.unwinder.walk_through(generated, &mut frame, found, &target, frames);
                    header.search = self.unwinder.search;
                    match end {
                        StackEnd::Whole => PartEnd::Whole,
                        StackEnd::Cut(cut) => PartEnd::Cut(cut),
                        StackEnd::NotReady => self.copy(frame, stack, MAX_COPY_BYTES, start),
                    }
                }
            };
        let frames = (self.capture.frames.len() - start) as u16;
        self.capture.parts.push(StackPart { place, frames, end });
        if let (Some((os, leaf)), CallGraph::Unwind(UnwindMethod::Auto)) =
            (with_files, self.call_graph)
        {
            self.read_file(os, (leaf, start), stack, process);
        }
    }

    /// Leaves the rest of a stack, whose part begins at frame `start`, to somebody else.
    fn copy(
        &mut self,
        mut frame: FrameState,
        stack: &impl Memory,
        most: usize,
        start: usize,
    ) -> PartEnd {
        let Capture { frames, copies, bytes, .. } = &mut self.capture;
        let sp = match frame.sp(stack) {
            Ok(sp) if self.may_copy => sp,
            failed => {
                if frames.len() == start {
                    frames.push(frame.pc.into());
                }
                return failed.map_or_else(PartEnd::Cut, |_| PartEnd::NoRoom);
            }
        };
        frame.detach(stack);
        let before = bytes.len();
        bytes.resize(before + most, 0);
        let len = stack.read_until_unreadable(sp, &mut bytes[before..]);
        bytes.truncate(before + len);
        copies.push(StackCopy { frame, len: len as u32 });
        PartEnd::Copied
    }
}
