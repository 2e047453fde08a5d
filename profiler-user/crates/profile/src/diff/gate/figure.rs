//! One figure of both runs, with all that may make it larger in an unchanged program.

use crate::diff::noise::{Amount, Exposure, NoiseTest, Scale};

/// The search for the least growth that would show ends at this factor.
const MAX_FACTOR: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Figure {
    /// The old amount and the new, with the noise of their sampling.
    pub amounts: [Amount; 2],
    pub scales: [Scale; 2],
    /// The variance of the ratio of two unchanged runs, which no number of samples would lower.
    pub variance: f64,
    /// So much of the new amount has a known cause outside the program.
    pub discount: f64,
}

impl Figure {
    pub fn new(amounts: [Amount; 2], scales: [Scale; 2]) -> Self {
        Self { amounts, scales, variance: 0.0, discount: 0.0 }
    }

    /// Both amounts, divided as the basis has it.
    pub fn rates(&self) -> [f64; 2] {
        [0, 1].map(|side| self.amounts[side].value / self.scales[side].exposure.size)
    }

    pub fn growth(&self) -> f64 {
        let [old, new] = self.rates();
        new - old
    }

    /// What an old value would come to in the new recording, if nothing had changed.
    pub fn carried_over(&self, old: f64) -> f64 {
        old * self.scales[1].exposure.size / self.scales[0].exposure.size
    }

    pub fn grew_beyond_noise(&self, test: NoiseTest) -> bool {
        self.would_show(test, self.amounts[1])
    }

    /// The least growth that would be beyond noise, as a fraction of the old figure.
    pub fn noise(&self, test: NoiseTest) -> Option<f64> {
        let old = self.amounts[0];
        let shows = |factor: f64| self.would_show(test, old.times(self.carried_over(factor)));
        let mut range = (1.0, Some(MAX_FACTOR).filter(|most| shows(*most))?);
        for _ in 0..20 {
            let middle = f64::sqrt(range.0 * range.1);
            range = if shows(middle) { (range.0, middle) } else { (middle, range.1) };
        }
        Some(range.1 - 1.0)
    }

    fn would_show(&self, test: NoiseTest, new: Amount) -> bool {
        if new.value <= self.discount {
            return false;
        }
        let new = new.times(1.0 - self.discount / new.value);
        test.shows_growth([(self.amounts[0], self.scales[0]), (new, self.scales[1])], self.variance)
    }
}

/// The scales of amounts that no sampling has blurred.
pub fn exact_scales(exposures: [Exposure; 2]) -> [Scale; 2] {
    exposures.map(|exposure| Scale { exposure, usual_weight: 0.0, is_partial: false })
}
