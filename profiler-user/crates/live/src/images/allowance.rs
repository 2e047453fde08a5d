//! Keeps one process from taking all the time of the thread that serves every process.

use std::time::Duration;

use nix::time::ClockId;
use sgxprof_core::ids::Time;
use sgxprof_os::clock;

/// The CPU time that it may take in one go. A large program's images load within a second or two.
const BURST: Duration = Duration::from_secs(5);

/// After that it gets one part in this many.
const PARTS: u32 = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    paid_until: Time,
}

/// The calling thread's CPU time at the start of some work.
pub struct Stopwatch(Duration);

impl Stopwatch {
    pub fn start() -> Self {
        Self(ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default())
    }
}

impl Allowance {
    /// `None` if it is overdrawn.
    pub fn begin(&self) -> Option<Stopwatch> {
        self.has_room(clock::now()).then(Stopwatch::start)
    }

    pub fn end(&mut self, began: Stopwatch) {
        self.charge(Stopwatch::start().0.saturating_sub(began.0), clock::now());
    }

    /// Whether all that was spent has been made up for.
    pub fn is_whole(&self, now: Time) -> bool {
        self.paid_until <= now
    }

    fn has_room(&self, now: Time) -> bool {
        self.paid_until <= now.plus(BURST * PARTS)
    }

    fn charge(&mut self, spent: Duration, now: Time) {
        self.paid_until = self.paid_until.max(now).plus(spent * PARTS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_demands_get_the_burst_and_then_a_fifth_of_the_time() {
        let (mut allowance, step) = (Allowance::default(), Duration::from_millis(100));
        let served: Vec<_> = (0..10_000)
            .map(|index| {
                let now = Time(0).plus(step * index);
                allowance.has_room(now).then(|| allowance.charge(step, now)).is_some()
            })
            .collect();
        assert!(served[..50].iter().all(|it| *it));
        assert_eq!(served[1000..].iter().filter(|it| **it).count(), 9000 / 5);
    }
}
