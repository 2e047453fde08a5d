//! Keeps khugepaged away from our own memory.
//!
//! It holds our `mmap_lock` while it merges pages, at nice 19. If it loses the CPU to a busy target
//! then, a reader's next page fault waits for its next turn, which can be tenths of a second away.

/// Children inherit this, so a command that is to be recorded must have started already.
pub fn disable_huge_pages() {
    if let Err(error) = nix::sys::prctl::set_thp_disable(true) {
        log::info!("cannot disable transparent huge pages: {error}");
    }
}
