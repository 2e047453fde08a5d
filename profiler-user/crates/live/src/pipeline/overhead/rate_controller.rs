//! Decides how much longer than asked the time between two samples has to be.

use std::time::Duration;

use sgxprof_core::cost::RateLimit;
use sgxprof_core::sampler::MAX_WORDS_PER_SECOND;

/// A reader may take this share of its CPU, whatever was asked for.
const MAX_READER_SHARE: f64 = 0.5;

/// From this share on, samples follow each other as fast as they can be taken, whatever the rate.
const SATURATED: f64 = 0.75;

/// A change aims this far below a limit, and the rate goes up again only from this far below.
const AIM: f64 = 0.85;
const ROOM: f64 = 0.6;
/// One odd period, as when an image is loaded, changes no more than this.
const MAX_STEP: f64 = 4.0;

/// What was spent since the last review.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub elapsed: Duration,
    /// The targets' CPU time.
    pub target: Duration,
    /// All that we cost, and the part of it that no lower rate would save.
    pub cost: Duration,
    pub probes: Duration,
    /// The time that the busiest reader has spent.
    pub reading: Duration,
    /// How many of the intervals that were asked for one sample takes.
    pub intervals_per_sample: f64,
    /// The most words that were read from one enclave.
    pub words: u64,
}

/// The CPU time that a cost is a share of. What a profiler does in any case, such as waking up, is no
/// burden on a target that hardly runs.
pub fn basis(target: Duration, elapsed: Duration) -> Duration {
    target.max(elapsed / 10)
}

pub struct RateController {
    /// A share of the targets' CPU time.
    max_overhead: Option<f64>,
    max_factor: f64,
    pub period_factor: f64,
}

impl RateController {
    pub fn new(max_overhead: Option<f64>, max_factor: f64) -> Self {
        Self { max_overhead, max_factor: max_factor.max(1.0), period_factor: 1.0 }
    }

    /// Returns the reason if a limit has been passed.
    pub fn review(&mut self, period: Period) -> Option<RateLimit> {
        let share = |part: Duration, whole: Duration| {
            part.div_duration_f64(whole.max(Duration::from_nanos(1)))
        };
        let overhead = self.max_overhead.map(|limit| {
            let basis = basis(period.target, period.elapsed);
            let (all, probes) = (share(period.cost, basis), share(period.probes, basis));
            // Exact counts cannot be thinned out. Then the stacks get a tenth on top.
            let left = (limit - probes).max(limit / 10.0);
            (
                (all - probes) / left,
                if probes > limit { RateLimit::Probes } else { RateLimit::MaxOverhead },
            )
        });
        if share(period.reading, period.elapsed) > SATURATED {
            self.period_factor = self.period_factor.max(period.intervals_per_sample);
        }
        let words =
            period.words as f64 / period.elapsed.as_secs_f64() / MAX_WORDS_PER_SECOND as f64;
        let loads = [
            (share(period.reading, period.elapsed) / MAX_READER_SHARE, RateLimit::Starvation),
            (words / AIM, RateLimit::Words),
        ];
        let (load, reason) =
            loads.into_iter().chain(overhead).max_by(|a, b| a.0.total_cmp(&b.0))?;
        if !(ROOM..=1.0).contains(&load) {
            let step = (load / AIM).clamp(1.0 / MAX_STEP, MAX_STEP);
            self.period_factor = (self.period_factor * step).clamp(1.0, self.max_factor);
        }
        (load > 1.0)
            .then_some(reason)
            .or(overhead.map(|(_, reason)| reason).filter(|reason| *reason == RateLimit::Probes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate and the last reason after some seconds of one busy CPU at 10 kHz.
    fn settled(
        controller: &mut RateController,
        sample: Duration,
        words: u64,
        probes: f64,
    ) -> (f64, Option<RateLimit>) {
        let (elapsed, mut reason) = (Duration::from_secs(1), None);
        for _ in 0..10 {
            let rate = (10_000.0 / controller.period_factor).min(0.9 / sample.as_secs_f64());
            let (reading, words) = (sample.mul_f64(rate), (rate * words as f64) as u64);
            let (target, probes) = (elapsed - reading, (elapsed - reading).mul_f64(probes));
            reason = controller
                .review(Period {
                    elapsed,
                    target,
                    cost: reading + probes,
                    probes,
                    reading,
                    words,
                    intervals_per_sample: sample.as_secs_f64() * 10_000.0,
                })
                .or(reason);
        }
        (10_000.0 / controller.period_factor, reason)
    }

    #[test]
    fn the_rate_settles_below_each_limit_and_comes_back() {
        let micros = Duration::from_micros;
        for (limit, sample, words, probes, rates, reason) in [
            (None, 40, 20, 0.0, 10_000.0..10_001.0, None),
            (None, 500, 20, 0.0, 600.0..1000.0, Some(RateLimit::Starvation)),
            (None, 40, 400, 0.0, 1200.0..2500.0, Some(RateLimit::Words)),
            (Some(0.01), 40, 20, 0.0, 150.0..250.0, Some(RateLimit::MaxOverhead)),
            (Some(0.01), 40, 20, 0.2, 15.0..25.0, Some(RateLimit::Probes)),
        ] {
            let mut controller = RateController::new(limit, 2000.0);
            let (rate, given) = settled(&mut controller, micros(sample), words, probes);
            assert!(
                rates.contains(&rate) && given == reason,
                "{rate} for {given:?}, not {reason:?}"
            );
            assert_eq!(
                settled(&mut controller, Duration::from_nanos(100), 1, 0.0),
                (10_000.0, None)
            );
        }
    }
}
