//! Adds up the samples of one file after another.

use std::collections::BTreeMap;
use std::hash::RandomState;
use std::time::Duration;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use sgxprof_core::event::{self, Event};
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::text::counted;

use super::events::EventProfileBuilder;
use super::generated::GeneratedNames;
use super::images::Images;
use super::merge::Outline;
use super::naming::StackNamer;
use super::options::Filter;
use super::perf::NamedEvent;
use super::phases::{PhaseTracker, Phases};
use super::recording::PackedSymbols;
use super::source::Files;
use super::spread::Extent;
use super::threads::Threads;
use super::{
    Cell, EnclaveSets, EventProfile, Origin, Profile, ReadOptions, Span, Split, StackId, ThreadId,
    Timeline, Weight,
};
use crate::perf_data::{Producer, WalkEnd};
use crate::schema::Totals;

/// Each stack takes about 30 bytes while the file is read.
const MAX_STACKS: usize = 200_000_000;

/// The slots of a timeline are one of these times a power of ten.
const SLOTS: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(10), Duration::from_millis(20)];

const MAX_NOTES: usize = 10;

/// This is over two years in nanoseconds. A sample that stands for more is damaged.
const MAX_PERIOD: u64 = 1 << 56;

/// What a file has besides its samples, or what all files have together.
pub struct FileResult {
    pub totals: Option<Totals>,
    pub notes: Vec<String>,
    pub is_whole_run: bool,
    /// The names of the events that it has recorded.
    pub events: Vec<String>,
}

pub struct ProfileReader<'a> {
    pub options: &'a ReadOptions,
    split: Split,
    pub span: Span,
    /// That of all files. It is zero if one does not tell.
    length: Duration,
    timeline: Option<Timeline>,
    pub namer: StackNamer,
    pub threads: Threads,
    enclaves: EnclaveSets,
    /// It follows the current run, which may be a series of files.
    pub phases: PhaseTracker,
    earlier_phases: Option<Phases>,
    runs: usize,
    pub sums: BTreeMap<Event, EventProfileBuilder>,
    /// The events that only perf has.
    pub named: IndexMap<String, NamedEvent, RandomState>,
    /// The sum of all periods. As it fits, so does any sum that a report makes of them.
    periods: u64,
    /// The current file's start by its own clock, and the length of the files before it.
    start: (Time, Duration),
    /// The damaged samples of the current file.
    pub unreadable: u64,
    /// Why no file so far could use `--perf-map`. It is absent before the first file.
    given_maps: Option<Result<()>>,
}

impl<'a> ProfileReader<'a> {
    /// `length` is that of all files, if they have times.
    pub fn new(options: &'a ReadOptions, split: Split, length: Option<Duration>) -> Result<Self> {
        let span = options.filter.time.unwrap_or_default();
        let duration = length.map(|length| span.len_within(length));
        let duration = duration.filter(|duration| split.by_time && !duration.is_zero());
        Ok(Self {
            options,
            split,
            span,
            length: length.unwrap_or_default(),
            timeline: duration.map(|duration| timeline(span.from, duration)),
            namer: StackNamer::new(Images::new(Files::of_user(&options.image)?), options),
            threads: Threads::default(),
            enclaves: EnclaveSets::default(),
            phases: PhaseTracker::default(),
            earlier_phases: None,
            runs: 0,
            sums: BTreeMap::new(),
            named: IndexMap::default(),
            periods: 0,
            start: Default::default(),
            unreadable: 0,
            given_maps: None,
        })
    }

    /// `processes` has those of all files of the run, which comes `offset` after the first file's start.
    pub fn begin_run(&mut self, processes: Option<&Totals>, offset: Duration) {
        self.end_run();
        let within_run = |Span { from, to }| Span {
            from: from.saturating_sub(offset),
            to: to.map(|to| to.saturating_sub(offset)),
        };
        let filter = &self.options.filter;
        let filter = Filter { time: filter.time.map(within_run), ..filter.clone() };
        (self.phases, self.runs) = (PhaseTracker::new(processes, &filter), self.runs + 1);
    }

    fn end_run(&mut self) {
        let phases = std::mem::take(&mut self.phases).finish();
        match &mut self.earlier_phases {
            Some(earlier) => earlier.extend(phases),
            None => self.earlier_phases = (self.runs > 0).then_some(phases),
        }
    }

    pub fn begin_file(
        &mut self,
        file: &Outline,
        offset: Duration,
        host: Option<String>,
        symbols: Option<PackedSymbols>,
    ) -> Result<()> {
        ensure!(
            self.options.filter.time.is_none() || file.has_times,
            "--time cannot be used: {}",
            match file.origin.producer {
                Producer::Gramine => "Gramine records no times",
                _ => "its samples have no times",
            }
        );
        (self.start, self.unreadable) = ((file.start, offset), 0);
        self.threads.begin_file(host);
        self.namer.images.begin_file(file.origin.producer, symbols, file.pack.clone());
        self.namer.begin_file();
        Ok(())
    }

    /// Adds the maps of `--perf-map`, and those that processes have left. One of the files must have a
    /// use for the former.
    pub fn name_generated_code(&mut self, mut names: GeneratedNames) {
        let given = names.add_given(&self.options.perf_maps);
        if !matches!(self.given_maps, Some(Ok(()))) {
            self.given_maps = Some(given);
        }
        names.add_late_maps(Some(self.start.0));
        self.namer.generated = Some(names);
    }

    pub fn check_given_maps(&mut self) -> Result<()> {
        self.given_maps.take().unwrap_or(Ok(()))
    }

    /// The time since the first file's start. A sample that waited may be older than its own file.
    pub fn since_start(&self, time: Option<Time>) -> Duration {
        let (start, offset) = self.start;
        time.map_or(offset, |time| time.plus(offset).since(start))
    }

    /// Returns whether a sample can have this period.
    pub fn admit(&mut self, period: u64) -> bool {
        let periods = self.periods.checked_add(period).filter(|_| period <= MAX_PERIOD);
        self.periods = periods.unwrap_or(self.periods);
        periods.is_some()
    }

    pub fn cell(
        &mut self,
        stack: StackId,
        thread: ThreadId,
        time: Extent,
        period: u64,
    ) -> Result<Cell> {
        let stacks = self.namer.frames.stacks.len();
        ensure!(stacks < MAX_STACKS, "it has over {MAX_STACKS} different stacks; use --time");
        let (slot, earlier) = self.timeline.map_or((0, 0), |timeline| time.on(timeline));
        let weight = Weight::of_sample(period);
        let mut cell = Cell { stack, slot, earlier, weight, count: 1, ..Cell::default() };
        if self.split.by_thread {
            (cell.thread, cell.enclaves) = (thread, self.enclaves.add(&mut self.namer.passed));
        }
        Ok(cell)
    }

    /// `damaged` adds to the samples that were left out.
    pub fn notes_of_file(&self, damaged: u64) -> impl Iterator<Item = String> {
        let unreadable = Some(self.unreadable + damaged).filter(|count| *count > 0);
        let unreadable =
            unreadable.map(|count| format!("Left out as damaged: {}.", counted(count, "sample")));
        unreadable
            .into_iter()
            .chain(self.namer.generated.iter().flat_map(|names| names.notes.clone()))
    }

    fn notes_of_images(&self, totals: Option<&Totals>) -> Vec<String> {
        let mut notes = self.namer.images.notes(totals);
        notes.extend(self.namer.frames.notes(&self.namer.images));
        if let more @ 1.. = notes.len().saturating_sub(MAX_NOTES) {
            notes.truncate(MAX_NOTES);
            notes.push(format!("The same applies to {}.", counted(more as u64, "more image")));
        }
        notes
    }

    /// `gaps` says why a part of an event is missing, by the event's name.
    pub fn finish(
        mut self,
        origin: Origin,
        all: FileResult,
        gaps: &BTreeMap<String, String>,
    ) -> Profile {
        let FileResult { mut totals, mut notes, is_whole_run, .. } = all;
        notes.extend(self.notes_of_images(totals.as_ref()));
        if let Some(totals) = &mut totals {
            self.namer.images.drop_followed_advice(totals);
        }
        self.end_run();
        let (duration, filter) = (self.span.len_within(self.length), self.options.filter.words());
        let is_cut_by_filter = duration < self.length;
        let finish = |event, name: &str, sums: EventProfileBuilder| {
            let totals = totals.as_ref().and_then(|totals| totals.events.get(&event));
            let mut profile = sums.finish(event, totals, filter.is_some());
            profile.not_measured.extend(gaps.get(name).cloned());
            profile
        };
        let own = |(event, sums)| (event, finish(event, event::name(event), sums));
        let named = |(name, NamedEvent { unit, sums }): (String, _)| {
            let profile = finish(Event::Cpu, &name, sums);
            EventProfile { name: Some(name), unit, ..profile }
        };
        let (stacks, code) = self.namer.frames.finish(self.namer.images);
        let mut profile = Profile {
            is_whole_run: is_whole_run && !is_cut_by_filter,
            events: self.sums.into_iter().map(own).collect(),
            other_events: self.named.into_iter().map(named).collect(),
            origin,
            duration: Some(duration).filter(|duration| !duration.is_zero()),
            is_cut_by_filter,
            stacks,
            code,
            threads: self.threads.all.into_iter().collect(),
            enclaves: self.enclaves,
            phases: self.earlier_phases.unwrap_or_default(),
            timeline: self.timeline,
            totals,
            filter,
            notes,
        };
        profile.choose_first_event();
        profile
    }
}

fn timeline(start: Duration, duration: Duration) -> Timeline {
    let slots_of = |slot: Duration| nanos(duration).div_ceil(nanos(slot));
    let mut widths = (0..10).flat_map(|power| SLOTS.map(|slot| slot * 10u32.pow(power)));
    let fits = |width: &Duration| slots_of(*width) <= Timeline::MAX_SLOTS.into();
    let slot = widths.find(fits).unwrap_or(duration);
    Timeline { start, slot, slots: slots_of(slot) as u16 }
}

pub fn note_on_end(end: WalkEnd) -> Option<String> {
    let problem = match end {
        WalkEnd::Cut(at) => format!("cut short at byte {at}; copy it again"),
        WalkEnd::Damaged(at) => format!("damaged at byte {at}"),
        WalkEnd::Complete => return None,
    };
    Some(format!("The file is {problem}. The report covers the samples before that."))
}
