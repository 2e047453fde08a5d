//! Reads the frames of interpreted programs out of a process's memory.
//!
//! Each interpreter has two halves. Its [`FrameReader`] runs on a reader thread while the sampled
//! thread is parked, and notes a few words for each frame. Its [`Interpreter`] runs later on a
//! worker, and turns those into names and lines. To add one, implement both and list the function
//! that recognises it in `DETECTORS`.

mod cpython;
mod hotspot;
mod notes;

use std::sync::Arc;

pub use notes::{CopiedPieces, FrameNotes, MAX_COPIED_BYTES, RawFrame};

use crate::addr::Addr;
use crate::ids::{Tid, Time};
use crate::image::MappedImage;
use crate::interpreted::InterpretedFrame;
use crate::memory::Memory;
use crate::unwind::{CutReason, FrameState, GeneratedCode, NativeFrame};

const DETECTORS: &[fn(&Candidate) -> Detection] = &[cpython::detect, hotspot::detect];

/// An image that may be an interpreter.
pub struct Candidate<'a> {
    pub image: &'a MappedImage,
    pub memory: &'a dyn Memory,
    /// Whether it lies in an enclave, real or simulated.
    pub in_enclave: bool,
}

pub enum Detection {
    /// The image is something else.
    Other,
    /// It has not set itself up yet, so it is asked again.
    NotYet,
    /// It is a version or a build that we do not know. The text is the notice for the user.
    Unsupported(String),
    Found(Box<dyn Interpreter>),
}

pub fn detect(candidate: &Candidate) -> Detection {
    let mut answers = DETECTORS.iter().map(|detect| detect(candidate));
    answers.find(|answer| !matches!(answer, Detection::Other)).unwrap_or(Detection::Other)
}

/// Why a sample lacks some or all of its interpreted frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingFrames {
    /// The reader did not know of the interpreter yet.
    NotReady,
    /// The thread may have run before they were read.
    Unconfirmed,
    /// The interpreter's records could not be read, or did not fit the native stack.
    Inconsistent,
    /// A function was freed before its name could be confirmed.
    Replaced,
    TooDeep,
}

/// A thread that stands still.
pub struct ParkedThread<'a> {
    pub tid: Tid,
    /// It is known only in an enclave.
    pub fs_base: Option<Addr>,
    /// The frames that have been unwound, from the leaf on.
    pub native: &'a [NativeFrame],
    /// Whether those reach the root.
    pub is_whole: bool,
}

/// The half that runs on readers. It must not allocate or take a lock.
pub trait FrameReader: Send + Sync {
    /// Whether the interpreter has generated the code at this address, and can unwind it.
    fn has_generated(&self, _at: Addr) -> bool {
        false
    }

    /// Notes a frame of such code, and returns its caller, or `None` at the root. A worker calls
    /// this too, with a `stack` that the reader has copied.
    fn step(
        &self,
        _frame: &mut FrameState,
        _stack: &dyn Memory,
        _memory: &dyn Memory,
        _notes: &mut FrameNotes,
    ) -> Result<Option<FrameState>, CutReason> {
        Err(CutReason::NoRules)
    }

    /// Notes the frames that lie outside the native stack, once that has been unwound.
    fn read_thread(
        &self,
        _thread: &ParkedThread,
        _memory: &dyn Memory,
        _notes: &mut FrameNotes,
    ) -> Result<(), MissingFrames> {
        Ok(())
    }

    /// Says that these notes are on their way to the worker, with the pieces that they have copied.
    fn note_sent(&self, _notes: &FrameNotes) {}
}

/// One sample, as a worker has completed it.
pub struct SampledStack<'a> {
    pub time: Time,
    /// The time before any read that naming it takes.
    pub now: Time,
    /// From the leaf on. Those of the host and of an enclave may both be among them.
    pub native: &'a [NativeFrame],
    /// Whether none is missing.
    pub is_whole: bool,
    pub notes: &'a FrameNotes,
    /// How many of those frames the reader has noted. A worker has added the rest from a copied
    /// stack, after the thread had run on.
    pub parked_notes: usize,
    /// What [`FrameReader::read_thread`] gave, if its result could be confirmed.
    pub read: Result<(), MissingFrames>,
}

/// A frame with its place in the stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedFrame {
    /// The index of the native frame that runs it, unless that frame was cut off.
    pub native: Option<usize>,
    pub frame: InterpretedFrame,
}

/// The half that runs on workers. Each process has its own.
pub trait Interpreter: Send {
    fn reader(&self) -> Arc<dyn FrameReader>;

    /// Appends the sample's frames to `named`, from the leaf on. Those that it has appended count
    /// even if it fails. `memory` is the process as it is now.
    fn name_frames(
        &mut self,
        sample: &SampledStack,
        memory: &dyn Memory,
        named: &mut Vec<PlacedFrame>,
    ) -> Result<(), MissingFrames>;
}

/// Lets the unwinder pass through an interpreter's generated code.
pub struct GeneratedFrames<'a> {
    pub reader: &'a dyn FrameReader,
    pub memory: &'a dyn Memory,
    pub notes: &'a mut FrameNotes,
}

impl GeneratedCode for GeneratedFrames<'_> {
    fn holds(&self, at: Addr) -> bool {
        self.reader.has_generated(at)
    }

    fn caller(
        &mut self,
        frame: &mut FrameState,
        stack: &dyn Memory,
    ) -> Result<Option<FrameState>, CutReason> {
        self.reader.step(frame, stack, self.memory, self.notes)
    }
}
