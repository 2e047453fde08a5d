//! What sgxprof asks of Linux, apart from eBPF and perf events: `/proc`, cgroups, a target's
//! files, the user behind sudo, and the terminal.

pub mod cgroup;
pub mod clock;
pub mod epc;
pub mod heap;
pub mod image_file;
pub mod kernel;
pub mod limits;
pub mod procfs;
pub mod stuck;
pub mod sudo;
pub mod target_fs;
pub mod terminal;
pub mod vdso;
