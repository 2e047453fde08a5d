//! The emulated SGX machine, and the Debian packages that it is made of.

mod cache;
mod cargo;
pub mod debian;

pub use cache::{cache_dir, cached_folder};
pub use cargo::{CargoBuild, target_dir, workspace_root};
