//! Opens files that a target controls, without trusting their paths, types or sizes.

pub mod debug_file;
mod given;
mod holes;
mod inode;
mod regular;
mod rights;
mod root;

pub use given::{MAX_FOLDER_ENTRIES, given_files};
pub use holes::solid_len;
pub use inode::has_inode;
pub use regular::{HANDLE, open_held, open_regular, own_link};
pub use rights::Rights;
pub use root::Root;
