//! Where finished samples go.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sgxprof_core::generated_code::NamedCode;
use sgxprof_core::ids::Time;
use sgxprof_core::process_history::ProcessHistories;
use sgxprof_core::sample::{Frame, Program, ProgramId, Sample};
use sgxprof_core::usage::{self, EnclaveUsage};

use crate::events::EventCounts;

/// It is called by one worker at a time, and every process's samples wait meanwhile, so it must
/// never read a target. An error ends the recording.
pub trait Sink: Send + 'static {
    /// The samples of one process come in order. Those of a process that waits for an image can
    /// come long after later ones of other processes.
    fn add(&mut self, sample: &Sample) -> Result<()>;

    /// It takes the place of [`Self::add`] for a sample in which perf maps have named frames, as
    /// far as they have been read. `unnamed` are the frames as they were before.
    fn add_named(&mut self, sample: &Sample, _unnamed: &[Frame]) -> Result<()> {
        self.add(sample)
    }

    /// These entries of a perf map may also be about samples that have been added already.
    /// A call without entries says that perf will not find the map by itself.
    fn name_code(&mut self, _program: &Program, _entries: &[Arc<NamedCode>]) {}

    /// No further sample of this program will come.
    fn forget(&mut self, program: ProgramId);

    /// It is called about ten times a second, and returns whether the present interval should end.
    fn end_round(&mut self, round: Round) -> Result<bool>;

    /// It follows a round that has asked for it, and the last sample. The intervals have no gaps,
    /// so they add up to the whole recording.
    fn end_interval(&mut self, interval: Interval) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// The samples up to this time have been added. Some later ones may have been too.
    pub until: Time,
    /// If this is false, some process is too far behind to be waited for, and its samples from
    /// before `until` are yet to come.
    pub is_complete: bool,
}

/// What was counted and lost between two moments.
#[derive(Clone, Debug, Default)]
pub struct Interval {
    /// When the counters were read. That is shortly after the round's `until`.
    pub start: Time,
    pub end: Time,
    pub is_last: bool,
    pub losses: Losses,
    /// It is absent if no event but `cpu` is measured.
    pub events: Option<EventCounts>,
    pub processes: ProcessHistories,
    /// The enclaves that have lived in the interval, sorted by process and base.
    pub memory: Vec<EnclaveUsage>,
}

impl Interval {
    /// Makes it cover the next interval too.
    pub fn extend(&mut self, next: &Self) {
        (self.end, self.is_last) = (next.end, next.is_last);
        self.losses = self.losses.combine(next.losses, u64::saturating_add);
        usage::update(&mut self.memory, &next.memory);
        self.processes.extend(&next.processes);
        if let Some(events) = &next.events {
            self.events.get_or_insert_default().extend(events);
        }
    }
}

/// The samples that reached no sink, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// A reader could not run, so the kernel's ring was full.
    pub ring_full: u64,
    /// A later stage was too far behind.
    pub queue_full: u64,
    /// At the end they still waited for a read of their process's memory or files.
    pub process_stuck: u64,
    /// The CPU time that no sample stands for.
    pub time: Duration,
    /// How often the kernel paused a timer. In each pause an unknown number of ticks did not happen.
    pub timer_pauses: u64,
    /// How often the kernel had to drop reports of process changes.
    pub reports_dropped: u64,
}

impl Losses {
    pub(super) fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        let [own, others] = [self.time, other.time].map(sgxprof_core::ids::nanos);
        Self {
            ring_full: with(self.ring_full, other.ring_full),
            queue_full: with(self.queue_full, other.queue_full),
            process_stuck: with(self.process_stuck, other.process_stuck),
            time: Duration::from_nanos(with(own, others)),
            timer_pauses: with(self.timer_pauses, other.timer_pauses),
            reports_dropped: with(self.reports_dropped, other.reports_dropped),
        }
    }
}
