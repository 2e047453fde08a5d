//! Lays an ELF file out as an SGX1 enclave, signs it, loads it and enters it.
//!
//! [`Plan`] is the enclave's pages, made by hand or by [`Layout::plan`]. [`Enclave::load`] measures,
//! signs and initialises it through `/dev/sgx_enclave`, and a [`Door`] enters it.

mod driver;
mod enter;
mod layout;
mod plan;
mod sign;

pub use driver::{DEVICE, Enclave, Placement};
pub use enter::{Arguments, Door, Exit, Leaf};
pub use layout::Layout;
pub use plan::{Access, Offset, PAGE, Plan, Region, Tcs, TcsFields};
pub use sign::sigstruct;

/// Copies `value` into a structure's bytes.
fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}
