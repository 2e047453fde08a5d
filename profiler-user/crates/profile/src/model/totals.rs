//! What the recorder counted beside its samples, as a reader of its file sees it.
//! docs/formats.md describes the JSON. Every later release must go on reading each version.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::BuildId;
use sgxprof_core::text::time;

use super::Row;

/// The version that is written, and the latest that is read.
pub const TOTALS_VERSION: u32 = 2;

/// Samples by the key of a cause.
pub type ByCause = BTreeMap<String, u64>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub version: u32,
    pub started_nanos: u64,
    pub duration_nanos: u64,
    /// Whether the file holds a command from its start to its end. Version 1 does not tell.
    pub whole_run: Option<bool>,
    pub degraded: ByCause,
    pub lost: ByCause,
    /// The CPU time that no sample stands for. Version 1 has neither this nor the cost.
    pub lost_nanos: Option<u64>,
    pub cost: Option<Cost>,
    /// The words for each key.
    pub causes: BTreeMap<String, String>,
    pub enclaves: Vec<Enclave>,
    pub events: BTreeMap<String, EventTotals>,
    pub notices: Vec<String>,
}

/// How much more CPU time the targets and sgxprof took than the targets would have alone.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Cost {
    pub percent: f64,
    pub nanos: u64,
    pub target_nanos: u64,
}

impl Cost {
    /// For targets that ran for less than a tenth of the time, the percentage is not of their own.
    pub fn sentence(self, duration_nanos: u64) -> String {
        let (percent, cost, own) = (self.percent, time(self.nanos), time(self.target_nanos));
        match self.target_nanos < duration_nanos / 10 {
            true => format!(
                "Recording cost {cost} of CPU time. The targets were mostly idle, and took {own}."
            ),
            false => format!(
                "Recording cost {percent:.1}% ({cost}) on top of the targets' own CPU time."
            ),
        }
    }
}

/// The sentence on the CPU time that no sample stands for, if there is any.
pub fn missing_time(nanos: u64) -> Option<String> {
    (nanos > 0).then(|| format!("About {} of CPU time is missing from the samples.", time(nanos)))
}

#[derive(Debug, Deserialize)]
pub struct Enclave {
    pub pid: Pid,
    pub base: Option<Addr>,
    pub runtime: Option<String>,
    #[serde(default)]
    pub images: Vec<ListedImage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct ListedImage {
    /// Absent if the recorder has found no file for it.
    pub path: Option<String>,
    pub address: Addr,
    pub build_id: Option<BuildId>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EventTotals {
    /// Absent if nothing was measured.
    pub count: Option<u64>,
    pub not_measured: Vec<String>,
    pub rows: Vec<Row>,
    pub probe_nanos: Option<u64>,
    pub unfinished: Option<Unfinished>,
    pub begun_earlier: Option<u64>,
    pub degraded: ByCause,
    pub slow_missed: u64,
    pub paging: Option<Paging>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Unfinished {
    pub count: u64,
    pub nanos: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Paging {
    pub epc_bytes: Option<u64>,
    pub ksgxd_nanos: Option<u64>,
    pub enclaves: Vec<PagedEnclave>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PagedEnclave {
    pub pid: Pid,
    pub base: Addr,
    pub distinct_pages: u64,
    pub repeated_pages: u64,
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
        let all = self.enclaves.iter().filter(|it| it.pid == pid).flat_map(|it| &it.images);
        let nearest = all.clone().filter(|it| it.address <= address).max_by_key(|it| it.address)?;
        all.filter(|it| it.address == nearest.address).all(|it| it == nearest).then_some(nearest)
    }

    /// The base of the enclave that has code at `address`.
    pub fn enclave_at(&self, pid: Pid, address: Addr) -> Option<Addr> {
        let bases = self.enclaves.iter().filter(|it| it.pid == pid).filter_map(|it| it.base);
        bases.filter(|base| *base <= address).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentage_is_given_only_if_it_is_of_the_targets_own_time() {
        let cost = Cost { percent: 50.0, nanos: 1_000_000, target_nanos: 2_000_000 };
        assert!(cost.sentence(2_000_000).contains("50.0%"));
        assert!(!cost.sentence(1_000_000_000).contains('%'));
    }

    #[test]
    fn each_version_so_far_is_read_and_a_later_one_is_refused() {
        let whole_run = |json: &str| Totals::parse(json.as_bytes()).map(|it| it.whole_run);
        assert_eq!(whole_run(r#"{"version": 1}"#).unwrap(), None);
        assert_eq!(whole_run(r#"{"version": 2, "whole_run": true}"#).unwrap(), Some(true));
        assert!(whole_run(r#"{"version": 3}"#).unwrap_err().to_string().contains("later sgxprof"));
    }
}
