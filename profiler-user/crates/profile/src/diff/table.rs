//! A comparison as tables.

use itertools::chain;
use sgxprof_core::event;
use sgxprof_core::event::{Event, Group};
use sgxprof_core::text::{counted, grouped, time};

use super::basis::{Basis, BasisKind};
use super::compare::{Comparison, Coverage, EventChange, FunctionChange, Presence, RowChange};
use super::noise::{Change, FALSE_ALARM_RATE, MIN_CHANGE};
use super::words::ABSENT;
use crate::model::Unit;
use crate::report::section::{Column, Section};

/// Returns the headings for two changes.
fn changes(first: &'static str, second: &'static str) -> [&'static str; 6] {
    [first, "new", "change", second, "new", "change"]
}

pub fn sections(comparison: &Comparison, limit: usize) -> Vec<Section> {
    let gate = comparison.gate.as_ref().map(|gate| gate.section(&comparison.basis, limit));
    let cost = comparison.sgx_cost.as_ref().map(|cost| cost.section(&comparison.basis));
    let mut all =
        Vec::from_iter(chain!(gate, [recordings(comparison)], cost, [totals(comparison)]));
    for (&event, change) in comparison.events.iter().filter(|(_, change)| change.is_in_both()) {
        let tables = EventTables { event, change, basis: &comparison.basis, limit };
        all.extend([tables.rows(), tables.durations(), tables.functions()]);
    }
    all.retain(|section| !section.rows.is_empty() || !section.notes.is_empty());
    all
}

fn recordings(comparison: &Comparison) -> Section {
    let columns = [Column::text(""), Column::figure("length"), Column::text("file")];
    let mut section = Section::new("Recordings", &columns);
    for (side, recording) in [("old", &comparison.old), ("new", &comparison.new)] {
        let nanos = recording.duration_seconds.map(|seconds| (seconds * 1e9) as u64);
        let length = nanos.map_or("unknown".into(), time);
        section.rows.push(vec![side.into(), length, recording.path.clone()]);
        section.notes.extend(recording.notes.iter().map(|note| format!("In {side}: {note}")));
    }
    section.notes.extend(comparison.new.filter.iter().map(|filter| format!("Filter: {filter}")));
    section.notes.push(comparison.basis.reason.clone());
    section
}

fn totals(comparison: &Comparison) -> Section {
    let (basis, has_totals) = (&comparison.basis, comparison.basis.kind != BasisKind::Share);
    let title = if has_totals { format!("Events, {}", basis.words) } else { "Events".into() };
    let mut section =
        Section::with_figures(title, &changes("old count", "old time"), &[Column::text("event")]);
    let mut has_changed = false;
    for (&event, change) in &comparison.events {
        let name = &*change.name;
        let is_anywhere = change.old.samples.or(change.new.samples).is_some();
        if has_totals && is_anywhere {
            section.rows.push(count_and_time(basis, [change.count, change.nanos], name.into()));
        }
        if change.old == change.new {
            section.notes.extend(gap((event, name), "old and in new", &change.old));
        } else {
            section.notes.extend(gap((event, name), "old", &change.old));
            section.notes.extend(gap((event, name), "new", &change.new));
        }
        for (side, presence) in [("old", &change.old), ("new", &change.new)] {
            section.notes.extend(presence.idle.iter().map(|it| format!("In {side}: {}", it.note)));
        }
        has_changed |= change.count.is_significant()
            || change.nanos.is_significant()
            || change.rows.iter().any(RowChange::is_significant)
            || change.functions.iter().any(FunctionChange::is_significant);
    }
    section.notes.push(match has_changed {
        _ if !comparison.events.values().any(EventChange::is_in_both) => {
            "No event was measured in both recordings, so nothing is compared.".into()
        }
        false => "No change is beyond noise.".into(),
        true => "Changes beyond noise come first in each table.".to_owned(),
    });
    section.notes.push(format!(
        "~ marks a change within noise: it is not significant (at the {}% level, over all of an \
         event's figures), or it is under {}%.",
        FALSE_ALARM_RATE * 100.0,
        MIN_CHANGE * 100.0
    ));
    section
}

/// Says why figures are missing, or are less than exact.
fn gap((kind, event): (Event, &str), side: &str, presence: &Presence) -> Option<String> {
    let why = presence.not_measured.join("; ");
    match presence.state {
        Coverage::NotRecorded => Some(format!("{event} was not recorded in {side}.")),
        Coverage::NotMeasured => Some(format!("{event} was not measured in {side}: {why}.")),
        _ if !why.is_empty() => Some(format!("Part of {event} was not measured in {side}: {why}.")),
        Coverage::Sampled if kind != Event::Cpu => {
            let samples = counted(presence.samples?, "sample");
            Some(format!("{event} in {side} is estimated from {samples}."))
        }
        _ => None,
    }
}

/// A measure that neither recording has is left blank.
fn count_and_time(basis: &Basis, changes: [Change; 2], name: String) -> Vec<String> {
    let cells =
        changes.into_iter().zip([Unit::Count, Unit::Nanoseconds]).flat_map(|(change, unit)| {
            if change == Change::default() { Default::default() } else { basis.cells(change, unit) }
        });
    cells.chain([name]).collect()
}

impl RowChange {
    fn is_significant(&self) -> bool {
        self.kind != Group::Profiler && (self.count.is_significant() || self.nanos.is_significant())
    }
}

impl FunctionChange {
    fn is_significant(&self) -> bool {
        self.own.is_significant() || self.total.is_significant()
    }
}

/// Makes the tables of one event.
struct EventTables<'a> {
    event: Event,
    change: &'a EventChange,
    basis: &'a Basis,
    limit: usize,
}

impl EventTables<'_> {
    fn section(&self, what: &str, figures: &[&'static str], rest: &[Column]) -> Section {
        Section::with_figures(format!("{}: {what}", self.change.name), figures, rest)
    }

    fn title(&self, row: &RowChange) -> String {
        let title = event::title(self.event, row.kind, &row.name);
        title.strip_prefix(&format!("{} ", event::name(self.event))).unwrap_or(&title).into()
    }

    fn rows(&self) -> Section {
        let what = format!("by name, {}", self.basis.words);
        let mut section =
            self.section(&what, &changes("old count", "old time"), &[Column::text("name")]);
        let line =
            |row: &RowChange| count_and_time(self.basis, [row.count, row.nanos], self.title(row));
        section.rows = self.change.rows.iter().take(self.limit).map(line).collect();
        section.notes.extend(self.rest(self.change.rows.iter().map(RowChange::is_significant)));
        section
    }

    fn durations(&self) -> Section {
        let figures = ["old p50", "new", "old p99", "new"];
        let mut section = self.section("duration of one call", &figures, &[Column::text("name")]);
        let is_call = |row: &&RowChange| matches!(row.kind, Group::Call | Group::Switchless);
        for row in self.change.rows.iter().take(self.limit).filter(is_call) {
            let times =
                [row.p50_nanos, row.p99_nanos].into_iter().flat_map(|pair| [pair.old, pair.new]);
            let cells = times.map(|nanos| nanos.map_or(ABSENT.into(), time));
            section.rows.push(cells.chain([self.title(row)]).collect());
        }
        section
    }

    /// An event other than `cpu` has a table of rows too, so this lists only functions that changed.
    fn functions(&self) -> Section {
        let what = format!("by function, {}", self.basis.words);
        let texts = [Column::text("function"), Column::extra("place")];
        let mut section = self.section(&what, &changes("old self", "old total"), &texts);
        let is_wanted = |function: &&FunctionChange| {
            self.event == Event::Cpu || function.is_significant() && !function.is_marker
        };
        let wanted = self.change.functions.iter().filter(is_wanted);
        for FunctionChange { name, place, across_places, is_application, own, total, .. } in
            wanted.clone().take(self.limit)
        {
            let [own, total] =
                [own, total].map(|change| self.basis.cells(*change, self.change.unit));
            let place = if *across_places { "host and enclave" } else { place.name() };
            let place = format!("{place}{}", if *is_application { ", application" } else { "" });
            section.rows.push(chain!(own, total, [name.clone(), place]).collect());
        }
        section.notes.extend(self.rest(wanted.map(FunctionChange::is_significant)));
        section
    }

    /// Says what the limit leaves out of a list, given whether each item is beyond noise.
    fn rest(&self, all: impl Iterator<Item = bool>) -> Option<String> {
        let (count, real) = all
            .skip(self.limit)
            .fold((0, 0), |(n, real), is_significant| (n + 1, real + u64::from(is_significant)));
        let real = if real == 0 { "none".into() } else { grouped(real) };
        (count > 0)
            .then(|| format!("{} more, {real} beyond noise; -n 0 shows all.", grouped(count)))
    }
}
