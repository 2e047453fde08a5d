//! The thread that feeds the merger from the readers' queues and the kernel's reports.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use sgxprof_core::ids::{Cpu, Time};
use sgxprof_core::sampler::Capture;
use sgxprof_os::stuck::{Progress, Stall};
use tokio::sync::oneshot;

use super::merger::{CaptureSource, Merger, Stuck};
use super::overhead::SharedUsage;
use super::{Signals, Sink};
use crate::bpf::{PerfEvent, ReapedProcesses, Ring, parse_change};
use crate::readers::{CaptureQueue, LossCounters, Priority};
use crate::tuning::{READER_PATIENCE, ROUND, STUCK_PATIENCE, UNATTENDED_PATIENCE, WORKER_POLL};

/// One CPU's reports of process changes.
pub struct ChangeRing {
    event: PerfEvent,
    ring: Ring,
}

impl ChangeRing {
    /// If it is `prompt`, each change wakes the collector.
    pub fn open(cpu: Cpu, prompt: bool) -> Result<Self> {
        PerfEvent::process_changes(cpu, prompt).map(|(event, ring)| Self { event, ring })
    }
}

/// A CPU that has come online. Its timer starts only after this has been sent.
pub struct Arrival {
    pub cpu: Cpu,
    pub change_ring: ChangeRing,
    pub queue: CaptureQueue,
}

impl CaptureSource for CaptureQueue {
    fn next_time(&self) -> Option<Time> {
        self.captures.peek().map(|header| header.time)
    }

    fn take(&mut self, into: &mut Capture) {
        self.captures.receive(into);
    }
}

pub(super) struct Collector<S> {
    pub merger: Merger<S>,
    pub change_rings: BTreeMap<Cpu, ChangeRing>,
    pub reaped: Option<ReapedProcesses>,
    pub queues: Vec<CaptureQueue>,
    pub losses: LossCounters,
    pub usage: SharedUsage,
    /// The readers and the workers write to it when a round should begin at once.
    pub wakeup: Arc<EventFd>,
}

impl<S: Sink> Collector<S> {
    pub fn start(self) -> Result<CollectorThread<S>> {
        let (stop, wakeup) = (Arc::<AtomicBool>::default(), Arc::clone(&self.wakeup));
        let ((living, alive), (arrivals, arrived)) = (oneshot::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("sgxprof-collect".into()).spawn({
            let stop = Arc::clone(&stop);
            move || {
                let _living = living;
                self.run(&stop, &arrived)
            }
        })?;
        Ok(CollectorThread { thread, stop, wakeup, arrivals, alive })
    }

    fn run(mut self, stop: &AtomicBool, arrived: &mpsc::Receiver<Arrival>) -> Self {
        // Beside many busy threads, the readers' queues would otherwise overflow.
        let _ = Priority::Collector.take();
        while !self.merger.has_failed() {
            let (is_last, now) = (stop.load(Ordering::Acquire), self.merger.now());
            for Arrival { cpu, change_ring, queue } in arrived.try_iter() {
                self.read_reports();
                self.change_rings.insert(cpu, change_ring);
                self.merger.add_cpu(cpu, queue.began.min(now));
                self.queues.push(queue);
            }
            let complete = self.queues.iter().map(|queue| queue.complete_until(now)).min();
            let until = complete.unwrap_or(now).max(now.minus(READER_PATIENCE));
            for queue in &mut self.queues {
                if queue.has_new_gap() {
                    self.merger.note_lost_samples();
                }
            }
            self.read_reports();
            self.merger.merge(if is_last { Time::FOREVER } else { until }, &mut self.queues);
            if is_last {
                break;
            }
            self.queues.retain(|queue| !queue.is_spent());
            let are_workers_behind = self.merger.end_round(until, self.losses.read());
            *self.usage.lock() = self.merger.usage();
            self.sleep(if are_workers_behind { WORKER_POLL.end } else { ROUND });
        }
        self
    }

    fn read_reports(&mut self) {
        for ChangeRing { ring, .. } in self.change_rings.values_mut() {
            while let Some(oldest) = ring.oldest() {
                if let Some((time, change)) = parse_change(oldest.bytes) {
                    self.merger.report(time, change);
                }
            }
        }
        for (time, change) in self.reaped.iter_mut().flatten() {
            self.merger.report(time, change);
        }
    }

    fn sleep(&self, most: Duration) {
        let rings = self.change_rings.values().map(|change_ring| change_ring.event.as_fd());
        let fds = rings.chain([self.wakeup.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = PollTimeout::from(most.as_millis() as u16);
        // A failure, and a wake-up that has not come, just begin the next round.
        if poll(&mut fds.collect::<Vec<_>>(), timeout) != Ok(0) {
            let _ = self.wakeup.read();
        }
    }
}

pub(super) struct CollectorThread<S> {
    thread: JoinHandle<Collector<S>>,
    stop: Arc<AtomicBool>,
    wakeup: Arc<EventFd>,
    arrivals: mpsc::Sender<Arrival>,
    /// It closes when the thread ends.
    alive: oneshot::Receiver<()>,
}

impl<S: Sink> CollectorThread<S> {
    pub async fn failed(&mut self) {
        let _ = (&mut self.alive).await;
    }

    pub fn add(&self, arrival: Arrival) {
        // Both fail only once the collector has ended, which `failed` tells.
        let _ = self.arrivals.send(arrival);
        let _ = self.wakeup.write(1);
    }

    /// Lets the workers finish all that is queued, as far as they can. The readers must have stopped.
    pub async fn drain(self, mut wait: Wait<'_>) -> Result<Merger<S>> {
        self.stop.store(true, Ordering::Release);
        self.wakeup.write(1)?;
        let mut stall = Stall::of(&self.thread, Progress::UserTime);
        ensure!(
            wait.until_done(|| (!self.thread.is_finished()).then(|| stall.length())).await,
            Stuck
        );
        let Collector { mut merger, usage, .. } =
            self.thread.join().map_err(|_| anyhow!("the collector thread has crashed"))?;
        merger.begin_ending();
        // What a stuck process leaves over will be counted as lost.
        wait.until_done(|| (!merger.keep_working()).then(|| merger.stall())).await;
        *usage.lock() = merger.usage();
        Ok(merger)
    }
}

/// Waits for threads that may be stuck.
pub(super) struct Wait<'a> {
    pub signals: &'a mut Signals,
    /// Whether the user has asked us to stop. A stuck thread then gets little time.
    pub is_user_waiting: bool,
}

impl Wait<'_> {
    /// `stall` says for how long there has been no progress, or `None` once the work is done.
    /// Returns false if it has given up.
    async fn until_done(&mut self, mut stall: impl FnMut() -> Option<Duration>) -> bool {
        let began = Instant::now();
        while let Some(stall) = stall() {
            if stall > if self.is_user_waiting { STUCK_PATIENCE } else { UNATTENDED_PATIENCE } {
                return false;
            }
            let pause = (began.elapsed() / 4).clamp(WORKER_POLL.start, ROUND);
            tokio::select! {
                _ = self.signals.next() => self.is_user_waiting = true,
                () = tokio::time::sleep(pause) => {}
            }
        }
        true
    }
}
