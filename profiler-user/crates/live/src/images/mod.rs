//! Finds out what a region of a process's code holds, when the first sample lands in it.
//!
//! All of this reads the target's memory and files, so it runs on the process's own worker.

mod cache;
mod cpu_budget;
mod files;
mod finder;
mod image_code;
mod imageless;
mod moved;
mod process;
mod regions;
mod replaced;
mod search;

pub(crate) use cpu_budget::CpuBudget;
pub use finder::ImageFinder;
pub(crate) use process::ProcessCode;
