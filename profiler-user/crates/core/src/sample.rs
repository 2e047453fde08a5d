//! A finished sample, as every sink gets it. Nothing in it changes afterwards, and none of it
//! leads back to the running process.

use std::ops::Range;
use std::time::Duration;

use crate::addr::Addr;
use crate::cause::Cause;
use crate::event::EventSample;
use crate::file::MissingFile;
use crate::ids::{Cpu, Pid, Task, ThreadName, Time};
use crate::image::MappedImage;
use crate::interpreted::InterpretedFrame;
use crate::label::{LabelValue, MissingLabel};
use crate::marker::Marker;
use crate::place::Place;
use crate::sampler::{Generation, RawStack};

#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub time: Time,
    pub cpu: Cpu,
    pub task: Task,
    pub program: &'a Program,
    pub process_name: &'a ThreadName,
    /// It is absent for a thread whose start the kernel has not reported.
    pub thread_name: Option<&'a ThreadName>,
    pub trigger: Trigger<'a>,
    pub place: Place,
    /// The enclave that the thread was in, or that one of its frames lies in.
    pub enclave: Option<SampledEnclave>,
    /// The kernel's frames, from the leaf to the root.
    pub kernel_frames: &'a [Addr],
    /// The other frames, from the leaf to the root.
    pub frames: &'a [Frame<'a>],
    /// The innermost reason why the frames are not the whole stack.
    pub flaw: Option<Cause>,
    /// With `--label`, this is the thread's label or the reason why it has none.
    pub label: Option<Result<LabelValue, MissingLabel>>,
    /// If a library OS was working on a file, this is its path or the reason why that is missing.
    pub file: Option<Result<&'a [u8], MissingFile>>,
    /// With `--call-graph dwarf`, this is the stack for perf to unwind.
    pub for_perf: Option<StackForPerf<'a>>,
}

/// What a sample was taken for.
#[derive(Clone, Copy, Debug)]
pub enum Trigger<'a> {
    Tick {
        /// The CPU time that the tick stands for.
        period: Duration,
        /// Whether it fell on the instruction after an EENTER or an EEXIT.
        is_transition: bool,
    },
    Event(&'a EventSample),
}

/// Tells one program in one process from all others. A process gets a new one at each `exec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProgramId(pub u64);

/// A process, from its start or its latest `exec` on.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub id: ProgramId,
    pub pid: Pid,
    pub container: Option<String>,
    /// The enclave runtime, once it has been recognised.
    pub runtime: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampledEnclave {
    /// It is not known of a production enclave, nor of a simulation that lists no enclave.
    pub base: Option<Addr>,
    /// It is known only if the thread was inside.
    pub ssa_frame_size: Option<u64>,
    pub is_simulated: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Frame<'a> {
    Native {
        /// An address within the instruction, so one byte before a return address.
        at: Addr,
        /// It is absent if nothing is known to be mapped there.
        code: Option<&'a Code>,
    },
    /// It comes before the interpreter's native frame that runs it, and in place of generated code.
    Interpreted(&'a InterpretedFrame),
    Marker(Marker),
}

impl<'a> Frame<'a> {
    /// The address and the code of a frame that only a perf map or a jitdump can name.
    #[inline]
    pub fn without_image(&self) -> Option<(Addr, &'a Code)> {
        match *self {
            Self::Native { at, code: Some(code @ Code { image: None, .. }) } => Some((at, code)),
            _ => None,
        }
    }
}

/// A range of a process's code, with what it has turned out to hold.
#[derive(Clone, Debug)]
pub struct Code {
    pub range: Range<Addr>,
    pub location: CodeLocation,
    /// It is absent for generated code, and for a file that could not be matched or read.
    pub image: Option<MappedImage>,
    /// When it became known. Other code at the same addresses has another generation.
    pub since: Generation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeLocation {
    /// In an enclave, real or simulated.
    Enclave,
    /// In a mapped file, or in the vDSO.
    File,
    Anonymous,
}

#[derive(Clone, Copy, Debug)]
pub struct StackForPerf<'a> {
    pub stack: RawStack<'a>,
    /// How many of the sample's frames come before the first one that perf will find.
    pub frames_before: usize,
}
