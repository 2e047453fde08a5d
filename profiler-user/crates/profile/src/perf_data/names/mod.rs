//! The names that no file of the target has, and that a recording therefore holds itself.
//!
//! Each place in an interpreted function gets an address that Linux never gives to a process, and
//! a *definition* in the recording says what that address stands for. sgxprof reads the definitions.
//! perf cannot, so they are also made into one ELF file for each language, in the build-id cache.
//! Its id is chosen before its content is known, and the file is written anew as it grows.

mod definition;
mod elf;
mod slots;
mod stored;
mod writer;

use std::hash::{BuildHasher, RandomState};

use sgxprof_core::image::BuildId;

pub use slots::is_interpreted;
pub use stored::StoredNames;
pub(super) use writer::NamesWriter;

/// Ends the id of each such file, so that a recording cannot have any other file replaced.
const ID_SUFFIX: &[u8] = b"sgxn";

fn new_id() -> BuildId {
    let random = [0, 1].map(|half| RandomState::new().hash_one(half).to_le_bytes());
    BuildId::new(&[random.as_flattened(), ID_SUFFIX].concat())
}

/// Whether it is the id of a file that is made from a recording's definitions.
pub fn is_names_id(id: &BuildId) -> bool {
    id.bytes().len() == BuildId::MAX_LEN && id.bytes().ends_with(ID_SUFFIX)
}
