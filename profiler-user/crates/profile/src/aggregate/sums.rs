//! Weights, and a table of them that stays within a limit.

use std::hash::Hash;
use std::iter::Sum;
use std::ops::AddAssign;

use rustc_hash::FxHashMap;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Weight {
    pub samples: u64,
    /// The sum of the samples' periods: nanoseconds, or for exits a count.
    pub value: u64,
}

impl Weight {
    pub fn of_sample(period: u64) -> Self {
        Self { samples: 1, value: period }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.value = self.value.saturating_add(other.value);
    }
}

impl Sum for Weight {
    fn sum<I: Iterator<Item = Self>>(weights: I) -> Self {
        let mut sum = Self::default();
        for weight in weights {
            sum += weight;
        }
        sum
    }
}

/// The two weights of a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SelfAndTotal {
    /// The stacks that are blamed on the function.
    pub own: Weight,
    /// The stacks that have the function anywhere.
    pub total: Weight,
    pub(crate) latest_stack: Option<usize>,
}

impl SelfAndTotal {
    /// Adds one frame. All frames of a stack come with the same number, so recursion counts once.
    pub(crate) fn add(&mut self, stack_number: usize, weight: Weight, is_own: bool) {
        if is_own {
            self.own += weight;
        }
        if self.latest_stack.replace(stack_number) != Some(stack_number) {
            self.total += weight;
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.own += other.own;
        self.total += other.total;
    }
}

/// Sums by key. They are exact until there are more keys than the limit.
///
/// From then on, the heavy keys are kept by the method of Misra and Gries, however late they come.
/// Each eviction charges every key the median of what they have left, and drops those that cannot
/// pay. So a sum is never too high, and it is too low by at most 2 / limit of all sums together.
#[derive(Debug)]
pub(crate) struct Sums<K, V> {
    values: FxHashMap<K, V>,
    /// What the evictions have charged each key that has outlasted one.
    charges: FxHashMap<K, u64>,
    limit: usize,
    importance: fn(&V) -> u64,
    has_evicted: bool,
}

impl<K: Clone + Eq + Hash, V> Sums<K, V> {
    /// `importance` says how much it would matter to lose a value. That must never fall.
    pub fn new(limit: usize, importance: fn(&V) -> u64) -> Self {
        let (values, charges) = Default::default();
        Self { values, charges, limit, importance, has_evicted: false }
    }

    /// Calls `new` only for a key that the table does not have.
    #[inline]
    pub fn entry(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V {
        if self.values.len() >= self.limit && !self.values.contains_key(&key) {
            self.evict();
        }
        self.values.entry(key).or_insert_with(new)
    }

    /// Drops at least half of the keys.
    #[cold]
    fn evict(&mut self) {
        let charges = std::mem::take(&mut self.charges);
        let charged = |key: &K| charges.get(key).copied().unwrap_or(0);
        let left = |key: &K, value: &V| (self.importance)(value).saturating_sub(charged(key));
        let mut all_left = Vec::from_iter(self.values.iter().map(|(key, value)| left(key, value)));
        let median = *all_left.select_nth_unstable(self.limit / 2).1;
        self.values.retain(|key, value| left(key, value) > median);
        self.charges = self.values.keys().map(|key| (key.clone(), charged(key) + median)).collect();
        self.has_evicted = true;
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.values.get(key)
    }

    pub fn is_exact(&self) -> bool {
        !self.has_evicted
    }

    /// The order is arbitrary.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.values.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_exact_up_to_the_limit_and_within_the_stated_error_beyond_it() {
        const LIMIT: usize = 100;
        let (mut sums, mut truth) =
            (Sums::new(LIMIT, |weight: &Weight| weight.value), FxHashMap::<u32, u64>::default());
        let mut random = fastrand::Rng::with_seed(2);
        for turn in 0..60_000 {
            // Old keys fill the table first. Key 1000 comes late, among keys that come once.
            let key = match turn {
                ..20_000 => turn % LIMIT as u32,
                _ if turn % 10 == 0 => 1000,
                _ => turn,
            };
            let period = random.u64(1..100);
            *sums.entry(key, Weight::default) += Weight::of_sample(period);
            *truth.entry(key).or_default() += period;
            assert!(sums.values.len() <= LIMIT && sums.charges.len() <= LIMIT);
            assert_eq!(sums.is_exact(), turn < 20_000);
        }
        let error = 2 * truth.values().sum::<u64>() / LIMIT as u64;
        assert!(truth[&1000] > 3 * error);
        for (key, truth) in truth {
            let sum = sums.values.get(&key).map_or(0, |weight| weight.value);
            assert!(sum <= truth && truth - sum <= error, "{key}: {sum} of {truth}");
        }
    }
}
