//! What the architecture defines, with no behaviour of SGX's own.

mod address;
mod bytes;
mod exception;
mod fx_state;
mod page_entry;
mod paging;
mod registers;
mod sec_info;
pub mod sigstruct;
pub mod ssa;
pub mod structures;

pub use address::{Linear, PAGE_SIZE, Physical};
pub use bytes::Fields;
pub use exception::{Exception, Vector, require};
pub use fx_state::FxState;
pub use page_entry::{PageEntry, Rights};
pub use paging::{Access, AddressSpace, Memory, Privilege};
pub use registers::{Registers, flags};
