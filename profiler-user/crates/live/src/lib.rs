//! Live capture: the eBPF programs, the readers, the profiled processes, and the pipeline that
//! turns what they see into finished samples.

pub mod bpf;
pub mod enclave_memory;
pub mod events;
pub mod images;
pub mod inventory;
pub mod machine;
pub mod pipeline;
pub mod processes;
pub mod readers;
mod snapshot;
