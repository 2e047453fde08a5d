//! All that a report says, as its JSON and as sections. docs/formats.md describes the JSON.

use std::collections::BTreeMap;
use std::ops::Deref;

use anyhow::Result;
use serde::Serialize;
use sgxprof_core::event;
use sgxprof_core::event::Event;
use sgxprof_core::text::counted;
use sgxprof_core::usage::EnclaveUsage;

use super::TableOptions;
use super::attribution::Attribution;
use super::breakdown::{Breakdown, is_library_os};
use super::diagnosis::Diagnosis;
use super::events::EventReport;
use super::findings::Finding;
use super::focus::{Focus, FocusView};
use super::functions::FunctionRow;
use super::losses::Losses;
use super::memory::memory_sections;
use super::places;
use super::section::Section;
use crate::model::{EventProfile, Origin, Profile};
use crate::schema::Cost;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Overview<'a> {
    #[serde(skip)]
    profile: &'a Profile,
    #[serde(skip)]
    shown: Event,
    #[serde(skip)]
    short_rows: usize,
    version: u32,
    recording: &'a Origin,
    duration_seconds: Option<f64>,
    filter: Option<&'a str>,
    cost: Option<ReportedCost>,
    #[serde(flatten)]
    diagnosis: Diagnosis,
    events: BTreeMap<&'a str, EventReport<'a>>,
    memory: &'a [EnclaveUsage],
    focus: Vec<Focus<'a>>,
    /// The view that `--by` asks for.
    pub breakdown: Option<Breakdown>,
    losses: Losses,
    notes: &'a [String],
}

/// The part of the recorder's cost that a report repeats.
#[derive(Serialize)]
struct ReportedCost {
    percent: f64,
    nanos: u64,
    target_nanos: Option<u64>,
}

impl ReportedCost {
    fn of(&Cost { percent, nanos, target_nanos, .. }: &Cost) -> Self {
        Self { percent, nanos, target_nanos }
    }
}

impl Deref for Overview<'_> {
    type Target = Diagnosis;

    fn deref(&self) -> &Diagnosis {
        &self.diagnosis
    }
}

impl<'a> Overview<'a> {
    /// The tables of functions are those of the `shown` event.
    pub fn new(
        profile: &'a Profile,
        shown: Event,
        views: &[(FocusView, &str)],
        options: TableOptions,
    ) -> Result<Self> {
        Self::with_diagnosis(None, profile, shown, views, options)
    }

    /// A profile that has been given other weights needs the `diagnosis` from before that.
    pub fn with_diagnosis(
        diagnosis: Option<Diagnosis>,
        profile: &'a Profile,
        shown: Event,
        views: &[(FocusView, &str)],
        options: TableOptions,
    ) -> Result<Self> {
        let attribution = Attribution::new(&profile.stacks);
        let report = |event: &Event| {
            (
                profile.event_name(*event),
                EventReport::new(*event, &profile.events[event], profile, &attribution, options),
            )
        };
        let others = profile.other_events.iter().map(|other| {
            (
                other.sampled_name(),
                EventReport::new(Event::Cpu, other, profile, &attribution, options),
            )
        });
        let focus = |(view, name): &(FocusView, &str)| {
            Focus::new(*view, name, &profile.events[&shown], &profile.stacks, options.rows)
        };
        let cost = profile.totals.as_ref().and_then(|totals| totals.cost.as_ref());
        Ok(Self {
            profile,
            shown,
            short_rows: options.short_rows,
            version: FORMAT_VERSION,
            recording: &profile.origin,
            duration_seconds: profile.duration.map(|duration| duration.as_secs_f64()),
            filter: profile.filter.as_deref(),
            cost: cost.map(ReportedCost::of),
            diagnosis: diagnosis.unwrap_or_else(|| Diagnosis::with(profile, &attribution)),
            breakdown: None,
            events: profile.events.keys().map(report).chain(others).collect(),
            memory: profile.totals.as_ref().map_or(&[], |totals| &totals.memory),
            focus: views.iter().map(focus).collect::<Result<_>>()?,
            losses: Losses::of(profile),
            notes: &profile.notes,
        })
    }

    /// The whole report for a terminal.
    pub fn all_sections(&self) -> Vec<Section> {
        let shown = &self.profile.events[&self.shown];
        let mut sections = vec![self.heading()];
        if !self.focus.is_empty() || self.breakdown.is_some() {
            sections.extend(self.breakdown.iter().map(Breakdown::section));
            sections.extend(self.focus.iter().map(|focus| focus.section(shown)));
            sections
                .last_mut()
                .into_iter()
                .for_each(|last| last.notes.extend(shown.idle_note(self.shown)));
            return sections;
        }
        sections.extend(self.tables(true));
        if let Some(findings) = Finding::section(&self.diagnosis.findings) {
            sections.insert(2, findings);
        }
        sections
    }

    fn heading(&self) -> Section {
        let Profile { origin, duration, filter, notes, events, .. } = self.profile;
        let events = events.values().chain(&self.profile.other_events);
        let samples = counted(events.map(EventProfile::samples_with_idle).sum(), "sample");
        let duration = duration
            .map_or(String::new(), |duration| format!(" in {:.1} s", duration.as_secs_f64()));
        let filter = filter.as_ref().map_or(String::new(), |words| format!(", only {words}"));
        let title = format!("{}: {samples}{duration}{filter}", origin.path.display());
        let notes = [self.profile.reliability(), notes.clone()].concat();
        Section { notes, ..Section::new(title, &[]) }
    }

    /// The page has a table of functions of its own.
    pub fn tables(&self, with_functions: bool) -> Vec<Section> {
        let short_rows = self.short_rows;
        let mut sections = vec![self.diagnosis.time_section.clone()];
        let shown = &self.events[self.profile.event_name(self.shown)];
        if with_functions && !shown.functions.is_empty() {
            let title = match self.profile.event_name(self.shown) {
                name if name == event::name(Event::Cpu) => "Top functions".into(),
                name => format!("Top functions, by {name}"),
            };
            let mut section = FunctionRow::section(title, &shown.functions, shown.profile);
            let has_library_os = self.profile.stacks.functions().iter().any(is_library_os);
            if has_library_os && matches!(self.shown, Event::Ocall | Event::OffCpu) {
                section
                    .notes
                    .push("`--by syscall` shows the program's calls that lead here.".into());
            }
            sections.push(section);
        }
        sections.extend(shown.threads_or_labels(short_rows));
        sections.extend(places::events_section(self.profile));
        let others = self.profile.events.keys().filter(|other| **other != Event::Cpu);
        sections.extend(others.map(|other| self.events[event::name(*other)].section(short_rows)));
        sections.extend(self.diagnosis.phase_sections.clone());
        sections.extend(memory_sections(self.memory));
        let mut losses = self.losses.section(self.profile);
        losses.notes.extend(self.profile.totals.iter().flat_map(|totals| totals.notices.clone()));
        sections.push(losses);
        sections
    }
}
