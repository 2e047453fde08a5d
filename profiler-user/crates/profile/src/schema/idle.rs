//! What the totals say about a runtime's helper threads while they wait for work.

use serde::{Deserialize, Serialize};
use sgxprof_core::event::Group;

/// The part of one row of an event that is such waiting.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct IdlePart {
    pub kind: Group,
    pub name: String,
    pub count: u64,
    pub nanos: u64,
    /// Whether each of its samples stood for itself alone. If not, it is an estimate.
    pub exact: bool,
}
