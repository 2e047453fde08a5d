//! `report --by`: an event's weight in rows that add up to the whole.
//!
//! Each view but that of files is a pure function from a stack to a row: [`Layers::of`], [`Syscalls::of`] and
//! [`image_of`]. They look at all frames, whatever `--frames` shows.

mod files;
mod images;
mod layers;
mod linked_code;
mod runtime_code;
mod syscall_names;
mod syscall_table;
mod syscalls;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::mem::take;

use itertools::{Itertools, chain};
use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::{grouped, percent};

pub use self::images::image_of;
pub use self::layers::{Layer, Layers};
pub(super) use self::runtime_code::is_library_os;
use self::syscall_table::OcallsBelow;
pub use self::syscalls::{Syscall, Syscalls};
use super::section::{Column, Section};
use crate::model::{Profile, StackId, Unit, Weight, Weighting};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum By {
    Syscall,
    File,
    Image,
    Layer,
}

pub type RowNames<'a> = Box<dyn Fn(StackId) -> &'a str + 'a>;

impl By {
    /// What one row is.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Syscall => "system call",
            Self::File => "file",
            Self::Image => "image",
            Self::Layer => "layer",
        }
    }

    /// Returns a function that gives the name of a stack's row. One stack can work on many files, so
    /// that view has none.
    pub fn row_names<'a>(self, profile: &'a Profile) -> Option<RowNames<'a>> {
        Some(match self {
            Self::File => return None,
            Self::Syscall => {
                let syscalls = Syscalls::new(profile);
                Box::new(move |stack| syscalls.of(stack).name())
            }
            Self::Image => Box::new(|stack| image_of(&profile.stacks, stack).0),
            Self::Layer => {
                let layers = Layers::new(profile);
                Box::new(move |stack| layers.of(stack).name())
            }
        })
    }

    /// Makes each stack of `event` begin with its row, so that a flame graph has a tower for each.
    pub fn put_at_roots(self, profile: &mut Profile, event: Event) {
        let Some(name_of) = self.row_names(profile) else { return };
        let stacks = profile.events[&event].cells.iter().map(|cell| cell.stack).dedup();
        let rows = Vec::from_iter(stacks.map(|stack| (stack, name_of(stack).to_owned())));
        drop(name_of);
        let (mut roots, mut moved) = (HashMap::new(), HashMap::new());
        for (stack, name) in rows {
            let name = if name.starts_with('[') { name } else { format!("[{name}]") };
            let root = roots.entry(name).or_insert_with_key(|name| profile.stacks.new_root(name));
            moved.insert(stack, profile.stacks.copy_onto(*root, stack));
        }
        let Some(sampled) = profile.events.get_mut(&event) else { return };
        sampled.cells.iter_mut().for_each(|cell| cell.stack = moved[&cell.stack]);
        sampled.cells.sort_by_key(|cell| cell.stack);
    }
}

/// One view of one event.
#[derive(Clone, Debug, Serialize)]
pub struct Breakdown {
    pub by: By,
    #[serde(skip)]
    pub event: Event,
    #[serde(rename = "event")]
    event_name: String,
    pub unit: Unit,
    /// The whole, of which the rows have their shares.
    pub total: Weight,
    pub rows: Vec<BreakdownRow>,
    /// How many rows `-n` has left out, and their weight.
    pub omitted_rows: usize,
    pub omitted: Weight,
    /// The keys of the rows' parts, in the order of their columns.
    #[serde(skip)]
    pub parts: Vec<&'static str>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct BreakdownRow {
    /// It may hold any character.
    pub name: String,
    pub total: Weight,
    /// What sort of file it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<&'static str>,
    /// An image has one, since the host and an enclave can have files of one name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    /// What `total` consists of, in the same unit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<&'static str, Weight>,
    /// A system call has this and the next if their events were measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ocalls: Option<OcallsBelow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked_nanos: Option<u64>,
}

impl BreakdownRow {
    pub fn new(name: impl Into<String>, total: Weight) -> Self {
        Self { name: name.into(), total, ..Self::default() }
    }
}

impl Breakdown {
    /// `event` must have been recorded, and the profile must still have its own weights.
    pub fn new(profile: &Profile, event: Event, by: By, weighting: Weighting) -> Self {
        let sampled = &profile.events[&event];
        let mut breakdown = Self {
            by,
            event,
            event_name: profile.event_name(event).into(),
            unit: weighting.unit(sampled),
            total: sampled.cells.iter().map(|cell| weighting.of(cell)).sum(),
            rows: Vec::new(),
            omitted_rows: 0,
            omitted: Weight::default(),
            parts: Vec::new(),
            notes: Vec::new(),
        };
        match by {
            _ if sampled.is_unmeasured => {}
            By::Syscall => syscall_table::fill(&mut breakdown, profile, weighting),
            By::File => files::fill(&mut breakdown, profile, weighting),
            By::Image => images::fill(&mut breakdown, profile, weighting),
            By::Layer => layers::fill(&mut breakdown, profile, weighting),
        }
        let gaps = sampled.not_measured.iter().map(|why| format!("Not measured: {why}."));
        breakdown.notes.extend(gaps);
        breakdown
    }

    /// Keeps the heaviest rows, in their order.
    pub fn limited(mut self, most: usize) -> Self {
        let mut ranked = Vec::from_iter(self.rows.drain(..).enumerate());
        ranked.sort_by_key(|(_, row)| Reverse(row.total.value));
        for (_, row) in ranked.drain(most.min(ranked.len())..) {
            self.omitted_rows += 1;
            self.omitted += row.total;
        }
        ranked.sort_by_key(|(position, _)| *position);
        self.rows = ranked.into_iter().map(|(_, row)| row).collect();
        self
    }

    pub fn section(&self) -> Section {
        let amount = match (self.unit, self.event) {
            (Unit::Nanoseconds, Event::Cpu) => "CPU time",
            (Unit::Nanoseconds, _) => "time",
            (Unit::Count, _) => "count",
            (Unit::Bytes, _) => "memory",
        };
        let figures = Vec::from_iter(chain!(
            ["share", amount],
            self.parts.iter().copied(),
            ["blocked", "OCALLs", "in OCALLs"]
        ));
        let texts = [
            Column::text("kind"),
            Column::text("place"),
            Column::text(self.by.noun()),
            Column::extra("which OCALLs"),
        ];
        let (event, whole) = (&self.event_name, self.unit.text(self.total.value));
        let title = match self.rows.is_empty() {
            true => format!("{event} by {}: no samples", self.by.noun()),
            false => format!("{event} by {}, of {whole}", self.by.noun()),
        };
        let mut section = Section::with_figures(title, &figures, &texts);
        section.rows.extend(self.rows.iter().map(|row| self.cells(row)));
        if self.omitted_rows > 0 {
            section.notes.push(format!(
                "And {} more with {}, which `sgxprof report -n 0` lists.",
                grouped(self.omitted_rows as u64),
                percent(self.omitted.value, self.total.value)
            ));
        }
        section.notes.extend(self.notes.iter().cloned());
        section.without_empty_columns()
    }

    fn cells(&self, row: &BreakdownRow) -> Vec<String> {
        let text = |weight: &Weight| self.unit.text(weight.value);
        let part = |key| row.parts.get(key).map(text).unwrap_or_default();
        let blocked = row.blocked_nanos.filter(|nanos| *nanos > 0);
        let mut blocked = blocked.map(|nanos| Unit::Nanoseconds.text(nanos)).unwrap_or_default();
        let [mut count, mut nanos, names] =
            row.ocalls.as_ref().map(OcallsBelow::cells).unwrap_or_default();
        // The shown event's own column moves to the front.
        let own = match (self.event, self.unit) {
            (Event::Ocall, Unit::Count) => take(&mut count),
            (Event::Ocall, _) => take(&mut nanos),
            (Event::OffCpu, Unit::Nanoseconds) => take(&mut blocked),
            _ => String::new(),
        };
        let amount = if own.is_empty() { text(&row.total) } else { own };
        chain!(
            [percent(row.total.value, self.total.value), amount],
            self.parts.iter().map(part),
            [
                blocked,
                count,
                nanos,
                row.kind.unwrap_or_default().into(),
                row.place.map(|place| place.name().into()).unwrap_or_default(),
                row.name.clone(),
                names,
            ]
        )
        .collect()
    }
}
