//! The perf.data file, and the files beside it from which perf takes names.
//! docs/recording.md describes both.

mod build_id_cache;
mod contents;
mod kernel;
mod markers;
mod records;
#[cfg(test)]
mod tests;
mod writer;

pub use build_id_cache::{BuildIdCache, CacheFolder, Stored};
pub use contents::Contents;
pub use kernel::Kernel;
pub use markers::{Marker, NamedMarkers};
pub use records::{Format, Map, RawStack, Sample, Stamp};
pub use writer::{Machine, Writer};
