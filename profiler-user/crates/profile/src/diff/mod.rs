//! What grew and shrank between two profiles. docs/commands.md describes it.

mod amounts;
mod basis;
mod c_library;
mod compare;
mod gate;
mod graphs;
mod html;
mod markdown;
mod matching;
mod names;
mod noise;
mod setting;
mod sgx_cost;
mod svg;
mod table;
#[cfg(test)]
mod tests;
mod words;

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use sgxprof_core::event;
use sgxprof_core::event::{Event, EventSet};

use self::basis::Basis;
pub use self::basis::Per;
use self::compare::Comparison;
pub use self::gate::{Gate, Limit, Outcome};
#[cfg(test)]
pub use self::names::paired;
use self::setting::Crossing;
use crate::model::Profile;
use crate::report::section::Section;

const TABLE_ROWS: usize = 15;

/// An old and a new profile, and what their figures are divided by.
pub struct Diff<'a> {
    profiles: [&'a Profile; 2],
    basis: Basis,
    asked: EventSet,
    events: EventSet,
    crossing: Option<Crossing>,
    gate: Option<Gate>,
}

impl<'a> Diff<'a> {
    /// It compares the events of `asked`, or all if that is empty.
    pub fn new(profiles: [&'a Profile; 2], asked: EventSet, per: Option<&Per>) -> Result<Self> {
        let events = chosen(profiles, asked)?;
        let (basis, crossing) = (Basis::new(profiles, per)?, Crossing::of(profiles));
        Ok(Self { profiles, basis, asked, events, crossing, gate: None })
    }

    /// Judges whether anything grew by more than `limit`. Every format then tells the outcome.
    pub fn with_gate(self, limit: Option<Limit>) -> Self {
        Self { gate: limit.map(|limit| Gate::new(&self, limit)), ..self }
    }

    pub fn gate(&self) -> Option<&Gate> {
        self.gate.as_ref()
    }

    /// What a picture must say besides its graphs.
    pub fn headlines(&self) -> Vec<String> {
        let across = self.crossing.map(|crossing| {
            let [old, new] = crossing.settings.map(|setting| setting.words());
            format!("Old is {old} and new is {new}. Stacks begin with the code that both have.")
        });
        self.gate.iter().map(Gate::sentence).chain(across).collect()
    }

    /// How many of the sections give the overview. The others go into one event each.
    pub fn leading_sections(&self) -> usize {
        let has_cost = self.crossing.is_some() && self.events.has(Event::Cpu);
        2 + usize::from(self.gate.is_some()) + usize::from(has_cost)
    }

    /// It fits into a comment on GitHub, with fewer `rows` if need be.
    pub fn markdown(&self, rows: Option<usize>) -> String {
        let comparison = Comparison::new(self);
        let sections = |rows| table::sections(&comparison, rows);
        markdown::text(rows.unwrap_or(TABLE_ROWS), self.leading_sections(), sections)
    }

    /// Each list has at most `rows` entries.
    pub fn json(&self, rows: Option<usize>) -> impl Serialize {
        let mut comparison = Comparison::new(self);
        comparison.truncate(rows.unwrap_or(usize::MAX));
        comparison
    }

    pub fn sections(&self, rows: Option<usize>) -> Vec<Section> {
        table::sections(&Comparison::new(self), rows.unwrap_or(TABLE_ROWS))
    }

    fn event_name(&self, event: Event) -> &str {
        let has_it = self.profiles.into_iter().find(|profile| profile.events.contains_key(&event));
        has_it.map_or(event::name(event), |profile| profile.event_name(event))
    }

    /// Returns the first event that was measured in both files.
    pub fn drawable_event(&self) -> Result<Event> {
        let lacking =
            |event| self.profiles.into_iter().find(|profile| profile.measured(event).is_none());
        let in_both = self.events.iter().find(|event| lacking(*event).is_none());
        let event =
            in_both.or(self.events.iter().next()).context("neither recording has an event")?;
        let Some(profile) = lacking(event) else { return Ok(event) };
        let (name, path) = (event::name(event), profile.origin.path.display());
        match profile.events.get(&event) {
            Some(own) => {
                bail!("{name} was not measured in {path}: {}", own.not_measured.join("; "))
            }
            None => bail!("{path} has no {name} to compare with; record it with -e {name}"),
        }
    }

    pub fn write_svg(&self, event: Event, out: &mut dyn Write) -> io::Result<()> {
        svg::write(self, event, out)
    }

    /// The page has the tables, and the flame graphs of each event that was measured in both files.
    pub fn write_html(&self, rows: Option<usize>, out: &mut dyn Write) -> io::Result<()> {
        html::write(self, rows, out)
    }
}

/// Returns the events of `asked` that either file has. If it is empty, all events count as asked.
fn chosen(profiles: [&Profile; 2], asked: EventSet) -> Result<EventSet> {
    let recorded: EventSet =
        profiles.iter().flat_map(|profile| profile.events.keys().copied()).collect();
    if asked == EventSet::default() {
        return Ok(recorded);
    }
    let found: EventSet = asked.iter().filter(|event| recorded.has(*event)).collect();
    ensure!(
        found != EventSet::default(),
        "neither recording has {asked}, only {recorded}; record both with -e {asked}"
    );
    Ok(found)
}

/// Writes every format to nowhere, and panics if one of them fails.
#[cfg(any(test, feature = "testing"))]
pub fn write_every_format(profiles: [&Profile; 2]) {
    let diff = Diff::new(profiles, EventSet::default(), None).unwrap();
    let diff = diff.with_gate("5".parse().ok());
    diff.markdown(None);
    Section::text(&diff.sections(None), sgxprof_os::terminal::Screen::PLAIN);
    serde_json::to_writer(io::sink(), &diff.json(None)).unwrap();
    diff.write_html(None, &mut io::sink()).unwrap();
}
