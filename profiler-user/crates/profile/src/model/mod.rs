//! Reads a recording into the form that every report starts from.

#[cfg(test)]
mod compiled_tests;
mod dwarf;
#[cfg(test)]
pub mod example;
mod frames;
mod images;
mod model;
mod naming;
mod options;
mod read;
mod source;
mod space;
mod stacks;
mod sums;
#[cfg(test)]
mod tests;
mod threads;
pub mod totals;
mod unpack;
mod usage;
mod whole_run;

pub use images::UNKNOWN;
pub use model::{Cell, EventProfile, Origin, Profile, Thread, ThreadId, Timeline, Unit, Weight};
pub use options::{Filter, ReadOptions, Span, WantedEnclave};
pub use sgxprof_core::event::Row;
pub use source::{Files, open_recording};
pub use stacks::{Frame, FrameId, Function, FunctionId, SourceLine, StackId, Stacks};
pub use sums::Notes;
pub use usage::Usage;

/// What keeps samples with equal stacks in different cells.
#[derive(Clone, Copy, Debug, Default)]
pub struct Split {
    pub by_thread: bool,
    pub by_time: bool,
}
