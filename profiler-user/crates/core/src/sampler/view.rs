//! What a reader knows of a profiled process: a snapshot that is replaced whole.

use crate::label::LabelPlan;
use crate::runtime::Runtime;
use crate::unwind::CodeRange;

/// Counts the code ranges that have become ready. A snapshot can lag behind the process, and
/// this tells afterwards which of a reader's steps rested on code that was already gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

impl Generation {
    pub fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// One process.
pub struct View<M> {
    pub generation: Generation,
    /// Sorted.
    pub code: Vec<CodeRange>,
    pub label: LabelPlan,
    pub memory: M,
    pub runtime: Option<&'static dyn Runtime>,
}
