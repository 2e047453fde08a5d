//! The emulated SGX machine, and the Debian packages that it is made of.
//! `docs/contributing.md` says what it models.
//!
//! ```no_run
//! let outcome = machine::Vm::new().cpus(1).run(["ls", "/dev/sgx_enclave"])?.success()?;
//! assert_eq!(outcome.stdout_text(), "/dev/sgx_enclave\n");
//! # anyhow::Ok(())
//! ```

mod args;
mod cache;
mod cargo;
pub mod debian;
mod vm;

pub use args::VmArgs;
pub use cache::{cache_dir, cached_folder};
pub use cargo::{CargoBuild, target_dir, workspace_root};
pub use guest_init::Counters;
pub use vm::{DeadlinePassed, KernelChoice, Outcome, Vm};
