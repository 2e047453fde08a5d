//! The names that no file of the target has, and that a recording therefore holds itself.
//!
//! Each place in an interpreted function gets an address that Linux never gives to a process, and
//! a *definition* in the recording says what that address stands for. sgxprof reads the definitions.
//! The entries of perf maps are definitions too.
//!
//! perf cannot read them, so they are also made into one ELF file for each language, in the build-id cache.
//! Its id is chosen before its content is known, and the file is written anew as it grows.

mod definition;
mod elf;
mod generated;
mod slots;
mod stored;
mod writer;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use sgxprof_core::addr::Addr;
use sgxprof_core::image::BuildId;

use super::MappingRecord;

pub(super) use generated::SampledCode;
pub use slots::is_interpreted;
pub use stored::StoredNames;
pub(super) use writer::NamesWriter;

const USER_SPACE_END: Addr = Addr(1 << 47);

/// Ends the id of each such file, so that a recording cannot have any other file replaced.
const ID_SUFFIX: &[u8] = b"sgxn";

/// The paths of mappings without an image. For the first, perf looks for a perf map by itself.
pub const ANONYMOUS: &str = "//anon";
pub const UNKNOWN_CODE: &str = "[unknown-code]";

/// Whether it maps code that a program has made.
pub fn is_generated_code(mapping: &MappingRecord) -> bool {
    let has_names = mapping.build_id.as_ref().is_some_and(is_names_id);
    mapping.path == Path::new(ANONYMOUS) || (has_names && mapping.range.start < USER_SPACE_END)
}

/// Whether it maps code that only a perf map can name.
pub fn is_without_image(mapping: &MappingRecord) -> bool {
    is_generated_code(mapping) || mapping.path == Path::new(UNKNOWN_CODE)
}

fn new_id() -> BuildId {
    let random = [0, 1].map(|half| RandomState::new().hash_one(half).to_le_bytes());
    BuildId::new(&[random.as_flattened(), ID_SUFFIX].concat())
}

/// Whether it is the id of a file that is made from a recording's definitions.
pub fn is_names_id(id: &BuildId) -> bool {
    id.bytes().len() == BuildId::MAX_LEN && id.bytes().ends_with(ID_SUFFIX)
}
