//! Waits for a thread that may be stuck in the kernel, in a read of a target's memory or files.
//! No signal that we could handle ends such a read.

use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::time::ClockId;

/// How long a thread may show no progress before we go on without it.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// What shows that a thread is not stuck.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// This suits a thread that spends long in the kernel, as in copying a file.
    CpuTime,
    /// This suits a thread that reads enclaves, since the SGX driver spins in the kernel.
    UserTime,
}

/// Tells for how long a thread has shown no progress.
pub struct Stall {
    /// A thread that has ended has none.
    clock: Option<ClockId>,
    latest: Option<Duration>,
    since: Instant,
}

impl Stall {
    pub fn of<T>(thread: &JoinHandle<T>, progress: Progress) -> Self {
        // The low bits of a CPU clock's id say what it counts (Linux's `posix-timers.h`).
        const KIND: libc::clockid_t = 0b11;
        const USER_TIME: libc::clockid_t = 0b01;
        let mut clock = 0;
        // SAFETY: the handle keeps the thread's id valid, and the call writes only to `clock`.
        unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t() as _, &mut clock) };
        if matches!(progress, Progress::UserTime) {
            clock = clock & !KIND | USER_TIME;
        }
        // For a thread that has ended, glibc gives no clock and musl gives the caller's.
        let clock = (!thread.is_finished()).then(|| ClockId::from_raw(clock));
        Self { clock, latest: None, since: Instant::now() }
    }

    pub fn length(&mut self) -> Duration {
        let now = self.clock.and_then(|clock| clock.now().ok()).map(Duration::from);
        if std::mem::replace(&mut self.latest, now) != now {
            self.since = Instant::now();
        }
        self.since.elapsed()
    }
}

/// Returns the thread's result, or `None` if it has shown no progress for `patience`. It is then left
/// behind, and ends with the process.
pub fn join<T>(
    thread: JoinHandle<T>,
    progress: Progress,
    patience: Duration,
) -> Option<thread::Result<T>> {
    let (mut stall, began) = (Stall::of(&thread, progress), Instant::now());
    while !thread.is_finished() {
        if stall.length() > patience {
            return None;
        }
        thread::sleep((began.elapsed() / 8).clamp(Duration::from_micros(200), patience / 30));
    }
    Some(thread.join())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_thread_that_waits_for_good_is_left_behind_and_one_that_ends_is_not() {
        for progress in [Progress::CpuTime, Progress::UserTime] {
            let (_sender, receiver) = mpsc::channel::<()>();
            let waiting = thread::spawn(move || receiver.recv());
            assert!(join(waiting, progress, Duration::from_millis(30)).is_none());
            let ending = join(thread::spawn(|| 7), progress, Duration::from_secs(600));
            assert_eq!(ending.unwrap().unwrap(), 7);
        }
    }

    #[test]
    fn a_thread_that_had_ended_before_it_was_watched_shows_no_progress() {
        for progress in [Progress::CpuTime, Progress::UserTime] {
            let (sender, receiver) = mpsc::channel();
            let ended = thread::spawn(move || sender.send(nix::unistd::gettid()));
            let task = format!("/proc/self/task/{}", receiver.recv().unwrap());
            while std::fs::exists(&task).unwrap() {
                thread::yield_now();
            }
            let (mut stall, pause) = (Stall::of(&ended, progress), Duration::from_millis(5));
            stall.length();
            thread::sleep(pause);
            assert!(stall.length() >= pause, "{progress:?}");
        }
    }
}
