//! The views of profiles whose stacks are written out.
