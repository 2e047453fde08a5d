//! Live capture: the eBPF programs, the readers, the profiled processes, and the pipeline that
//! turns what they see into finished samples. docs/architecture.md follows a sample through it.

pub mod bpf;
pub mod enclave_memory;
pub mod events;
pub mod footprint;
pub mod images;
mod interpreters;
pub mod inventory;
mod labels;
mod library_os;
pub mod machine;
pub mod pipeline;
pub mod processes;
pub mod readers;
mod snapshot;
mod stacks;
mod tuning;
mod usage;
