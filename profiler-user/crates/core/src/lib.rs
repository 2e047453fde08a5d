//! The pure part of sgxprof: its types, SGX state, ELF images, unwinding and runtimes.
//!
//! Nothing here opens a file, reads a clock or starts a thread. Memory and files come in as
//! parameters, so the same code serves a live enclave, a recording and a test.

pub mod addr;
pub mod address_map;
pub mod cause;
pub mod cost;
pub mod enclave;
pub mod event;
pub mod file;
pub mod generated_code;
mod hash;
pub mod ids;
pub mod image;
pub mod interpreted;
pub mod interpreter;
pub mod label;
pub mod mapping;
pub mod marker;
pub mod memory;
pub mod place;
pub mod process_history;
pub mod runtime;
pub mod sample;
pub mod sampler;
pub mod text;
pub mod units;
pub mod unwind;
pub mod usage;
