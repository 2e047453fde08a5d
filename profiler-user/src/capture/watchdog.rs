//! Real-time priority, and the thread that takes it from a reader that overruns.
//!
//! The SGX driver spins while a page is being reclaimed, and the reclaimer may be the very thread
//! that the reader has preempted. Only a lower priority lets that read end.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::time::Duration;

pub const PATROL_INTERVAL: Duration = Duration::from_millis(15);

/// A sample that is seen on this many patrols has taken 30 to 45 ms.
const PATROLS_ALLOWED: u32 = 3;

#[derive(Clone, Copy)]
pub enum Priority {
    Ordinary = 0,
    /// The lowest real-time priority, so that a real-time target is never held up.
    Reader = 1,
    Watchdog = 2,
}

impl Priority {
    pub fn take(self) -> io::Result<()> {
        self.give(0)
    }

    fn give(self, thread: libc::pid_t) -> io::Result<()> {
        let policy =
            if matches!(self, Self::Ordinary) { libc::SCHED_OTHER } else { libc::SCHED_FIFO };
        // The kernel's `sched_param` is this one integer. musl's wrapper refuses the call.
        let priority = self as libc::c_int;
        // SAFETY: the call only reads the integer, which outlives it.
        match unsafe {
            libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &raw const priority)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// One reader, as the watchdog sees it.
#[derive(Default)]
pub struct Leash {
    thread: AtomicI32,
    /// Odd while the reader works on a sample.
    serial: AtomicU64,
    demoted: AtomicBool,
}

impl Leash {
    /// Makes the calling thread real-time, under this leash.
    pub fn put_on(&self) -> io::Result<()> {
        Priority::Reader.take()?;
        self.thread.store(nix::unistd::gettid().as_raw(), Ordering::Release);
        Ok(())
    }

    /// Runs one sample's work. `work` is told whether the reader began it at real-time priority.
    pub fn hold(&self, work: impl FnOnce(bool)) {
        let realtime =
            self.thread.load(Ordering::Relaxed) != 0 && !self.demoted.load(Ordering::Acquire);
        self.serial.fetch_add(1, Ordering::Release);
        work(realtime);
        self.serial.fetch_add(1, Ordering::Release);
        if self.demoted.swap(false, Ordering::AcqRel) && Priority::Reader.take().is_err() {
            self.thread.store(0, Ordering::Release);
        }
    }
}

/// The watchdog's memory of one reader.
#[derive(Clone, Copy, Default)]
pub struct Patrol {
    serial: u64,
    times_seen: u32,
}

impl Patrol {
    pub fn visit(&mut self, leash: &Leash) {
        let serial = leash.serial.load(Ordering::Acquire);
        let same_sample = serial % 2 == 1 && serial == self.serial;
        *self = Self { serial, times_seen: if same_sample { self.times_seen + 1 } else { 1 } };
        let thread = leash.thread.load(Ordering::Acquire);
        if self.times_seen == PATROLS_ALLOWED
            && thread != 0
            && Priority::Ordinary.give(thread).is_ok()
        {
            leash.demoted.store(true, Ordering::Release);
        }
    }
}
