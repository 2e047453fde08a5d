//! Whether chance explains a difference.
//!
//! An amount is a sum of weights that arrive at random, so its variance is the sum of their
//! squares. It thus tells as much as a Poisson count of value / grain would, where the grain is
//! squares / value. Two such counts are compared by the likelihood ratio G. For equal weights
//! Chernoff's bound gives P(G > g) <= 2 exp(-g / 2), however few the samples and however unequal
//! the recordings' lengths or amounts of work.

use derive_more::AddAssign;
use serde::Serialize;

/// The chance that any of one event's comparisons is taken for a change when there is none.
pub const FALSE_ALARM_RATE: f64 = 0.01;
/// A smaller change counts as noise, since equal runs differ by this much for reasons other than
/// chance.
pub const MIN_CHANGE: f64 = 0.02;

#[derive(AddAssign, Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    pub value: f64,
    /// The sum of the squares of the weights.
    pub squares: f64,
}

impl Amount {
    /// The sum of `samples` equal weights.
    pub fn even(value: u64, samples: u64) -> Self {
        Self { value: value as f64, squares: (value as f64).powi(2) / samples.max(1) as f64 }
    }

    /// The sum of weights that are not known singly. They are taken to vary as much as their mean,
    /// as in an exponential distribution, and to be at least 1 each.
    pub fn uneven(value: u64, samples: u64) -> Self {
        let others = samples.saturating_sub(1);
        let most = (value.saturating_sub(others) as f64).powi(2) + others as f64;
        let expected = 2.0 * (value as f64).powi(2) / (others as f64 + 2.0);
        Self { value: value as f64, squares: expected.min(most) }
    }

    /// As many more or fewer weights of the same sizes.
    pub fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, squares: self.squares * factor }
    }

    fn grain(self) -> Option<f64> {
        (self.value > 0.0).then(|| self.squares / self.value)
    }
}

/// What a recording's amounts are divided by: its seconds, its units of work, 1 for a whole run, or
/// the total of which they are shares.
#[derive(Clone, Copy, Debug)]
pub struct Exposure {
    pub size: f64,
    /// If the size is an estimate itself, this is its variance over its square.
    pub error: f64,
}

impl Exposure {
    pub fn exact(size: f64) -> Self {
        Self { size, error: 0.0 }
    }
}

/// What one recording's amounts are measured against.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    pub exposure: Exposure,
    /// The weight of a usual sample. Less than that can go unseen.
    pub usual_weight: f64,
    /// Whether it misses a part that the other recording has, so that finding nothing does not mean 0.
    pub is_partial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Grew,
    Shrank,
    New,
    Gone,
    Noise,
}

/// One figure of both recordings. What was not measured is absent, and then so is the verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Change {
    pub old: Option<f64>,
    pub new: Option<f64>,
    pub verdict: Option<Verdict>,
}

impl Change {
    pub fn is_significant(&self) -> bool {
        self.verdict.is_some_and(|verdict| verdict != Verdict::Noise)
    }

    pub fn size(&self) -> f64 {
        (self.new.unwrap_or(0.0) - self.old.unwrap_or(0.0)).abs()
    }
}

/// One test for a number of comparisons, which share the chance of a false alarm.
#[derive(Clone, Copy, Debug)]
pub struct NoiseTest {
    threshold: f64,
}

impl NoiseTest {
    /// An event's two totals have half of that chance, and all its other figures share the rest. So
    /// a program with many functions needs no more evidence for its total than one with few.
    pub fn of_totals() -> Self {
        Self::among(2)
    }

    pub fn among(comparisons: usize) -> Self {
        let each = FALSE_ALARM_RATE / 2.0 / comparisons.max(1) as f64;
        Self { threshold: 2.0 * (2.0 / each).ln() }
    }

    pub fn compare(self, sides: [Option<(Amount, Scale)>; 2]) -> Change {
        let is_known = |(amount, scale): &(Amount, Scale)| {
            scale.exposure.size > 0.0 && (amount.value > 0.0 || !scale.is_partial)
        };
        let sides = sides.map(|side| side.filter(is_known));
        let [old, new] =
            sides.map(|side| side.map(|(amount, scale)| amount.value / scale.exposure.size));
        let verdict = sides[0].zip(sides[1]).zip(old.zip(new)).map(|(sides, (old, new))| {
            let is_slight = (new - old).abs() <= MIN_CHANGE * old;
            match (old, new) {
                _ if is_slight || likelihood_ratio(sides.into()) <= self.threshold => {
                    Verdict::Noise
                }
                (0.0, _) => Verdict::New,
                (_, 0.0) => Verdict::Gone,
                _ if new > old => Verdict::Grew,
                _ => Verdict::Shrank,
            }
        });
        Change { old, new, verdict }
    }

    /// Whether the new rate is higher, where the ratio of two equal rates also has this `variance`.
    pub fn shows_growth(self, sides: [(Amount, Scale); 2], variance: f64) -> bool {
        let [old, new] = sides.map(|(amount, scale)| amount.value / scale.exposure.size);
        if new <= (1.0 + MIN_CHANGE) * old {
            return false;
        }
        // G is the square of the growth over its standard error, so the inverses of two such add up.
        let between_runs = variance * new * old.max(new / 4.0) / (new - old).powi(2);
        1.0 / likelihood_ratio(sides) + between_runs < 1.0 / self.threshold
    }
}

/// Returns G for the hypothesis that both sides have one rate. One of them must have a value.
fn likelihood_ratio(sides: [(Amount, Scale); 2]) -> f64 {
    // A few small weights do not show that there are no large ones, so the coarser grain holds.
    // The error of a divisor adds to that of the amount, as a coarser grain would.
    let [old, new] = sides.map(|(amount, scale)| {
        amount.grain().unwrap_or(scale.usual_weight) + amount.value * scale.exposure.error
    });
    let grain = old.max(new);
    let [old, new] = sides.map(|(amount, scale)| (amount.value / grain, scale.exposure.size));
    let rate = (old.0 + new.0) / (old.1 + new.1);
    let counted = [old, new].into_iter().filter(|(count, _)| *count > 0.0);
    counted.map(|(count, exposure)| 2.0 * count * (count / (exposure * rate)).ln()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each side is a number of samples, their period and the recording's seconds.
    fn verdict(comparisons: usize, sides: [(u64, u64, f64); 2]) -> Verdict {
        let side = |(samples, period, exposure)| {
            let exposure = Exposure::exact(exposure);
            let scale = Scale { exposure, usual_weight: period as f64, is_partial: false };
            Some((Amount::even(samples * period, samples), scale))
        };
        NoiseTest::among(comparisons).compare(sides.map(side)).verdict.unwrap()
    }

    #[test]
    fn more_comparisons_need_more_evidence() {
        let sides = [(1000, 1, 1.0), (1200, 1, 1.0)];
        assert_eq!((verdict(1, sides), verdict(1000, sides)), (Verdict::Grew, Verdict::Noise));
    }

    #[test]
    fn a_short_or_coarse_recording_does_not_prove_an_absence() {
        assert_eq!(verdict(10, [(0, 1, 30.0), (40, 1, 30.0)]), Verdict::New);
        assert_eq!(verdict(10, [(40, 1, 30.0), (0, 1, 30.0)]), Verdict::Gone);
        assert_eq!(verdict(10, [(0, 1, 1.0), (40, 1, 30.0)]), Verdict::Noise);
        assert_eq!(verdict(10, [(0, 50, 30.0), (40, 1, 30.0)]), Verdict::Noise);
    }

    #[test]
    fn a_slight_change_is_noise_however_certain() {
        let after = |count| verdict(1, [(100_000_000, 1, 1.0), (count, 1, 1.0)]);
        assert_eq!((after(99_000_000), after(97_000_000)), (Verdict::Noise, Verdict::Shrank));
    }

    /// The weights that arrive at `rate` for `seconds`, of which only the sum and number are kept.
    fn drawn(random: &mut fastrand::Rng, rate: f64, seconds: f64, is_even: bool) -> Amount {
        let mut exponential = || -(1.0 - random.f64()).ln();
        let (mut time, mut value, mut samples) = (exponential() / rate, 0, 0);
        while time < seconds {
            value += if is_even { 1000 } else { 1 + (1000.0 * exponential()) as u64 };
            (time, samples) = (time + exponential() / rate, samples + 1);
        }
        if is_even { Amount::even(value, samples) } else { Amount::uneven(value, samples) }
    }

    #[test]
    fn chance_is_rarely_taken_for_a_change_and_a_doubling_is_found() {
        const FUNCTIONS: usize = 50;
        const DIFFS: usize = 400;
        let mut random = fastrand::Rng::with_seed(1);
        for is_even in [true, false] {
            let mut differs = |rates: [f64; 2]| {
                let sides = [(rates[0], 1.0), (rates[1], 3.0)].map(|(rate, exposure)| {
                    let amount = drawn(&mut random, rate, exposure, is_even);
                    let exposure = Exposure::exact(exposure);
                    Some((amount, Scale { exposure, usual_weight: 1000.0, is_partial: false }))
                });
                NoiseTest::among(FUNCTIONS).compare(sides).is_significant()
            };
            let mut alarms = || (1..=FUNCTIONS).any(|rank| differs([200.0 / rank as f64; 2]));
            let false_alarms = (0..DIFFS).filter(|_| alarms()).count();
            let found = (0..DIFFS).filter(|_| differs([200.0, 400.0])).count();
            println!("of {DIFFS} diffs: {false_alarms} false alarms, {found} doublings found");
            assert!(false_alarms as f64 <= FALSE_ALARM_RATE * DIFFS as f64, "{false_alarms}");
            assert!(found >= DIFFS * 9 / 10, "{found}");
        }
    }
}
