//! One sample as a reader leaves it.

use std::time::Duration;

use sgxprof_ebpf::ThreadUsage;
use sgxprof_ebpf::events::{Poll, RawEvent};

use super::{Generation, Ocall, Splice, WhyUnconfirmed};
use crate::addr::Addr;
use crate::enclave::{Geometry, MAX_NESTED_EXITS, StateError};
use crate::file::{MAX_PATH_BYTES, MissingFile};
use crate::ids::{Cpu, KernelPid, ProgramName, Task, Time};
use crate::interpreter::{FrameNotes, MissingFrames};
use crate::label::Label;
use crate::place::Place;
use crate::unwind::{CutReason, FrameSearch, FrameState, MAX_FRAMES, NativeFrame};

/// The most kernel frames that are kept. The kernel's own default limit is 127.
pub const MAX_KERNEL_FRAMES: usize = 512;

/// The most stack that is copied while an image's rules are not ready.
pub const MAX_COPY_BYTES: usize = 64 << 10;

/// A thread's relation to an enclave at the time of a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Boundary {
    #[default]
    Outside,
    /// It is on the instruction after an EEXIT.
    Exiting,
    /// `entering` is the instruction after an EENTER, which has no enclave frame yet.
    Inside {
        geometry: Geometry,
        entry: Addr,
        entering: bool,
    },
    /// It is inside, but the enclave's frames could not be read.
    Unread(WhyUnread),
    InOcall(Ocall),
}

impl Boundary {
    /// Whether the thread is on the instruction after an EENTER or an EEXIT.
    pub fn is_transition(&self) -> bool {
        matches!(
            self,
            Self::Exiting
                | Self::Inside { entering: true, .. }
                | Self::InOcall(Ocall { splice: Splice::Exit, .. })
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhyUnread {
    /// The process's memory was not open yet.
    NotAttached,
    Unconfirmed(WhyUnconfirmed),
    State(StateError),
}

/// The fields of a capture that have a fixed size.
#[derive(Clone, Copy, Debug, Default)]
pub struct CaptureHeader {
    pub time: Time,
    pub cpu: Cpu,
    pub task: Task,
    /// It is known if the reader kept up with the timer.
    pub kernel_pid: Option<KernelPid>,
    /// The interval of the CPU's timer.
    pub interval: Duration,
    /// The CPU time that it stands for. The reader estimates it, and the process table corrects it.
    pub period: Duration,
    /// What the scheduler had counted for the thread of a tick, if that is known.
    pub usage: Option<ThreadUsage>,
    /// How often that thread has left a CPU since its previous tick, once the collector knows it.
    pub switches: Option<u64>,
    /// The generation of the view by which the stacks were unwound.
    pub generation: Generation,
    pub boundary: Boundary,
    /// Where the thread will resume its enclave, if it has just had an AEX.
    pub aep: Option<Addr>,
    /// The instruction at which a tick in user mode found the thread, if it had just been through a
    /// breakpoint or a fault there.
    pub trapped_at: Option<Addr>,
    /// It is absent for a tick.
    pub event: Option<RawEvent>,
    /// In an OCALL it looks for the host frame that entered, and after a fault for an enclave
    /// frame on the page.
    pub search: Option<FrameSearch>,
    /// It is read only with `--label`, and only of a thread that was confirmed to stand still.
    pub label: Option<Label>,
    /// How the reading of interpreted frames went, if the reader knew of an interpreter.
    pub interpreter: Option<Result<(), MissingFrames>>,
    /// The program that a library OS was running, if it was read.
    pub program: Option<ProgramName>,
    /// How the reading of [`Capture::file_path`] went, if the reader saw work on a file.
    pub file: Option<Result<(), MissingFile>>,
}

/// One stack's share of [`Capture::frames`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackPart {
    pub place: Place,
    pub frames: u16,
    pub end: PartEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartEnd {
    Whole,
    Cut(CutReason),
    /// The rest of the stack is the next of [`Capture::copies`].
    Copied,
    /// The rules were not ready, and the queue had no room for a copy.
    NoRoom,
    /// The rest of a host stack lay past the kernel's copy, and the thread was not parked.
    Unconfirmed,
    /// The stack of a 32-bit process, which we do not unwind.
    Is32Bit,
}

/// A frame with all its registers read, and its share of [`Capture::bytes`], from its rsp up.
#[derive(Clone, Copy, Debug)]
pub struct StackCopy {
    pub frame: FrameState,
    pub len: u32,
}

/// One sample as a reader leaves it. The parts go from the leaf to the root: kernel, enclave
/// (one for each nested exit, and one for the caller of an OCALL that has begun), host.
/// In an OCALL the host's comes before the enclave's.
#[derive(Clone, Debug, Default)]
pub struct Capture {
    pub header: CaptureHeader,
    pub parts: Vec<StackPart>,
    pub frames: Vec<NativeFrame>,
    pub interpreted: FrameNotes,
    pub copies: Vec<StackCopy>,
    pub bytes: Vec<u8>,
    /// It has one at most.
    pub polls: Vec<Poll>,
    pub file_path: Vec<u8>,
}

impl Capture {
    pub const MAX_PARTS: usize = MAX_NESTED_EXITS as usize + 3;

    /// Makes one that can hold any sample without growing.
    pub(super) fn with_full_capacity() -> Self {
        Self {
            header: CaptureHeader::default(),
            parts: Vec::with_capacity(Self::MAX_PARTS),
            frames: Vec::with_capacity(MAX_KERNEL_FRAMES + 2 * MAX_FRAMES + Self::MAX_PARTS),
            interpreted: FrameNotes::with_full_capacity(),
            copies: Vec::with_capacity(Self::MAX_PARTS),
            bytes: Vec::with_capacity(Self::MAX_PARTS * MAX_COPY_BYTES),
            polls: Vec::with_capacity(1),
            file_path: Vec::with_capacity(MAX_PATH_BYTES),
        }
    }

    fn kernel_part(&self) -> Option<&StackPart> {
        self.parts.first().filter(|part| part.place == Place::Kernel)
    }

    /// The user-mode instruction of a tick in the kernel, or of another event.
    pub fn caller_of_kernel(&self) -> Option<Addr> {
        let skip = self.kernel_part().map(|part| part.frames).or(self.header.event.map(|_| 0))?;
        let copied = self.copies.first().map(|copy| copy.frame.pc);
        self.frames.get(usize::from(skip)).map(|frame| frame.pc).or(copied).map(|pc| pc.addr())
    }

    pub fn drop_user_parts(&mut self) {
        self.truncate(self.kernel_part().is_some().into());
    }

    /// Drops the enclave's parts, and keeps those around them.
    pub fn hide_enclave(&mut self, why: WhyUnread) {
        let is_inside = |part: &StackPart| part.place == Place::Enclave;
        let Some(first) = self.parts.iter().position(is_inside) else { return };
        let ends = [first, first + self.parts.iter().filter(|part| is_inside(part)).count()];
        let before = ends.map(|end| self.parts[..end].iter());
        let frames =
            before.clone().map(|parts| parts.map(|part| usize::from(part.frames)).sum::<usize>());
        let copies = before.map(|parts| parts.filter(|part| part.end == PartEnd::Copied).count());
        let bytes = copies.map(|end| self.copies[..end].iter().map(|copy| copy.len as usize).sum());
        self.parts.drain(ends[0]..ends[1]);
        self.frames.drain(frames[0]..frames[1]);
        self.copies.drain(copies[0]..copies[1]);
        self.bytes.drain::<std::ops::Range<usize>>(bytes[0]..bytes[1]);
        self.header.label = None;
        self.drop_notes();
        match &mut self.header.boundary {
            Boundary::InOcall(ocall) => ocall.entry = Err(why),
            boundary => (*boundary, self.header.search) = (Boundary::Unread(why), None),
        }
    }

    /// The memory that it holds.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&*self.frames)
            + size_of_val(&*self.copies)
            + size_of_val(&*self.polls)
            + self.interpreted.heap_bytes()
            + self.bytes.len()
            + self.file_path.len()
    }

    /// The copied stacks, each with its registers.
    pub fn raw_stacks(&self) -> impl Iterator<Item = RawStack<'_>> {
        let mut bytes = &self.bytes[..];
        self.copies.iter().map_while(move |copy| {
            Some(RawStack { frame: &copy.frame, bytes: bytes.split_off(..copy.len as usize)? })
        })
    }

    /// Gives up the copied stacks, as a reader does whose queue has no room for them. The frame at
    /// which each began stays.
    pub fn drop_copies(&mut self) {
        let (mut copies, mut end) = (std::mem::take(&mut self.copies).into_iter(), 0);
        for part in &mut self.parts {
            end += usize::from(part.frames);
            if part.end == PartEnd::Copied
                && let Some(copy) = copies.next()
            {
                self.frames.insert(end, copy.frame.pc.into());
                (part.frames, part.end, end) = (part.frames + 1, PartEnd::NoRoom, end + 1);
            }
        }
        self.bytes = Vec::new();
    }

    /// Drops what an interpreter and a library OS have told of the stack.
    fn drop_notes(&mut self) {
        (self.header.program, self.header.file) = (None, None);
        self.file_path.clear();
        self.interpreted.clear();
        if let Some(read) = &mut self.header.interpreter {
            *read = Err(MissingFrames::Unconfirmed);
        }
    }

    /// Drops every part but the first `parts`. The interpreted frames and the file go with any of them.
    pub fn truncate(&mut self, parts: usize) {
        if parts < self.parts.len() {
            self.drop_notes();
        }
        self.parts.truncate(parts);
        self.frames.truncate(self.parts.iter().map(|part| usize::from(part.frames)).sum());
        self.copies.truncate(self.parts.iter().filter(|part| part.end == PartEnd::Copied).count());
        self.bytes.truncate(self.copies.iter().map(|copy| copy.len as usize).sum());
    }
}

/// Registers and stack for perf's own unwinder.
#[derive(Clone, Copy, Debug)]
pub struct RawStack<'a> {
    pub frame: &'a FrameState,
    pub bytes: &'a [u8],
}

impl CaptureHeader {
    /// The base of the enclave that the thread was in, if it could be read.
    pub fn enclave_base(&self) -> Option<Addr> {
        match self.boundary {
            Boundary::Inside { geometry, .. } => Some(geometry.base),
            _ => None,
        }
    }
}
