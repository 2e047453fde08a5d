//! Opens files that a target controls, without trusting their paths, types or sizes.

pub mod debug_file;
mod given;
mod holes;
mod inode;
mod origin;
mod regular;
mod rights;
mod root;

pub use given::{MAX_FOLDER_ENTRIES, given_files};
pub use holes::len_unless_sparse;
pub use inode::{has_generation, has_inode};
pub use origin::{Open, Origin, View};
pub use regular::{PATH_ONLY, descriptor_path, open_descriptor, open_regular};
pub use rights::FileRights;
pub use root::Root;
