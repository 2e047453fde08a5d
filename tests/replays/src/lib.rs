//! Replays: what the kernel and a process showed goes in, and exact folded stacks come out.

pub mod trace;
