//! Signs an SGX1 enclave with a key that anybody can derive, loads it and enters it.
//!
//! [`Plan`] is the enclave's pages. [`Enclave::load`] measures, signs and initialises it through
//! `/dev/sgx_enclave`, and an [`EntryFunction`] enters it.

mod driver;
mod enter;
mod plan;
mod sign;

pub use driver::{DEVICE, Enclave, Placement};
pub use enter::{Arguments, EntryFunction, Exit, Leaf};
pub use plan::{Access, Offset, PAGE, Plan, Region, Tcs, TcsFields};
pub use sign::sigstruct;

/// Copies `value` into a structure's bytes.
pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}
