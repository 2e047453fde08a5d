//! A first estimate of the CPU time that a sample stands for. `processes::cpu_time` corrects it.
//!
//! A CPU's timer runs on while the reader does, so the thread gets less than a whole interval
//! between two ticks. Charging it the whole would count the reader's time as the target's.

use std::time::Duration;

use sgxprof_core::ids::{Time, nanos};

pub struct Periods {
    /// The timer's present interval.
    pub interval: Duration,
    /// The previous sample's time, and the reader's CPU time when it took that sample up.
    previous: Option<(Time, Duration)>,
}

impl Periods {
    pub fn new(interval: Duration) -> Self {
        Self { interval, previous: None }
    }

    pub fn next(&mut self, time: Time, reader_time: Duration) -> Duration {
        let Some((earlier, spent)) = self.previous.replace((time, reader_time)) else {
            return self.interval;
        };
        let reading = reader_time.saturating_sub(spent);
        let left_to_others = time.since(earlier).saturating_sub(reading);
        let interval = nanos(self.interval);
        let to_next_tick = interval - nanos(reading) % interval;
        // Unless this is the first tick after that reading, the CPU was idle or ran another
        // process in between, and the reader had no share in this interval.
        if nanos(left_to_others) <= to_next_tick + interval / 2 {
            left_to_others.max(Duration::from_nanos(1))
        } else {
            self.interval
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The periods in µs of samples at the given (time, reader's CPU time), at 1,000 Hz.
    fn periods(samples: &[(u64, u64)]) -> Vec<u128> {
        let mut periods = Periods::new(Duration::from_millis(1));
        let next = |&(at, spent)| periods.next(Time(at * 1000), Duration::from_micros(spent));
        samples.iter().map(next).map(|period| period.as_micros()).collect()
    }

    #[test]
    fn the_readers_time_comes_off_the_next_period() {
        assert_eq!(
            periods(&[(0, 0), (1000, 200), (2050, 300), (3000, 400)]),
            [1000, 800, 950, 850]
        );
    }

    #[test]
    fn a_reading_may_outlast_several_ticks() {
        assert_eq!(periods(&[(0, 0), (3000, 2600)]), [1000, 400]);
    }

    #[test]
    fn a_gap_is_not_charged_to_the_thread() {
        assert_eq!(periods(&[(0, 0), (2000, 700), (90_000, 800)]), [1000, 1000, 1000]);
    }
}
