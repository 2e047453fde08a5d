//! The tables that a file of perf has in place of "Where the time went". Its events need not be time,
//! and it says nothing of enclaves.

use std::collections::BTreeMap;

use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::{grouped, percent};

use super::section::{Column, Section};
use super::time::bar;
use crate::model::{EventProfile, Profile, Stacks, Unit, Weight};

/// The samples that ended in one place.
#[derive(Debug, Serialize)]
pub struct PlaceShare {
    place: Place,
    total: Weight,
}

pub fn by_place(sampled: &EventProfile, stacks: &Stacks) -> Vec<PlaceShare> {
    let mut sums = BTreeMap::<_, Weight>::new();
    for cell in &sampled.cells {
        let place = stacks.leaf(cell.stack).map_or(Place::Host, |leaf| leaf.place);
        *sums.entry(place).or_default() += cell.weight;
    }
    sums.into_iter().map(|(place, total)| PlaceShare { place, total }).collect()
}

pub fn section(profile: &Profile, sampled: &EventProfile) -> Section {
    let (title, amount) = match (&sampled.name, sampled.unit) {
        (None, _) => ("Where the time went".into(), "time"),
        (Some(name), Unit::Nanoseconds) => (format!("{name}, by place"), "time"),
        (Some(name), _) => (format!("{name}, by place"), "count"),
    };
    let [amount, share, samples] = [amount, "share", "samples"].map(Column::figure);
    let mut section =
        Section::new(title, &[Column::text("place"), amount, share, samples, Column::extra("")]);
    let whole = sampled.total.value;
    for PlaceShare { place, total } in by_place(sampled, &profile.stacks) {
        let figures = [sampled.unit.text(total.value), percent(total.value, whole)];
        let rest = [grouped(total.samples), bar(total.value, whole)];
        section.rows.push([place.name().into()].into_iter().chain(figures).chain(rest).collect());
    }
    section.notes.push(
        "Enclaves are not measured: perf cannot see into one, and counts its samples as the host's."
            .into(),
    );
    section
}

/// The list of events, if several could take the place of `cpu`.
pub fn events_section(profile: &Profile) -> Option<Section> {
    let mut section =
        Section::with_figures("Events", &["samples", "total"], &[Column::text("name")]);
    section.rows.extend(profile.sampled_events().map(|event| {
        let Weight { samples, value } = event.total;
        vec![grouped(samples), event.unit.text(value), event.sampled_name().into()]
    }));
    let shown = profile.event_name(Event::Cpu);
    section.notes.push(format!("This report shows {shown}. Choose another event with -e."));
    (!profile.other_events.is_empty()).then_some(section)
}
