//! Chooses the events whose stacks are taken.
//!
//! Each is taken with a chance of one in some number, and then stands for that many. So weighted
//! counts and weighted times are both right on average. A longer event gets a better chance, which
//! keeps the error of the times small.
//!
//! The chances are laid end to end, and one random point is drawn in each whole one. That gives the
//! same chances as a draw for each event, with far less noise in the sums.

/// How many samples are taken before the rate is checked.
pub const BATCH: u32 = 16;
/// The most slow events that one CPU keeps in a second, for each event.
pub const SLOW_PER_SECOND: u32 = 500;

const SECOND: u64 = 1_000_000_000;
/// Chances are fixed-point numbers, in which this is a certainty.
const WHOLE: u64 = 1 << 32;
const MAX_SHIFT: u32 = 20;
const MAX_NANOS: u64 = 1 << 40;

/// There is one for each event on each CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct StackSelector {
    batch_began: u64,
    /// The moving average of the durations.
    mean: u64,
    second_began: u64,
    /// The chances so far, and where among them the next sample lies. Both wrap round.
    chances: u64,
    point: u64,
    taken: u32,
    slow_taken: u32,
    shift: u32,
}

impl StackSelector {
    /// Returns how many events this one stands for, or 0 if it is not taken. A batch should last `window`.
    #[inline(always)]
    pub fn weigh(
        &mut self,
        now: u64,
        nanos: u64,
        window: u64,
        mut random: impl FnMut() -> u32,
    ) -> u64 {
        let odds = self.odds(now, nanos, window);
        let mut weight = u64::from(odds == 1);
        if odds > 1 {
            self.chances = self.chances.wrapping_add(WHOLE / odds);
            // An event's chance can reach from one whole into the next.
            for _ in 0..2 {
                if self.chances.wrapping_sub(self.point) as i64 > 0 {
                    self.point = (self.point | (WHOLE - 1)).wrapping_add(1 + u64::from(random()));
                    weight += odds;
                }
            }
        }
        if weight > 0 {
            self.note_taken(now, window);
        }
        weight
    }

    /// Returns n, such that one in n events like this is to be taken.
    #[inline(always)]
    fn odds(&mut self, now: u64, nanos: u64, window: u64) -> u64 {
        let windows = now.wrapping_sub(self.batch_began) / (window | 1);
        if windows >= 2 {
            self.shift = self.shift.saturating_sub(windows.ilog2());
            (self.batch_began, self.taken) = (now, 0);
        }
        let (usual, nanos) = (self.mean % MAX_NANOS + 1, nanos.min(MAX_NANOS - 1));
        self.mean = self.mean - self.mean / 16 + nanos / 16;
        ((usual << self.shift.min(MAX_SHIFT)) / (usual + nanos)).max(1)
    }

    #[inline(always)]
    fn note_taken(&mut self, now: u64, window: u64) {
        self.taken += 1;
        if self.taken >= BATCH {
            if now.wrapping_sub(self.batch_began) < window && self.shift < MAX_SHIFT {
                self.shift += 1;
            }
            (self.batch_began, self.taken) = (now, 0);
        }
    }

    /// Whether one more slow event may be kept.
    #[inline(always)]
    pub fn admits_slow(&mut self, now: u64) -> bool {
        if now.wrapping_sub(self.second_began) >= SECOND {
            (self.second_began, self.slow_taken) = (now, 0);
        }
        self.slow_taken = self.slow_taken.saturating_add(1);
        self.slow_taken <= SLOW_PER_SECOND
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: u64 = BATCH as u64 * SECOND / 500;

    /// The samples of `events` that come `gap` apart, with their weighted count and time.
    fn sampled(selector: &mut StackSelector, start: u64, events: u64, gap: u64) -> [u64; 3] {
        let mut random = fastrand::Rng::with_seed(4);
        let mut sums = [0; 3];
        for event in 0..events {
            let (now, nanos) =
                (start + event * gap, if event % 1000 == 0 { 999_000 } else { 1000 });
            let weight = selector.weigh(now, nanos, WINDOW, || random.u32(..));
            sums = [sums[0] + weight.min(1), sums[1] + weight, sums[2] + weight * nanos];
        }
        sums
    }

    #[test]
    fn a_flood_costs_few_samples_whose_weights_add_up() {
        let [samples, count, time] = sampled(&mut StackSelector::default(), 0, 2_000_000, 5000);
        assert!((2000..6000).contains(&samples), "{samples}");
        assert!(count.abs_diff(2_000_000) < 40_000, "{count}");
        assert!(time.abs_diff(3_996_000_000) < 120_000_000, "{time}");
    }

    #[test]
    fn a_trickle_is_taken_whole_even_after_a_flood() {
        let mut selector = StackSelector::default();
        sampled(&mut selector, 0, 200_000, 5000);
        assert_eq!(sampled(&mut selector, 1000 * SECOND, 100, SECOND / 100)[..2], [100, 100]);
    }

    #[test]
    fn slow_events_are_kept_up_to_a_rate() {
        let mut selector = StackSelector::default();
        let kept = (0..3000).filter(|event| selector.admits_slow(SECOND + event * SECOND / 1000));
        assert_eq!(kept.count() as u32, 3 * SLOW_PER_SECOND);
    }
}
