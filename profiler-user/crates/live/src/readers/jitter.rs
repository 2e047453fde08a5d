//! Keeps a timer from staying in step with anything else on its CPU.
//!
//! At one fixed interval, every tick of a second profiler could fall into the first one's reading,
//! and would never find the target. A target that works to a beat of its own is seen as badly.

use std::time::Duration;

use sgxprof_core::ids::Time;

use crate::tuning::JITTER_HOLD_TIME;

/// An interval is kept for this many ticks, over which it moves them by up to half of itself.
const TICKS: u32 = 16;
const SPREAD: f64 = 0.5 / TICKS as f64;

pub struct Jitter {
    /// What the intervals come to on average.
    mean: Duration,
    /// The tick that ended the previous interval's use, and the number since.
    since: Time,
    ticks: u32,
    is_due: bool,
}

impl Jitter {
    pub fn new(mean: Duration) -> Self {
        Self { mean, since: Time::default(), ticks: 0, is_due: false }
    }

    /// A change restarts the timer, and no sample stands for the time since its last tick. So only
    /// a tick that was taken up promptly can bring one on.
    pub fn count(&mut self, tick: Time, taken_up: Time) {
        self.ticks = self.ticks.saturating_add(1);
        if self.ticks >= TICKS
            && tick.since(self.since) >= JITTER_HOLD_TIME
            && taken_up.since(tick) < self.mean / 4
        {
            (self.since, self.ticks, self.is_due) = (tick, 0, true);
        }
    }

    /// The interval that the timer should get now, if another.
    pub fn change(&mut self, wanted: Duration) -> Option<Duration> {
        let is_due = std::mem::take(&mut self.is_due);
        if std::mem::replace(&mut self.mean, wanted) != wanted {
            return Some(wanted);
        }
        is_due.then(|| {
            // No two profilers have the same tick.
            let chance = self.since.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) as f64 / u64::MAX as f64;
            wanted.mul_f64(1.0 + SPREAD * (2.0 * chance - 1.0))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEAN: Duration = Duration::from_millis(2);

    /// The ticks of a timer whose reader comes after `delay`.
    fn ticks(first: Time, mean: Duration, delay: Duration) -> impl Iterator<Item = Time> {
        let (mut jitter, mut interval) = (Jitter::new(mean), mean);
        std::iter::successors(Some(first), move |tick| {
            jitter.count(*tick, tick.plus(delay));
            interval = jitter.change(mean).unwrap_or(interval);
            Some(tick.plus(interval))
        })
    }

    fn intervals(mean: Duration, delay: Duration, count: usize) -> Vec<Duration> {
        let ticks = Vec::from_iter(ticks(Time(1 << 40), mean, delay).take(count + 1));
        ticks.windows(2).map(|pair| pair[1].since(pair[0])).collect()
    }

    #[test]
    fn the_intervals_stay_near_the_wanted_one_and_average_to_it() {
        let ratios = intervals(MEAN, Duration::ZERO, 20_000);
        let ratios = Vec::from_iter(ratios.iter().map(|interval| interval.div_duration_f64(MEAN)));
        assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() <= SPREAD + 1e-6));
        assert!((ratios.iter().sum::<f64>() / 20_000.0 - 1.0).abs() < 0.002);
    }

    #[test]
    fn a_fixed_beat_is_met_in_every_part_of_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut fifths = [0; 5];
            for tick in ticks(Time(random.u64(..1 << 50)), MEAN, Duration::ZERO).take(5000) {
                fifths[(tick.0 % 2_000_000 / 400_000) as usize] += 1;
            }
            assert!(fifths.iter().all(|count| (500..1500).contains(count)), "{fifths:?}");
        }
    }

    #[test]
    fn a_late_reader_and_a_high_rate_restart_the_timer_less() {
        assert_eq!(intervals(MEAN, MEAN / 2, 1000), [MEAN; 1000]);
        let mut fast = intervals(Duration::from_micros(100), Duration::ZERO, 10_000);
        fast.dedup();
        assert!((30..=35).contains(&fast.len()), "{}", fast.len());
    }

    #[test]
    fn a_new_rate_is_taken_at_once() {
        let mut jitter = Jitter::new(MEAN);
        let changes = [MEAN, MEAN * 3, MEAN * 3].map(|interval| jitter.change(interval));
        assert_eq!(changes, [None, Some(MEAN * 3), None]);
    }
}
