//! Merges all CPUs' captures and the kernel's reports by time, and hands each to the backlog of
//! its process. It never waits for a disk, a mirror or a target.
//!
//! It has no thread and no ring of its own, so a test can drive it round by round.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::ids::{Cpu, Pid, Time};
use sgxprof_core::sampler::Capture;

use super::backlog::{Amount, Backlog, Item};
use super::context::{Context, MemoryMeasuring, SampleSettings};
use super::notices::Notices;
use super::overhead::Usage;
use super::program::MergedCapture;
use super::rounds::{Merged, Rounds};
use super::spare_captures::SpareCaptures;
use super::workers::{Job, Workers};
use super::{Losses, Sink};
use crate::bpf::Change;
use crate::events::{EventProbes, LatestTicks, ProbeCode};
use crate::images::ImageFinder;
use crate::processes::cpu_time::Sums;
use crate::processes::{ProcessTable, Selection, Start, TickFilter, Update};
use crate::readers::{ReaderLosses, Views};
use crate::tuning::{
    FORK_PATIENCE, MAX_CLOCK_SKEW, PRELOAD_PATIENCE, PRELOAD_TIME, PROCESS_PATIENCE,
    START_PATIENCE, SWEEP_INTERVAL, WORKER_POLL,
};

/// One CPU's captures, from the oldest on.
pub trait CaptureSource {
    fn next_time(&self) -> Option<Time>;
    /// Moves the oldest into `into`. There must be one.
    fn take(&mut self, into: &mut Capture);
}

impl CaptureSource for VecDeque<Capture> {
    fn next_time(&self) -> Option<Time> {
        self.front().map(|capture| capture.header.time)
    }

    fn take(&mut self, into: &mut Capture) {
        *into = self.pop_front().expect("`next_time` has shown one");
    }
}

/// A thread of ours has not come back from a system call, so the sink could not be finished.
#[derive(Debug)]
pub struct Stuck;

impl std::fmt::Display for Stuck {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a write to the disk, or another system call, does not return")
    }
}

impl std::error::Error for Stuck {}

/// What a merger is made of.
pub struct MergerParts {
    pub selection: Selection,
    pub settings: SampleSettings,
    /// The time between two ticks on one CPU.
    pub tick_interval: Duration,
    pub finder: Arc<ImageFinder>,
    pub filter: Box<dyn TickFilter>,
    pub probes: Option<Arc<EventProbes>>,
    pub probe_code: ProbeCode,
    /// A worker calls this when the next round should begin at once.
    pub wake: Box<dyn Fn() + Send + Sync>,
}

pub struct Merger<S> {
    context: Arc<Context<S>>,
    /// Once the readers have stopped, only the samples that wait get a worker. The upkeep of other
    /// processes would pass for progress, and keep us waiting for one that is stuck.
    is_ending: bool,
    table: ProcessTable,
    /// The reports that are not due yet.
    changes: VecDeque<(Time, Change)>,
    backlogs: FxHashMap<Pid, Arc<Backlog>>,
    workers: Workers<S>,
    rounds: Arc<Rounds>,
    latest_ticks: LatestTicks,
    /// The time of each CPU's latest capture.
    latest_times: FxHashMap<Cpu, Time>,
    spare_captures: SpareCaptures,
    tick_interval: Duration,
    /// The captures that have found their backlog full.
    overflowed: Amount,
    reports_dropped: u64,
    swept: Time,
}

impl<S: Sink> Merger<S> {
    /// The kernel's reports must be collected from before this call on.
    pub fn new(parts: MergerParts) -> Self {
        let MergerParts {
            selection,
            settings,
            tick_interval,
            finder,
            filter,
            probes,
            probe_code,
            wake,
        } = parts;
        let (machine, now) = (Arc::clone(&finder.machine), finder.machine.now());
        let context = Arc::new(Context {
            settings,
            finder,
            notices: Notices::default(),
            perf_maps: Default::default(),
            views: Arc::default(),
            probes,
            probe_code,
            memory: Default::default(),
            peaks: Default::default(),
            sink: Mutex::new(None),
            failure: Mutex::new(None),
            with_new_enclave: Mutex::default(),
            histories: Default::default(),
            spare_captures: Mutex::default(),
            backlog_bytes: 0.into(),
            wake_merger: wake,
        });
        let mut merger = Self {
            table: ProcessTable::new(machine, selection, filter),
            changes: VecDeque::new(),
            is_ending: false,
            backlogs: FxHashMap::default(),
            workers: Workers::new(Arc::clone(&context)),
            rounds: Arc::default(),
            latest_ticks: LatestTicks::default(),
            latest_times: FxHashMap::default(),
            spare_captures: SpareCaptures::default(),
            tick_interval,
            overflowed: Amount::default(),
            reports_dropped: 0,
            swept: now,
            context,
        };
        merger.pass_updates_on(now);
        merger
    }

    /// The readers' views of the processes.
    pub fn views(&self) -> &Arc<Views> {
        &self.context.views
    }

    pub fn notices(&self) -> &Notices {
        &self.context.notices
    }

    pub fn targets(&self) -> Vec<Pid> {
        self.table.targets()
    }

    #[cfg(test)]
    pub(super) fn backlogs(&self) -> usize {
        self.backlogs.len()
    }

    pub(super) fn now(&self) -> Time {
        self.context.finder.machine.now()
    }

    /// It must come before [`Self::prepare`].
    pub(super) fn measure_memory(&self, measuring: MemoryMeasuring) {
        self.context.memory.get_or_init(|| measuring);
    }

    /// Gives the targets that exist already their probes and mirrors, and loads their first images.
    pub fn prepare(&mut self) {
        self.wait_for_workers(START_PATIENCE);
        self.push_to_targets(|| Item::AwaitMirror);
        self.wait_for_workers(START_PATIENCE);
        let deadline = self.now().plus(PRELOAD_TIME);
        self.push_to_targets(|| Item::Preload { deadline });
        self.wait_for_workers(PRELOAD_PATIENCE);
    }

    pub(super) fn use_perf_maps(&self, given: &[GivenMap]) {
        *self.context.perf_maps.given.lock() = given.to_vec();
    }

    /// Says that no more samples will come. The perf maps are read once more, for what has been
    /// written since the last samples.
    pub(super) fn begin_ending(&mut self) {
        self.is_ending = true;
        self.table.close_unsampled_accounts();
        self.push_to_targets(|| Item::ReadPerfMaps);
    }

    fn push_to_targets(&mut self, item: impl Fn() -> Item) {
        let now = self.now();
        for pid in self.targets() {
            self.push(pid, now, item());
        }
    }

    /// The first interval begins now.
    pub fn start(&mut self, sink: S) {
        let now = self.now();
        self.rounds.begin(now);
        self.table.accounts.begin(now);
        *self.context.sink.lock() = Some(sink);
    }

    /// Reports may come in any order, but must come before the merge that passes their time.
    pub fn report(&mut self, time: Time, change: Change) {
        if matches!(change, Change::Lost) {
            self.reports_dropped += 1;
            if let Some(probes) = &self.context.probes {
                probes.note_lost_reports();
            }
        }
        self.changes.push_back((time, change));
    }

    /// A CPU has come online, and nothing has reported what processes did there until `time`.
    pub(super) fn add_cpu(&mut self, cpu: Cpu, time: Time) {
        if let Some(probes) = &self.context.probes {
            probes.follow_cpu(cpu);
        }
        self.changes.push_back((time, Change::Lost));
        self.note_lost_samples();
    }

    /// Some reader has lost samples since the previous round.
    pub fn note_lost_samples(&mut self) {
        self.table.accounts.note_loss(self.now());
    }

    /// Passes on the captures and reports up to `until`. All of those must have come in, since a
    /// sample is read by the mappings of its own time.
    pub fn merge<C: CaptureSource>(&mut self, until: Time, sources: &mut [C]) {
        let now = self.now();
        // The clocks are read before the merge, which may take long, and used after it.
        let clocks = (now.since(until) <= MAX_CLOCK_SKEW).then(|| self.table.read_clocks());
        self.follow_new_enclaves();
        self.changes.make_contiguous().sort_by_key(|(time, _)| *time);
        let due = |source: &C| source.next_time().filter(|time| *time <= until);
        let mut oldest = BinaryHeap::from_iter(
            (sources.iter().enumerate())
                .filter_map(|(index, source)| Some(Reverse((due(source)?, index)))),
        );
        while let Some(Reverse((time, index))) = oldest.pop() {
            self.apply_changes(time);
            let mut merged = self.spare_captures.take(&self.context.spare_captures);
            sources[index].take(&mut merged.capture);
            self.add(merged);
            oldest.extend(due(&sources[index]).map(|time| Reverse((time, index))));
        }
        self.apply_changes(until);
        for (pid, cpu_time) in clocks.unwrap_or_default() {
            self.table.accounts.settle(pid, cpu_time, now);
        }
    }

    fn follow_new_enclaves(&mut self) {
        let found = std::mem::take(&mut *self.context.with_new_enclave.lock());
        if !found.is_empty() {
            for pid in found {
                self.table.found_enclave(pid);
            }
            self.pass_updates_on(self.now());
        }
    }

    fn apply_changes(&mut self, until: Time) {
        while let Some((time, change)) = self.changes.pop_front_if(|(time, _)| *time <= until) {
            let has_executed = |pid| self.backlogs.get(&pid).is_none_or(|own| own.has_executed());
            self.table.apply(time, change, has_executed);
            self.pass_updates_on(time);
        }
    }

    fn add(&mut self, mut merged: Box<MergedCapture>) {
        let header = &mut merged.capture.header;
        // The kernel takes an event's time before it writes the record, and a tick can come between.
        // With its earlier time, the event would lack the names and mappings written for that tick.
        let latest = self.latest_times.entry(header.cpu).or_default();
        header.time = header.time.max(*latest);
        *latest = header.time;
        let (thread, pid, time) = (self.table.sampled(header), header.task.pid, header.time);
        if !self.table.updates.is_empty() {
            self.pass_updates_on(time);
        }
        let Some(thread) = thread else { return self.spare_captures.keep(merged) };
        merged.has_cpu_to_itself = self.context.probes.is_some()
            && header.event.is_none()
            && self.latest_ticks.add(header);
        merged.thread = thread;
        self.push(pid, time, Item::Capture(merged));
    }

    fn pass_updates_on(&mut self, time: Time) {
        for (pid, update) in std::mem::take(&mut self.table.updates) {
            self.context.histories.note(pid, &update, time, &*self.context.finder.machine);
            if let Some(footprints) = self.context.footprints()
                && matches!(update, Update::Begin(_) | Update::End)
            {
                footprints.note_process(pid, matches!(update, Update::End).then_some(time));
            }
            let item = match update {
                Update::MostThreads(_) => continue,
                Update::Begin(Start::Running) => Item::BeginRunning,
                Update::Begin(Start::Exec) => Item::BeginExec,
                Update::Begin(Start::Fork { parent }) => {
                    let (to_child, from_parent) = mpsc::sync_channel(1);
                    self.push(parent, time, Item::Fork { child: pid, to_child });
                    Item::BeginChild { from_parent, deadline: self.now().plus(FORK_PATIENCE) }
                }
                Update::Mapped(mapping) => Item::Mapped(mapping),
                Update::Refresh => Item::Refresh,
                Update::End => Item::End,
                Update::LookForEnclave => Item::LookForEnclave,
            };
            self.push(pid, time, item);
        }
    }

    fn push(&mut self, pid: Pid, time: Time, item: Item) {
        let backlog = self.backlogs.entry(pid).or_insert_with(|| Arc::new(Backlog::new(pid)));
        self.overflowed.add(backlog.push(time, item, &self.context));
    }

    /// The jobs that are due, from the oldest work on, and all backlogs that have work.
    fn review_backlogs(&mut self) -> (Vec<Job>, Vec<Arc<Backlog>>) {
        let (now, mut due, mut busy) = (self.now(), Vec::new(), Vec::new());
        self.backlogs.retain(|_, backlog| {
            let status = backlog.review(now, !self.is_ending);
            due.extend(status.needs_worker.then(|| Arc::clone(backlog)));
            busy.extend(status.is_busy.then(|| Arc::clone(backlog)));
            !status.is_unused
        });
        // So a parent comes before the child that waits for it.
        due.sort_by_cached_key(|backlog| (backlog.oldest(), backlog.pid));
        (due.into_iter().map(Job::Process).collect(), busy)
    }

    /// Sets the workers to all that has been merged. Returns whether they are behind, in which
    /// case the next round should come soon.
    pub fn end_round(&mut self, until: Time, readers: ReaderLosses) -> bool {
        if until.since(self.swept) > SWEEP_INTERVAL {
            self.swept = until;
            self.table.sweep(until);
            self.pass_updates_on(until);
        }
        let (mut jobs, busy) = self.review_backlogs();
        if self.rounds.propose(Merged { until, losses: self.losses(readers), busy }) {
            jobs.push(Job::EndRound(Arc::clone(&self.rounds)));
        }
        self.workers.run(jobs)
    }

    fn losses(&self, readers: ReaderLosses) -> Losses {
        let Sums { missing, is_missing_more, .. } = self.table.accounts.sums();
        let estimate = self.tick_interval.mul_f64(readers.ticks as f64);
        let is_measured = !is_missing_more && !missing.is_zero();
        Losses {
            ring_full: readers.ring_full,
            queue_full: readers.queue_full + self.overflowed.captures,
            process_stuck: 0,
            time: self.overflowed.time + if is_measured { missing } else { missing.max(estimate) },
            timer_pauses: readers.throttled,
            reports_dropped: self.reports_dropped,
        }
    }

    pub(super) fn usage(&self) -> Usage {
        let switches = self.context.probes.as_ref().map_or(0, |probes| probes.slowed_switches());
        Usage { sums: self.table.accounts.sums(), switches }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.context.failure.lock().is_some()
    }

    /// Keeps the workers going without ending a round. Returns whether they have done all.
    pub fn keep_working(&mut self) -> bool {
        let were_idle = self.workers.are_idle();
        self.follow_new_enclaves();
        let (jobs, _) = self.review_backlogs();
        let has_items = self.backlogs.values().any(|backlog| backlog.oldest().is_some());
        self.workers.run(jobs);
        self.has_failed() || (were_idle && !has_items)
    }

    /// Returns whether they have done all within `patience`.
    pub fn wait_for_workers(&mut self, patience: Duration) -> bool {
        let began = Instant::now();
        while !self.keep_working() {
            if began.elapsed() > patience {
                return false;
            }
            thread::sleep((began.elapsed() / 4).clamp(WORKER_POLL.start, WORKER_POLL.end));
        }
        true
    }

    /// For how long no worker has shown any progress.
    pub(super) fn stall(&mut self) -> Duration {
        self.workers.stall()
    }

    /// Ends the last interval, and returns the sink. The captures that the workers have not
    /// finished by now are lost. Counting must have stopped at `end`.
    pub fn finish(&mut self, end: Time, readers: ReaderLosses) -> Result<S> {
        let sink = self.context.sink.try_lock_for(PROCESS_PATIENCE).ok_or(Stuck)?.take();
        if let Some(error) = self.context.failure.lock().take() {
            return Err(error);
        }
        let mut sink = sink.expect("it was started, and has not failed");
        let mut losses = self.losses(readers);
        for backlog in self.backlogs.values() {
            let Amount { captures, time } = backlog.abandon(&self.context);
            losses.process_stuck += captures;
            losses.time += time;
        }
        self.rounds.end_last_interval(&mut sink, end, losses, &self.context).ok_or(Stuck)??;
        Ok(sink)
    }
}
