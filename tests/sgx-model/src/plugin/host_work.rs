//! Keeps a counted clock still while the host works for the guest.
//!
//! QEMU moves that clock to the next timer as soon as the CPU halts, also if the guest only waits
//! for one of the host's files. A host that took a second would then cost the guest minutes.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

const PAUSE: Duration = Duration::from_micros(50);

/// Returns once all of QEMU's other threads sleep. What they were asked for is then done, and its
/// interrupt is pending.
pub fn wait() {
    let own = fs::read_link("/proc/thread-self").expect("/proc is mounted");
    let is_other = |thread: &fs::DirEntry| Some(&*thread.file_name()) != own.file_name();
    let any_is_busy = || {
        let threads = fs::read_dir("/proc/self/task").expect("/proc is mounted");
        threads.flatten().filter(is_other).any(|thread| is_busy(&thread.path()))
    };
    // A request may pass from one thread to another while they are listed, so one look can miss it.
    while any_is_busy() || any_is_busy() {
        thread::sleep(PAUSE);
    }
}

/// Whether the thread runs, waits for a CPU or waits for a disk.
fn is_busy(thread: &Path) -> bool {
    let stat = fs::read_to_string(thread.join("stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_name, state)| state.starts_with(['R', 'D']))
}
