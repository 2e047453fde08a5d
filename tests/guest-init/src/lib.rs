//! What the parts of the emulated machine tell each other: the [`Job`] that the host gives the
//! guest's init, the [`Report`]s that come back, and the SGX model's [`Counters`].

mod counters;
mod job;
mod report;

pub use counters::{Counter, Counters};
pub use job::Job;
pub use report::Report;

/// Init writes this line to the console just before it starts the command.
pub const BOOTED: &str = "init: starting the command";
