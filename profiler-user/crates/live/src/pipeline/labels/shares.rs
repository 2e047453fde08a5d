//! CPU time by label, in bounded memory, and its part of the summary.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::{Serialize, Serializer};
use sgxprof_core::label::{Missing, Value};
use sgxprof_core::text::{grouped, printable};

/// Beyond this many values, the heavy ones are picked out as Misra and Gries do it. A share is then
/// too low by 2 / `MAX_VALUES` of the whole at most.
const MAX_VALUES: usize = 20_000;

const LISTED_VALUES: usize = 100;
const SHOWN_VALUES: usize = 5;

#[derive(Default)]
struct Share {
    samples: u64,
    time: Duration,
    /// The time, less what each thinning has taken from all.
    credit: Duration,
}

#[derive(Default)]
pub struct Shares {
    values: HashMap<Value, Share>,
    is_thinned: bool,
    missing: BTreeMap<Missing, u64>,
    /// Of all events.
    outcomes: BTreeSet<Result<(), Missing>>,
    labelled_samples: u64,
    labelled: Duration,
    unlabelled: Duration,
}

impl Shares {
    /// Only a tick has a `period` of CPU time.
    pub fn add(&mut self, value: Result<Value, Missing>, period: Option<Duration>) {
        self.outcomes.insert(value.map(drop));
        let Some(period) = period else { return };
        match value {
            Ok(value) => {
                self.labelled_samples += 1;
                self.labelled += period;
                let share = self.values.entry(value).or_default();
                share.samples += 1;
                share.time += period;
                share.credit += period;
            }
            Err(cause) => {
                *self.missing.entry(cause).or_default() += 1;
                self.unlabelled += period;
            }
        }
        if self.values.len() > MAX_VALUES {
            let mut credits: Vec<_> = self.values.values().map(|it| it.credit).collect();
            let median = *credits.select_nth_unstable(MAX_VALUES / 2).1;
            self.values.retain(|_, share| {
                share.credit = share.credit.saturating_sub(median);
                !share.credit.is_zero()
            });
            self.is_thinned = true;
        }
    }

    pub fn summary(self, symbol: String) -> LabelSummary {
        let total = (self.labelled + self.unlabelled).max(Duration::from_nanos(1));
        let percent = |time: Duration| (time.div_duration_f64(total) * 10_000.0).round() / 100.0;
        let mut values: Vec<_> = self.values.into_iter().collect();
        values.sort_unstable_by_key(|(value, share)| (Reverse(share.time), *value));
        let distinct = (!self.is_thinned).then_some(values.len());
        values.truncate(LISTED_VALUES);
        let listed: Duration = values.iter().map(|(_, share)| share.time).sum();
        let row = |(value, share): (Value, Share)| Row {
            value,
            samples: share.samples,
            percent: percent(share.time),
        };
        LabelSummary {
            symbol,
            samples: self.labelled_samples,
            distinct,
            values: values.into_iter().map(row).collect(),
            other_percent: percent(self.labelled - listed),
            unlabelled_percent: percent(self.unlabelled),
            unlabelled: self.missing,
            was_read: self.outcomes.contains(&Ok(())),
            causes: self.outcomes.into_iter().filter_map(Result::err).collect(),
        }
    }
}

#[derive(Debug, Serialize)]
struct Row {
    value: Value,
    samples: u64,
    percent: f64,
}

#[derive(Debug, Serialize)]
pub struct LabelSummary {
    symbol: String,
    /// Those with a label.
    samples: u64,
    /// Not known of very many.
    distinct: Option<usize>,
    values: Vec<Row>,
    other_percent: f64,
    unlabelled_percent: f64,
    #[serde(serialize_with = "by_key")]
    unlabelled: BTreeMap<Missing, u64>,
    /// In a sample of any event, like the next.
    #[serde(skip)]
    pub was_read: bool,
    #[serde(skip)]
    causes: Vec<Missing>,
}

fn by_key<S: Serializer>(counts: &BTreeMap<Missing, u64>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(counts.iter().map(|(cause, count)| (cause.names().0, count)))
}

impl LabelSummary {
    pub fn lines(&self) -> Vec<String> {
        let (shown, rest) = self.values.split_at(self.values.len().min(SHOWN_VALUES));
        let mut lines = vec![format!("CPU time by {}:", printable(&self.symbol))];
        lines.extend(shown.iter().map(|row| format!("  {:6.1}%  {}", row.percent, row.value)));
        if !rest.is_empty() || self.distinct.is_none() {
            let percent = rest.iter().map(|row| row.percent).sum::<f64>() + self.other_percent;
            let count =
                self.distinct.map_or("many".into(), |all| grouped((all - shown.len()) as u64));
            lines.push(format!("  {percent:6.1}%  ({count} more)"));
        }
        if !self.unlabelled.is_empty() {
            lines.push(format!("  {:6.1}%  (no label)", self.unlabelled_percent));
        }
        let mut causes: Vec<_> = self.unlabelled.iter().collect();
        causes.sort_by_key(|(_, count)| Reverse(**count));
        let line = |(cause, count): (&Missing, &u64)| {
            format!("    {:>9}  {}", grouped(*count), cause.names().1)
        };
        lines.extend(causes.into_iter().map(line));
        lines
    }

    pub fn notices(&self) -> impl Iterator<Item = String> {
        let symbol = &self.symbol;
        // While an enclave starts, its images come one by one.
        let was_found = self.was_read || self.causes.iter().any(|it| *it > Missing::NotFound);
        self.causes.iter().filter_map(move |cause| match cause {
            Missing::Production => Some(format!(
                "The CPU lets nobody read {symbol} in a production enclave. Labels need a debug \
                 enclave, which protects nothing."
            )),
            Missing::Simulated => Some(format!(
                "{symbol} is not read in a simulated enclave: the kernel's samples lack the FS base."
            )),
            Missing::NotFound if !was_found => Some(format!(
                "No image of an enclave had a symbol {symbol}. Check the name with `nm -C`; if the \
                 image is stripped, name its ELF file with --image."
            )),
            _ if self.was_read => None,
            Missing::NotThreadLocal => Some(format!(
                "{symbol} is not thread-local. Declare it with __thread or thread_local."
            )),
            Missing::Ambiguous => Some(format!(
                "Several thread-local variables are called {symbol}. Give one a name of its own."
            )),
            Missing::WrongSize => Some(format!(
                "The size of {symbol} does not fit its type: an integer has 1, 2, 4 or 8 bytes, and \
                 a pointer 8."
            )),
            Missing::UnknownLayout => Some(format!(
                "{symbol} was found, but not where its loader keeps it. Labels work in an \
                 enclave's main image, and in programs and libraries under Gramine."
            )),
            Missing::Unreadable => Some(format!(
                "The value of {symbol} led to unreadable memory. Is it of that type?"
            )),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_value_that_comes_late_among_a_great_many_keeps_its_share() {
        let mut shares = Shares::default();
        let mut add =
            |value| shares.add(Ok(Value::Unsigned(value)), Some(Duration::from_millis(2)));
        (0..150_000).for_each(|turn| add(turn % 15_000));
        (0..250_000).for_each(|turn| add(if turn % 25 == 0 { u64::MAX } else { 1 << 20 | turn }));
        assert!(shares.values.len() <= MAX_VALUES);
        let summary = shares.summary("id".into());
        let Row { value, percent, .. } = summary.values[0];
        assert_eq!(
            (value, summary.distinct, summary.samples),
            (Value::Unsigned(!0), None, 400_000)
        );
        assert!((2.49..=2.5).contains(&percent), "{percent}");
        assert!(summary.lines().last().unwrap().ends_with("97.5%  (many more)"));
    }
}
