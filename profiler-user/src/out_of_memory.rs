//! Gives a message and status 1 when memory runs out, as under `ulimit -v`. Rust itself would abort.
//!
//! Stable Rust has no hook for a failed allocation, so this wraps the system's allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

const MESSAGE: &str = "sgxprof: out of memory; raise the limit (ulimit -v), or read less with \
                       --time, --pid or --no-inline\n";

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// Turns the message on. It suits the commands that only read a file, and so lose nothing by
/// ending at once.
pub fn exit_with_message() {
    IS_ENABLED.store(true, Ordering::Relaxed);
}

struct CheckedAllocator;

#[global_allocator]
static ALLOCATOR: CheckedAllocator = CheckedAllocator;

fn checked(block: *mut u8) -> *mut u8 {
    if block.is_null() && IS_ENABLED.load(Ordering::Relaxed) {
        // SAFETY: the text outlives the call, and neither call allocates.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(1);
        }
    }
    block
}

// SAFETY: each call is the system allocator's.
unsafe impl GlobalAlloc for CheckedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller has the same duties as we have.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        checked(unsafe { System.realloc(block, layout, len) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
