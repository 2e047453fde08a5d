//! Our own heap.

/// Gives the pages that are free back to the kernel. glibc keeps them otherwise, and musl does not.
pub fn release_free_pages() {
    // SAFETY: the call takes no pointer, and moves nothing that is allocated.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
