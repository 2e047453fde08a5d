//! The summary's account of one event other than `cpu`.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Event {
    /// Absent if it was not measured.
    pub count: Option<u64>,
    pub nanos: Option<u64>,
    pub not_measured: Vec<String>,
    pub rows: Vec<Row>,
    pub probe_nanos: Option<u64>,
    pub unfinished: Option<Estimate>,
    pub samples: usize,
    pub degraded: BTreeMap<String, usize>,
    pub slow_missed: u64,
    pub details: BTreeMap<String, Estimate>,
    pub longest: Vec<Long>,
    pub paging: Option<Paging>,
}

impl Event {
    #[track_caller]
    pub fn row(&self, kind: &str, name: &str) -> &Row {
        let row = self.rows.iter().find(|row| row.kind == kind && row.name == name);
        row.unwrap_or_else(|| panic!("no {kind} {name} in {:#?}", self.rows))
    }

    /// With those that are kept apart.
    pub fn count_of_all_rows(&self) -> u64 {
        self.rows.iter().map(|row| row.count).sum()
    }
}

#[derive(Debug, Deserialize)]
pub struct Row {
    pub kind: String,
    pub name: String,
    pub count: u64,
    pub nanos: Option<u64>,
    pub own_nanos: Option<u64>,
    pub p50_nanos: Option<u64>,
    pub p99_nanos: Option<u64>,
    pub max_nanos: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Estimate {
    pub count: u64,
    pub nanos: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Long {
    pub name: String,
    pub nanos: u64,
    pub stack: Vec<String>,
    pub poll: Option<serde_json::Value>,
}

#[derive(Debug, Deserialize)]
pub struct Paging {
    pub epc_bytes: Option<u64>,
    pub ksgxd_nanos: Option<u64>,
    pub enclaves: Vec<PagedEnclave>,
    pub other_evictions: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct PagedEnclave {
    pub pid: i32,
    pub pages_built: u64,
    pub distinct_pages: u64,
    pub repeated_pages: u64,
    /// By phase, like the next.
    pub page_ins: BTreeMap<String, u64>,
    pub evictions: Option<BTreeMap<String, u64>>,
}
