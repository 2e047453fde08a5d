//! What a reader knows of a profiled process: a snapshot that is replaced whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::interpreter::FrameReader;
use crate::label::LabelPlan;
use crate::place::Place;
use crate::runtime::{LibraryOs, Runtime};
use crate::unwind::CodeRange;

/// Orders the changes to what is known of the processes' code. A snapshot can lag behind its
/// process, and this tells afterwards which of a reader's steps rested on code that was gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Generation(u64);

impl Generation {
    /// Makes it later than every other, so that the snapshot of a process that had the same id
    /// cannot pass for a current one.
    pub fn advance(&mut self) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        self.0 = NEXT.fetch_add(1, Ordering::Relaxed);
        *self
    }
}

/// The view of one process.
pub struct View<M> {
    pub generation: Generation,
    /// The ranges are sorted.
    pub code: Vec<CodeRange>,
    pub label: LabelPlan,
    pub memory: M,
    pub runtime: Option<&'static dyn Runtime>,
    pub library_os: Option<Arc<LibraryOs>>,
    pub interpreter: Option<InterpreterView>,
}

#[derive(Clone)]
pub struct InterpreterView {
    pub reader: Arc<dyn FrameReader>,
    /// The part of a stack in which it runs. That of a simulated enclave is the host's.
    pub place: Place,
    /// A reader with an older view has not read this interpreter's frames.
    pub since: Generation,
}
