//! What the readers cost.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sgxprof_core::ids::nanos;
use sgxprof_ebpf::counters::{BUCKETS, bucket};

/// One reader's totals. Only that reader writes them.
pub struct Meter {
    samples: AtomicU64,
    ticks: AtomicU64,
    /// The sum of the ticks' periods.
    target: AtomicU64,
    /// The reader's CPU time, without what it spent for want of rules.
    reading: AtomicU64,
    /// The time from the ticks to the reader, while no other thread had the CPU.
    handover: AtomicU64,
    longest: AtomicU64,
    parked: [AtomicU64; BUCKETS],
}

/// One sample's share of a [`Meter`].
pub struct Charge {
    /// It is absent for another event than a tick.
    pub period: Option<Duration>,
    pub reading: Duration,
    pub handover: Duration,
    pub parked: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub samples: u64,
    pub ticks: u64,
    pub target: Duration,
    pub reading: Duration,
    pub handover: Duration,
}

impl Default for Meter {
    fn default() -> Self {
        let (samples, ticks, target, reading, handover, longest) = Default::default();
        Self {
            samples,
            ticks,
            target,
            reading,
            handover,
            longest,
            parked: [const { AtomicU64::new(0) }; _],
        }
    }
}

impl Meter {
    pub(super) fn add(&self, Charge { period, reading, handover, parked }: Charge) {
        let add = |to: &AtomicU64, amount| to.store(to.load(Relaxed) + amount, Relaxed);
        add(&self.samples, 1);
        add(&self.ticks, period.is_some().into());
        add(&self.target, period.map_or(0, nanos));
        add(&self.reading, nanos(reading));
        add(&self.handover, nanos(handover));
        add(&self.parked[bucket(nanos(parked))], 1);
        self.longest.store(self.longest.load(Relaxed).max(nanos(parked)), Relaxed);
    }

    pub fn read(&self) -> Reading {
        let [target, reading, handover] = [&self.target, &self.reading, &self.handover]
            .map(|counter| Duration::from_nanos(counter.load(Relaxed)));
        Reading {
            samples: self.samples.load(Relaxed),
            ticks: self.ticks.load(Relaxed),
            target,
            reading,
            handover,
        }
    }

    /// The histogram of the times for which a thread was parked, and the longest.
    pub fn parked(&self) -> ([u64; BUCKETS], u64) {
        (self.parked.each_ref().map(|counter| counter.load(Relaxed)), self.longest.load(Relaxed))
    }
}
