//! Builds the profile of one event from the samples in a file.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use sgxprof_core::event::{Durations, Event, Group, title};
use sgxprof_core::file::MissingFile;

use super::spread::Extent;
use super::{
    Cell, EnclaveSetId, EventProfile, FileId, FileNames, Row, StackId, ThreadId, Unit, Weight,
};
use crate::aggregate::{IdleSums, Sums};
use crate::schema::EventTotals;

/// The recorder keeps no more names apart either.
const MAX_ROWS: usize = 10_001;

/// The JSON object in a sample.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Notes {
    kind: Option<Group>,
    name: String,
    weight: u32,
    pub(super) nanos: Option<u64>,
    own_nanos: Option<u64>,
    region: Option<String>,
    instruction: Option<String>,
    pub label: Option<serde_json::Value>,
    file: Option<String>,
    no_file: Option<MissingFile>,
}

impl Notes {
    /// Keeps only the time of that `part` of the event.
    pub(super) fn narrow(&mut self, part: Extent, whole: Extent) {
        for nanos in [&mut self.nanos, &mut self.own_nanos].into_iter().flatten() {
            *nanos = part.share_of(whole, *nanos);
        }
    }

    /// The names of the sample's own frames, from the outermost on.
    pub fn markers(&self, event: Event) -> impl Iterator<Item = String> {
        let detail = self.kind.and(self.region.clone().or(self.instruction.clone()));
        let own = self.kind.map(|kind| title(event, kind, &self.name));
        detail.into_iter().chain(own).map(|name| format!("[{name}]"))
    }
}

/// The samples of one row of an event's table.
#[derive(Default)]
struct RowSamples {
    durations: Durations,
    samples: u64,
    /// Those of the samples that are not idle helpers'.
    own: Durations,
}

/// Some samples of one event. The fields are those of an [`EventProfile`].
#[derive(Debug, Default)]
pub struct Samples {
    pub total: Weight,
    pub cells: Vec<Cell>,
    pub by_thread: BTreeMap<ThreadId, Weight>,
    pub count_by_thread: BTreeMap<ThreadId, u64>,
}

/// A weight, and the events that it stands for.
type Counted = (Weight, u64);

#[derive(Default)]
struct SampleSums {
    cells: FxHashMap<(StackId, ThreadId, u16, EnclaveSetId, u64, FileId), Counted>,
    by_thread: FxHashMap<ThreadId, Counted>,
}

impl SampleSums {
    fn add(&mut self, cell: Cell, own_thread: ThreadId) {
        let key = (cell.stack, cell.thread, cell.slot, cell.enclaves, cell.earlier, cell.file);
        let sums =
            [self.cells.entry(key).or_default(), self.by_thread.entry(own_thread).or_default()];
        for (weight, count) in sums {
            *weight += cell.weight;
            *count = count.saturating_add(cell.count);
        }
    }

    fn finish(self) -> Samples {
        let cell = |((stack, thread, slot, enclaves, earlier, file), (weight, count))| Cell {
            stack,
            thread,
            enclaves,
            file,
            slot,
            earlier,
            weight,
            count,
        };
        let mut cells = Vec::from_iter(self.cells.into_iter().map(cell));
        cells.sort_unstable_by_key(|it| {
            (it.stack, it.thread, it.slot, it.enclaves, it.earlier, it.file)
        });
        let threads = self.by_thread.iter();
        Samples {
            total: threads.clone().map(|(_, (weight, _))| *weight).sum(),
            cells,
            by_thread: threads.clone().map(|(id, (weight, _))| (*id, *weight)).collect(),
            count_by_thread: threads.map(|(id, (_, count))| (*id, *count)).collect(),
        }
    }
}

/// The cells and threads are exact. The limits of a reader on stacks and threads bound them.
pub struct EventProfileBuilder {
    own: SampleSums,
    idle: SampleSums,
    idle_rows: IdleSums,
    files: FileNames,
    rows: Sums<(Group, String), RowSamples>,
}

impl Default for EventProfileBuilder {
    fn default() -> Self {
        let (own, idle, idle_rows, files) = Default::default();
        let importance = |row: &RowSamples| row.durations.nanos.saturating_add(row.durations.count);
        Self { own, idle, idle_rows, files, rows: Sums::new(MAX_ROWS, importance) }
    }
}

impl EventProfileBuilder {
    pub fn add(&mut self, mut cell: Cell, own_thread: ThreadId, notes: Notes, is_idle: bool) {
        cell.count = if notes.kind.is_some() { notes.weight.into() } else { cell.count };
        if let Some(file) = notes.file.map(|path| Ok(path.into())).or(notes.no_file.map(Err)) {
            cell.file = self.files.add(file);
        }
        if is_idle { &mut self.idle } else { &mut self.own }.add(cell, own_thread);
        let Some(group) = notes.kind else { return };
        let nanos = notes.nanos.unwrap_or(0);
        self.idle_rows.add((group, &notes.name), is_idle, notes.weight, nanos);
        let row = self.rows.entry((group, notes.name), RowSamples::default);
        let inner = nanos.saturating_sub(notes.own_nanos.unwrap_or(nanos));
        row.durations.add_each(notes.weight, nanos, inner);
        row.samples += 1;
        if !is_idle {
            row.own.add_each(notes.weight, nanos, inner);
        }
    }

    /// The rows are those of `totals`, unless only a part of the samples has counted.
    pub fn finish(
        self,
        event: Event,
        totals: Option<&EventTotals>,
        is_filtered: bool,
    ) -> EventProfile {
        let Samples { total, cells, by_thread, count_by_thread } = self.own.finish();

        let estimate = |((group, name), row): (&(Group, String), &RowSamples)| Row {
            samples: Some(row.samples),
            ..Row::new(event, *group, name.clone(), &row.durations)
        };
        let estimates =
            || BTreeMap::from_iter(self.rows.iter()).into_iter().map(estimate).collect();
        let exact = totals.filter(|_| !is_filtered);
        let mut rows = exact.map_or_else(estimates, |totals| totals.rows.clone());
        rows.sort_by_key(Row::rank);

        // No samples mean no events only where the recorder says that all its probes worked.
        let mut not_measured = totals.map(|totals| totals.not_measured.clone()).unwrap_or_default();
        let is_covered = totals.is_some() && not_measured.is_empty();
        let is_empty = total.samples == 0 && self.idle.cells.is_empty();
        let is_in_doubt = event != Event::Cpu && is_empty && exact.is_none() && !is_covered;
        if is_in_doubt && totals.is_none() {
            let subject = if is_filtered { "the filter leaves" } else { "the file has" };
            not_measured.push(format!(
                "{subject} no sample of it, and without the recorder's totals nothing shows \
                 that there was none"
            ));
        }
        let mut profile = EventProfile {
            name: None,
            unit: Unit::of(event),
            total,
            cells,
            by_thread,
            count_by_thread,
            idle: None,
            files: self.files,
            rows,
            is_exact: exact.is_some(),
            is_unmeasured: is_in_doubt || totals.is_some_and(|totals| totals.count.is_none()),
            not_measured,
        };
        // The summary of `record` has no samples at hand, but the recorder has divided the rows.
        let parts = match exact.filter(|_| is_empty) {
            Some(totals) => totals.idle.clone(),
            None => self.idle_rows.parts(&profile.rows),
        };
        let rest = |row: &Row| Some(&self.rows.get(&(row.kind, row.name.clone()))?.own);
        profile.set_idle_aside(self.idle.finish(), parts, rest);
        profile
    }
}
