//! Keeps probes on the profiled processes as they come and go, and collects what those count.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Durations, EventSet};
use sgxprof_core::ids::{Cpu, Pid, Time};
use sgxprof_core::mapping::Backing;
use sgxprof_core::runtime::boundary::{CallNames, Callee};
use sgxprof_core::sampler::CaptureHeader;
use sgxprof_ebpf::counters::{Event, Key, Kind, Row};
use sgxprof_os::target_fs::Root;
use sgxprof_os::{clock, procfs};

use super::ledger::Ledger;
use super::naming::{RowName, callee, kind_of_call};
use super::plan::Plan;
use super::switches::SlowedSwitches;
use crate::bpf::{Attachment, RowIndex, Tracers};
use crate::enclave_memory::ProcessMemory;
use crate::images::Discovery;
use crate::processes::Process;

/// The pause before a runtime is asked again for a name that it did not have. It doubles each time.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_secs(60);

/// The most reasons that are kept for what an event lacks.
const MAX_GAPS: usize = 10;

/// What has and has not been measured of one event.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// Whether it was, for any process.
    pub is_measured: bool,
    pub gaps: BTreeSet<String>,
}

impl Coverage {
    fn none(why: String) -> Self {
        Self { is_measured: false, gaps: [why].into() }
    }

    fn without(gaps: impl IntoIterator<Item = String>) -> Self {
        Self { is_measured: true, gaps: gaps.into_iter().collect() }
    }
}

#[derive(Default)]
struct Watched {
    /// Tells the program from an earlier one with its id.
    memory: Weak<ProcessMemory>,
    runtime: Option<&'static str>,
    plan: Option<Plan>,
    attachment: Option<Attachment>,
    names: Vec<CallNames>,
    ask_again_at: Time,
    pause: Duration,
    /// Whether an AEP has turned up that the plan lacks.
    has_met_new_aep: bool,
    /// What its present probes measure.
    coverage: BTreeMap<Event, Coverage>,
}

pub struct Watcher {
    pub events: EventSet,
    pub(super) tracers: Tracers,
    processes: HashMap<Pid, Watched>,
    /// The kernel's rows as they were when last added to the ledger.
    added: HashMap<RowIndex, Box<Row>>,
    pub(super) ledger: Ledger,
    pub(super) coverage: BTreeMap<Event, Coverage>,
    pub(super) has_simulation: bool,
    /// The median duration of a call that does nothing.
    pub(super) probe_nanos: Option<u64>,
    pub switches: SlowedSwitches,
    _own_probes: Option<Attachment>,
}

impl Watcher {
    pub fn new(events: EventSet, mut tracers: Tracers) -> Self {
        let own_probes = tracers.gates.as_mut().ok().map(|gates| gates.make_empty_calls());
        let mut empty = Durations::default();
        for (index, row) in tracers.counters.rows() {
            if Kind::of(row.key.kind) == Some(Kind::Ocall) {
                empty.add(&row, None);
            }
            tracers.counters.free(index);
        }
        let own_probes = own_probes.and_then(|result| {
            let working = result.and_then(|it| {
                anyhow::ensure!(
                    empty.count > 0,
                    "hardware breakpoints do not fire on this machine"
                );
                Ok(it)
            });
            working.map_err(|error| tracers.gates = Err(error)).ok()
        });
        let mut watcher = Self {
            events,
            tracers,
            processes: HashMap::new(),
            added: HashMap::new(),
            ledger: Ledger::default(),
            coverage: BTreeMap::new(),
            has_simulation: false,
            probe_nanos: empty.percentile(50),
            switches: SlowedSwitches::default(),
            _own_probes: own_probes,
        };
        watcher.note_what_the_kernel_lacks();
        watcher
    }

    fn note_what_the_kernel_lacks(&mut self) {
        fn why<T>(result: &Result<T>) -> Option<String> {
            result.as_ref().err().map(|error| format!("{error:#}"))
        }
        let Tracers { gates, causes, polls, paging, waits, .. } = &self.tracers;
        let evictions = paging.as_ref().ok().and_then(|it| why(&it.evictions));
        let gaps = [
            (Event::Ocall, why(gates)),
            (Event::Ecall, why(gates)),
            (Event::Aex, why(gates).or(why(causes).map(|why| format!("causes: {why}")))),
            (Event::Epc, why(paging).or(evictions.map(|why| format!("evictions: {why}")))),
            (
                Event::OffCpu,
                why(waits).or(why(polls).map(|why| format!("the arguments of polls: {why}"))),
            ),
        ];
        self.coverage.entry(Event::OffCpu).or_default().is_measured = waits.is_ok();
        gaps.into_iter()
            .for_each(|(event, why)| why.into_iter().for_each(|why| self.lacks(event, why)));
    }

    fn lacks(&mut self, event: Event, why: String) {
        let gaps = &mut self.coverage.entry(event).or_default().gaps;
        if gaps.len() < MAX_GAPS {
            gaps.insert(why);
        }
    }

    /// What the user should hear before the recording.
    pub fn notices(&self) -> Vec<String> {
        let asked = self.coverage.iter().filter(|(event, _)| self.events.has(**event));
        let notices =
            asked.flat_map(|(event, it)| it.gaps.iter().map(|why| super::text::gap(*event, why)));
        notices.collect()
    }

    /// What is being counted for one process. If nothing is, the gaps say why.
    pub fn coverage_of(&self, pid: Pid, event: Event) -> Coverage {
        let refusal = match event {
            Event::Ocall | Event::Ecall | Event::Aex => self.tracers.gates.as_ref().err(),
            Event::Epc => self.tracers.paging.as_ref().err(),
            Event::OffCpu => self.tracers.waits.as_ref().err(),
            Event::Cpu => None,
        };
        let own = self.processes.get(&pid).and_then(|it| it.coverage.get(&event));
        match (refusal, event) {
            (Some(error), _) => Coverage::none(format!("{error:#}")),
            (None, Event::Cpu | Event::Epc | Event::OffCpu) => Coverage::without([]),
            _ => own.cloned().unwrap_or_else(|| Coverage::none("it has no probes yet".into())),
        }
    }

    /// Whether one of our breakpoints is on this instruction of the process.
    pub fn has_breakpoint(&self, pid: Pid, at: Addr) -> bool {
        let watched = self.processes.get(&pid).filter(|it| it.attachment.is_some());
        watched.iter().flat_map(|it| &it.plan).flat_map(Plan::breakpoints).any(|it| it.at == at)
    }

    /// What one hit of a breakpoint takes, and what breakpoints add to a context switch.
    pub fn breakpoint_times(&self) -> [Duration; 2] {
        self.tracers
            .gates
            .as_ref()
            .map_or_else(|_| Default::default(), |it| [it.hit_time, it.switch_time])
    }

    /// Must be told of each capture.
    pub fn count_switches(&mut self, header: &CaptureHeader) {
        let attachment = self.processes.get(&header.task.pid).and_then(|it| it.attachment.as_ref());
        self.switches.add(header, attachment.and_then(|it| it.breakpoints_of(header.task.tid)));
    }

    pub fn counters(&self) -> Arc<crate::bpf::Counters> {
        Arc::clone(&self.tracers.counters)
    }

    /// Must be told of each CPU that comes online.
    pub fn follow_cpu(&mut self, cpu: Cpu) {
        let when = match self.tracers.paging.as_mut().map(|it| it.follow(cpu)) {
            Ok(Ok(())) => Some("from its coming online until sgxprof heard of it".into()),
            Ok(Err(error)) => Some(format!("which has come online: {error:#}")),
            Err(_) => None,
        };
        if let Some(when) = when {
            self.lacks(Event::Epc, format!("the faults on CPU {cpu}, {when}"));
        }
        self.note_unseen_starts("on a CPU before sgxprof heard that it was online");
    }

    /// Must be told when the kernel has dropped reports of process changes.
    pub fn note_lost_changes(&mut self) {
        self.note_unseen_starts("while the kernel dropped its reports");
    }

    /// The processes that have probes keep them, so only new ones can have missed events.
    fn note_unseen_starts(&mut self, when: &str) {
        for event in self.events.iter().filter(|it| *it != Event::Cpu) {
            self.lacks(event, format!("the start of any process or enclave that began {when}"));
        }
    }

    /// Must be told of each change to a process, and of its end.
    pub fn update(&mut self, pid: Pid, process: Option<&mut Process>, discovery: &Discovery) {
        let memory =
            process.as_ref().and_then(|it| it.memory.as_ref()).map_or(Weak::new(), Arc::downgrade);
        if self
            .processes
            .get(&pid)
            .is_some_and(|it| process.is_none() || !it.memory.ptr_eq(&memory))
        {
            self.forget(pid);
        }
        let Some(process) = process else { return };
        if let Entry::Vacant(entry) = self.processes.entry(pid) {
            entry.insert(Watched { memory, ..Watched::default() });
            if self.tracers.waits.as_mut().is_ok_and(|it| it.targets.insert(pid.0, 1, 0).is_err()) {
                self.lacks(Event::OffCpu, "some processes, because there are too many".into());
            }
        }
        let new_code = std::mem::take(&mut process.new_enclave_code);
        let runtime = process.findings.hints.as_ref().map(|hints| hints.runtime);
        let watched = &self.processes[&pid];
        match &watched.plan {
            Some(_) if watched.runtime != runtime => self.attach(process, discovery),
            _ if new_code.is_empty() => {}
            None => self.attach(process, discovery),
            Some(plan) if plan.convention.numbers_are_fixed != 0 => {}
            // Another enclave may have come to an earlier one's address.
            Some(_) => {
                self.add_rows(Some(pid), false);
                let is_replaced = |it: &CallNames| {
                    it.enclave.as_ref().is_none_or(|it| new_code.iter().any(|at| it.contains(at)))
                };
                self.processes.entry(pid).and_modify(|it| it.names.retain(|it| !is_replaced(it)));
                self.ask_for_names(process, discovery, PAUSES.start);
            }
        }
    }

    fn attach(&mut self, process: &mut Process, discovery: &Discovery) {
        if self.tracers.gates.is_ok() {
            discovery.inspect(process);
        }
        let is_real = process.space.regions().any(|it| it.backing == Backing::Enclave);
        let simulated = !is_real && process.findings.is_simulated();
        self.has_simulation |= simulated;
        if is_real {
            self.coverage.entry(Event::Epc).or_default().is_measured = self.tracers.paging.is_ok();
        }
        if self.tracers.gates.is_err() || !(is_real || simulated) {
            return;
        }
        let hints = process.findings.hints.as_ref();
        let (runtime, module) = (hints.map(|it| it.runtime), hints.and_then(|it| it.module()));
        let plan = discovery.ask(process, |host| {
            Plan::new(host, module.and_then(|module| module.gates(host)), simulated)
        });
        let Some(plan) = plan else { return };
        self.processes.entry(process.pid).and_modify(|it| it.runtime = runtime);
        self.set_probes(process.pid, plan, simulated);
        self.ask_for_names(process, discovery, PAUSES.start);
    }

    fn set_probes(&mut self, pid: Pid, plan: Plan, simulated: bool) {
        let (Some(watched), Ok(gates)) = (self.processes.get_mut(&pid), &mut self.tracers.gates)
        else {
            return;
        };
        // Setting the same probes again would leave a gap in the counts.
        if watched.attachment.is_some() && watched.plan.as_ref() == Some(&plan) {
            return;
        }
        watched.attachment.take().into_iter().for_each(|it| gates.detach(it));
        let attached = Root::of(pid).map_err(anyhow::Error::from);
        let attached =
            attached.and_then(|root| gates.attach(pid, &root, plan.convention, &plan.probes));
        log::info!(
            "process {pid}: probes at {:?}",
            Vec::from_iter(plan.probes.iter().map(|it| it.at))
        );
        let failure = match &attached {
            Err(error) => Some(format!("{error:#}")),
            Ok(_) if plan.probes.is_empty() => {
                Some("the place where it enters was not found".into())
            }
            Ok(_) => None,
        };
        let mut partly = Vec::new();
        if let Ok(it) = &attached {
            partly
                .extend(it.is_doubtful.then(|| "threads that began as the probes were set".into()));
            partly
                .extend(it.no_uprobes.as_ref().map(|error| format!("switchless calls: {error:#}")));
        }
        let no_exits = simulated.then_some("a simulation has no asynchronous exits");
        let lacking = [
            (Event::Ocall, plan.no_ocalls),
            (Event::Ecall, plan.no_ecalls),
            (Event::Aex, no_exits),
        ];
        (watched.plan, watched.attachment) = (Some(plan), attached.ok());
        let coverage = lacking.map(|(event, why)| {
            let why = why.map(String::from).or(failure.clone());
            (event, why.map_or_else(|| Coverage::without(partly.clone()), Coverage::none))
        });
        watched.coverage = coverage.clone().into();
        for (event, Coverage { is_measured, gaps }) in coverage {
            self.coverage.entry(event).or_default().is_measured |= is_measured;
            gaps.into_iter().for_each(|why| self.lacks(event, why));
        }
    }

    /// A sample has shown that the process resumes an enclave at `aep`.
    pub fn saw_aep(&mut self, process: &Process, aep: Addr) {
        let Some(watched) = self.processes.get_mut(&process.pid) else { return };
        let Some(plan) = watched.plan.as_ref().filter(|_| !watched.has_met_new_aep) else { return };
        if plan.breakpoints().any(|probe| probe.at == aep) {
            return;
        }
        watched.has_met_new_aep = true;
        let mut plan = plan.clone();
        let has_room = plan.add_aep(aep, &process.memory.as_deref());
        let when = match has_room {
            true => "until a sample had shown where it resumes",
            false => "for which no breakpoint was left",
        };
        let gap = format!("the exits of an enclave, {when}");
        self.lacks(Event::Aex, gap.clone());
        self.set_probes(process.pid, plan, false);
        if let Some(watched) = self.processes.get_mut(&process.pid).filter(|_| !has_room) {
            watched.coverage.entry(Event::Aex).or_default().gaps.insert(gap);
        }
    }

    fn ask_for_names(&mut self, process: &Process, discovery: &Discovery, pause: Duration) {
        let Some(watched) = self.processes.get_mut(&process.pid) else { return };
        let module = process.findings.hints.as_ref().and_then(|hints| hints.module());
        let answer =
            module.and_then(|module| discovery.ask(process, |host| module.call_names(host)));
        let mut names = answer.unwrap_or_default();
        watched.names.retain(|old| names.iter().all(|new| new.enclave != old.enclave));
        names.append(&mut watched.names);
        (watched.names, watched.pause) = (names, pause.clamp(PAUSES.start, PAUSES.end));
        // The first call is worth a question at once: its enclave is complete now.
        watched.ask_again_at =
            if pause == PAUSES.start { Time::default() } else { clock::now().plus(pause) };
    }

    /// A simulation's exception looks like an AEX to the probes.
    pub fn wants(&self, key: &Key, process: &Process) -> bool {
        Kind::of(key.kind) != Some(Kind::Aex) || !process.findings.is_simulated()
    }

    /// What a call is called, if the key is a call's.
    pub fn callee(
        &mut self,
        key: &Key,
        process: &Process,
        discovery: &Discovery,
    ) -> Option<Callee> {
        kind_of_call(key)?;
        let watched = self.processes.get(&process.pid)?;
        if callee(&watched.names, key).is_none() && watched.ask_again_at <= clock::now() {
            self.ask_for_names(process, discovery, watched.pause * 2);
        }
        callee(&self.processes[&process.pid].names, key).cloned()
    }

    fn forget(&mut self, pid: Pid) {
        let attachment = self.processes.get_mut(&pid).and_then(|it| it.attachment.take());
        let had_probes = attachment.is_some();
        if let (Some(attachment), Ok(gates)) = (attachment, &mut self.tracers.gates) {
            gates.detach(attachment);
        }
        if let Ok(waits) = &mut self.tracers.waits {
            // It is missing only if there was no room.
            let _ = waits.targets.remove(&pid.0);
        }
        if had_probes || self.events.has(Event::OffCpu) || self.events.has(Event::Epc) {
            self.add_rows(Some(pid), true);
        }
        self.processes.remove(&pid);
    }

    /// Adds what is new in the rows of one process or of all. A call that has no name yet waits for
    /// one, unless this `is_final`.
    pub fn add_rows(&mut self, only: Option<Pid>, is_final: bool) {
        let counters = self.counters();
        for (index, row) in
            counters.rows().filter(|(_, row)| only.is_none_or(|pid| pid.0 == row.key.pid))
        {
            let (pid, earlier) = (Pid(row.key.pid), self.added.get(&index).map(|it| &**it));
            let is_spare = row.key.number == crate::bpf::Counters::NO_NUMBER;
            let watched = self.processes.get(&pid);
            if watched.is_some() || is_spare {
                let callee = watched.and_then(|it| callee(&it.names, &row.key));
                let awaits_name = callee.is_none() && kind_of_call(&row.key).is_some();
                if awaits_name && only.is_none() && !is_final {
                    continue;
                }
                self.ledger.add(RowName::of(&row.key, callee), &row, earlier);
            } else if pid.is_real() && !is_final && procfs::entry(pid, "").exists() {
                // It may be building its first enclave, and so become a target.
                continue;
            } else {
                self.ledger.add_other(&row, earlier);
            }
            if watched.is_none() && pid.is_real() && !is_final {
                self.added.remove(&index);
                counters.free(index);
            } else {
                self.added.insert(index, Box::new(row));
            }
        }
    }
}
