//! The thread that merges all CPUs' captures and process changes by time, and hands them to a sink.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use sgxprof_core::enclave::StateError;
use sgxprof_core::ids::{Cpu, Time};
use sgxprof_core::sampler::{Capture, Generation, WhyUnread};
use sgxprof_os::stuck::{Progress, Stall};
use sgxprof_os::{clock, stuck};
use tokio::sync::oneshot;

use super::Signals;
use super::haste::Haste;
use super::interpreter::Interpreter;
use super::overhead::{SharedUsage, Usage};
use crate::bpf::{Event, ReapedProcesses, Ring, parse_change};
use crate::enclave_memory;
use crate::events::Watcher;
use crate::processes::{Change, Process, Table};
use crate::readers::{CaptureQueue, Priority, Publisher};

const ROUND: Duration = Duration::from_millis(100);

/// How long a reader that cannot run holds back the other CPUs' records.
const PATIENCE: Duration = Duration::from_millis(500);

/// The processes' clocks are compared with their periods only if the readers are no further behind.
const MAX_CLOCK_SKEW: Duration = Duration::from_millis(2);

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// How long a collector that shows no progress is waited for at the end, if nobody asks us to stop.
const UNATTENDED_PATIENCE: Duration = Duration::from_secs(60);

/// The collector has not come back from a system call.
#[derive(Debug)]
pub struct Stuck;

impl std::fmt::Display for Stuck {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a read of a target's memory or files, or a write to the disk, does not return")
    }
}

/// One CPU's reports of process changes.
pub struct Sideband {
    event: Event,
    ring: Ring,
}

impl Sideband {
    /// If it is `prompt`, each change wakes the collector.
    pub fn open(cpu: Cpu, prompt: bool) -> Result<Self> {
        Event::sideband(cpu, prompt).map(|(event, ring)| Self { event, ring })
    }
}

/// A CPU that has come online. Its timer starts only after this has been sent.
pub struct Arrival {
    pub cpu: Cpu,
    pub sideband: Sideband,
    pub queue: CaptureQueue,
}

/// What becomes of the captures. An error ends the collector.
pub trait Sink: Send + 'static {
    fn interpreter(&mut self) -> &mut Interpreter;

    fn add(
        &mut self,
        capture: &mut Capture,
        process: &mut Process,
        generation: &mut Generation,
    ) -> Result<()>;

    /// The kernel has had to drop reports of process changes.
    fn lost_changes(&mut self) {}

    /// All captures up to `until` have been added. The last round has no such call.
    fn end_round(&mut self, until: Time, table: &mut Table) -> Result<()>;
}

pub struct Collector<S> {
    pub sideband: BTreeMap<Cpu, Sideband>,
    pub reaped: Option<ReapedProcesses>,
    pub queues: Vec<CaptureQueue>,
    pub table: Table,
    pub publisher: Publisher,
    pub usage: SharedUsage,
    pub sink: S,
}

pub struct Collecting<S> {
    thread: JoinHandle<Result<S>>,
    stop: Arc<AtomicBool>,
    wakeup: Arc<EventFd>,
    arrivals: mpsc::Sender<Arrival>,
    /// Closes when the thread ends.
    alive: oneshot::Receiver<()>,
}

impl<S> Collecting<S> {
    pub async fn failed(&mut self) {
        let _ = (&mut self.alive).await;
    }

    pub fn add(&self, arrival: Arrival) {
        // Both fail only once the collector has ended, which `failed` tells.
        let _ = self.arrivals.send(arrival);
        let _ = self.wakeup.write(1);
    }

    /// Gives the sink all that is queued. The readers must have stopped. A thread that is stuck gets
    /// little time once the user `is_waiting`, or has sent a signal.
    pub async fn stop(mut self, mut is_waiting: bool, signals: &mut Signals) -> Result<S> {
        self.stop.store(true, Ordering::Release);
        self.wakeup.write(1)?;
        let mut stall = Stall::of(&self.thread, Progress::UserTime);
        while !self.alive.is_terminated() {
            let patience = if is_waiting { stuck::PATIENCE } else { UNATTENDED_PATIENCE };
            ensure!(stall.length() < patience, Stuck);
            tokio::select! {
                biased;
                _ = &mut self.alive => {}
                _ = signals.next() => is_waiting = true,
                () = tokio::time::sleep(ROUND) => {}
            }
        }
        self.thread.join().unwrap_or_else(|_| Err(anyhow!("the collector thread has crashed")))
    }
}

impl<S: Sink> Collector<S> {
    pub fn start(mut self, wakeup: Arc<EventFd>) -> Result<Collecting<S>> {
        self.publish();
        let stop = Arc::<AtomicBool>::default();
        let ((living, alive), (arrivals, arrived)) = (oneshot::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("sgxprof-collect".into()).spawn({
            let (stop, wakeup) = (Arc::clone(&stop), Arc::clone(&wakeup));
            move || {
                let _living = living;
                self.run(&stop, &wakeup, &arrived)
            }
        })?;
        Ok(Collecting { thread, stop, wakeup, arrivals, alive })
    }

    fn run(
        mut self,
        stop: &AtomicBool,
        wakeup: &EventFd,
        arrived: &mpsc::Receiver<Arrival>,
    ) -> Result<S> {
        // While it loads an image, each sample costs a copy of a stack. At a busy target's own
        // priority it would get hardly any CPU then. A refusal only makes that last longer.
        let _ = Priority::Collector.take();
        let mut changes = VecDeque::new();
        let mut capture = Capture::default();
        let mut haste = Haste::default();
        let mut swept = clock::now();
        loop {
            let is_last = stop.load(Ordering::Acquire);
            let now = clock::now();
            arrived.try_iter().for_each(|it| self.admit(it, now, &mut changes));
            // A sample is read by the mappings of its own time, so nothing may overtake it.
            let complete = self.queues.iter().map(|queue| queue.complete_until(now)).min();
            let until = if is_last {
                Time::FOREVER
            } else {
                complete.unwrap_or(now).max(now.minus(PATIENCE))
            };
            if self.queues.iter_mut().map(CaptureQueue::has_new_gap).filter(|it| *it).count() > 0 {
                self.table.accounts.note_loss(now);
            }
            // The clocks are read before the merge, which may take long, and used after it.
            let clocks = (now.since(until) <= MAX_CLOCK_SKEW).then(|| self.table.read_clocks());
            self.read_changes(&mut changes);
            self.merge(until, &mut changes, &mut capture, &mut haste)?;
            for (pid, cpu_time) in clocks.unwrap_or_default() {
                self.table.accounts.settle(pid, cpu_time, now);
            }
            let watcher = self.sink.interpreter().watcher.as_ref();
            let switches = watcher.map_or(0, |it| it.switches.estimate());
            self.usage.set(Usage { sums: self.table.accounts.sums(), switches });
            self.table.tend_memory();
            if is_last {
                self.publish();
                return Ok(self.sink);
            }
            self.sink.end_round(until, &mut self.table)?;
            if now.since(swept) > SWEEP_INTERVAL {
                self.table.sweep(until);
                self.queues.retain(|queue| !queue.is_spent());
                self.sink.interpreter().watcher.iter_mut().for_each(|it| it.add_rows(None, false));
                swept = now;
            }
            self.publish();
            self.sleep(wakeup);
        }
    }

    fn admit(
        &mut self,
        Arrival { cpu, sideband, queue }: Arrival,
        now: Time,
        changes: &mut VecDeque<(Time, Change)>,
    ) {
        self.read_changes(changes);
        self.sideband.insert(cpu, sideband);
        self.sink.interpreter().watcher.iter_mut().for_each(|it| it.follow_cpu(cpu));
        // Nothing has reported what processes did on that CPU until now.
        changes.push_back((queue.began.min(now), Change::Lost));
        self.table.accounts.note_loss(now);
        self.queues.push(queue);
    }

    fn publish(&mut self) {
        let views =
            self.table.take_views(|pid, process| self.sink.interpreter().follow(pid, process));
        self.publisher.publish(views);
    }

    fn read_changes(&mut self, changes: &mut VecDeque<(Time, Change)>) {
        for Sideband { ring, .. } in self.sideband.values_mut() {
            while let Some(oldest) = ring.oldest() {
                let change = parse_change(oldest.bytes);
                if matches!(change, Some((_, Change::Lost))) {
                    self.sink.lost_changes();
                    self.sink.interpreter().watcher.iter_mut().for_each(Watcher::note_lost_changes);
                }
                changes.extend(change);
            }
        }
        changes.extend(self.reaped.iter_mut().flatten());
        changes.make_contiguous().sort_by_key(|(time, _)| *time);
    }

    fn merge(
        &mut self,
        until: Time,
        changes: &mut VecDeque<(Time, Change)>,
        capture: &mut Capture,
        haste: &mut Haste,
    ) -> Result<()> {
        loop {
            let oldest = (self.queues.iter_mut())
                .filter_map(|queue| Some((queue.captures.peek()?.time, queue)))
                .filter(|(time, _)| *time <= until)
                .min_by_key(|(time, _)| *time);
            let next = oldest.as_ref().map_or(until, |(time, _)| *time);
            while let Some((time, change)) = changes.pop_front_if(|(time, _)| *time <= next) {
                self.table.apply(time, change);
            }
            let Some((_, queue)) = oldest else { return Ok(()) };
            queue.captures.receive(capture);
            let lag = clock::now().since(capture.header.time);
            if let Some(priority) = haste.change(lag, enclave_memory::has_paged_since_start()) {
                let _ = priority.take();
            }
            self.table.note_sample(&capture.header);
            // The sink may take long to load this sample's images.
            if self.table.has_new_process() {
                self.publish();
            }
            let Some((process, generation)) = self.table.of_sample(&mut capture.header) else {
                continue;
            };
            // The images of its frames could not be looked at.
            if process.memory.as_ref().is_some_and(|memory| memory.bars_enclaves()) {
                capture.hide_enclave(WhyUnread::State(StateError::Paging));
            }
            let before = *generation;
            self.sink.add(capture, process, generation)?;
            // Until the readers have the new rules, each of their samples costs a copy.
            if *generation != before {
                self.table.mark_changed(capture.header.task.pid);
                self.publish();
            }
        }
    }

    fn sleep(&self, wakeup: &EventFd) {
        let rings = self.sideband.values().map(|sideband| sideband.event.as_fd());
        let fds = rings.chain([wakeup.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // Any result, and a wakeup that has not rung, just begins the next round.
        let _ = poll(&mut fds.collect::<Vec<_>>(), PollTimeout::from(ROUND.as_millis() as u16));
        let _ = wakeup.read();
    }
}
