//! Keeps the probes of one process in step with its enclaves, and knows what its calls are called.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::Event;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::mapping::Backing;
use sgxprof_core::runtime::boundary::{CallNames, Callee};
use sgxprof_core::sampler::CaptureHeader;
use sgxprof_ebpf::counters::Key;

use super::Coverage;
use super::naming::{callee, kind_of_call};
use super::plan::Plan;
use super::probes::{EventProbes, Occasion, ProcessState};
use crate::bpf::{Attachment, TransitionProbes, Uprobes};
use crate::images::{ImageFinder, ProcessCode};
use crate::tuning::CALL_NAME_PAUSES;

const LATE_START: &str = "the start of an enclave that was entered before its probes were set; \
    for exact counts, use -p on a process that waits for work";

/// The probes are taken off when this is dropped.
pub struct ProcessProbes {
    all: Arc<EventProbes>,
    pid: Pid,
    /// The runtime that the plan was made for.
    runtime: Option<&'static str>,
    plan: Option<Plan>,
    attachment: Option<Attachment>,
    /// Until there is an attachment, these may be an earlier program's, which count nothing.
    uprobes: Uprobes,
    names: Arc<[CallNames]>,
    ask_again_at: Time,
    pause: Duration,
    /// Whether it has ever had probes.
    has_been_probed: bool,
    /// Whether an AEP has turned up that the plan lacks.
    has_met_new_aep: bool,
}

impl ProcessProbes {
    /// `uprobes` are those of the process's previous program.
    pub fn new(all: &Arc<EventProbes>, pid: Pid, uprobes: Uprobes) -> Self {
        let mut state = all.state.lock();
        state.processes.insert(pid, ProcessState::default());
        if let Ok(waits) = &mut state.tracers.waits
            && waits.targets.insert(pid.0, 1, 0).is_err()
        {
            state.lacks(Event::OffCpu, "some processes, because there are too many".into());
        }
        Self {
            all: Arc::clone(all),
            pid,
            runtime: None,
            plan: None,
            attachment: None,
            uprobes,
            names: Arc::default(),
            ask_again_at: Time::default(),
            pause: Duration::ZERO,
            has_been_probed: false,
            has_met_new_aep: false,
        }
    }

    /// Takes its probes off, except for the uprobes, whose removal would delay the breakpoints of the
    /// process's next program.
    pub fn into_uprobes(mut self) -> Uprobes {
        std::mem::take(&mut self.uprobes)
    }

    /// It must be called after each change to the process's code.
    pub fn update(&mut self, process: &mut ProcessCode, finder: &ImageFinder) {
        let new_code = std::mem::take(&mut process.new_enclave_code);
        match &self.plan {
            Some(_) if self.runtime != process.runtime() => self.attach(process, finder),
            _ if new_code.is_empty() => {}
            None => self.attach(process, finder),
            Some(plan) if plan.convention.numbers_are_fixed != 0 => {}
            // Another enclave may have come to an earlier one's address.
            Some(_) => {
                self.all.state.lock().add_rows(Occasion::NamesEnd(self.pid));
                let still_holds = |names: &&CallNames| {
                    (names.enclave.as_ref())
                        .is_some_and(|enclave| !new_code.iter().any(|at| enclave.contains(at)))
                };
                self.set_names(self.names.iter().filter(still_holds).cloned().collect());
                self.ask_for_names(process, finder, CALL_NAME_PAUSES.start);
            }
        }
    }

    /// Returns true once, when the process has got its first probes.
    pub fn are_new(&mut self) -> bool {
        self.attachment.is_some() && !std::mem::replace(&mut self.has_been_probed, true)
    }

    /// Says that an enclave was entered before the process had its probes.
    pub fn note_late_start(&self) {
        let mut state = self.all.state.lock();
        for event in [Event::Ocall, Event::Ecall, Event::Aex] {
            if state.coverage.get(&event).is_some_and(|own| own.is_measured) {
                state.lacks(event, LATE_START.into());
            }
        }
    }

    fn attach(&mut self, process: &mut ProcessCode, finder: &ImageFinder) {
        if self.all.transitions.is_ok() {
            finder.ask_runtime(process);
        }
        let is_real = process.regions.iter().any(|(_, region)| region.backing == Backing::Enclave);
        let is_simulated = !is_real && process.is_simulated();
        let mut state = self.all.state.lock();
        state.has_simulation |= is_simulated;
        state.has_real_enclave |= is_real;
        if is_real {
            for event in [Event::Epc, Event::Memory] {
                state.coverage.entry(event).or_default().is_measured = state.tracers.paging.is_ok();
            }
        }
        drop(state);
        if self.all.transitions.is_err() || !(is_real || is_simulated) {
            return;
        }
        let module = process.hints.as_ref().and_then(|hints| hints.module());
        let plan = finder.with_host(process, |host| {
            let sites = module.and_then(|module| module.boundary_sites(host));
            let plan = Plan::new(host, sites, is_simulated);
            // It may have ended or called `exec` since, and then its probes are not missed.
            let has_enclave = host.mappings.iter().any(|(own, _)| own.backing == Backing::Enclave);
            (!plan.probes.is_empty() || has_enclave || is_simulated).then_some(plan)
        });
        if let Some(plan) = plan.flatten() {
            self.runtime = process.runtime();
            self.set_probes(process, plan, is_simulated);
            self.ask_for_names(process, finder, CALL_NAME_PAUSES.start);
        }
    }

    fn set_probes(&mut self, process: &ProcessCode, plan: Plan, is_simulated: bool) {
        // Setting the same probes again would leave a gap in the counts.
        if self.attachment.is_some() && self.plan.as_ref() == Some(&plan) {
            return;
        }
        self.detach();
        let (Ok(transitions), pid) = (&self.all.transitions, self.pid) else { return };
        let mut attached = transitions.lock().attach(pid, plan.convention, &plan.probes);
        // The earlier ones must be gone first, or a call would count twice.
        self.uprobes = Uprobes::default();
        let uprobes = (attached.as_mut().ok())
            .map(|attachment| set_uprobes(process, &plan, attachment, transitions));
        let no_uprobes = match uprobes.transpose() {
            Ok(uprobes) => {
                self.uprobes = uprobes.unwrap_or_default();
                None
            }
            Err(error) => Some(format!("switchless calls: {error:#}")),
        };
        let places = Vec::from_iter(plan.probes.iter().map(|probe| probe.at));
        log::info!("process {pid}: probes at {places:?}");
        let measured = match &attached {
            Err(error) => Coverage::none(format!("{error:#}")),
            Ok(_) if places.is_empty() => {
                Coverage::none("the place where it enters was not found".into())
            }
            Ok(Attachment { is_doubtful, .. }) => {
                let threads =
                    is_doubtful.then(|| "threads that began as the probes were set".into());
                Coverage::without(threads.into_iter().chain(no_uprobes))
            }
        };
        let no_exits = is_simulated.then_some("a simulation has no asynchronous exits");
        let mut state = self.all.state.lock();
        for (event, refusal) in
            [(Event::Ocall, plan.no_ocalls), (Event::Ecall, plan.no_ecalls), (Event::Aex, no_exits)]
        {
            let coverage =
                refusal.map_or_else(|| measured.clone(), |why| Coverage::none(why.into()));
            state.processes.entry(pid).or_default().coverage.insert(event, coverage.clone());
            state.coverage.entry(event).or_default().merge(coverage);
        }
        (self.plan, self.attachment) = (Some(plan), attached.ok());
    }

    fn detach(&mut self) {
        if let (Some(attachment), Ok(transitions)) = (self.attachment.take(), &self.all.transitions)
        {
            transitions.lock().detach(attachment);
        }
    }

    /// It must be told of each capture. `has_cpu_to_itself` is as [`super::LatestTicks`] says.
    pub fn note(&mut self, header: &CaptureHeader, has_cpu_to_itself: bool, process: &ProcessCode) {
        if let Some(aep) = header.aep {
            self.note_aep(aep, process);
        }
        if let Some(attachment) = &self.attachment
            && let (None, Some(breakpoints)) =
                (header.event, attachment.breakpoints_of(header.task.tid))
        {
            self.all.switches.lock().add(header, breakpoints, has_cpu_to_itself);
        }
    }

    /// A sample has shown that the process resumes an enclave at `aep`.
    fn note_aep(&mut self, aep: Addr, process: &ProcessCode) {
        let Some(plan) = self.plan.as_ref().filter(|_| !self.has_met_new_aep) else { return };
        if plan.breakpoints().any(|probe| probe.at == aep) {
            return;
        }
        self.has_met_new_aep = true;
        let mut plan = plan.clone();
        let has_room = plan.add_aep(aep, &process.memory.as_deref());
        let when = match has_room {
            true => "until a sample had shown where it resumes",
            false => "for which no breakpoint was left",
        };
        let gap = format!("the exits of an enclave, {when}");
        self.set_probes(process, plan, false);
        let mut state = self.all.state.lock();
        state.lacks(Event::Aex, gap.clone());
        if !has_room {
            let own = state.processes.entry(self.pid).or_default();
            own.coverage.entry(Event::Aex).or_default().gaps.insert(gap);
        }
    }

    /// Whether a capture is a tick in the trap of one of its breakpoints.
    pub fn is_trapped(&self, header: &CaptureHeader) -> bool {
        let plan = self.plan.as_ref().filter(|_| self.attachment.is_some());
        (header.trapped_at.zip(plan))
            .is_some_and(|(at, plan)| plan.breakpoints().any(|probe| probe.at == at))
    }

    /// It must be told of each sample of `memory`, with the number of pages that it stands for.
    pub fn note_sampled_pages(&self, pages: u32) {
        *self.all.state.lock().unsampled_pages.entry(self.pid).or_default() -= i64::from(pages);
    }

    /// The first touches for which no sample stands. The process must have had its last sample.
    pub fn take_unsampled_pages(&self) -> u64 {
        if !self.all.events.has(Event::Memory) {
            return 0;
        }
        let mut state = self.all.state.lock();
        state.add_rows(Occasion::NamesEnd(self.pid));
        state.unsampled_pages.remove(&self.pid).unwrap_or(0).max(0) as u64
    }

    /// What a call is called, if the key is a call's.
    pub fn callee(
        &mut self,
        key: &Key,
        process: &ProcessCode,
        finder: &ImageFinder,
    ) -> Option<Callee> {
        kind_of_call(key)?;
        if callee(&self.names, key).is_none() && self.ask_again_at <= process.machine.now() {
            self.ask_for_names(process, finder, self.pause * 2);
        }
        callee(&self.names, key).cloned()
    }

    fn ask_for_names(&mut self, process: &ProcessCode, finder: &ImageFinder, pause: Duration) {
        let module = process.hints.as_ref().and_then(|hints| hints.module());
        let answer =
            module.and_then(|module| finder.with_host(process, |host| module.call_names(host)));
        let new = answer.unwrap_or_default();
        let kept = self.names.iter().filter(|old| new.iter().all(|new| new.enclave != old.enclave));
        let kept = Vec::from_iter(kept.cloned());
        self.set_names(new.into_iter().chain(kept).collect());
        self.pause = pause.clamp(CALL_NAME_PAUSES.start, CALL_NAME_PAUSES.end);
        // The first call is worth a question at once, since its enclave is complete by then.
        let is_first = pause == CALL_NAME_PAUSES.start;
        self.ask_again_at =
            if is_first { Time::default() } else { process.machine.now().plus(self.pause) };
    }

    fn set_names(&mut self, names: Arc<[CallNames]>) {
        self.all.state.lock().processes.entry(self.pid).or_default().names = Arc::clone(&names);
        self.names = names;
    }
}

fn set_uprobes(
    process: &ProcessCode,
    plan: &Plan,
    attachment: &mut Attachment,
    transitions: &Mutex<TransitionProbes>,
) -> Result<Uprobes> {
    let (pid, program) = (process.pid, Arc::clone(&transitions.lock().on_switchless));
    let uprobes = Uprobes::set(pid, &process.machine.root(pid)?, &plan.probes, &program)?;
    let sites = plan.probes.iter().filter(|probe| !probe.is_breakpoint());
    transitions.lock().register_sites(attachment, sites)?;
    Ok(uprobes)
}

impl Drop for ProcessProbes {
    fn drop(&mut self) {
        let had_probes = self.attachment.is_some();
        self.detach();
        let mut state = self.all.state.lock();
        if let Ok(waits) = &mut state.tracers.waits {
            // It is missing only if there was no room.
            let _ = waits.targets.remove(&self.pid.0);
        }
        if had_probes || self.all.events.has(Event::OffCpu) || self.all.events.needs_faults() {
            state.add_rows(Occasion::NamesEnd(self.pid));
        }
        state.forget(self.pid);
    }
}
