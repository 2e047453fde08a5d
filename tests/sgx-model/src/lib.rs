//! A QEMU plugin that adds SGX1 to the emulated x86-64 CPU. `docs/contributing.md` says what it
//! covers.
//!
//! - [`arch`] has the registers, page tables and data structures of the Intel SDM, volume 3.
//! - [`sgx`] is the model: the SGX instructions and the asynchronous exit, as functions of
//!   registers and memory. It knows nothing of QEMU.
//! - [`plugin`] catches the events in QEMU, calls the model, and makes its results take effect.

mod arch;
mod plugin;
mod sgx;
