//! One CPU's timer and reader, for as long as that CPU stays online.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use sgxprof_core::ids::{Cpu, Tid, Time};
use sgxprof_os::clock;

use super::meter::Meter;
use super::priority;
use super::priority::Priority;
use super::queue::{Receiver, queue};
use super::reader::{Progress, Reader, ReaderContext, STOP};
use super::watchdog::ReaderScheduling;
use crate::bpf::{EbpfPrograms, PerfEvent, RingGauge, TimerOptions};
use crate::tuning::{READER_STOP_GRACE, STUCK_PATIENCE, UNPINNED_TIME};

/// A thread of ours that a real-time target may keep from running.
pub struct ReaderThread {
    pub thread: Tid,
    handle: JoinHandle<()>,
    stop: Arc<EventFd>,
    /// Closes when the thread ends.
    alive: mpsc::Receiver<()>,
}

impl ReaderThread {
    /// Returns once `work` has dropped its second argument. It has to end when the first is readable.
    pub fn start(
        name: String,
        work: impl FnOnce(&EventFd, mpsc::Sender<Tid>) + Send + 'static,
    ) -> Result<Self> {
        let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let ((ready, readiness), (living, alive)) = (mpsc::channel(), mpsc::channel());
        let handle = thread::Builder::new().name(name).spawn({
            let stop = Arc::clone(&stop);
            move || {
                let _living = living;
                let _ = ready.send(Tid(nix::unistd::gettid().as_raw() as u32));
                work(&stop, ready);
                // Freeing memory takes locks, which no thread that can starve may hold.
                let _ = Priority::Ordinary.take();
            }
        });
        let handle = handle.context("cannot start a thread")?;
        let thread = readiness.iter().last().context("a thread has crashed")?;
        Ok(Self { thread, handle, stop, alive })
    }

    /// Waits for their end, and helps those that are slow to get there. Returns how many are stuck
    /// in a read, and have been left behind.
    pub fn stop_all(threads: impl IntoIterator<Item = Self>) -> Result<usize> {
        let (threads, began) = (Vec::from_iter(threads), Instant::now());
        // The counter cannot overflow.
        for thread in &threads {
            let _ = thread.stop.write(1);
        }
        let (mut deadline, mut stuck) = (began + READER_STOP_GRACE, 0);
        let is_running = |thread: &Self, deadline: Instant| {
            let left = deadline.saturating_duration_since(Instant::now());
            thread.alive.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Timeout)
        };
        while threads.iter().any(|thread| is_running(thread, deadline))
            && began.elapsed() < STUCK_PATIENCE
        {
            for thread in threads.iter().filter(|thread| is_running(thread, began)) {
                let _ = Priority::Ordinary.give(thread.thread);
                let _ = priority::confine(thread.thread, |_| true);
            }
            deadline = Instant::now() + READER_STOP_GRACE;
        }
        for thread in threads {
            match is_running(&thread, began) {
                true => stuck += 1,
                false => {
                    thread.handle.join().map_err(|_| anyhow!("a reader thread has crashed"))?
                }
            }
        }
        Ok(stuck)
    }
}

/// The collector's end of one reader.
pub struct CaptureQueue {
    pub captures: Receiver,
    /// No capture is older.
    pub began: Time,
    ring: RingGauge,
    progress: Arc<Progress>,
    scheduling: Arc<ReaderScheduling>,
    /// The reader's count of gaps when it was last looked at.
    gaps: u64,
}

impl CaptureQueue {
    /// Whether samples have been lost since the previous call.
    pub fn has_new_gap(&mut self) -> bool {
        let gaps = self.progress.gaps.load(Ordering::Acquire);
        std::mem::replace(&mut self.gaps, gaps) != gaps
    }

    /// A time up to which every capture of this CPU is in the queue, or has been.
    pub fn complete_until(&self, now: Time) -> Time {
        if self.ring.is_empty() {
            now
        } else {
            Time(self.progress.done_until.load(Ordering::Acquire))
        }
    }

    /// Whether its reader is gone, and all that it sent has been taken.
    pub fn is_spent(&self) -> bool {
        let is_alone = Arc::strong_count(&self.scheduling) == 1;
        std::sync::atomic::fence(Ordering::Acquire);
        is_alone && self.captures.peek().is_none()
    }
}

pub struct CpuReader {
    cpu: Cpu,
    pub timer: Arc<PerfEvent>,
    pub scheduling: Arc<ReaderScheduling>,
    pub thread: ReaderThread,
    progress: Arc<Progress>,
    ring: RingGauge,
    /// The record that was waiting at the previous look.
    waiting: Option<u64>,
    /// Whether its reader has been sent away from a CPU on which it did not get to run.
    was_moved_away: bool,
}

impl CpuReader {
    /// Its timer is still off. `spare` is as in [`TimerOptions`].
    pub fn start(
        programs: &mut EbpfPrograms,
        cpu: Cpu,
        context: &ReaderContext,
        spare: usize,
        progress: &Arc<Progress>,
        meter: &Arc<Meter>,
    ) -> Result<(Self, CaptureQueue)> {
        let (period, stack_bytes) =
            (context.limits.interval(), context.call_graph.host_window_bytes());
        let ((sender, captures), began) = (queue(), clock::now());
        let reader =
            Reader::new(cpu, context.clone(), period, sender, progress.clone(), meter.clone());
        let (timer, ring) =
            programs.open_timer(cpu, TimerOptions { period, stack_bytes, spare })?;
        let (timer, scheduling, gauge) =
            (Arc::new(timer), Arc::new(ReaderScheduling::new()?), ring.gauge());
        let wakers = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        wakers.add(timer.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let thread = ReaderThread::start(format!("sgxprof-cpu{cpu}"), {
            let (timer, scheduling) = (Arc::clone(&timer), Arc::clone(&scheduling));
            move |stop, ready| {
                let stop = wakers.add(stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP));
                stop.expect("a second descriptor fits into an epoll set");
                scheduling.set_thread(Tid(nix::unistd::gettid().as_raw() as u32));
                reader.warm_up();
                drop(ready);
                reader.run(ring, &timer, &scheduling, &wakers);
            }
        })?;
        scheduling.pin(cpu);
        let (ring, progress) = (gauge, Arc::clone(progress));
        let queue = CaptureQueue {
            captures,
            began,
            ring: ring.clone(),
            progress: Arc::clone(&progress),
            scheduling: Arc::clone(&scheduling),
            gaps: progress.gaps.load(Ordering::Acquire),
        };
        let (waiting, was_moved_away) = (None, false);
        Ok((
            Self { cpu, timer, scheduling, thread, progress, ring, waiting, was_moved_away },
            queue,
        ))
    }

    /// Moves a reader that starves behind a real-time thread to where it can at least empty its
    /// ring. Any other gets its pin back, which a change to our cpuset takes away.
    pub fn rebalance(&mut self) {
        let oldest = self.ring.oldest();
        let is_starving =
            std::mem::replace(&mut self.waiting, oldest) == oldest && oldest.is_some();
        let last_realtime = Time(self.progress.realtime_at.load(Ordering::Relaxed));
        // An ordinary reader also waits for its quota, or for its turn.
        let has_met_realtime = last_realtime != Time::default();
        let is_outranked = has_met_realtime || self.scheduling.parks_since() != Time::FOREVER;
        if is_starving && is_outranked && self.scheduling.is_pinned() {
            self.scheduling.unpin(self.cpu);
            self.was_moved_away = true;
        } else if !(self.was_moved_away
            && (is_starving || clock::now().since(last_realtime) < UNPINNED_TIME))
        {
            self.scheduling.pin(self.cpu);
            self.was_moved_away = false;
        }
    }

    /// Whether our cpuset lacks its CPU.
    pub fn is_outside_cpuset(&self) -> bool {
        !self.scheduling.is_pinned() && !self.was_moved_away
    }
}
