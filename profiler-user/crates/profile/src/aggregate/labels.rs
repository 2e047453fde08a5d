//! The CPU time of live samples by label.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use sgxprof_core::ids::nanos;
use sgxprof_core::label::{LabelValue, MissingLabel};
use sgxprof_core::sample::{Sample, Trigger};

use super::{Sums, Weight};
use crate::schema::{LabelShare, Labels, rounded_percent};

const MAX_VALUES: usize = 20_000;
const LISTED_VALUES: usize = 100;

pub struct LabelSums {
    symbol: String,
    values: Sums<LabelValue, Weight>,
    labelled: Weight,
    unlabelled: BTreeMap<MissingLabel, Weight>,
    /// What came of reading the label, in the samples of any event.
    outcomes: BTreeSet<Result<(), MissingLabel>>,
}

impl LabelSums {
    pub fn new(symbol: &str) -> Self {
        let (labelled, unlabelled, outcomes) = Default::default();
        let values = Sums::new(MAX_VALUES, |weight: &Weight| weight.value);
        Self { symbol: symbol.into(), values, labelled, unlabelled, outcomes }
    }

    pub fn add(&mut self, sample: &Sample) {
        let Some(label) = sample.label else { return };
        self.outcomes.insert(label.map(drop));
        let Trigger::Tick { period, .. } = sample.trigger else { return };
        let weight = Weight::of_sample(nanos(period));
        match label {
            Ok(value) => {
                self.labelled += weight;
                *self.values.entry(value, Weight::default) += weight;
            }
            Err(cause) => *self.unlabelled.entry(cause).or_default() += weight,
        }
    }

    pub fn finish(self) -> Labels {
        let unlabelled = self.unlabelled.values().copied().sum::<Weight>().value;
        let percent = |nanos| rounded_percent(nanos, self.labelled.value + unlabelled);
        let mut values = Vec::from_iter(self.values.iter());
        values.sort_unstable_by_key(|(value, weight)| (Reverse(weight.value), *value));
        let distinct = self.values.is_exact().then_some(values.len());
        values.truncate(LISTED_VALUES);
        let listed: u64 = values.iter().map(|(_, weight)| weight.value).sum();
        let share = |(value, weight): (&LabelValue, &Weight)| LabelShare {
            value: *value,
            samples: weight.samples,
            percent: percent(weight.value),
        };
        Labels {
            symbol: self.symbol,
            samples: self.labelled.samples,
            distinct,
            values: values.into_iter().map(share).collect(),
            other_percent: percent(self.labelled.value - listed),
            unlabelled_percent: percent(unlabelled),
            unlabelled: self.unlabelled.iter().map(|(cause, sum)| (*cause, sum.samples)).collect(),
            was_read: self.outcomes.contains(&Ok(())),
            causes: self.outcomes.into_iter().filter_map(Result::err).collect(),
        }
    }
}
