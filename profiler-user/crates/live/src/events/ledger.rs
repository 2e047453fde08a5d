//! Adds the kernel's rows up by name, so that the rows of processes that have ended can be freed.

use std::collections::BTreeMap;

use serde::Serialize;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::Durations;
use sgxprof_core::ids::Pid;
use sgxprof_ebpf::counters::{Event, Key, Kind, Phase, Row, Visit};

use super::naming::RowName;

/// The most names, and the most enclaves, that are kept apart.
const MAX_ENTRIES: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PageIns {
    pub running: u64,
    pub building: u64,
    pub profiler: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Evictions {
    pub running: u64,
    pub building: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EnclavePaging {
    pub pages_built: u64,
    pub distinct_pages: u64,
    pub repeated_pages: u64,
    pub untracked_faults: u64,
    pub page_ins: PageIns,
    pub evictions: Evictions,
}

#[derive(Default)]
pub struct Ledger {
    pub rows: BTreeMap<RowName, Durations>,
    /// By process and base. Process 0 stands for those that found no room.
    pub enclaves: BTreeMap<(Pid, Addr), EnclavePaging>,
    /// Of enclaves that are not profiled.
    pub other_evictions: u64,
    pub slow_missed: BTreeMap<Event, u64>,
    pub unmatched: BTreeMap<Event, u64>,
}

fn gained(row: &Row, earlier: Option<&Row>) -> u64 {
    row.count.saturating_sub(earlier.map_or(0, |it| it.count))
}

impl Ledger {
    pub fn add(&mut self, name: Option<RowName>, row: &Row, earlier: Option<&Row>) {
        if let Some(mut name) = name {
            if self.rows.len() >= MAX_ENTRIES && !self.rows.contains_key(&name) {
                name.name = "(no room for a name)".into();
            }
            return self.rows.entry(name).or_default().add(row, earlier);
        }
        let by_event = match Kind::of(row.key.kind) {
            Some(Kind::SlowMissed) => &mut self.slow_missed,
            Some(Kind::Unmatched) => &mut self.unmatched,
            _ => return self.add_paging(row.key, gained(row, earlier)),
        };
        if let Some(event) = Event::of(row.key.number) {
            *by_event.entry(event).or_default() += gained(row, earlier);
        }
    }

    /// A row of a process that is not profiled.
    pub fn add_other(&mut self, row: &Row, earlier: Option<&Row>) {
        if Kind::of(row.key.kind) == Some(Kind::Eviction) {
            self.other_evictions += gained(row, earlier);
        }
    }

    fn add_paging(&mut self, key: Key, count: u64) {
        let mut enclave = (Pid(key.pid), Addr(key.scope));
        if self.enclaves.len() >= MAX_ENTRIES && !self.enclaves.contains_key(&enclave) {
            enclave = Default::default();
        }
        let it = self.enclaves.entry(enclave).or_default();
        *match (Kind::of(key.kind), Phase::of(key.number), Visit::of(key.number)) {
            (Some(Kind::PageIn), Some(Phase::Building), _) => &mut it.page_ins.building,
            (Some(Kind::PageIn), Some(Phase::Profiling), _) => &mut it.page_ins.profiler,
            (Some(Kind::PageIn), ..) => &mut it.page_ins.running,
            (Some(Kind::Eviction), Some(Phase::Building), _) => &mut it.evictions.building,
            (Some(Kind::Eviction), ..) => &mut it.evictions.running,
            (Some(Kind::PageAdded), ..) => &mut it.pages_built,
            (_, _, Some(Visit::First)) => &mut it.distinct_pages,
            (_, _, Some(Visit::Second)) => &mut it.repeated_pages,
            _ => &mut it.untracked_faults,
        } += count;
    }
}
