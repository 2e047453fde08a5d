//! The perf.data file, and the files beside it from which perf takes names.
//! docs/formats.md describes both.

mod build_id_cache;
mod contents;
mod description;
#[cfg(any(test, feature = "testing"))]
pub mod example;
mod machine;
mod mappings;
pub mod markers;
mod modules;
pub mod names;
mod overwrite_guard;
mod read;
mod records;
mod recovery;
mod sink;
pub mod stock;
#[cfg(test)]
mod tests;
mod thread_names;
mod writer;

pub use build_id_cache::{
    BuildIdCache, CacheEntry, CacheFolder, CacheListing, GeneratedFile, PendingStores, StoredImage,
};
pub(crate) use build_id_cache::{NamesFile, copy_with_id, is_copy};
pub use contents::{Contents, MAX_IMAGES};
pub use description::{Description, Descriptions};
pub use machine::Machine;
pub use modules::files_of_modules;
pub use overwrite_guard::OverwriteGuard;
pub use read::{MappingRecord, Producer, Reader, Record, SampleRecord, WalkEnd};
pub use records::{Format, Map, NewSample, Stamp};
pub use recovery::Recovery;
pub use sink::PerfDataSink;
pub use writer::{Finished, UNFINISHED, Writer};
