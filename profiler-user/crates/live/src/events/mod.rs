//! The events of `record -e`. docs/find-the-cause.md describes them.
//!
//! The kernel programs count each one exactly, and choose a few for a reader to take their stacks.

mod advice;
mod ledger;
mod naming;
mod plan;
mod report;
mod sampled;
mod switches;
mod text;
mod watcher;

pub use advice::Advice;
pub use report::Reports;
pub use sampled::{Described, Sampled};
pub use watcher::Watcher;
