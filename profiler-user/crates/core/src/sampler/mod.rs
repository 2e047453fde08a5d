//! Turns one record of the kernel into a [`Capture`], while the sampled thread stands still.
//!
//! This code runs on a reader thread at real-time priority, so it allocates nothing and takes no
//! lock.

mod capture;
mod host_stack;
mod interpreter;
mod library_os;
mod limits;
mod ocall;
mod parking;
mod read_ahead;
pub mod record;
mod stacks;
#[cfg(test)]
mod tests;
mod view;

pub use capture::{
    Boundary, Capture, CaptureHeader, MAX_COPY_BYTES, MAX_KERNEL_FRAMES, PartEnd, RawStack,
    StackCopy, StackPart, WhyUnread,
};
pub use limits::{MAX_WORDS_PER_SECOND, SamplingLimits};
pub use ocall::{Ocall, Splice};
pub use parking::{Parking, WhyUnconfirmed};
pub use stacks::{Process, Sampler};
pub use view::{Generation, InterpreterView, View};
