//! The enclaves that exist now, by their mappings, the driver and their runtimes.

mod candidate;
mod listed;
mod targets;

pub use candidate::{Candidate, ask_driver};
pub use listed::{Listed, Owner};
pub use targets::{Enclaves, Inventory};
