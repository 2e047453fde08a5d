//! Completes a capture: unwinds the stacks that its reader could only copy, checks the frames
//! against the process's code, and adds the markers.

mod builder;
mod call_stack;

pub use builder::StackBuilder;
pub use call_stack::{CallStack, Entry};
