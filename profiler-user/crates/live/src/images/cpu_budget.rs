//! Limits the CPU time that one process can make us spend on looking for its images.

use std::time::Duration;

use nix::time::ClockId;
use sgxprof_core::ids::Time;

use crate::tuning::{IMAGE_SEARCH_BURST, IMAGE_SEARCH_PARTS};

#[derive(Clone, Copy, Debug, Default)]
pub struct CpuBudget {
    paid_until: Time,
}

/// The calling thread's CPU time at the start of some work.
pub struct Stopwatch(Duration);

impl Stopwatch {
    fn start() -> Self {
        Self(ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default())
    }
}

impl CpuBudget {
    /// Returns `None` if the budget is used up.
    pub fn begin(&self, now: Time) -> Option<Stopwatch> {
        self.has_room(now).then(Stopwatch::start)
    }

    pub fn end(&mut self, began: Stopwatch, now: Time) {
        self.charge(Stopwatch::start().0.saturating_sub(began.0), now);
    }

    /// Whether all that was spent has been made up for.
    pub fn is_full(&self, now: Time) -> bool {
        self.paid_until <= now
    }

    fn has_room(&self, now: Time) -> bool {
        self.paid_until <= now.plus(IMAGE_SEARCH_BURST * IMAGE_SEARCH_PARTS)
    }

    fn charge(&mut self, spent: Duration, now: Time) {
        self.paid_until = self.paid_until.max(now).plus(spent * IMAGE_SEARCH_PARTS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_demands_get_the_burst_and_then_a_fifth_of_the_time() {
        let (mut budget, step) = (CpuBudget::default(), Duration::from_millis(100));
        let served: Vec<_> = (0..10_000)
            .map(|index| {
                let now = Time(0).plus(step * index);
                budget.has_room(now).then(|| budget.charge(step, now)).is_some()
            })
            .collect();
        assert!(served[..50].iter().all(|is_served| *is_served));
        assert_eq!(served[1000..].iter().filter(|is_served| **is_served).count(), 9000 / 5);
    }
}
