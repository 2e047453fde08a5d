pub mod process;
pub mod workloads;
