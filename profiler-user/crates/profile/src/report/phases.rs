//! The sections on start-up and on forks.

use std::collections::BTreeSet;

use serde::Serialize;
use sgxprof_core::ids::nanos;
use sgxprof_core::text::{counted, grouped, percent, time};

use super::section::{Column, Section};
use crate::model::{Phase, PhaseWeights, Phases, Profile, Start, Until, Weight};

const ELAPSED: &str = "Elapsed time includes waits, and the pauses for sampling.";

#[derive(Debug, Serialize)]
struct PhaseRow {
    phase: Phase,
    cpu_nanos: u64,
    samples: u64,
}

/// The figures are sums over all processes.
#[derive(Debug, Serialize)]
pub struct Startup {
    processes: u64,
    until: Until,
    cpu_nanos: u64,
    elapsed_nanos: u64,
    phases: Vec<PhaseRow>,
}

#[derive(Debug, Serialize)]
pub struct Forks {
    pub count: Option<u64>,
    /// How far the children could be followed.
    pub until: Option<Until>,
    pub cpu_nanos: u64,
    pub cpu_nanos_per_fork: Option<u64>,
    /// From the child's birth until it is ready, on average.
    pub elapsed_nanos_per_fork: Option<u64>,
    parent: Vec<PhaseRow>,
    child: Vec<PhaseRow>,
}

fn words(phase: Phase) -> &'static str {
    match phase {
        Phase::Collecting => "collecting its state",
        Phase::Launching => "starting the host's program",
        Phase::Manifest => "reading the manifest",
        Phase::Building => "building the enclave",
        Phase::Connecting => "connecting parent and child",
        Phase::Sending => "sending its memory",
        Phase::Receiving => "receiving the parent's memory",
        Phase::Runtime => "setting the runtime up",
        Phase::Hashing => "hashing trusted files",
        Phase::Loading => "loading and linking code",
        Phase::Other => "other",
        Phase::Ending => "ending",
    }
}

/// The `expected` phases get a row even without a sample.
fn rows(weights: &PhaseWeights, expected: &[Phase]) -> Vec<PhaseRow> {
    let row = |phase: &Phase| {
        let Weight { samples, value } = weights.get(phase).copied().unwrap_or_default();
        PhaseRow { phase: *phase, cpu_nanos: value, samples }
    };
    BTreeSet::from_iter(weights.keys().chain(expected)).into_iter().map(row).collect()
}

fn elapsed(starts: &[Start]) -> u64 {
    starts.iter().map(|start| nanos(start.elapsed)).fold(0, u64::saturating_add)
}

impl PhaseRow {
    /// There is a time for each only if there are several.
    fn cells(&self, whole: u64, count: Option<u64>) -> [String; 5] {
        let amount = |nanos| if self.samples == 0 { "-".into() } else { time(nanos) };
        let each = count.filter(|count| *count > 1).map(|count| amount(self.cpu_nanos / count));
        [
            words(self.phase).into(),
            amount(self.cpu_nanos),
            each.unwrap_or_default(),
            if self.samples == 0 { "-".into() } else { percent(self.cpu_nanos, whole) },
            grouped(self.samples),
        ]
    }
}

fn columns(each: &'static str) -> [Column; 5] {
    let [cpu, each, share, samples] = ["CPU time", each, "share", "samples"].map(Column::figure);
    [Column::text("phase"), cpu, each, share, samples]
}

fn share_of_all(nanos: u64, profile: &Profile) -> String {
    percent(nanos, profile.cpu_time().map_or(0, |cpu| cpu.total.value))
}

impl Startup {
    pub fn of(profile: &Profile) -> Option<Self> {
        let starts = &profile.phases.starts;
        let until = starts.iter().map(|start| start.until).min()?;
        let sums = Phases::sum(starts);
        let expected = [Phase::Manifest, Phase::Hashing, Phase::Loading];
        Some(Self {
            processes: starts.len() as u64,
            until,
            cpu_nanos: sums.values().copied().sum::<Weight>().value,
            elapsed_nanos: elapsed(starts),
            phases: rows(&sums, if until == Until::Main { &expected } else { &[] }),
        })
    }

    pub fn section(&self, profile: &Profile) -> Section {
        let (until, caveat) = match self.until {
            Until::Main => (", until main", None),
            Until::Built => (
                ", until the enclave is built",
                Some(
                    "What follows in the enclave is left out: only a debug enclave of Gramine \
                     shows where its start-up ends.",
                ),
            ),
            Until::LastSample => (
                "",
                Some("No sample shows the program itself, so the start-up may not be complete."),
            ),
        };
        let (subject, on_average) = match self.processes {
            1 => (String::new(), ""),
            count => (format!(" of {}", counted(count, "process")), " on average"),
        };
        let title = format!(
            "Start-up{subject}{until}: {} elapsed{on_average}",
            time(self.elapsed_nanos / self.processes)
        );
        let mut section = Section::new(title, &columns("each"));
        let cells = |row: &PhaseRow| row.cells(self.cpu_nanos, Some(self.processes)).into();
        section.rows.extend(self.phases.iter().map(cells));
        section.notes.push(format!(
            "That is {} of CPU time, {} of the recording's. {ELAPSED}",
            time(self.cpu_nanos),
            share_of_all(self.cpu_nanos, profile)
        ));
        section.notes.extend(caveat.map(String::from));
        section
    }
}

impl Forks {
    pub fn of(profile: &Profile) -> Option<Self> {
        let Phases { children, in_parents, forks, .. } = &profile.phases;
        let total = Some(profile.phases.of_forks()).filter(|total| total.samples > 0)?;
        let count = forks.filter(|count| *count > 0);
        // Most children that are never seen in the program's code have ended or called `exec` at once.
        let until = children.iter().map(|child| child.until).max();
        let expected =
            |phases: &'static [Phase]| if until == Some(Until::Main) { phases } else { &[] };
        Some(Self {
            count,
            until,
            cpu_nanos: total.value,
            cpu_nanos_per_fork: count.map(|count| total.value / count),
            elapsed_nanos_per_fork: elapsed(children).checked_div(children.len() as u64),
            parent: rows(in_parents, expected(&[Phase::Collecting, Phase::Sending])),
            child: rows(&Phases::sum(children), expected(&[Phase::Receiving])),
        })
    }

    pub fn section(&self, profile: &Profile) -> Section {
        let title = match self.count.zip(self.cpu_nanos_per_fork) {
            Some((1, each)) => format!("1 fork: {} of CPU time", time(each)),
            Some((count, each)) => {
                format!("{}: {} of CPU time each", counted(count, "fork"), time(each))
            }
            None => "Forks, of which the number is not known".into(),
        };
        let mut section =
            Section::new(title, &[&[Column::text("in")][..], &columns("per fork")].concat());
        for (side, rows) in [("parent", &self.parent), ("child", &self.child)] {
            section.rows.extend(rows.iter().map(|row| {
                [side.into()].into_iter().chain(row.cells(self.cpu_nanos, self.count)).collect()
            }));
        }
        section.notes.push(format!(
            "That is {} of CPU time, {} of the recording's.",
            time(self.cpu_nanos),
            share_of_all(self.cpu_nanos, profile)
        ));
        let state =
            if self.until == Some(Until::Built) { "'s enclave was built" } else { " was ready" };
        section.notes.extend(self.elapsed_nanos_per_fork.map(|nanos| {
            format!("A child{state} after {} of elapsed time, on average. {ELAPSED}", time(nanos))
        }));
        if self.until == Some(Until::Built) {
            section.notes.push(
                "A production enclave hides the rest, which is the exchange of keys, the copy of \
                 the parent's memory and the hashing."
                    .into(),
            );
        }
        section
    }
}
