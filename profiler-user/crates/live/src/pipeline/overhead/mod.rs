//! Measures what a recording costs, and lowers its rate where that is too much.

mod rate_controller;
mod rate_notice;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sgxprof_core::cost::{Cost, Parked, RateLimit};
use sgxprof_core::event::Durations;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::sampler::SamplingLimits;
use sgxprof_os::{clock, procfs};

use self::rate_controller::{Period, RateController, basis};
use crate::bpf::{Counters, EbpfPrograms, ProgramTimes};
use crate::processes::cpu_time::Sums;
use crate::readers::{Meter, Reading};
use crate::tuning::{COST_REVIEW_PATIENCE, COST_REVIEW_PAUSES, MAX_TICK_INTERVAL};

/// Fewer samples say too little, unless they have taken this long.
const MIN_SAMPLES: u64 = 10;

/// Says why the rate has been lowered, once it has.
#[derive(Clone, Default)]
pub struct RateNotice(Arc<Mutex<Option<String>>>);

impl RateNotice {
    pub fn get(&self) -> Option<String> {
        self.0.lock().clone()
    }
}

/// What the collector knows of the targets.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub sums: Sums,
    /// How many context switches our breakpoints have slowed down.
    pub switches: u64,
}

/// The usage as of the collector's latest round.
pub type SharedUsage = Arc<Mutex<Usage>>;

/// What it takes to know the cost.
pub struct Instruments {
    pub meters: Vec<Arc<Meter>>,
    pub limits: Arc<SamplingLimits>,
    pub counters: Option<Arc<Counters>>,
    /// What one timer interrupt takes, and one hit of a breakpoint.
    pub interrupt: Duration,
    pub trap: Duration,
    /// What breakpoints add to a context switch.
    pub switch: Duration,
    pub usage: SharedUsage,
}

/// The totals at one moment.
#[derive(Clone)]
struct Readings {
    at: Time,
    readers: Vec<Reading>,
    process: Duration,
    programs: Option<ProgramTimes>,
    usage: Usage,
}

pub struct Overhead {
    instruments: Instruments,
    controller: RateController,
    /// The intervals that were asked for, of the ticks and of the other events' stacks.
    intervals: [Duration; 2],
    first: Readings,
    reviewed: Readings,
    pause: Duration,
    pub next_review: Instant,
    greatest_factor: f64,
    reasons: BTreeSet<RateLimit>,
    notice: RateNotice,
}

impl Instruments {
    fn totals(&self, programs: &EbpfPrograms) -> Readings {
        let readers = self.meters.iter().map(|meter| meter.read()).collect();
        let process = procfs::cpu_time(procfs::own_pid()).unwrap_or_default();
        Readings {
            at: clock::now(),
            readers,
            process,
            programs: programs.program_times(),
            usage: *self.usage.lock(),
        }
    }

    /// What lies between two moments. Without the targets' `cpu_time`, the readers' estimate serves.
    fn cost(&self, then: &Readings, now: &Readings, cpu_time: Option<Duration>) -> (Cost, Period) {
        let each = |field: fn(&Reading) -> Duration| {
            now.readers.iter().zip(&then.readers).map(move |(now, then)| field(now) - field(then))
        };
        let count = |field: fn(&Reading) -> u64| {
            now.readers
                .iter()
                .zip(&then.readers)
                .map(|(now, then)| field(now) - field(then))
                .sum::<u64>()
        };
        let (target, readers): (Duration, Duration) = (
            cpu_time.unwrap_or_else(|| each(|meter| meter.target).sum()),
            each(|meter| meter.reading).sum(),
        );
        let kernel = each(|meter| meter.handover).sum::<Duration>()
            + self.interrupt.mul_f64(count(|meter| meter.ticks) as f64);
        let switches = now.usage.switches.saturating_sub(then.usage.switches);
        let programs = now.programs.zip(then.programs);
        let ebpf = programs.map(|(now, then)| now.timer.saturating_sub(then.timer));
        let probes = programs.map(|(now, then)| {
            now.events.saturating_sub(then.events)
                + self.trap.mul_f64(now.traps.saturating_sub(then.traps) as f64)
                + self.switch.mul_f64(switches as f64)
        });
        let process = now.process.saturating_sub(then.process);
        let (all, elapsed) = (
            process + kernel + ebpf.unwrap_or_default() + probes.unwrap_or_default(),
            now.at.since(then.at),
        );
        // The kernel charges to the target all that does not run on our own threads.
        let target = target.saturating_sub(all - process);
        let cost = Cost {
            nanos: nanos(all),
            percent: (all.div_duration_f64(basis(target, elapsed)) * 10_000.0).round() / 100.0,
            target_nanos: now.usage.sums.measured_cpu_time().map(|_| nanos(target)),
            samples: count(|meter| meter.samples),
            readers_nanos: nanos(readers),
            other_threads_nanos: nanos(process.saturating_sub(readers)),
            kernel_nanos: nanos(kernel),
            ebpf_nanos: ebpf.map(nanos),
            probes_nanos: probes.map(nanos),
            parked: None,
            lowest_frequency: 0.0,
            lowered_for: BTreeSet::new(),
            resident_bytes: None,
            peak_resident_bytes: None,
        };
        let reading = each(|meter| meter.reading + meter.handover).max().unwrap_or_default();
        (
            cost,
            Period {
                elapsed,
                target,
                cost: all,
                probes: probes.unwrap_or_default(),
                reading,
                ..Period::default()
            },
        )
    }
}

impl Overhead {
    /// `max_overhead` is a percentage.
    pub fn begin(
        instruments: Instruments,
        programs: &EbpfPrograms,
        stack_interval: Duration,
        max_overhead: Option<f64>,
        notice: RateNotice,
    ) -> Self {
        let (first, intervals) =
            (instruments.totals(programs), [instruments.limits.interval(), stack_interval]);
        let controller = RateController::new(
            max_overhead.map(|percent| percent / 100.0),
            MAX_TICK_INTERVAL.div_duration_f64(intervals[0].min(intervals[1])),
        );
        let pause =
            if max_overhead.is_some() { COST_REVIEW_PAUSES.start } else { COST_REVIEW_PAUSES.end };
        Self {
            instruments,
            controller,
            intervals,
            pause,
            next_review: Instant::now() + pause,
            reviewed: first.clone(),
            first,
            greatest_factor: 1.0,
            reasons: BTreeSet::new(),
            notice,
        }
    }

    pub fn review(&mut self, programs: &EbpfPrograms) {
        self.pause = (self.pause * 2).min(COST_REVIEW_PAUSES.end);
        self.next_review = Instant::now() + self.pause;
        let samples = self
            .instruments
            .meters
            .iter()
            .zip(&self.reviewed.readers)
            .map(|(now, then)| now.read().samples - then.samples);
        if samples.sum::<u64>() < MIN_SAMPLES
            && clock::now().since(self.reviewed.at) < COST_REVIEW_PATIENCE
        {
            return;
        }
        let now = self.instruments.totals(programs);
        let (cost, period) = self.instruments.cost(&self.reviewed, &now, None);
        let Instruments { limits, counters, .. } = &self.instruments;
        let intervals_per_sample = cost.readers_nanos as f64
            / cost.samples.max(1) as f64
            / nanos(self.intervals[0]) as f64;
        let reason = self.controller.review(Period {
            words: limits.take_most_words(),
            intervals_per_sample,
            ..period
        });
        let (period_factor, asked) = (self.controller.period_factor, self.intervals[0]);
        limits.set_interval(asked.mul_f64(period_factor).min(MAX_TICK_INTERVAL).max(asked));
        if let Some(counters) = counters {
            counters.set_interval_factor(period_factor.ceil() as u64);
        }
        (self.reviewed, self.greatest_factor) = (now, self.greatest_factor.max(period_factor));
        if let Some(reason) = reason {
            self.reasons.insert(reason);
            *self.notice.0.lock() = rate_notice::text(&self.reasons, self.lowest_frequency());
        }
    }

    fn lowest_frequency(&self) -> f64 {
        (10.0 / self.intervals[0].min(self.intervals[1]).as_secs_f64() / self.greatest_factor)
            .round()
            / 10.0
    }

    /// The cost of the whole run, once the collector has ended.
    pub fn cost(&self, programs: &EbpfPrograms) -> Cost {
        let now = self.instruments.totals(programs);
        let mut parked = Durations::default();
        for meter in &self.instruments.meters {
            let (buckets, longest) = meter.parked();
            parked.add_histogram(&buckets, longest);
        }
        let percentiles = parked.percentile(50).zip(parked.percentile(99));
        Cost {
            parked: percentiles.map(|(p50_nanos, p99_nanos)| Parked {
                p50_nanos,
                p99_nanos,
                max_nanos: parked.longest,
            }),
            lowest_frequency: self.lowest_frequency(),
            lowered_for: self.reasons.clone(),
            ..self.instruments.cost(&self.first, &now, Some(now.usage.sums.cpu_time)).0
        }
    }
}
