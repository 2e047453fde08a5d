//! A reader's pin and priority, and the thread that takes the priority from one that overruns.
//!
//! The SGX driver spins while a page is being reclaimed, and the reclaimer may be the very thread
//! that the reader has preempted. Only a lower priority lets that read end.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use sgxprof_core::ids::{Cpu, Tid, Time};
use sgxprof_os::clock;

use super::cpu_reader::ReaderThread;
use super::priority;
use super::priority::Priority;
use crate::enclave_memory;
use crate::tuning::{MAX_SAMPLE_TIME, MAX_SAMPLE_TIME_WHILE_PAGING};

/// One reader, as the other threads see it.
///
/// A reader keeps pushing an alarm ahead of itself, so the watchdog sleeps while all is well. Each
/// of its wake-ups would invite an idle CPU to pull a parked thread over.
pub struct ReaderScheduling {
    alarm: TimerFd,
    alarm_at: AtomicU64,
    thread: AtomicU32,
    pinned: AtomicBool,
    /// Since when it has been pinned and real-time, apart from demotions. It is `FOREVER` while it is not.
    realtime_since: AtomicU64,
    busy: AtomicBool,
    demoted: AtomicBool,
}

impl ReaderScheduling {
    pub fn new() -> nix::Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        let (alarm_at, thread, pinned, busy, demoted) = Default::default();
        let realtime_since = Time::FOREVER.0.into();
        Ok(Self { alarm, alarm_at, thread, pinned, realtime_since, busy, demoted })
    }

    pub fn set_thread(&self, thread: Tid) {
        self.thread.store(thread.0, Ordering::Release);
    }

    fn thread(&self) -> Tid {
        Tid(self.thread.load(Ordering::Acquire))
    }

    /// Pins the reader and raises its priority, as far as we may, unless it has that pin already.
    pub fn pin(&self, cpu: Cpu) {
        if cfg!(feature = "unparked-control") {
            self.pinned.store(true, Ordering::Release);
            return self.realtime_since.store(0, Ordering::Release);
        }
        let thread = self.thread();
        if self.is_pinned() && priority::is_pinned_to(thread, cpu) {
            return;
        }
        if self.is_pinned() {
            self.unpin(cpu);
        }
        if priority::confine(thread, |other| other == cpu).is_ok() {
            self.pinned.store(true, Ordering::Release);
            match Priority::Reader.give(thread) {
                Ok(()) => self.realtime_since.store(clock::now().0, Ordering::Release),
                Err(_) => drop(Priority::HighestNice.give(thread)),
            }
        }
    }

    /// Makes the reader an ordinary thread, on another CPU than its own if there is one.
    pub fn unpin(&self, cpu: Cpu) {
        self.realtime_since.store(Time::FOREVER.0, Ordering::Release);
        self.pinned.store(false, Ordering::Release);
        let _ = Priority::Ordinary.give(self.thread());
        let _ = priority::confine(self.thread(), |other| other != cpu);
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Ordering::Acquire)
    }

    pub fn is_realtime(&self) -> bool {
        self.realtime_since.load(Ordering::Acquire) != Time::FOREVER.0
    }

    /// From when on a tick has been sure to wake the reader ahead of any ordinary thread.
    pub fn parks_since(&self) -> Time {
        match self.demoted.load(Ordering::Acquire) {
            true => Time::FOREVER,
            false => Time(self.realtime_since.load(Ordering::Acquire)),
        }
    }

    /// Runs one sample's work, which is told when it began.
    pub fn run_watched(&self, work: impl FnOnce(Time)) {
        let now = clock::now();
        let allowed = if enclave_memory::has_paged_since_start() {
            MAX_SAMPLE_TIME_WHILE_PAGING
        } else {
            MAX_SAMPLE_TIME
        };
        if Time(self.alarm_at.load(Ordering::Relaxed)) < now.plus(allowed.start) {
            // It fails only for a bad argument.
            let _ =
                self.alarm.set(Expiration::OneShot(allowed.end.into()), TimerSetTimeFlags::empty());
            self.alarm_at.store(now.plus(allowed.end).0, Ordering::Relaxed);
        }
        self.busy.store(true, Ordering::Release);
        work(now);
        self.busy.store(false, Ordering::Release);
        if self.demoted.swap(false, Ordering::AcqRel) && self.is_pinned() {
            self.restore_priority();
        }
    }

    #[cold]
    fn restore_priority(&self) {
        if !(self.is_realtime() && Priority::Reader.give(self.thread()).is_ok()) {
            self.realtime_since.store(Time::FOREVER.0, Ordering::Release);
            let _ = Priority::HighestNice.give(self.thread());
        }
    }

    fn demote_if_overdue(&self) {
        if nix::unistd::read(&self.alarm, &mut [0; 8]).is_ok()
            && self.busy.load(Ordering::Acquire)
            && Priority::Ordinary.give(self.thread()).is_ok()
        {
            self.demoted.store(true, Ordering::Release);
        }
    }
}

/// Starts a watchdog for these readers.
pub fn start_watchdog(readers: Vec<Arc<ReaderScheduling>>) -> Result<ReaderThread> {
    let watchdog = ReaderThread::start("sgxprof-watch".into(), move |stop, ready| {
        let fds = readers.iter().map(|scheduling| scheduling.alarm.as_fd()).chain([stop.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let is_ready = |fd: &PollFd| fd.any() == Some(true);
        drop(ready);
        while !fds.last().is_some_and(is_ready) {
            // A signal only causes another round.
            let _ = poll(&mut fds, PollTimeout::NONE);
            for (reader, _) in readers.iter().zip(&fds).filter(|(_, fd)| is_ready(fd)) {
                reader.demote_if_overdue();
            }
        }
    })?;
    // It has to match readers that are not real-time either.
    let give = |priority: Priority| priority.give(watchdog.thread);
    let _ = give(Priority::Watchdog).or_else(|_| give(Priority::HighestNice));
    Ok(watchdog)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alarm_rings_no_sooner_than_a_sample_may_last() {
        let scheduling = ReaderScheduling::new().unwrap();
        scheduling.run_watched(|_| assert_eq!(scheduling.parks_since(), Time::FOREVER));
        let began = clock::now();
        scheduling.run_watched(|_| {
            let mut alarm = [PollFd::new(scheduling.alarm.as_fd(), PollFlags::POLLIN)];
            assert_eq!(poll(&mut alarm, PollTimeout::from(60_000u16)), Ok(1));
        });
        assert!(clock::now().since(began) >= MAX_SAMPLE_TIME.start);
    }
}
