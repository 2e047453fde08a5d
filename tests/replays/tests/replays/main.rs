//! Replays: what the kernel and a process showed goes in, and exact folded stacks come out.
//!
//! Each case runs a trace through the real sampler, pipeline and perf.data writer, and reads the
//! file back as `report` does. The stacks must be those of a file in `stacks`. They must also be
//! what the program's source says, so that rewriting that file cannot pin a wrong stack.

mod pipeline;
mod playback;
mod replay;
mod stacks;

mod call_graphs;
mod garbage;
mod images;
mod labels;
mod layouts;
mod processes;
mod transitions;
