//! Runs a trace through the pipeline with some options of `record`, and reads the file back.

use std::fs;
use std::path::Path;

use replays::trace::Trace;
use sgxprof_core::event::Event;
use sgxprof_core::label::LabelSpec;
use sgxprof_core::place::CallGraph;
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_live::machine::Machine;
use sgxprof_live::processes::Selection;
use sgxprof_profile::export::folded;
use sgxprof_profile::model::{Profile, ReadOptions, Split};
use sgxprof_profile::pack::{MANIFEST, RECORDING, SYMBOLS};
use tempfile::TempDir;

use crate::pipeline::{Facts, Options, Pipeline};
use crate::playback::Playback;
use crate::stacks::Stacks;

/// How many steps have passed when a profiler attaches to a running program.
const STEPS_BEFORE_ATTACHING: usize = 3;

pub struct Replay {
    trace: &'static str,
    targets: Targets,
    call_graph: CallGraph,
    label: Option<LabelSpec>,
    steps_per_round: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Targets {
    /// `record -- COMMAND`.
    Command,
    /// `record -p`, of a program that is running already.
    Running,
    /// `record -a`, from before the program's start.
    AnyEnclave,
}

/// The file that a replay has written.
pub struct Recorded {
    /// It is laid out as a pack, so that no build-id cache but its own is needed to read it.
    folder: TempDir,
    /// How many ticks the pipeline was given.
    pub ticks: u64,
    facts: Facts,
}

/// The name is one of `src/bin/record-traces/runs.rs`.
pub fn read_trace(name: &str) -> Trace {
    Trace::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("traces/{name}.xz"))).unwrap()
}

impl Replay {
    pub fn of(trace: &'static str) -> Self {
        let call_graph = CallGraph::Unwind(UnwindMethod::Auto);
        Self { trace, targets: Targets::Command, call_graph, label: None, steps_per_round: 1 }
    }

    pub fn targets(self, targets: Targets) -> Self {
        Self { targets, ..self }
    }

    pub fn call_graph(self, call_graph: CallGraph) -> Self {
        Self { call_graph, ..self }
    }

    pub fn label(self, label: &str) -> Self {
        Self { label: Some(label.parse().unwrap()), ..self }
    }

    /// Makes the later stages lag, so that a reader takes several ticks by one view of a process.
    pub fn steps_per_round(self, steps_per_round: usize) -> Self {
        Self { steps_per_round, ..self }
    }

    /// Returns the stacks, once they have proved to be exactly those of `stacks/NAME.folded`.
    #[track_caller]
    pub fn expect(self, name: &str) -> Stacks {
        let (first_round, recorded) = (self.steps_per_round as u64, self.run());
        let unattached = recorded.facts.flaws.get("not_attached").copied().unwrap_or(0);
        assert!(unattached <= first_round, "{unattached} ticks came before the process was known");
        let stacks = recorded.stacks(&ReadOptions::default());
        stacks.expect_file(name);
        assert_eq!(stacks.count(|_| true), recorded.ticks, "each tick is one sample");
        stacks
    }

    pub fn run(self) -> Recorded {
        let trace = read_trace(self.trace);
        let (mut playback, mut steps) = (Playback::new(&trace), trace.steps.iter());
        let selection = match self.targets {
            Targets::Command => Selection::OwnChildren,
            Targets::AnyEnclave => Selection::AnyEnclave,
            Targets::Running => {
                for step in steps.by_ref().take(STEPS_BEFORE_ATTACHING) {
                    playback.show(step);
                }
                Selection::Trees(playback.machine.processes())
            }
        };
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(MANIFEST), "").unwrap();
        let options = Options {
            selection,
            call_graph: self.call_graph,
            label: self.label,
            output: folder.path().join(RECORDING),
            build_id_cache: folder.path().join(SYMBOLS),
        };
        let (mut pipeline, mut ticks) = (Pipeline::new(&playback.machine, options), 0);
        for round in steps.as_slice().chunks(self.steps_per_round) {
            // A reader has real-time priority, so it comes before the merger has heard of a change.
            let (mut changes, mut captures) = (Vec::new(), Vec::new());
            for step in round {
                changes.extend(playback.show(step));
                captures.extend(step.ticks.iter().map(|tick| pipeline.read(trace.bytes(*tick))));
            }
            ticks += captures.len() as u64;
            pipeline.run_round(changes, captures);
        }
        Recorded { facts: pipeline.finish(), folder, ticks }
    }
}

impl Recorded {
    /// What `report --format folded` prints with these options.
    pub fn stacks(&self, options: &ReadOptions) -> Stacks {
        let profile = Profile::read(self.folder.path(), options, Split::default()).unwrap();
        let mut text = Vec::new();
        folded(&profile, Event::Cpu, &mut text).unwrap();
        Stacks::new(String::from_utf8(text).unwrap(), self.facts.clone())
    }
}
