//! What `cargo xtask` does. The end-to-end tests use it too, so each can set itself up.

pub mod bench;
pub mod browser;
pub mod conda;
pub mod demo;
pub mod dist;
pub mod ebpf;
pub mod fortanix;
pub mod fuzz;
pub mod gramine;
pub mod matrix;
pub mod privilege;
pub mod process;
pub mod python;
pub mod readers;
pub mod release;
pub mod replays;
mod rust_src;
pub mod suite;
pub mod tools;
pub mod workloads;
