//! The JSON of `record --summary`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use sgxprof_core::event::Event;
use sgxprof_core::label::{LabelValue, MissingLabel};
use sgxprof_core::place::Place;
use sgxprof_core::usage::EnclaveUsage;

use super::{ByCause, Cost, Enclave, EventTotals};

pub const SUMMARY_VERSION: u32 = 1;

/// The fields that [`super::Totals`] has too mean the same there.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Summary {
    pub version: u32,
    /// For a series, this is the latest file that has samples.
    pub output: String,
    /// The files that are still there, from the oldest on.
    pub files: Vec<WrittenFile>,
    pub files_written: u64,
    pub bytes: u64,
    pub duration_seconds: f64,
    pub frequency: u32,
    /// It is absent unless `cpu` was recorded.
    pub samples: Option<SampleCounts>,
    pub degraded: ByCause,
    pub lost: ByCause,
    pub lost_nanos: Option<u64>,
    pub cost: Option<Cost>,
    pub enclaves: Vec<Enclave>,
    #[serde(default)]
    pub memory: Vec<EnclaveUsage>,
    pub top_functions: Vec<TopFunction>,
    #[serde(with = "super::events::by_name")]
    pub events: BTreeMap<Event, EventTotals>,
    #[serde(skip_deserializing)]
    pub labels: Option<Labels>,
    pub notices: Vec<String>,
    pub next_command: String,
    pub perf_command: String,
    pub next_events: Option<NextEvents>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WrittenFile {
    pub path: String,
    pub bytes: u64,
    pub samples: u64,
    pub pack: Option<String>,
}

/// The samples of `cpu`.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct SampleCounts {
    pub total: u64,
    pub enclave: u64,
    pub host: u64,
    pub kernel: u64,
    pub profiler: u64,
    /// It is absent if no stacks were taken.
    pub whole: Option<u64>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct TopFunction {
    pub name: String,
    pub place: Place,
    pub percent: f64,
    /// This and the next give the hottest line of an interpreted function.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

/// The events that a recording of `cpu` alone points to.
#[derive(Debug, Deserialize, Serialize)]
pub struct NextEvents {
    pub events: Vec<String>,
    pub reason: String,
    pub command: String,
}

/// The CPU time by the value of `--label`.
#[derive(Debug, Serialize)]
pub struct Labels {
    pub symbol: String,
    /// The samples that have a label.
    pub samples: u64,
    /// It is absent if there were too many values to count.
    pub distinct: Option<usize>,
    pub values: Vec<LabelShare>,
    pub other_percent: f64,
    pub unlabelled_percent: f64,
    #[serde(serialize_with = "by_missing_key")]
    pub unlabelled: BTreeMap<MissingLabel, u64>,
    /// Whether a sample of any event had a label.
    #[serde(skip)]
    pub was_read: bool,
    /// Why samples of any event had none.
    #[serde(skip)]
    pub causes: Vec<MissingLabel>,
}

#[derive(Debug, Serialize)]
pub struct LabelShare {
    pub value: LabelValue,
    pub samples: u64,
    pub percent: f64,
}

fn by_missing_key<S: Serializer>(
    counts: &BTreeMap<MissingLabel, u64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counts.iter().map(|(cause, count)| (cause.names().0, count)))
}

/// A percentage with two decimals.
pub fn rounded_percent(part: u64, whole: u64) -> f64 {
    (part as f64 / whole.max(1) as f64 * 10_000.0).round() / 100.0
}
