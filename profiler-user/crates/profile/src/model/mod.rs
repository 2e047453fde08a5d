//! Reads a recording into the form that every report starts from.

mod code;
#[cfg(test)]
mod compiled_tests;
mod dwarf;
mod enclaves;
mod events;
#[cfg(test)]
pub mod example;
mod files;
mod frames;
mod generated;
mod idle;
mod images;
mod inputs;
mod interpreted;
mod merge;
mod naming;
mod options;
mod own;
mod perf;
mod phases;
mod profile;
mod read;
mod recording;
mod source;
mod space;
mod spread;
mod stacks;
#[cfg(test)]
mod tests;
mod threads;
mod unpack;
mod weighting;
mod whole_run;

pub use code::{CodeAddress, RecordedCode};
pub use enclaves::{EnclaveSetId, EnclaveSets};
pub(crate) use events::EventProfileBuilder;
pub use events::{Notes, Samples};
pub use files::{FileId, FileName, FileNames};
pub use idle::Idle;
pub use images::ImageId;
pub use inputs::Inputs;
pub use options::{Filter, ReadOptions, Span, WantedEnclave};
pub(crate) use phases::gramine_function;
pub use phases::{Phase, PhaseWeights, Phases, Start, Until, starting_stacks};
pub use profile::{Cell, EventProfile, Origin, Profile, Thread, ThreadId, Timeline, Unit};
pub use recording::open_recording;
pub use sgxprof_core::event::Row;
pub use source::Files;
pub use stacks::{Frame, FrameId, FunctionId, SourceLine, StackId, Stacks};
pub use weighting::Weighting;

pub use crate::aggregate::{Function, UNKNOWN, Weight};

/// What keeps samples with equal stacks in different cells.
#[derive(Clone, Copy, Debug, Default)]
pub struct Split {
    pub by_thread: bool,
    pub by_time: bool,
}
