//! The thread that merges all CPUs' captures and process changes by time, and records them.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use tokio::sync::oneshot;

use super::recording::Recording;
use crate::capture::{Capture, Feed, Place, Publisher};
use crate::ids::{Cpu, Time};
use crate::probes::record::parse_change;
use crate::probes::{Event, Ring};
use crate::process::{Change, Table};

const ROUND: Duration = Duration::from_millis(100);

/// How long a reader that cannot run holds back the other CPUs' records.
const PATIENCE: Duration = Duration::from_millis(500);

const NICE: libc::c_int = -10;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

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

pub struct Collector {
    pub sideband: Vec<Sideband>,
    pub feeds: Vec<Feed>,
    pub table: Table,
    pub publisher: Publisher,
    pub recording: Recording,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    samples: AtomicU64,
    in_enclaves: AtomicU64,
}

pub struct Running {
    thread: JoinHandle<Result<Recording>>,
    shared: Arc<Shared>,
    doorbell: Arc<EventFd>,
    /// Closes when the thread ends.
    alive: oneshot::Receiver<()>,
}

impl Running {
    /// All samples so far, and those in enclaves.
    pub fn samples(&self) -> (u64, u64) {
        (
            self.shared.samples.load(Ordering::Relaxed),
            self.shared.in_enclaves.load(Ordering::Relaxed),
        )
    }

    pub async fn failed(&mut self) {
        let _ = (&mut self.alive).await;
    }

    /// Records all that is queued. The readers must have stopped.
    pub fn stop(self) -> Result<Recording> {
        self.shared.stop.store(true, Ordering::Release);
        self.doorbell.write(1)?;
        self.thread.join().unwrap_or_else(|_| Err(anyhow!("the collector thread has crashed")))
    }
}

impl Collector {
    pub fn start(mut self, doorbell: Arc<EventFd>) -> Result<Running> {
        self.publish();
        let shared = Arc::<Shared>::default();
        let (living, alive) = oneshot::channel();
        let thread = thread::Builder::new().name("sgxprof-collect".into()).spawn({
            let (shared, doorbell) = (Arc::clone(&shared), Arc::clone(&doorbell));
            move || {
                let _living = living;
                self.run(&shared, &doorbell)
            }
        })?;
        Ok(Running { thread, shared, doorbell, alive })
    }

    fn run(mut self, shared: &Shared, doorbell: &EventFd) -> Result<Recording> {
        // While it loads an image, each sample costs a copy of a stack. At a busy target's own
        // priority it would get hardly any CPU then. A refusal only makes that last longer.
        // SAFETY: the call takes no pointer. On Linux it applies to the calling thread.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, NICE) };
        let mut changes = VecDeque::new();
        let mut capture = Capture::default();
        let mut swept = Time::now();
        loop {
            let is_last = shared.stop.load(Ordering::Acquire);
            let now = Time::now();
            // A sample is read by the mappings of its own time, so nothing may overtake it.
            let complete = self.feeds.iter().map(|feed| feed.complete_until(now)).min();
            let until = if is_last {
                Time::FOREVER
            } else {
                complete.unwrap_or(now).max(now.minus(PATIENCE))
            };
            self.read_changes(&mut changes);
            self.merge(until, &mut changes, &mut capture)?;
            self.recording.flush()?;
            if is_last {
                self.publish();
                return Ok(self.recording);
            }
            self.recording.switch_if_due(until)?;
            if now.since(swept) > SWEEP_INTERVAL {
                self.table.sweep(until);
                self.recording.watcher.iter_mut().for_each(|it| it.add_rows(None, false));
                swept = now;
            }
            self.publish();
            let tally = &self.recording.tally;
            shared.samples.store(tally.total() + self.recording.sampled.total(), Ordering::Relaxed);
            shared.in_enclaves.store(tally.samples_in(Place::Enclave), Ordering::Relaxed);
            self.sleep(doorbell);
        }
    }

    fn publish(&mut self) {
        let views = self.table.take_views(|pid, process| self.recording.follow(pid, process));
        self.publisher.publish(views);
    }

    fn read_changes(&mut self, changes: &mut VecDeque<(Time, Change)>) {
        for Sideband { ring, .. } in &mut self.sideband {
            while let Some(oldest) = ring.oldest() {
                changes.extend(parse_change(oldest.bytes));
            }
        }
        changes.make_contiguous().sort_by_key(|(time, _)| *time);
    }

    fn merge(
        &mut self,
        until: Time,
        changes: &mut VecDeque<(Time, Change)>,
        capture: &mut Capture,
    ) -> Result<()> {
        loop {
            let oldest = (self.feeds.iter_mut())
                .filter_map(|feed| Some((feed.captures.peek()?.time, feed)))
                .filter(|(time, _)| *time <= until)
                .min_by_key(|(time, _)| *time);
            let next = oldest.as_ref().map_or(until, |(time, _)| *time);
            while let Some((time, change)) = changes.pop_front_if(|(time, _)| *time <= next) {
                self.recording.tally.changes_lost += u64::from(matches!(change, Change::Lost));
                self.table.apply(time, change);
            }
            let Some((_, feed)) = oldest else { return Ok(()) };
            feed.captures.receive(capture);
            let Some((process, generation)) = self.table.of_sample(&capture.head) else { continue };
            let before = *generation;
            self.recording.add(capture, process, generation)?;
            // Until the readers have the new rules, each of their samples costs a copy.
            if *generation != before {
                self.table.mark_changed(capture.head.task.pid);
                self.publish();
            }
        }
    }

    fn sleep(&self, doorbell: &EventFd) {
        let rings = self.sideband.iter().map(|sideband| sideband.event.as_fd());
        let fds = rings.chain([doorbell.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // Any result, and a doorbell that has not rung, just begins the next round.
        let _ = poll(&mut fds.collect::<Vec<_>>(), PollTimeout::from(ROUND.as_millis() as u16));
        let _ = doorbell.read();
    }
}
