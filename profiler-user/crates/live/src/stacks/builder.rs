//! Makes a call stack of a capture.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_core::cause::Cause;
use sgxprof_core::marker::Marker;
use sgxprof_core::memory::CopiedMemory;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::sampler::{
    Boundary, Capture, CaptureHeader, Ocall, PartEnd, RawStack, StackPart,
};
use sgxprof_core::unwind::{Pc, Register, StackEnd, Unwinder, WalkInput};

use super::{CallStack, Entry};
use crate::images::{ImageFinder, ProcessCode};

/// It keeps nothing of a process, so one serves them all.
pub struct StackBuilder {
    call_graph: CallGraph,
    unwinder: Unwinder,
    /// The frames of the part of the capture that is being built.
    part: Vec<Pc>,
    stack: CallStack,
}

/// What one capture is built against.
struct Inputs<'a> {
    header: &'a CaptureHeader,
    process: &'a mut ProcessCode,
    finder: &'a ImageFinder,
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
        Self { call_graph, unwinder, part: Vec::new(), stack: CallStack::default() }
    }

    /// It loads the images that the frames lie in.
    pub fn build(
        &mut self,
        capture: &Capture,
        process: &mut ProcessCode,
        finder: &ImageFinder,
    ) -> &mut CallStack {
        let header = &capture.header;
        let inputs = &mut Inputs { header, process, finder };
        self.stack.begin(header.boundary);
        self.stack.search = header.search;
        let (mut frames, mut copies) = (&capture.frames[..], capture.raw_stacks());
        let (mut in_enclave, mut host) = (0, (0, None));
        for &StackPart { place, frames: count, end } in &capture.parts {
            let own = frames.split_off(..usize::from(count)).unwrap_or_default();
            if place == Place::Kernel {
                self.stack.kernel.extend(own.iter().map(|pc| pc.addr()));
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
            let is_current = self.take_frames(own, inputs);
            let copy = if end == PartEnd::Copied { copies.next() } else { None };
            let is_searched =
                (place == Place::Host) == matches!(header.boundary, Boundary::InOcall(_));
            self.unwinder.search = self.stack.search.filter(|_| is_searched);
            let flaw = match (end, copy) {
                (PartEnd::Is32Bit, _) => Some(Cause::IS_32_BIT),
                (PartEnd::NoRoom, _) => Some(Cause::RULES_NOT_READY),
                _ if !is_current => Some(Cause::REMAPPED),
                (_, Some(copy)) => self.unwind_copy(copy, earlier, entry, inputs),
                (PartEnd::Cut(cut), _) => Some(cut.into()),
                (PartEnd::Unconfirmed, _) => Some(Cause::HOST_UNCONFIRMED),
                (PartEnd::Whole | PartEnd::Copied, _) => None,
            };
            self.stack.search = self.unwinder.search.or(self.stack.search);
            let start = self.stack.user.len();
            let flaw = self.add_valid_frames(inputs).or(flaw);
            if place == Place::Enclave {
                in_enclave += self.stack.user.len() - start;
            }
            if let Some(flaw) = flaw.filter(|_| self.call_graph != CallGraph::None) {
                self.stack.flaw.get_or_insert(flaw);
                self.stack.mark(Marker::Cut);
            }
            if place == Place::Host {
                host = (self.stack.user.len(), self.stack.flaw);
            }
        }
        if let Boundary::InOcall(ocall) = header.boundary {
            self.stack.splice(ocall, host);
        }
        &mut self.stack
    }

    /// Begins the part with a reader's frames, for as long as each lies in code that the reader
    /// knew. From the first that does not, the reader went by the rules of code that had been
    /// replaced. Returns whether it has taken all.
    fn take_frames(&mut self, frames: &[Pc], inputs: &mut Inputs) -> bool {
        self.part.clear();
        let mut known = Range::default();
        for (index, at) in frames.iter().map(|pc| pc.for_lookup()).enumerate() {
            if known.contains(&at) {
                continue;
            }
            match inputs.process.regions.at(at).and_then(|region| region.code.as_ref()) {
                Some(code) if code.since <= inputs.header.generation => known = code.range.clone(),
                _ => {
                    inputs.resolve(at);
                    self.part.extend_from_slice(&frames[..=index]);
                    return false;
                }
            }
        }
        self.part.extend_from_slice(frames);
        true
    }

    /// Goes on with the part in a stack that the reader has copied. `earlier` frames of the
    /// enclave come before this part.
    fn unwind_copy(
        &mut self,
        copy: RawStack,
        earlier: usize,
        entry: Option<Addr>,
        inputs: &mut Inputs,
    ) -> Option<Cause> {
        let mut frame = *copy.frame;
        let start = frame.known(Register::RSP).map(Addr).unwrap_or_default();
        let stack = CopiedMemory { start, bytes: copy.bytes };
        loop {
            let process = &*inputs.process;
            let target = WalkInput { map: &process.regions, stack: &stack, code: process, entry };
            match self.unwinder.walk(&mut frame, earlier + self.part.len(), &target, &mut self.part)
            {
                StackEnd::Whole => return None,
                StackEnd::Cut(cut) => return Some(cut.into()),
                StackEnd::NotReady => inputs.resolve(frame.pc.for_lookup()),
            }
            let region = inputs.process.regions.at(frame.pc.for_lookup());
            if region.is_some_and(|region| region.code.is_none()) {
                self.part.push(frame.pc);
                return Some(Cause::RULES_NOT_READY);
            }
        }
    }

    /// Adds the part to the stack, up to a frame whose code may have been replaced: from there on,
    /// neither names nor callers are sure. Enclave code without an image becomes `[jit]`.
    fn add_valid_frames(&mut self, inputs: &mut Inputs) -> Option<Cause> {
        let (mut valid, time) = (Range::default(), inputs.header.time);
        for (index, &pc) in self.part.iter().enumerate() {
            let at = pc.for_lookup();
            if !valid.contains(&at)
                && let Some(region) = inputs.process.revalidate(at, time)
            {
                let in_enclave = region.backing.is_enclave();
                let doubt = match &region.code {
                    _ if region.not_before > time => Some(Cause::REMAPPED),
                    None if in_enclave => Some(Cause::RULES_NOT_READY),
                    Some(code) if in_enclave && code.image.is_none() => {
                        self.stack.mark(Marker::Jit);
                        continue;
                    }
                    code => {
                        valid = code.as_ref().map(|code| code.range.clone()).unwrap_or_default();
                        None
                    }
                };
                if doubt.is_some() {
                    if index == 0 && in_enclave {
                        self.stack.mark(Marker::Enclave);
                    }
                    return doubt;
                }
            }
            self.stack.user.push(Entry::Native(pc));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use sgxprof_core::ids::{Pid, Time};
    use sgxprof_core::mapping::{Backing, Mapping};
    use sgxprof_core::sampler::StackCopy;
    use sgxprof_core::unwind::{FrameState, UnwindMethod};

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
            let stack = builder.build(&capture, &mut unopened, &finder);
            assert_eq!(stack.user, [Marker::Enclave, Marker::Cut].map(Entry::Marker));
            assert_eq!(stack.flaw, Some(Cause::RULES_NOT_READY));
            capture.drop_copies();
        }
    }
}
