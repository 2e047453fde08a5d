//! The probes and counters that all profiled processes share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sgxprof_core::event::{Durations, Event, EventSet};
use sgxprof_core::ids::{Cpu, Pid, Time};
use sgxprof_core::runtime::boundary::CallNames;
use sgxprof_ebpf::counters::{Key, Kind, Row};

use super::naming::{RowName, callee, kind_of_call};
use super::switches::SlowedSwitches;
use super::totals::gained;
use super::{Coverage, EventCounts, EventTotals, Unfinished};
use crate::bpf::{Attachment, Counters, EventPrograms, RowIndex, Tracers, TransitionProbes};
use crate::machine::Machine;
use crate::tuning::PROBE_SETTING_PATIENCE;

pub struct EventProbes {
    pub(super) events: EventSet,
    pub(crate) counters: Arc<Counters>,
    /// A worker holds this while it sets a process's breakpoints, which can wait for its `exec`.
    pub(super) transitions: Result<Mutex<TransitionProbes>, String>,
    /// What one hit of a breakpoint takes, and what breakpoints add to a context switch.
    pub(crate) breakpoint_times: [Duration; 2],
    empty_call_nanos: Option<u64>,
    _own_probes: Option<Attachment>,
    pub(super) switches: Mutex<SlowedSwitches>,
    /// Nobody who holds this waits for a target.
    pub(super) state: Mutex<ProbeState>,
}

pub(super) struct ProbeState {
    pub tracers: Tracers,
    pub processes: HashMap<Pid, ProcessState>,
    pub coverage: BTreeMap<Event, Coverage>,
    pub has_simulation: bool,
    pub has_real_enclave: bool,
    /// For each process, its first touches that have been counted, less those that its samples stand for.
    pub unsampled_pages: HashMap<Pid, i64>,
    /// The kernel's rows as they were when they were last added.
    added: HashMap<RowIndex, Box<Row>>,
    totals: EventTotals,
    by_key: HashMap<Key, u64>,
    ksgxd_time: Duration,
}

/// What a process's worker has found out for those who read the counters.
#[derive(Default)]
pub(super) struct ProcessState {
    pub names: Arc<[CallNames]>,
    /// What its present probes measure.
    pub coverage: BTreeMap<Event, Coverage>,
}

/// When the kernel's rows are added to the totals.
#[derive(Clone, Copy)]
pub(super) enum Occasion<'a> {
    /// From time to time, so that rows can be freed. Those of the processes that still matter stay,
    /// and a call without a name waits for one.
    Sweep {
        still_matters: &'a dyn Fn(Pid) -> bool,
    },
    /// The names of this process are about to change, or to be forgotten.
    NamesEnd(Pid),
    IntervalEnd,
    RecordingEnd,
}

fn why<T>(result: &Result<T>) -> Option<String> {
    result.as_ref().err().map(|error| format!("{error:#}"))
}

impl EventProbes {
    /// It tries the breakpoints on calls of its own, which also shows what they cost.
    pub fn new(events: EventSet, programs: EventPrograms) -> Self {
        let EventPrograms { transitions, tracers } = programs;
        let counters = Arc::clone(&tracers.counters);
        let mut empty = Durations::default();
        let (mut breakpoint_times, mut own_probes) = ([Duration::ZERO; 2], None);
        let tried = transitions.and_then(|mut transitions| {
            let trial = transitions.make_empty_calls();
            for (index, row) in counters.rows() {
                if Kind::of(row.key.kind) == Some(Kind::Ocall) {
                    empty.add(&row, None);
                }
                counters.free(index);
            }
            let (times, attachment) = trial?;
            ensure!(empty.count > 0, "hardware breakpoints do not fire on this machine");
            (breakpoint_times, own_probes) = (times, Some(attachment));
            Ok(Mutex::new(transitions))
        });
        let Tracers { causes, polls, paging, waits, .. } = &tracers;
        let evictions = paging.as_ref().ok().and_then(|paging| why(&paging.evictions));
        let of = |part: &str, why: Option<String>| why.map(|why| format!("{part}: {why}"));
        let gaps = [
            (Event::Ocall, why(&tried)),
            (Event::Ecall, why(&tried)),
            (Event::Aex, why(&tried).or(of("causes", why(causes)))),
            (Event::Epc, why(paging).or(of("evictions", evictions))),
            (Event::Memory, why(paging)),
            (Event::OffCpu, why(waits).or(of("the arguments of polls", why(polls)))),
        ];
        let coverage = gaps.map(|(event, gap)| {
            let is_measured = event == Event::OffCpu && waits.is_ok();
            (event, Coverage { is_measured, gaps: gap.into_iter().collect() })
        });
        Self {
            events,
            counters,
            breakpoint_times,
            transitions: tried.map_err(|error| format!("{error:#}")),
            empty_call_nanos: empty.percentile(50),
            _own_probes: own_probes,
            switches: Mutex::default(),
            state: Mutex::new(ProbeState {
                tracers,
                processes: HashMap::new(),
                coverage: coverage.into(),
                has_simulation: false,
                has_real_enclave: false,
                unsampled_pages: HashMap::new(),
                added: HashMap::new(),
                totals: EventTotals::default(),
                by_key: HashMap::new(),
                ksgxd_time: Duration::ZERO,
            }),
        }
    }

    /// What each event that was asked for is known to leave out.
    pub fn gaps(&self) -> Vec<(Event, String)> {
        let state = self.state.lock();
        let asked = state.coverage.iter().filter(|(event, _)| self.events.has(**event));
        asked.flat_map(|(event, own)| own.gaps.iter().map(|gap| (*event, gap.clone()))).collect()
    }

    /// Why nothing of an event can be counted on this machine.
    pub fn refusal(&self, event: Event) -> Option<String> {
        self.refusal_in(&self.state.lock(), event)
    }

    fn refusal_in(&self, state: &ProbeState, event: Event) -> Option<String> {
        match event {
            Event::Ocall | Event::Ecall | Event::Aex => self.transitions.as_ref().err().cloned(),
            Event::Epc | Event::Memory => why(&state.tracers.paging),
            Event::OffCpu => why(&state.tracers.waits),
            Event::Cpu => None,
        }
    }

    /// How many context switches our breakpoints have slowed down so far.
    pub(crate) fn slowed_switches(&self) -> u64 {
        self.switches.lock().estimate()
    }

    /// It must be told of each CPU that comes online.
    pub(crate) fn follow_cpu(&self, cpu: Cpu) {
        let mut state = self.state.lock();
        if let Ok(paging) = &mut state.tracers.paging {
            let when = match paging.follow(cpu) {
                Ok(()) => "from its coming online until sgxprof heard of it".into(),
                Err(error) => format!("which has come online: {error:#}"),
            };
            state.lacks(Event::Epc, format!("the faults on CPU {cpu}, {when}"));
        }
        state.note_unseen_starts("on a CPU before sgxprof heard that it was online");
    }

    pub(crate) fn note_gap(&self, event: Event, gap: String) {
        self.state.lock().lacks(event, gap);
    }

    /// It must be told when the kernel has dropped reports of process changes.
    pub(crate) fn note_lost_reports(&self) {
        self.state.lock().note_unseen_starts("while the kernel dropped its reports");
    }

    /// Frees the rows of the processes that are gone. `pending` are those whose workers have work left.
    pub(crate) fn sweep(&self, machine: &dyn Machine, pending: &HashSet<Pid>) {
        // A process that exists may be building its first enclave, and so become a target.
        let still_matters = &|pid| pending.contains(&pid) || machine.origin(pid).is_some();
        self.state.lock().add_rows(Occasion::Sweep { still_matters });
    }

    /// What has been counted since the previous call. For the last, counting has stopped at `end`.
    pub(crate) fn take_counts(
        &self,
        machine: &dyn Machine,
        end: Time,
        is_last: bool,
    ) -> EventCounts {
        let transitions = self.transitions.as_ref().ok();
        let locked = transitions.and_then(|lock| lock.try_lock_for(PROBE_SETTING_PATIENCE));
        let calls = locked.map(|locked| locked.unfinished());
        let mut state = self.state.lock();
        state.add_rows(if is_last { Occasion::RecordingEnd } else { Occasion::IntervalEnd });

        let mut unfinished = BTreeMap::new();
        if let Some(are_ocalls) = calls {
            let ocalls = are_ocalls.iter().filter(|is_ocall| **is_ocall).count();
            for (event, count) in
                [(Event::Ocall, ocalls), (Event::Ecall, are_ocalls.len() - ocalls)]
            {
                unfinished.insert(event, Unfinished { count: count as u64, time: None });
            }
        }
        if let Ok(waits) = &state.tracers.waits {
            // A thread's last switch looks like a wait too.
            let waits = waits
                .unfinished()
                .filter(|(task, since)| *since < end && machine.has_thread(*task));
            let times = Vec::from_iter(waits.map(|(_, since)| end.since(since)));
            let (count, time) = (times.len() as u64, Some(times.iter().sum()));
            unfinished.insert(Event::OffCpu, Unfinished { count, time });
        }

        let coverage_of =
            |process: &ProcessState, event| match (self.refusal_in(&state, event), event) {
                (Some(why), _) => Coverage::none(why),
                (None, Event::Cpu | Event::Epc | Event::OffCpu | Event::Memory) => {
                    Coverage::without([])
                }
                (None, _) => (process.coverage.get(&event).cloned())
                    .unwrap_or_else(|| Coverage::none("it has no probes yet".into())),
            };
        let process_coverage = state.processes.iter().map(|(pid, process)| {
            (*pid, self.events.iter().map(|event| (event, coverage_of(process, event))).collect())
        });
        let process_coverage = process_coverage.collect();
        let paging = state.tracers.paging.as_ref().ok();
        let counts_evictions = paging.is_some_and(|paging| paging.evictions.is_ok());
        let ksgxd_time = paging.and_then(|paging| paging.reclaimer_time());
        EventCounts {
            totals: std::mem::take(&mut state.totals),
            by_key: std::mem::take(&mut state.by_key),
            ksgxd_time: ksgxd_time
                .map(|time| time.saturating_sub(std::mem::replace(&mut state.ksgxd_time, time))),
            coverage: state.coverage.clone(),
            process_coverage,
            unfinished,
            has_simulation: state.has_simulation,
            has_real_enclave: state.has_real_enclave,
            counts_evictions,
            empty_call_nanos: self.empty_call_nanos,
        }
    }
}

impl ProbeState {
    pub fn lacks(&mut self, event: Event, gap: String) {
        self.coverage.entry(event).or_default().merge(Coverage::none(gap));
    }

    /// The processes that have probes keep them, so only new ones can have missed events.
    fn note_unseen_starts(&mut self, when: &str) {
        for &event in Event::ALL.iter().filter(|event| **event != Event::Cpu) {
            self.lacks(event, format!("the start of any process or enclave that began {when}"));
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.processes.remove(&pid);
        self.by_key.retain(|key, _| key.pid != pid.0);
    }

    /// Adds what is new in the kernel's rows to the totals.
    pub fn add_rows(&mut self, occasion: Occasion) {
        for (index, row) in self.tracers.counters.rows() {
            let (pid, earlier) = (Pid(row.key.pid), self.added.get(&index).map(|row| &**row));
            let process = self.processes.get(&pid);
            let is_profiled = process.is_some() || row.key.number == Counters::NO_NUMBER;
            let is_others = process.is_none() && pid.is_real();
            let callee = process.and_then(|process| callee(&process.names, &row.key));
            let awaits_name = callee.is_none() && kind_of_call(&row.key).is_some();
            let must_wait = match occasion {
                Occasion::Sweep { still_matters } if is_others => still_matters(pid),
                Occasion::Sweep { .. } => awaits_name,
                Occasion::NamesEnd(only) => pid != only,
                Occasion::IntervalEnd => is_others,
                Occasion::RecordingEnd => false,
            };
            if must_wait {
                continue;
            }
            let count = gained(&row, earlier);
            if !is_profiled {
                self.totals.add_other(&row, earlier);
            } else if count > 0 {
                self.totals.add(RowName::of(&row.key, callee), &row, earlier);
                *self.by_key.entry(row.key).or_default() += count;
                if Kind::of(row.key.kind) == Some(Kind::Touch) {
                    *self.unsampled_pages.entry(pid).or_default() += count as i64;
                }
            }
            if is_others && matches!(occasion, Occasion::Sweep { .. }) {
                self.added.remove(&index);
                self.tracers.counters.free(index);
            } else if count > 0 {
                self.added.insert(index, Box::new(row));
            }
        }
    }
}
