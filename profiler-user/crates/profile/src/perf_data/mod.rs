//! The perf.data file, and the files beside it from which perf takes names.
//! docs/formats.md describes both.

mod build_id_cache;
mod contents;
mod description;
#[cfg(any(test, feature = "testing"))]
pub mod example;
mod machine;
pub mod markers;
mod read;
mod records;
mod recovery;
mod sink;
#[cfg(test)]
mod tests;
mod thread_names;
mod unchanged;
mod writer;

pub use build_id_cache::{
    BuildIdCache, CacheEntry, CacheFolder, CacheListing, Kept, NamesFile, Stored, copy_with_id,
};
pub use contents::{Contents, MAX_IMAGES};
pub use description::{Description, Descriptions};
pub use machine::Machine;
pub use read::{End, Mapping, Producer, Reader, Record, Sample as ReadSample};
pub use records::{Format, Map, NewSample, Stamp};
pub use recovery::Recovery;
pub use sink::PerfDataSink;
pub use unchanged::Unchanged;
pub use writer::{Finished, UNFINISHED, Writer};
