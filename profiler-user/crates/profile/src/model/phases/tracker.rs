//! Follows each process from its beginning to its program's first sample.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::place::Place;

use super::steps::{Step, Steps};
use super::{Phase, PhaseWeights, Phases, Start, Until};
use crate::model::{Filter, StackId, Stacks, Weight};
use crate::schema::Totals;

#[derive(Default)]
pub struct PhaseTracker {
    steps: Steps,
    starting: BTreeMap<Pid, Starting>,
    /// The processes that can fork.
    under_gramine: BTreeSet<Pid>,
    /// Each forked child has an entry.
    endings: BTreeMap<Pid, Weight>,
    phases: Phases,
}

struct Starting {
    /// It is absent until the first sample, if the recorder has not seen the `exec`.
    began: Option<Time>,
    /// Samples before this time are of another program.
    executed: Time,
    is_child: bool,
    /// Whether its stacks tell the start-up in the enclave from the program.
    shows_main: bool,
    phases: PhaseWeights,
    latest: Time,
    /// The samples since then. They are a part of the start only if a phase follows.
    undecided: Weight,
}

impl PhaseTracker {
    /// A filter that takes only some of a process's samples leaves no phases.
    pub fn new(totals: Option<&Totals>, filter: &Filter) -> Self {
        let of_processes = Filter { pid: Vec::new(), time: None, ..filter.clone() };
        let Some(totals) = totals.filter(|_| of_processes.words().is_none()) else {
            return Self::default();
        };
        let (start, span) = (Time(totals.started_nanos), filter.time.unwrap_or_default());
        let shown: Range<Time> =
            start.plus(span.from)..span.to.map_or(Time(u64::MAX), |to| start.plus(to));
        let enclaves = BTreeMap::from_iter(totals.enclaves.iter().map(|it| (it.pid, it)));
        let histories = BTreeMap::from_iter(totals.processes.iter().map(|it| (it.pid, it)));
        let gramine =
            |pid| enclaves.get(&pid).filter(|it| it.runtime.as_deref() == Some("gramine"));

        let mut tracker = Self::default();
        tracker.under_gramine.extend(enclaves.keys().filter(|pid| gramine(**pid).is_some()));
        for history in histories.values() {
            let parent = history.parent.and_then(|pid| histories.get(&pid).zip(gramine(pid)));
            let parent = parent.filter(|(parent, _)| history.is_child_of(parent));
            let (born, executed) = (history.born_nanos.map(Time), history.executed_nanos.map(Time));
            let began = if parent.is_some() { born } else { executed };
            let enclave = enclaves.get(&history.pid).or(parent.map(|(_, enclave)| enclave));
            let is_from_start = began.or(born).is_some_and(|time| shown.contains(&time));
            let Some(enclave) = enclave.filter(|_| is_from_start) else { continue };
            tracker.endings.extend(parent.map(|_| (history.pid, Weight::default())));
            let starting = Starting {
                began,
                executed: executed.unwrap_or_default(),
                is_child: parent.is_some(),
                shows_main: enclave.debug && gramine(enclave.pid).is_some(),
                phases: PhaseWeights::new(),
                latest: Time::default(),
                undecided: Weight::default(),
            };
            tracker.starting.insert(history.pid, starting);
        }
        tracker.phases.forks = filter.pid.is_empty().then_some(tracker.endings.len() as u64);
        tracker
    }

    /// Takes the samples of `cpu`, those of one process in order.
    pub fn add(&mut self, pid: Pid, time: Time, stack: StackId, weight: Weight, stacks: &Stacks) {
        let starting = self.starting.get_mut(&pid);
        if starting.is_none() && !self.under_gramine.contains(&pid) {
            return;
        }
        let facts = self.steps.of(stack, stacks);
        if let Step::Forking(phase) = facts.step {
            *self.phases.in_parents.entry(phase).or_default() += weight;
        }
        if let (Step::Ending, Some(ending)) = (facts.step, self.endings.get_mut(&pid)) {
            *ending += weight;
        }
        let Some(starting) = starting.filter(|it| time >= it.executed) else { return };
        if stacks.leaf(stack).is_some_and(|leaf| leaf.place == Place::Profiler) {
            return;
        }
        starting.began.get_or_insert(Time(time.0.saturating_sub(weight.value)));
        match facts.step {
            Step::Starting(phase) => starting.add(phase, time, weight),
            Step::BeforeMain if starting.shows_main => starting.add(Phase::Loading, time, weight),
            // A child runs its parent's code until its `exec`.
            Step::Forking(_) if starting.phases.is_empty() => {}
            Step::Ending if starting.shows_main && facts.is_in_enclave => {
                self.end(pid, Until::Main)
            }
            Step::Program | Step::Forking(_) if starting.shows_main => self.end(pid, Until::Main),
            _ if facts.is_in_enclave && !starting.shows_main => self.end(pid, Until::Built),
            _ => starting.undecided += weight,
        }
    }

    fn end(&mut self, pid: Pid, until: Until) {
        let Some(Starting { began, is_child, phases, latest, .. }) = self.starting.remove(&pid)
        else {
            return;
        };
        if let Some(began) = began.filter(|_| !phases.is_empty()) {
            let all = if is_child { &mut self.phases.children } else { &mut self.phases.starts };
            all.push(Start { pid, phases, elapsed: latest.since(began), until });
        }
    }

    pub fn finish(mut self) -> Phases {
        while let Some((&pid, _)) = self.starting.first_key_value() {
            self.end(pid, Until::LastSample);
        }
        for child in &mut self.phases.children {
            let ending = self.endings.remove(&child.pid).filter(|weight| weight.samples > 0);
            child.phases.extend(ending.map(|weight| (Phase::Ending, weight)));
        }
        self.phases
    }
}

impl Starting {
    fn add(&mut self, phase: Phase, time: Time, weight: Weight) {
        if self.undecided.samples > 0 {
            let is_early = |phase: &Phase| *phase <= Phase::Manifest;
            let is_launching = self.phases.keys().all(is_early)
                && (self.phases.is_empty() || phase == Phase::Building);
            let earlier = if is_launching { Phase::Launching } else { Phase::Other };
            *self.phases.entry(earlier).or_default() += std::mem::take(&mut self.undecided);
        }
        *self.phases.entry(phase).or_default() += weight;
        self.latest = time;
    }
}
