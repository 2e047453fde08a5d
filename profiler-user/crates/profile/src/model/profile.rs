//! A recording once it has been read, named, filtered and added up.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use sgxprof_core::event::{Event, Row};
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::place::Place;
use sgxprof_core::text::{grouped, memory_size, time};

use super::stacks::{StackId, Stacks};
use super::{EnclaveSetId, EnclaveSets, Idle, RecordedCode, Weight};
use crate::aggregate::{MissingNames, ShownFrames, StackFrame};
use crate::perf_data::Producer;
use crate::schema::{EventTotals, Totals, missing_time};

#[derive(Debug, Default)]
pub struct Profile {
    pub origin: Origin,
    /// The length of the recording, or of the part that was asked for. It is absent if the file does not tell.
    pub duration: Option<Duration>,
    /// Whether the samples are those of a command from its start to its end.
    pub is_whole_run: bool,
    /// Whether `--time` has left a part of the recording out.
    pub is_cut_by_filter: bool,
    pub stacks: Stacks,
    /// It is absent unless it was asked for.
    pub code: Option<RecordedCode>,
    /// The events that were recorded, with or without samples.
    pub events: BTreeMap<Event, EventProfile>,
    /// A file of perf may have any events. One of them takes the place of `cpu`, under its own name
    /// and unit, and these are the rest.
    pub other_events: Vec<EventProfile>,
    pub threads: Vec<Thread>,
    pub enclaves: EnclaveSets,
    /// It is absent unless it was asked for, and the samples have times.
    pub timeline: Option<Timeline>,
    /// What the recorder counted in the whole recording, whatever the filter.
    pub totals: Option<Totals>,
    /// The starts of enclaves, and the forks.
    pub phases: super::Phases,
    /// The filter in words, if there is one.
    pub filter: Option<String>,
    /// Sentences on what is missing, such as an image's file.
    pub notes: Vec<String>,
}

impl Profile {
    /// It is absent if the event was not recorded, or if nothing of it could be measured.
    pub fn measured(&self, event: Event) -> Option<&EventProfile> {
        self.events.get(&event).filter(|recorded| !recorded.is_unmeasured)
    }

    /// What to call an event. For a file of perf, `cpu` may be `cycles` or any other.
    pub fn event_name(&self, event: Event) -> &str {
        let own = self.events.get(&event).and_then(|recorded| recorded.name.as_deref());
        own.unwrap_or(sgxprof_core::event::name(event))
    }

    /// The samples of `cpu`, unless they count something else than nanoseconds.
    pub fn cpu_time(&self) -> Option<&EventProfile> {
        self.measured(Event::Cpu).filter(|cpu| cpu.unit == Unit::Nanoseconds)
    }

    /// The reasons why all or a part of a recorded event is missing.
    pub fn gaps(&self, event: Event) -> &[String] {
        self.events.get(&event).map_or(&[], |recorded| &recorded.not_measured)
    }

    /// The duration, if it is known and not zero.
    pub fn seconds(&self) -> Option<f64> {
        self.duration.map(|duration| duration.as_secs_f64()).filter(|seconds| *seconds > 0.0)
    }

    pub fn totals_of(&self, event: Event) -> Option<&EventTotals> {
        self.totals.as_ref()?.events.get(&event)
    }

    /// Chooses the frames that are shown, and adds the notes on what they lack.
    pub fn show(&mut self, frames: ShownFrames) {
        self.stacks.show(frames);
        let has_application = self.stacks.functions().iter().any(|it| it.is_application);
        if frames == ShownFrames::App && !has_application {
            self.notes.push(
                "No sample has a frame of Python, Java or named generated code, so --frames app \
                 shows only [native]."
                    .into(),
            );
        }
        let Some(cpu) = self.cpu_time() else { return };
        let mut missing = MissingNames::default();
        for cell in &cpu.cells {
            let leaf = self.stacks.shown(cell.stack).find(|frame| frame.has_own_row());
            let Some(leaf) = leaf.filter(|leaf| leaf.is_nameless()) else { continue };
            let callee = self.stacks.blame(cell.stack).and_then(|blame| blame.callee);
            // Generated code whose name `--frames native` has taken lacks nothing.
            let has_name = leaf.is_marker()
                && self.stacks.leaf(cell.stack).is_some_and(|leaf| leaf.is_application);
            if !has_name && callee.is_none_or(|(_, facts)| !facts.is_interpreter) {
                missing.add(leaf.function, cell.weight);
            }
        }
        let notes = missing.notes(cpu.total.value, &self.notes);
        self.notes.extend(notes);
    }

    /// What recording cost, and how much time it lost. These sentences head every report.
    pub fn reliability(&self) -> Vec<String> {
        let totals = self.totals.as_ref();
        let sentence =
            |totals: &Totals| Some(totals.cost.as_ref()?.sentence(totals.duration_nanos));
        let is_ours = self.origin.producer == Producer::Sgxprof;
        let subject = if self.origin.files.len() > 1 { "These files do" } else { "This file does" };
        let unknown = is_ours.then(|| format!("{subject} not say what recording cost."));
        let cost = totals.and_then(sentence).or(unknown);
        cost.into_iter().chain(totals.and_then(|totals| missing_time(totals.lost_nanos?))).collect()
    }
}

/// Where and how the recording was made.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Origin {
    #[serde(serialize_with = "sgxprof_core::text::lossy")]
    pub path: PathBuf,
    pub producer: Producer,
    pub has_stacks: bool,
    pub hostname: Option<String>,
    pub kernel: Option<String>,
    pub command_line: Vec<String>,
    /// The recordings that were merged, in the order of the timeline. It is empty for a single one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<String>,
    /// Those of the host and the kernel that perf was told to leave out.
    #[serde(skip)]
    pub excluded: Vec<Place>,
}

impl Origin {
    /// Whether no samples in a place mean that no time was spent there.
    pub fn sees(&self, place: Place) -> bool {
        match (self.producer, place) {
            (_, Place::GuestKernel | Place::GuestUser) => false,
            (Producer::Sgxprof, _) => true,
            (Producer::Gramine, _) => place == Place::Enclave,
            (Producer::Perf, Place::Host | Place::Kernel) => !self.excluded.contains(&place),
            (Producer::Perf, _) => false,
        }
    }
}

/// The samples of one thread that have one label.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Thread {
    pub pid: Pid,
    pub tid: Tid,
    pub name: String,
    pub label: Option<String>,
    /// It is absent unless recordings of several machines were merged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

/// An index into [`Profile::threads`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadId(pub u32);

/// Slot N begins at `start` + N × `slot` after the recording's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeline {
    pub start: Duration,
    pub slot: Duration,
    /// There are at most [`Self::MAX_SLOTS`].
    pub slots: u16,
}

impl Timeline {
    pub const MAX_SLOTS: u16 = 400;
}

/// What an event's values are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    #[default]
    Nanoseconds,
    Count,
    Bytes,
}

impl Unit {
    pub fn of(event: Event) -> Self {
        match event {
            Event::Aex => Self::Count,
            Event::Memory => Self::Bytes,
            _ => Self::Nanoseconds,
        }
    }

    pub fn text(self, value: u64) -> String {
        match self {
            Self::Nanoseconds => time(value),
            Self::Count => grouped(value),
            Self::Bytes => memory_size(value),
        }
    }
}

/// The samples with one stack. Several cells have the same stack if they differ in what
/// [`super::Split`] asked for; `thread`, `enclaves`, `slot` and `earlier` mean nothing otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cell {
    pub stack: StackId,
    pub thread: ThreadId,
    /// Those that the stack passes through. They are told apart together with the threads.
    pub enclaves: EnclaveSetId,
    /// The file that a library OS was working on.
    pub file: super::FileId,
    /// The slot in which the samples end.
    pub slot: u16,
    /// For how many nanoseconds each of the events was under way before that slot.
    pub earlier: u64,
    pub weight: Weight,
    /// The events that the samples stand for. For `cpu` it is their own number.
    pub count: u64,
}

#[derive(Debug, Default)]
pub struct EventProfile {
    /// perf's name for an event that sgxprof does not have, such as `cycles`.
    pub name: Option<String>,
    pub unit: Unit,
    /// The sum of all cells.
    pub total: Weight,
    /// They are sorted by stack, thread and slot.
    pub cells: Vec<Cell>,
    pub by_thread: BTreeMap<ThreadId, Weight>,
    pub count_by_thread: BTreeMap<ThreadId, u64>,
    /// The waits of a runtime's idle helper threads. No other field includes them.
    pub idle: Option<Box<Idle>>,
    /// The files that the cells name.
    pub files: super::FileNames,
    /// Calls by name, exits by cause, and so on, by their time. `cpu` has none.
    pub rows: Vec<Row>,
    /// Whether the rows are the recorder's counts. If not, they are estimates from the samples.
    pub is_exact: bool,
    /// Whether nothing at all was measured, so that no figure of this event means anything.
    pub is_unmeasured: bool,
    /// The reasons for all or a part that is missing.
    pub not_measured: Vec<String>,
}
