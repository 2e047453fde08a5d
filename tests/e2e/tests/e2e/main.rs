//! The end-to-end tests. They run the release build of the profiler, and read its files with stock perf.

mod boundary;
mod call_graphs;
mod command_line;
mod containers;
mod discovery;
mod ego;
mod exits;
mod file;
mod fortanix;
mod golang;
mod gramine;
mod image_files;
mod intel_sdk;
mod kernels;
mod layouts;
mod list;
mod loader;
mod open_enclave;
mod parking;
mod series;
mod shares;
mod situations;
mod targets;
mod this_machine;
mod waits;
mod xtask_run;
