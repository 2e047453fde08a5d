//! The events of `record -e`, apart from `cpu`.
//!
//! The kernel programs count each one exactly, and choose a few for a reader to take their stacks.
//! This module keeps probes on the profiled processes, and names and sums what those count.

mod counts;
mod describe;
mod naming;
mod plan;
mod probe_code;
mod probes;
mod process;
mod switches;
mod totals;

pub use counts::{Coverage, EventCounts, Unfinished};
pub(crate) use describe::describe;
pub(crate) use naming::FIRST_TOUCH;
pub use naming::RowName;
pub use probe_code::ProbeCode;
pub use probes::EventProbes;
pub(crate) use process::ProcessProbes;
pub(crate) use switches::LatestTicks;
pub use totals::{EnclavePaging, EventTotals};
