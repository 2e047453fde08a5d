//! The kernel programs. Those of `cpu` read the kernel's structs only where user space has found
//! their layout, so they load on Linux 5.10 and later, with or without BTF.
//!
//! A map of one entry gets its length from user space, where it is needed.

#![no_std]
#![no_main]
// The target has no atomics in `core`, although the machine has.
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod boundary;
mod counting;
mod cpu;
mod enclaves;
mod namespace;
mod paging;
mod task;
mod touches;
mod usage;
mod waits;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic does not load.
    loop {}
}

/// The kernel offers `bpf_get_current_task` only to GPL-compatible programs, which MIT ones are.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
