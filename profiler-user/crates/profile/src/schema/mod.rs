//! The JSON that `record` writes: the totals at the end of a recording, and the summary. Writers and
//! readers share these types. docs/formats.md describes them.
//!
//! Every later release must go on reading each version of the totals.

mod events;
mod histogram;
mod idle;
mod summary;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
pub use events::{
    Estimate, EventTotals, FunctionEstimate, LongEvent, PagedEnclave, Paging,
    by_name as events_by_name,
};
pub use histogram::Histogram;
pub use idle::IdlePart;
use serde::{Deserialize, Serialize};
use sgxprof_core::addr::Addr;
use sgxprof_core::cause::Cause;
pub use sgxprof_core::cost::Cost;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::{BuildId, MappedImage};
use sgxprof_core::process_history::ProcessHistory;
use sgxprof_core::text::time;
use sgxprof_core::usage::EnclaveUsage;
pub use summary::{
    LabelShare, Labels, NextEvents, SUMMARY_VERSION, SampleCounts, Summary, TopFunction,
    WrittenFile, rounded_percent,
};

/// The version that is written, and the latest that is read.
pub const TOTALS_VERSION: u32 = 2;

/// Two reasons for an event that was not measured, which no longer hold once files are merged.
pub const COUNTED_EARLIER: &str = "an earlier file of the series has these counts, since both ended \
    before the counters were read again";
pub const NO_ENCLAVE: &str = "no enclave ran";

/// Numbers of samples, by the key of a cause.
pub type ByCause = BTreeMap<String, u64>;

pub fn by_key(counts: &BTreeMap<Cause, u64>) -> ByCause {
    counts.iter().map(|(cause, count)| (cause.key.into(), *count)).collect()
}

/// What the recorder counted beside the samples of one file.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Totals {
    pub version: u32,
    pub started_nanos: u64,
    pub duration_nanos: u64,
    /// Whether the file holds a command from its start to its end. Version 1 does not tell.
    pub whole_run: Option<bool>,
    /// The samples of `cpu` whose stacks are incomplete.
    pub degraded: ByCause,
    /// The samples of any event that are not in the file.
    pub lost: ByCause,
    /// The CPU time that no sample stands for. Version 1 has neither this nor the cost.
    pub lost_nanos: Option<u64>,
    pub cost: Option<Cost>,
    /// The words for each key.
    pub causes: BTreeMap<String, String>,
    pub enclaves: Vec<Enclave>,
    /// The processes of those enclaves, and their children.
    pub processes: Vec<ProcessHistory>,
    pub memory: Vec<EnclaveUsage>,
    #[serde(with = "events::by_name")]
    pub events: BTreeMap<Event, EventTotals>,
    /// Percentiles cannot be added up, but these can.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub histograms: Vec<Histogram>,
    pub notices: Vec<String>,
}

/// The sentence on the CPU time that no sample stands for, if there is any.
pub fn missing_time(nanos: u64) -> Option<String> {
    (nanos > 0).then(|| format!("About {} of CPU time is missing from the samples.", time(nanos)))
}

/// An enclave that was sampled.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Enclave {
    pub pid: Pid,
    pub container: Option<String>,
    pub runtime: Option<String>,
    /// It is not known of a production enclave.
    pub base: Option<Addr>,
    pub debug: bool,
    pub simulated: bool,
    pub ssa_frame_size: Option<u64>,
    pub images: Vec<ListedImage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct ListedImage {
    /// It is absent if the recorder has found no file for the image.
    pub path: Option<String>,
    /// Where its first byte lies.
    pub address: Addr,
    pub build_id: Option<BuildId>,
    /// Whether a file would give it more names. Only the recorder knows that.
    #[serde(skip)]
    pub lacks_file: bool,
}

impl ListedImage {
    pub(crate) fn of(mapped: &MappedImage) -> Self {
        let image = &mapped.image;
        Self {
            path: image.content.source().map(|_| image.name.to_string_lossy().into_owned()),
            address: mapped.start(),
            build_id: image.build_id.clone(),
            lacks_file: image.lacks_file(),
        }
    }
}

impl Totals {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let totals: Self = serde_json::from_slice(json)?;
        ensure!(
            (1..=TOTALS_VERSION).contains(&totals.version),
            "they are of version {}, which needs a later sgxprof",
            totals.version
        );
        Ok(totals)
    }

    /// The enclave's image that has code at `address`, unless several were loaded in that place.
    pub fn image_at(&self, pid: Pid, address: Addr) -> Option<&ListedImage> {
        let all = self.enclaves_of(pid).flat_map(|enclave| &enclave.images);
        let below = all.clone().filter(|image| image.address <= address);
        let nearest = below.max_by_key(|image| image.address)?;
        let mut in_its_place = all.filter(|image| image.address == nearest.address);
        in_its_place.all(|image| image == nearest).then_some(nearest)
    }

    /// The base of the enclave that has code at `address`.
    pub fn enclave_at(&self, pid: Pid, address: Addr) -> Option<Addr> {
        let bases = self.enclaves_of(pid).filter_map(|enclave| enclave.base);
        bases.filter(|base| *base <= address).max()
    }

    fn enclaves_of(&self, pid: Pid) -> impl Iterator<Item = &Enclave> + Clone {
        self.enclaves.iter().filter(move |enclave| enclave.pid == pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_so_far_is_read_and_a_later_one_is_refused() {
        let whole_run = |json: &str| Totals::parse(json.as_bytes()).map(|totals| totals.whole_run);
        assert_eq!(whole_run(r#"{"version": 1}"#).unwrap(), None);
        assert_eq!(whole_run(r#"{"version": 2, "whole_run": true}"#).unwrap(), Some(true));
        assert!(whole_run(r#"{"version": 3}"#).unwrap_err().to_string().contains("later sgxprof"));
    }

    /// `longest` and `labels` are written but never read, so they do not take part.
    #[test]
    fn a_summary_of_the_last_release_is_written_again_as_it_was() {
        let path =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/fixtures/0.2.0/summary.json");
        let text = std::fs::read_to_string(path).unwrap();
        let summary: Summary = serde_json::from_str(&text).unwrap();
        assert!(summary.events.len() > 1 && !summary.enclaves.is_empty());
        let mut expected: serde_json::Value = serde_json::from_str(&text).unwrap();
        expected["labels"].take();
        expected["memory"] = serde_json::json!([]);
        for event in expected["events"].as_object_mut().unwrap().values_mut() {
            if let Some(longest) = event.get_mut("longest") {
                *longest = serde_json::json!([]);
            }
        }
        assert_eq!(serde_json::to_value(&summary).unwrap(), expected);
    }

    #[test]
    fn an_event_that_was_not_measured_has_no_figures_and_an_unknown_one_is_left_out() {
        let unmeasured = r#""epc":{"count":null,"nanos":null,"not_measured":["no EPC"]}"#;
        let json = format!(r#"{{"version": 2, "events": {{"later": {{}}, {unmeasured}}}}}"#);
        let written = serde_json::to_string(&Totals::parse(json.as_bytes()).unwrap()).unwrap();
        assert!(written.contains(&format!(r#""events":{{{unmeasured}}}"#)), "{written}");
    }
}
