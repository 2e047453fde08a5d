//! Adds what a library OS knows to a capture, while the thread is still parked: the program that it
//! runs, and the file that it is working on.

use std::time::Duration;

use super::interpreter::CountedMemory;
use super::{PartEnd, Process, Sampler};
use crate::addr::Addr;
use crate::ids::{Pid, ProgramName, Time};
use crate::memory::Memory;
use crate::place::Place;
use crate::runtime::LibraryOs;
use crate::unwind::{FrameState, Pc, RecentFirst, WalkInput};

/// A library OS is not this deep, so the file of a frame further out is not looked for.
pub(super) const MAX_FILE_DEPTH: usize = 64;

/// After two quick `exec`s a handle can be back at its old address, so a name is read anew this often.
const NAME_LIFE: Duration = Duration::from_millis(50);

/// A name that has been read, which spares the next samples three of four reads.
#[derive(Clone, Copy, Default)]
pub(super) struct KnownProgram {
    of: (Pid, Addr),
    until: Time,
    name: Option<ProgramName>,
}

impl Sampler {
    /// The thread need not be parked for this, but must not have run since the tick.
    pub(super) fn read_program<M: Memory>(&mut self, place: Place, process: &Process<M>) {
        let Some(os) = process.library_os_in(place) else { return };
        let memory = CountedMemory { memory: process.memory, words: &self.interpreter_words };
        let Some(handle) = os.program(&memory) else { return };
        let header = &mut self.capture.header;
        let of = (header.task.pid, handle);
        let known = &mut self.programs[of.0.0 as usize % self.programs.len()];
        if known.of != of || known.until <= header.time {
            let name = LibraryOs::name_of(handle, &memory);
            *known = KnownProgram { of, until: header.time.plus(NAME_LIFE), name };
        }
        header.program = known.name;
    }

    /// The capture's frames from `start` on are those of `leaf` and its callers.
    pub(super) fn read_file<M: Memory>(
        &mut self,
        os: &LibraryOs,
        (leaf, start): (FrameState, usize),
        stack: &impl Memory,
        process: &Process<M>,
    ) {
        let (capture, unwinder, passed) = (&mut self.capture, &mut self.unwinder, &mut self.passed);
        let frames = &capture.frames[start..];
        let frames = &frames[..frames.len().min(MAX_FILE_DEPTH)];
        // A walk keeps no registers, so this goes to the wanted frame once more.
        let registers = |index: usize| {
            let (map, code) = (&RecentFirst::new(process.code), &process.memory);
            let target = WalkInput { map, stack, code, entry: None };
            let frame = unwinder.caller_at(leaf, index, &target, passed);
            frame.filter(|frame| frame.pc == frames[index].pc)
        };
        let mut buffer = [0; _];
        if capture.header.file.is_none()
            && let Some(path) = os.read_file(frames, registers, stack, &mut buffer)
        {
            capture.header.file = Some(path.map(|path| capture.file_path.extend(path)));
        }
    }

    /// On its way out for an OCALL and back in, a thread has the host's stack pointer or none. So its
    /// walk ends at once, or with `is_entering` has not begun, and the OCALL's caller is its own.
    pub(super) fn add_ocalls_caller<M: Memory>(
        &mut self,
        tcs: Addr,
        is_entering: bool,
        stack: &impl Memory,
        process: &Process<M>,
    ) {
        let last = self.capture.parts.last_mut().filter(|_| !is_entering);
        let is_lone = |frames, end| frames == 1 && matches!(end, PartEnd::Whole | PartEnd::Cut(_));
        if last.as_ref().is_none_or(|last| is_lone(last.frames, last.end))
            && let Some(caller) = process.runtime.and_then(|runtime| runtime.suspended(tcs, stack))
            && let Pc::Return(_) = caller.frame.pc
        {
            last.into_iter().for_each(|last| last.end = PartEnd::Whole);
            self.part(Place::Enclave, caller.frame, Some(caller.entry), stack, process);
        }
    }
}
