//! Adds the samples of one event up.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use sgxprof_core::event::{Durations, Event, Group, title};

use super::totals::EventTotals;
use super::{Cell, EventProfile, Row, StackId, ThreadId, Unit, Weight};

/// The recorder keeps no more names apart either.
const MAX_ROWS: usize = 10_001;

/// The JSON object in a sample.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Notes {
    kind: Option<Group>,
    name: String,
    weight: u32,
    nanos: Option<u64>,
    own_nanos: Option<u64>,
    region: Option<String>,
    instruction: Option<String>,
    pub label: Option<serde_json::Value>,
}

impl Notes {
    /// The names of the sample's own frames, from the outermost on.
    pub fn markers(&self, event: Event) -> impl Iterator<Item = String> {
        let names = self.kind.map(|kind| {
            [self.region.clone().or(self.instruction.clone()), Some(title(event, kind, &self.name))]
        });
        names.into_iter().flatten().flatten().map(|name| format!("[{name}]"))
    }
}

#[derive(Default)]
pub struct Sums {
    cells: FxHashMap<(StackId, ThreadId, u16), Weight>,
    by_thread: FxHashMap<ThreadId, Weight>,
    /// Each with its number of samples.
    rows: BTreeMap<(Group, String), (Durations, u64)>,
}

impl Sums {
    pub fn add(
        &mut self,
        Cell { stack, thread, slot, weight }: Cell,
        own_thread: ThreadId,
        notes: Notes,
    ) {
        *self.cells.entry((stack, thread, slot)).or_default() += weight;
        *self.by_thread.entry(own_thread).or_default() += weight;
        let Some(key) = notes.kind.map(|kind| (kind, notes.name)) else { return };
        if self.rows.len() < MAX_ROWS || self.rows.contains_key(&key) {
            let (durations, samples) = self.rows.entry(key).or_default();
            let nanos = notes.nanos.unwrap_or(0);
            let inner = nanos.saturating_sub(notes.own_nanos.unwrap_or(nanos));
            durations.add_each(notes.weight, nanos, inner);
            *samples += 1;
        }
    }

    /// The rows are those of `totals`, unless only a part of the samples has counted.
    pub fn finish(
        self,
        event: Event,
        totals: Option<&EventTotals>,
        is_filtered: bool,
    ) -> EventProfile {
        let cells = self.cells.into_iter().map(|((stack, thread, slot), weight)| Cell {
            stack,
            thread,
            slot,
            weight,
        });
        let mut cells = Vec::from_iter(cells);
        cells.sort_unstable_by_key(|it| (it.stack, it.thread, it.slot));
        let mut total = Weight::default();
        self.by_thread.values().for_each(|it| total += *it);

        let estimate = |((kind, name), (it, samples)): ((Group, String), (Durations, u64))| Row {
            samples: Some(samples),
            ..Row::new(event, kind, name, &it)
        };
        let exact = totals.filter(|_| !is_filtered);
        let mut rows = exact
            .map_or_else(|| self.rows.into_iter().map(estimate).collect(), |it| it.rows.clone());
        rows.sort_by_key(Row::rank);

        // No samples mean no events only where the recorder says that all its probes worked.
        let mut not_measured = totals.map(|it| it.not_measured.clone()).unwrap_or_default();
        let is_covered = totals.is_some() && not_measured.is_empty();
        let is_in_doubt =
            event != Event::Cpu && total.samples == 0 && exact.is_none() && !is_covered;
        if is_in_doubt && totals.is_none() {
            let subject = if is_filtered { "the filter leaves" } else { "the file has" };
            not_measured.push(format!(
                "{subject} no sample of it, and without the recorder's totals nothing shows \
                 that there was none"
            ));
        }
        EventProfile {
            unit: if event == Event::Aex { Unit::Count } else { Unit::Nanoseconds },
            total,
            cells,
            by_thread: self.by_thread.into_iter().collect(),
            rows,
            is_exact: exact.is_some(),
            is_unmeasured: is_in_doubt || totals.is_some_and(|it| it.count.is_none()),
            not_measured,
        }
    }
}
