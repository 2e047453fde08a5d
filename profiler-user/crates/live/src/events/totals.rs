//! Adds the kernel's rows up by name, so that the rows of processes that have ended can be freed.

use std::collections::BTreeMap;

use derive_more::AddAssign;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Durations, Evictions, PageIns};
use sgxprof_core::ids::Pid;
use sgxprof_ebpf::counters::{Event, Key, Kind, NthFault, Phase, Row};

use super::naming::RowName;

/// The most names, and the most enclaves, that are kept apart.
const MAX_ENTRIES: usize = 10_000;

#[derive(AddAssign, Clone, Copy, Debug, Default)]
pub struct EnclavePaging {
    pub pages_built: u64,
    pub distinct_pages: u64,
    pub repeated_pages: u64,
    pub untracked_faults: u64,
    pub page_ins: PageIns,
    pub evictions: Evictions,
}

#[derive(Clone, Debug, Default)]
pub struct EventTotals {
    pub rows: BTreeMap<RowName, Durations>,
    /// By process and base. Process 0 stands for those that found no room.
    pub enclaves: BTreeMap<(Pid, Addr), EnclavePaging>,
    /// The evictions from enclaves that are not profiled.
    pub other_evictions: u64,
    /// The slow events that got no stack.
    pub slow_missed: BTreeMap<Event, u64>,
    /// The calls whose end was seen, but not their start.
    pub unmatched: BTreeMap<Event, u64>,
}

pub(super) fn gained(row: &Row, earlier: Option<&Row>) -> u64 {
    row.count.saturating_sub(earlier.map_or(0, |earlier| earlier.count))
}

impl EventTotals {
    pub(super) fn add(&mut self, name: Option<RowName>, row: &Row, earlier: Option<&Row>) {
        if let Some(name) = name {
            return self.row(name).add(row, earlier);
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

    pub(super) fn merge(&mut self, other: &Self) {
        for (name, durations) in &other.rows {
            self.row(name.clone()).merge(durations);
        }
        for (key, paging) in &other.enclaves {
            *self.enclave(*key) += *paging;
        }
        self.other_evictions += other.other_evictions;
        for (sums, counts) in
            [(&mut self.slow_missed, &other.slow_missed), (&mut self.unmatched, &other.unmatched)]
        {
            for (event, count) in counts {
                *sums.entry(*event).or_default() += count;
            }
        }
    }

    fn row(&mut self, mut name: RowName) -> &mut Durations {
        if self.rows.len() >= MAX_ENTRIES && !self.rows.contains_key(&name) {
            name.name = "(no room for a name)".into();
        }
        self.rows.entry(name).or_default()
    }

    fn enclave(&mut self, key: (Pid, Addr)) -> &mut EnclavePaging {
        let has_room = self.enclaves.len() < MAX_ENTRIES || self.enclaves.contains_key(&key);
        self.enclaves.entry(if has_room { key } else { Default::default() }).or_default()
    }

    /// A row of a process that is not profiled.
    pub(super) fn add_other(&mut self, row: &Row, earlier: Option<&Row>) {
        if Kind::of(row.key.kind) == Some(Kind::Eviction) {
            self.other_evictions += gained(row, earlier);
        }
    }

    fn add_paging(&mut self, key: Key, count: u64) {
        let paging = self.enclave((Pid(key.pid), Addr(key.scope)));
        *match (Kind::of(key.kind), Phase::of(key.number), NthFault::of(key.number)) {
            (Some(Kind::PageIn), Some(Phase::Building), _) => &mut paging.page_ins.building,
            (Some(Kind::PageIn), Some(Phase::Profiling), _) => &mut paging.page_ins.profiler,
            (Some(Kind::PageIn), ..) => &mut paging.page_ins.running,
            (Some(Kind::Eviction), Some(Phase::Building), _) => &mut paging.evictions.building,
            (Some(Kind::Eviction), ..) => &mut paging.evictions.running,
            (Some(Kind::PageAdded), ..) => &mut paging.pages_built,
            (_, _, Some(NthFault::First)) => &mut paging.distinct_pages,
            (_, _, Some(NthFault::Second)) => &mut paging.repeated_pages,
            _ => &mut paging.untracked_faults,
        } += count;
    }
}
