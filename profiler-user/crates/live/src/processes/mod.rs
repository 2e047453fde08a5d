//! Which processes are profiled, with their threads and their CPU time.
//!
//! This is what the merging thread knows. It goes by the kernel's reports, and never reads a
//! target's memory or files.

pub mod cpu_time;
mod process;
mod table;

pub(crate) use table::{ProcessTable, SampledThread, Start, Update};
pub use table::{Selection, TickFilter};
