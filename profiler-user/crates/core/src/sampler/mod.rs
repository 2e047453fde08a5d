//! Turns one record of the kernel into a [`Capture`], while the sampled thread stands still.
//!
//! This code runs on a reader thread at real-time priority, so it allocates nothing and takes no
//! lock.

mod capture;
mod ocall;
mod parking;
mod read_ahead;
pub mod record;
mod stacks;
#[cfg(test)]
mod tests;
mod throttle;
mod view;

pub use capture::{
    Boundary, Capture, Head, Hidden, MAX_COPY_BYTES, MAX_KERNEL_FRAMES, Part, PartEnd, RawStack,
    StackCopy,
};
pub use ocall::{Ocall, Splice};
pub use parking::{Escape, Parking};
pub use stacks::{Process, Sampler};
pub use throttle::{MAX_WORDS_PER_SECOND, Throttle};
pub use view::{Generation, View};
