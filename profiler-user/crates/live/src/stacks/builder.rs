//! Makes a call stack of a capture.

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::cause::Cause;
use sgxprof_core::interpreter::GeneratedFrames;
use sgxprof_core::mapping::Backing;
use sgxprof_core::marker::Marker;
use sgxprof_core::memory::CopiedMemory;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::runtime::{LibraryOs, OPEN_ENCLAVE};
use sgxprof_core::sampler::{
    Boundary, Capture, CaptureHeader, Generation, InterpreterView, Ocall, PartEnd, RawStack,
    StackPart,
};
use sgxprof_core::unwind::{NativeFrame, Register, StackEnd, Unwinder, WalkInput};

use super::{CallStack, Entry};
use crate::images::{ImageFinder, ProcessCode};

/// It keeps nothing of a process, so one serves them all.
pub struct StackBuilder {
    call_graph: CallGraph,
    unwinder: Unwinder,
    /// The frames of the latest copied stack.
    unwound: Vec<NativeFrame>,
    stack: CallStack,
}

/// What one capture is built against.
struct Inputs<'a> {
    header: &'a CaptureHeader,
    process: &'a mut ProcessCode,
    finder: &'a ImageFinder,
    interpreter: Option<&'a InterpreterView>,
}

impl Inputs<'_> {
    fn resolve(&mut self, at: Addr) {
        self.finder.resolve(
            self.process,
            at,
            self.header.enclave_base().unwrap_or_default(),
            self.header.time,
        );
    }
}

impl StackBuilder {
    pub fn new(call_graph: CallGraph) -> Self {
        let unwinder = Unwinder::new(call_graph.method());
        Self { call_graph, unwinder, unwound: Vec::new(), stack: CallStack::default() }
    }

    /// It loads the images that the frames lie in.
    pub fn build(
        &mut self,
        capture: &Capture,
        process: &mut ProcessCode,
        finder: &ImageFinder,
        interpreter: Option<&InterpreterView>,
        library_os: Option<&LibraryOs>,
    ) -> &mut CallStack {
        let (header, mut boundary) = (&capture.header, capture.header.boundary);
        let inputs = &mut Inputs { header, process, finder, interpreter };
        self.stack.begin(header.boundary);
        self.stack.search = header.search;
        if interpreter.is_some_and(|view| header.generation >= view.since) {
            self.stack.notes.frames.extend(&capture.interpreted.frames);
            self.stack.notes.copied.0.extend(&capture.interpreted.copied.0);
        }
        let (mut frames, mut copies) = (&capture.frames[..], capture.raw_stacks());
        let (mut in_enclave, mut host) = (0, (0, None));
        for &StackPart { place, frames: count, end } in &capture.parts {
            let own = frames.split_off(..usize::from(count)).unwrap_or_default();
            if place == Place::Kernel {
                self.stack.kernel.extend(own.iter().map(|frame| frame.pc.addr()));
                continue;
            }
            let (entry, earlier) = match header.boundary {
                Boundary::Inside { entry, .. }
                | Boundary::InOcall(Ocall { entry: Ok(entry), .. })
                    if place == Place::Enclave =>
                {
                    (Some(entry), in_enclave)
                }
                _ => (None, 0),
            };
            let start = self.stack.user.len();
            let doubt =
                add_frames(&mut self.stack, start, own, Some(header.generation), inputs).err();
            let copy = if end == PartEnd::Copied { copies.next() } else { None };
            let flaw = match (end, copy) {
                (PartEnd::Is32Bit, _) => Some(Cause::IS_32_BIT),
                (PartEnd::NoRoom, _) => Some(Cause::RULES_NOT_READY),
                _ if doubt.is_some() => doubt,
                (_, Some(copy)) => {
                    let is_searched =
                        (place == Place::Host) == matches!(header.boundary, Boundary::InOcall(_));
                    self.unwinder.search = self.stack.search.filter(|_| is_searched);
                    let flaw = self.unwind_copy(copy, earlier + own.len(), entry, inputs);
                    self.stack.search = self.unwinder.search.or(self.stack.search);
                    add_frames(&mut self.stack, start, &self.unwound, None, inputs).err().or(flaw)
                }
                (PartEnd::Cut(cut), _) => Some(cut.into()),
                (PartEnd::Unconfirmed, _) => Some(Cause::HOST_UNCONFIRMED),
                (PartEnd::Whole | PartEnd::Copied, _) => None,
            };
            if place == Place::Enclave {
                in_enclave += self.stack.user.len() - start;
            }
            if let Some(flaw) = flaw.filter(|_| self.call_graph != CallGraph::None) {
                self.stack.flaw.get_or_insert(flaw);
                self.stack.mark(Marker::Cut);
            }
            if place == Place::Host {
                if let (Some(os), CallGraph::Unwind(_)) = (library_os, self.call_graph) {
                    self.stack.drop_entry_frame(start, &os.entry_code, &mut boundary);
                }
                host = (self.stack.user.len(), self.stack.flaw);
                if header.aep.is_some() && inputs.process.vdso_entry.is_none() {
                    inputs.process.vdso_entry =
                        vdso_frame(self.stack.user.get(start), inputs.process);
                }
            }
        }
        if let Boundary::InOcall(ocall) = boundary {
            // Open Enclave returns from the vDSO for an OCALL, while the frames that it led to wait.
            let has_left_vdso = inputs.process.runtime() == Some(OPEN_ENCLAVE)
                && ocall.entry.is_ok()
                && host.1.is_none()
                && self.stack.search.is_some_and(|search| search.result().is_some());
            let entry = inputs.process.vdso_entry.filter(|_| has_left_vdso);
            self.stack.user.extend(entry.map(Entry::Native));
            self.stack.splice(ocall, host);
        }
        &mut self.stack
    }

    /// Goes on with the part in a stack that the reader has copied. `earlier` frames come
    /// before, and count towards the limit.
    fn unwind_copy(
        &mut self,
        copy: RawStack,
        earlier: usize,
        entry: Option<Addr>,
        inputs: &mut Inputs,
    ) -> Option<Cause> {
        self.unwound.clear();
        let mut frame = *copy.frame;
        let start = frame.known(Register::RSP).map(Addr).unwrap_or_default();
        let stack = CopiedMemory { start, bytes: copy.bytes };
        loop {
            let process = &*inputs.process;
            let target = WalkInput { map: &process.regions, stack: &stack, code: process, entry };
            let (memory, notes) = (&process.memory.as_deref(), &mut self.stack.notes);
            let mut generated = (inputs.interpreter).map(|view| GeneratedFrames {
                reader: &*view.reader,
                memory,
                notes,
            });
            match self.unwinder.walk_through(
                generated.as_mut().map(|generated| generated as _),
                &mut frame,
                earlier + self.unwound.len(),
                &target,
                &mut self.unwound,
            ) {
                StackEnd::Whole => return None,
                StackEnd::Cut(cut) => return Some(cut.into()),
                StackEnd::NotReady => inputs.resolve(frame.pc.for_lookup()),
            }
            let region = inputs.process.regions.at(frame.pc.for_lookup());
            if region.is_some_and(|region| region.code.is_none()) {
                self.unwound.push(frame.pc.into());
                return Some(Cause::RULES_NOT_READY);
            }
        }
    }
}

fn vdso_frame(leaf: Option<&Entry>, process: &ProcessCode) -> Option<NativeFrame> {
    let Entry::Native(frame) = leaf? else { return None };
    (process.regions.at(frame.pc.addr())?.backing == Backing::Vdso).then_some(frame.pc.into())
}

/// Adds frames to the part of the stack that begins at `start`, as far as they are sure.
///
/// From a frame whose code may have been replaced, neither names nor callers are sure. If a reader
/// has found the frames, `reader_knew` is the generation of its view. Beyond a frame in code that it
/// did not know, it has gone by the rules of earlier code.
fn add_frames(
    stack: &mut CallStack,
    start: usize,
    mut frames: &[NativeFrame],
    reader_knew: Option<Generation>,
    inputs: &mut Inputs,
) -> Result<(), Cause> {
    let time = inputs.header.time;
    while let Some(at) = frames.first().map(|frame| frame.pc.for_lookup()) {
        // An interpreter checks its own code.
        if inputs.interpreter.is_some_and(|view| view.reader.has_generated(at)) {
            inputs.resolve(at);
            stack.user.extend(frames.split_off_first().copied().map(Entry::Native));
            continue;
        }
        let mut region = inputs.process.revalidate(at, time);
        if reader_knew.is_some() && region.is_some_and(|region| region.code.is_none()) {
            inputs.resolve(at);
            region = inputs.process.revalidate(at, time);
        }
        let is_last =
            reader_knew.is_some_and(|knew| !region.is_some_and(|it| it.was_known_at(knew)));
        let code = region.and_then(|region| region.code.as_ref());
        let in_enclave = region.is_some_and(|region| region.backing.is_enclave());
        let is_replaced = region.is_some_and(|region| region.not_before > time);
        if is_replaced || (in_enclave && code.is_none()) {
            if in_enclave && stack.user.len() == start {
                stack.mark(Marker::Enclave);
            }
            return Err(if is_replaced { Cause::REMAPPED } else { Cause::RULES_NOT_READY });
        }
        // The frames that follow in the same code need no look of their own.
        let len = code.filter(|_| !is_last).map_or(1, |code| {
            let checked = match region.is_some_and(|region| region.is_checked_by_page()) {
                true => at.page_start()..at.page_start().plus(PAGE),
                false => code.range.clone(),
            };
            frames.iter().take_while(|frame| checked.contains(&frame.pc.for_lookup())).count()
        });
        let (run, rest) = frames.split_at(len);
        stack.user.extend(run.iter().copied().map(Entry::Native));
        if is_last {
            return Err(Cause::REMAPPED);
        }
        frames = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use sgxprof_core::ids::{Pid, Time};
    use sgxprof_core::mapping::Mapping;
    use sgxprof_core::sampler::StackCopy;
    use sgxprof_core::unwind::{FrameState, Pc, UnwindMethod};

    use super::*;
    use crate::machine::Linux;

    #[test]
    fn code_that_could_not_be_looked_at_gets_a_marker_and_no_name() {
        let finder = ImageFinder::new(Arc::new(Linux), &[]).unwrap();
        let mut unopened = ProcessCode::new(&finder.machine, Pid(1), None);
        let mapping = Mapping { range: Addr(0x1000)..Addr(0x2000), backing: Backing::Enclave };
        unopened.map(mapping, Time::default());
        let mut capture = Capture {
            parts: vec![StackPart { place: Place::Enclave, frames: 0, end: PartEnd::Copied }],
            copies: vec![StackCopy {
                frame: FrameState::new(Pc::Interrupted(Addr(0x1800))),
                len: 0,
            }],
            ..Capture::default()
        };
        let mut builder = StackBuilder::new(CallGraph::Unwind(UnwindMethod::Auto));
        for _ in ["with its copy", "without"] {
            let stack = builder.build(&capture, &mut unopened, &finder, None, None);
            assert_eq!(stack.user, [Marker::Enclave, Marker::Cut].map(Entry::Marker));
            assert_eq!(stack.flaw, Some(Cause::RULES_NOT_READY));
            capture.drop_copies();
        }
    }
}
