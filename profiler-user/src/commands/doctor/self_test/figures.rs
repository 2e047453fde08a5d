//! Compares a recording of the built-in enclave with what it is known to do.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use serde::Serialize;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_profile::schema::Summary;

use super::enclave::{CALLERS, LEAVES};
use super::recording::{FREQUENCY, FileSample, exits};
use super::workload::{PAGE_FAULTS, WORK};
use crate::commands::doctor::check::Status;

/// A share may be off by this many standard errors, which chance does once in 16,000 runs.
const STANDARD_ERRORS: f64 = 4.0;
/// With fewer samples than this, the error would let a function that never ran pass.
const MIN_SAMPLES: f64 = 200.0;
/// The percentage of stacks that must be whole. The rest are marked, and not wrong.
const MIN_WHOLE_PERCENT: f64 = 90.0;

#[derive(Debug, Serialize)]
pub struct CheckedFigure {
    pub id: &'static str,
    pub status: Status,
    pub measured: f64,
    pub least: f64,
    pub most: f64,
    pub unit: &'static str,
}

impl CheckedFigure {
    fn new(id: &'static str, measured: f64, good: RangeInclusive<f64>, unit: &'static str) -> Self {
        let digits = if unit == "%" { 10.0 } else { 1.0 };
        let [measured, least, most] =
            [measured, *good.start(), *good.end()].map(|value| (value * digits).round() / digits);
        let status = if (least..=most).contains(&measured) { Status::Ok } else { Status::Failed };
        Self { id, status, measured, least, most, unit }
    }

    pub fn text(&self) -> String {
        let Self { measured, least, most, unit, .. } = self;
        let space = if matches!(*unit, "" | "%") { "" } else { " " };
        let range = if least == most { least.to_string() } else { format!("{least} to {most}") };
        format!("{measured}{space}{unit}, expected {range}")
    }
}

fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { 100.0 * part / whole } else { 0.0 }
}

fn around(expected: f64, error: f64) -> RangeInclusive<f64> {
    (expected - error).max(0.0)..=expected + error
}

/// `cpu_time` is the profiled process's own account of it.
pub fn of_shares(
    summary: &Summary,
    samples: &[FileSample],
    functions: &[(&str, Range<ElfAddr>)],
    cpu_time: Duration,
) -> Vec<CheckedFigure> {
    let counts = summary.samples.unwrap_or_default();
    let ticks = WORK.as_secs_f64() * f64::from(FREQUENCY);
    // The timer runs on while a reader has the CPU, so slow reads add ticks.
    let good = ticks / 2.0..=ticks * 2.0;
    let mut figures = vec![CheckedFigure::new("enclave samples", counts.enclave as f64, good, "")];

    let time_of = |name| summary.top_functions.iter().find(|function| function.name == name);
    let times = LEAVES.map(|(name, _)| time_of(name).map_or(0.0, |function| function.percent));
    figures.extend(LEAVES.into_iter().zip(times).map(|((name, share), time)| {
        let error = (share * (100.0 - share) / (counts.enclave as f64).max(MIN_SAMPLES)).sqrt();
        let good = around(share, STANDARD_ERRORS * error);
        CheckedFigure::new(name, percent(time, times.iter().sum()), good, "%")
    }));

    let base = summary.enclaves.iter().find_map(|enclave| enclave.base);
    let name_at = |at: &Addr| {
        let at = ElfAddr(at.above(base?)?);
        functions.iter().find(|(_, range)| range.contains(&at)).map(|(name, _)| *name)
    };
    let (mut known, mut wrong) = (0_u32, 0_u32);
    for sample in samples {
        let names = Vec::from_iter(sample.chain.iter().rev().filter_map(name_at));
        match (is_possible(&names), names.first()) {
            (false, _) => wrong += 1,
            (true, root) => known += u32::from(root == CALLERS.first() && !sample.in_kernel),
        }
    }
    let whole = percent(counts.whole.unwrap_or(0) as f64, counts.total as f64);
    let known = percent(known.into(), counts.enclave as f64);
    let periods: Duration = samples.iter().map(|sample| sample.period).sum();
    let [periods, cpu_time] = [periods, cpu_time].map(|time| time.as_secs_f64() * 1000.0);
    figures.extend([
        CheckedFigure::new("whole stacks", whole, MIN_WHOLE_PERCENT..=100.0, "%"),
        CheckedFigure::new("known chain", known, MIN_WHOLE_PERCENT..=100.0, "%"),
        CheckedFigure::new("wrong stacks", wrong.into(), 0.0..=0.0, ""),
        CheckedFigure::new("CPU time", periods, around(cpu_time, cpu_time / 10.0), "ms"),
    ]);
    figures
}

/// Whether each of the frames, from the root on, calls the next.
fn is_possible(names: &[&str]) -> bool {
    let depth = |name: &str| {
        let leaf = LEAVES.iter().any(|(leaf, _)| *leaf == name).then_some(CALLERS.len());
        CALLERS.iter().position(|caller| *caller == name).or(leaf)
    };
    names
        .windows(2)
        .all(|pair| depth(pair[0]).is_some_and(|level| Some(level + 1) == depth(pair[1])))
}

/// The kernel may add a few faults, as when it moves or evicts a page.
pub fn of_faults(summary: &Summary) -> CheckedFigure {
    let count = exits(summary).find(|row| row.name == "page fault").map_or(0, |row| row.count);
    let expected = PAGE_FAULTS as f64;
    CheckedFigure::new("page-fault exits", count as f64, expected..=expected * 1.01, "")
}

#[cfg(test)]
mod tests {
    use sgxprof_core::place::Place;
    use sgxprof_profile::schema::{Enclave, SampleCounts, TopFunction};

    use super::super::enclave::functions;
    use super::*;

    const BASE: u64 = 0x7f00_0000_0000;

    /// The figures that fail, with so many samples in each leaf and one more with the `odd` chain.
    fn failures(in_leaves: [u32; 3], odd: &[&str], cpu_millis: u64) -> Vec<&'static str> {
        let functions = functions().unwrap();
        let sample = |names: &[&str]| {
            let at = |name: &&str| {
                functions.iter().find(|function| function.0 == *name).unwrap().1.start
            };
            let chain = names.iter().rev().map(|name| Addr(BASE + at(name).0)).collect();
            FileSample { period: Duration::from_micros(500), in_kernel: false, chain }
        };
        let (mut samples, mut top) = (vec![sample(odd)], Vec::new());
        for ((name, _), count) in LEAVES.into_iter().zip(in_leaves) {
            samples.extend((0..count).map(|_| sample(&[&CALLERS[..], &[name]].concat())));
            let (place, percent) = (Place::Enclave, f64::from(count) / 20.0);
            top.push(TopFunction { name: name.into(), place, percent, file: None, line: None });
        }
        let counts =
            SampleCounts { total: 2001, enclave: 2001, whole: Some(2000), ..Default::default() };
        let summary = Summary {
            samples: Some(counts),
            enclaves: vec![Enclave { base: Some(Addr(BASE)), ..Enclave::default() }],
            top_functions: top,
            ..Summary::default()
        };
        let figures = of_shares(&summary, &samples, &functions, Duration::from_millis(cpu_millis));
        figures
            .iter()
            .filter(|figure| figure.status == Status::Failed)
            .map(|figure| figure.id)
            .collect()
    }

    #[test]
    fn each_kind_of_error_fails_its_own_figure() {
        let (right, cut) = ([1220, 590, 190], ["inner", "share_10"]);
        assert_eq!(failures(right, &cut, 1000), [""; 0]);
        assert_eq!(failures([1050, 750, 200], &cut, 1000), ["share_60", "share_30"]);
        assert_eq!(failures(right, &["entry", "outer", "inner"], 1000), ["wrong stacks"]);
        assert_eq!(failures(right, &["share_60", "share_30"], 1000), ["wrong stacks"]);
        assert_eq!(failures(right, &cut, 800), ["CPU time"]);
        assert_eq!(failures([600, 300, 100], &cut, 500), ["known chain"]);
    }

    #[test]
    fn an_empty_recording_fails() {
        let figures = of_shares(&Summary::default(), &[], &[], WORK);
        let passing =
            figures.iter().filter(|figure| figure.status == Status::Ok).map(|figure| figure.id);
        assert_eq!(Vec::from_iter(passing), ["wrong stacks"]);
        assert_eq!(of_faults(&Summary::default()).status, Status::Failed);
    }
}
