//! Knows since when a reader has been ready for its CPU's ticks: asleep until the next one, or
//! running. A thread runs on after a tick that finds the reader preempted, or waiting for a lock.

use sgxprof_core::ids::Time;

#[derive(Default)]
pub struct Readiness {
    pub since: Time,
    /// The count of the reader's context switches that its sleeps until a tick account for.
    expected_switches: i64,
    /// Whether they have been counted since its latest sleep.
    is_counted: bool,
}

impl Readiness {
    /// The reader is about to sleep until the next tick. Counting its `switches` takes a system
    /// call, which is needed only if no sample has done so.
    pub fn sleeps(&mut self, switches: impl FnOnce() -> i64, now: Time) {
        let so_far = if self.is_counted { self.expected_switches } else { switches() };
        *self = Self { since: now, expected_switches: so_far + 1, is_counted: false };
    }

    /// Takes the reader's count of context switches. An unexpected one may have ended just `now`.
    pub fn count(&mut self, switches: i64, now: impl FnOnce() -> Time) {
        self.is_counted = true;
        if switches > std::mem::replace(&mut self.expected_switches, switches) {
            self.since = now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Since when a reader is ready that sleeps at 10, and then sees these counts at 20, 30 and so on.
    fn since(counts: &[i64]) -> u64 {
        let mut readiness = Readiness::default();
        readiness.sleeps(|| 5, Time(10));
        for (switches, now) in counts.iter().zip((20..).step_by(10)) {
            readiness.count(*switches, || Time(now));
        }
        readiness.since.0
    }

    #[test]
    fn a_sleep_until_the_tick_is_no_break() {
        assert_eq!(since(&[6, 6, 6]), 10);
    }

    #[test]
    fn a_switch_between_the_wake_up_and_the_first_sample_is_a_break() {
        assert_eq!(since(&[7, 7]), 20);
    }

    #[test]
    fn a_switch_between_two_samples_is_a_break_even_if_the_sleep_took_none() {
        assert_eq!(since(&[6, 7, 7]), 30);
        assert_eq!(since(&[5, 6, 6]), 30);
    }

    #[test]
    fn a_wake_up_without_a_sample_hides_no_later_switch() {
        let mut readiness = Readiness::default();
        readiness.sleeps(|| 5, Time(10));
        readiness.sleeps(|| 5, Time(20));
        readiness.count(7, || Time(30));
        assert_eq!(readiness.since, Time(30));
    }
}
