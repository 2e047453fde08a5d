//! The events' part of the closing summary. docs/formats.md describes its JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Serialize, Serializer};
use sgxprof_core::addr::Addr;
use sgxprof_core::cause::{Cause, by_key};
use sgxprof_core::event;
use sgxprof_core::event::{EventSet, Row};
use sgxprof_core::ids::{Pid, Time, nanos};
use sgxprof_ebpf::counters::Event;
use sgxprof_os::epc::epc_bytes;
use sgxprof_os::procfs;

use super::Watcher;
use super::ledger::{EnclavePaging, Evictions, PageIns};
use super::sampled::{Estimate, Long, Sampled, Samples};
use super::watcher::Coverage;

const TOP_FUNCTIONS: usize = 20;

#[derive(Default)]
pub struct Reports {
    pub(super) events: BTreeMap<Event, Report>,
    pub has_simulation: bool,
}

impl Serialize for Reports {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.events.iter().map(|(event, it)| (event::name(*event), it)))
    }
}

#[derive(Default, Serialize)]
pub(super) struct Report {
    /// Absent if nothing was measured.
    pub count: Option<u64>,
    pub nanos: Option<u64>,
    pub not_measured: Vec<String>,
    #[serde(flatten)]
    pub measured: Option<Measured>,
}

#[derive(Serialize)]
pub(super) struct Measured {
    pub rows: Vec<Row>,
    pub probe_nanos: Option<u64>,
    pub unfinished: Option<Estimate>,
    pub begun_earlier: Option<u64>,
    pub samples: u64,
    #[serde(serialize_with = "by_key")]
    pub degraded: BTreeMap<Cause, u64>,
    pub slow_missed: u64,
    pub functions: Vec<Function>,
    pub details: BTreeMap<&'static str, Estimate>,
    pub longest: Vec<Long>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paging: Option<Paging>,
}

#[derive(Serialize)]
pub(super) struct Function {
    pub name: String,
    #[serde(flatten)]
    pub estimate: Estimate,
}

#[derive(Serialize)]
pub(super) struct Paging {
    pub epc_bytes: Option<u64>,
    pub ksgxd_nanos: Option<u64>,
    pub enclaves: Vec<Enclave>,
    pub other_evictions: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct Enclave {
    pub pid: Pid,
    pub base: Addr,
    pub pages_built: u64,
    pub distinct_pages: u64,
    pub repeated_pages: u64,
    pub untracked_faults: u64,
    pub page_ins: PageIns,
    pub evictions: Option<Evictions>,
}

impl Reports {
    /// When no program but the timer's could run.
    pub fn not_measured(events: EventSet, why: &str) -> Self {
        let report =
            |event| (event, Report { not_measured: vec![why.into()], ..Report::default() });
        Self {
            events: events.iter().filter(|it| *it != Event::Cpu).map(report).collect(),
            ..Self::default()
        }
    }

    /// The counting must have stopped at `ended`.
    pub fn new(mut watcher: Watcher, mut sampled: Sampled, ended: Time) -> Self {
        watcher.add_rows(None, true);
        let report = |event| {
            let Coverage { is_measured, gaps } =
                watcher.coverage.get(&event).cloned().unwrap_or_default();
            let mut not_measured = Vec::from_iter(gaps);
            if !is_measured {
                if not_measured.is_empty() {
                    let why = if watcher.has_simulation {
                        "a simulation has no EPC"
                    } else {
                        "no enclave ran"
                    };
                    not_measured.push(why.into());
                }
                return (event, Report { not_measured, ..Report::default() });
            }
            let measured =
                watcher.measured(event, sampled.0.remove(&event).unwrap_or_default(), ended);
            let (count, nanos) = Row::total(event, &measured.rows);
            (event, Report { count: Some(count), nanos, not_measured, measured: Some(measured) })
        };
        let events = watcher.events.iter().filter(|it| *it != Event::Cpu).map(report).collect();
        Self { events, has_simulation: watcher.has_simulation }
    }

    /// `program_time` is how long our programs run within one event.
    pub fn add_probe_costs(&mut self, program_time: impl Fn(Event) -> Option<Duration>) {
        for (event, report) in &mut self.events {
            if let (Event::Epc | Event::OffCpu, Some(it)) = (event, &mut report.measured) {
                it.probe_nanos = program_time(*event).map(nanos);
            }
        }
    }

    fn measured(&self) -> impl Iterator<Item = &Measured> {
        self.events.values().filter_map(|it| it.measured.as_ref())
    }

    pub fn samples(&self) -> u64 {
        self.measured().map(|it| it.samples).sum()
    }

    pub fn causes(&self) -> impl Iterator<Item = &Cause> {
        self.measured().flat_map(|it| it.degraded.keys())
    }

    pub fn has_cause(&self, cause: Cause) -> bool {
        self.causes().any(|it| *it == cause)
    }

    /// Whether durations of calls were measured.
    pub fn has_calls(&self) -> bool {
        [Event::Ocall, Event::Ecall]
            .iter()
            .any(|it| self.events.get(it).is_some_and(|it| it.count.is_some()))
    }
}

impl Watcher {
    fn measured(&self, event: Event, samples: Samples, ended: Time) -> Measured {
        let Samples { total, degraded, functions, details, longest } = samples;
        let rows = self.ledger.rows.iter().filter(|(name, _)| name.event == event);
        let mut rows: Vec<_> =
            rows.map(|(name, it)| Row::new(event, name.group, name.name.clone(), it)).collect();
        rows.sort_by_key(Row::rank);
        let mut functions = Vec::from_iter(
            functions.by_name().into_iter().map(|(name, estimate)| Function { name, estimate }),
        );
        functions
            .sort_by_key(|it| (Reverse((it.estimate.nanos, it.estimate.count)), it.name.clone()));
        functions.truncate(TOP_FUNCTIONS);
        let is_call = matches!(event, Event::Ocall | Event::Ecall);
        let of_event = |counts: &BTreeMap<Event, u64>| counts.get(&event).copied().unwrap_or(0);
        Measured {
            rows,
            probe_nanos: self.probe_nanos.filter(|_| is_call),
            unfinished: self.unfinished(event, ended),
            begun_earlier: is_call.then(|| of_event(&self.ledger.unmatched)),
            samples: total,
            degraded,
            slow_missed: of_event(&self.ledger.slow_missed),
            functions,
            details,
            longest,
            paging: (event == Event::Epc).then(|| self.paging()),
        }
    }

    fn unfinished(&self, event: Event, ended: Time) -> Option<Estimate> {
        match event {
            Event::Ocall | Event::Ecall => {
                let calls = self.tracers.gates.as_ref().ok()?.unfinished().into_iter();
                let count = calls.filter(|is_ocall| *is_ocall == (event == Event::Ocall)).count();
                Some(Estimate { count: count as u64, nanos: None })
            }
            Event::OffCpu => {
                let waits = self.tracers.waits.as_ref().ok()?.unfinished();
                // A thread's last switch looks like a wait too.
                let waits = waits
                    .filter(|(task, since)| *since < ended && procfs::thread_name(*task).is_some());
                let times: Vec<_> = waits.map(|(_, since)| nanos(ended.since(since))).collect();
                Some(Estimate { count: times.len() as u64, nanos: Some(times.iter().sum()) })
            }
            _ => None,
        }
    }

    fn paging(&self) -> Paging {
        let probes = self.tracers.paging.as_ref().ok();
        let has_evictions = probes.is_some_and(|it| it.evictions.is_ok());
        let enclave = |(&(pid, base), it): (&(Pid, Addr), &EnclavePaging)| Enclave {
            pid,
            base,
            pages_built: it.pages_built,
            distinct_pages: it.distinct_pages,
            repeated_pages: it.repeated_pages,
            untracked_faults: it.untracked_faults,
            page_ins: it.page_ins,
            evictions: has_evictions.then_some(it.evictions),
        };
        Paging {
            epc_bytes: epc_bytes(),
            ksgxd_nanos: probes.and_then(|it| it.reclaimer_time()).map(nanos),
            enclaves: self.ledger.enclaves.iter().map(enclave).collect(),
            other_evictions: has_evictions.then_some(self.ledger.other_evictions),
        }
    }
}
