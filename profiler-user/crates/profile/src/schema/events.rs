//! The totals of each event other than `cpu`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{EventSample, Evictions, PageIns, Row};
use sgxprof_core::ids::{Pid, Tid};

use super::{ByCause, IdlePart};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct EventTotals {
    /// It is absent if nothing was measured. The JSON then ends after `not_measured`.
    pub count: Option<u64>,
    pub nanos: Option<u64>,
    /// Why all or a part of the event is missing.
    pub not_measured: Vec<String>,
    pub rows: Vec<Row>,
    /// The parts of the rows in which a runtime's helper threads waited for work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub idle: Vec<IdlePart>,
    /// What our probes add to each event.
    pub probe_nanos: Option<u64>,
    /// The events that were still open at the end.
    pub unfinished: Option<Estimate>,
    /// The events that were already open when the probes were set.
    pub begun_earlier: Option<u64>,
    pub samples: u64,
    pub degraded: ByCause,
    /// The events above `--slow` that got no stack.
    pub slow_missed: u64,
    pub functions: Vec<FunctionEstimate>,
    /// Faults by region, or exceptions by instruction.
    pub details: BTreeMap<String, Estimate>,
    #[serde(skip_deserializing)]
    pub longest: Vec<LongEvent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paging: Option<Paging>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Estimate {
    pub count: u64,
    /// It is absent for events that have no duration.
    pub nanos: Option<u64>,
}

/// The exits or faults that interrupted one function, or the events that an interpreted one caused.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FunctionEstimate {
    pub name: String,
    /// This and the next give the hottest line of an interpreted function.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    #[serde(flatten)]
    pub estimate: Estimate,
}

#[derive(Clone, Debug, Serialize)]
pub struct LongEvent {
    pub pid: Pid,
    pub tid: Tid,
    /// When it ended.
    pub time_nanos: u64,
    #[serde(flatten)]
    pub sample: EventSample,
    /// The functions, from the root to the leaf.
    pub stack: Vec<String>,
    /// If any of them is interpreted, this has an item for each: `FILE:LINE`, or none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<Option<String>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Paging {
    pub epc_bytes: Option<u64>,
    pub ksgxd_nanos: Option<u64>,
    pub enclaves: Vec<PagedEnclave>,
    /// The evictions from enclaves that were not profiled.
    pub other_evictions: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PagedEnclave {
    pub pid: Pid,
    pub base: Addr,
    pub pages_built: u64,
    /// The pages that faulted at least once, and those of them that faulted again.
    pub distinct_pages: u64,
    pub repeated_pages: u64,
    pub untracked_faults: u64,
    pub page_ins: PageIns,
    pub evictions: Option<Evictions>,
}

/// Writes and reads a map of events as an object with their names.
pub mod by_name {
    use serde::ser::SerializeMap;
    use serde::{Deserializer, Serializer};
    use sgxprof_core::event::{Event, name};

    use super::*;

    type Events = BTreeMap<Event, EventTotals>;

    /// An event that was not measured has no figure, not even a zero.
    #[derive(Serialize)]
    struct Unmeasured<'a> {
        count: (),
        nanos: (),
        not_measured: &'a [String],
    }

    pub fn serialize<S: Serializer>(events: &Events, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(events.len()))?;
        for (event, totals @ EventTotals { count, not_measured, .. }) in events {
            map.serialize_key(name(*event))?;
            match count {
                Some(_) => map.serialize_value(totals)?,
                None => map.serialize_value(&Unmeasured { count: (), nanos: (), not_measured })?,
            }
        }
        map.end()
    }

    /// Leaves out the events that only a later release knows.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Events, D::Error> {
        let mut named = BTreeMap::<String, _>::deserialize(deserializer)?;
        let traced = Event::ALL.iter().filter(|event| **event != Event::Cpu);
        Ok(traced.filter_map(|event| Some((*event, named.remove(name(*event))?))).collect())
    }
}
