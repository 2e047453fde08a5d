//! One pass over a recording's records.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{Read, Seek};
use std::ops::ControlFlow::{Break, Continue};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use sgxprof_core::event::Event;
use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::text::counted;

use super::events::{EventProfileBuilder, Notes};
use super::generated::GeneratedNames;
use super::images::Images;
use super::naming::StackNamer;
use super::options::{Filter, WantedEnclave};
use super::phases::PhaseTracker;
use super::source::Files;
use super::spread::Extent;
use super::threads::Threads;
use super::whole_run::is_whole_run;
use super::{Cell, EnclaveSets, Origin, Profile, ReadOptions, Span, Split, Timeline, Weight};
use crate::perf_data::names::is_without_image;
use crate::perf_data::{Machine, Producer, Reader, Record, SampleRecord as Sample, WalkEnd};
use crate::schema::Totals;

/// Each stack takes about 30 bytes while the file is read.
const MAX_STACKS: usize = 200_000_000;

/// The slots of a timeline are one of these times a power of ten.
const SLOTS: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(10), Duration::from_millis(20)];

const MAX_NOTES: usize = 10;

/// This is over two years in nanoseconds. A sample that stands for more is damaged.
const MAX_PERIOD: u64 = 1 << 56;

impl Profile {
    /// Reads a perf.data, a pack or a pack's folder.
    pub fn read(path: &Path, options: &ReadOptions, split: Split) -> Result<Self> {
        sgxprof_os::limits::Limits::raise();
        let read = || {
            let (file, files) = Files::open(path, &options.image)?;
            ProfileReader::over(Reader::new(file)?, files, options, split)
        };
        let mut profile = read().with_context(|| format!("cannot read {}", path.display()))?;
        profile.origin.path = path.into();
        Ok(profile)
    }
}

struct ProfileReader<'a> {
    filter: &'a Filter,
    split: Split,
    span: Span,
    totals: Option<Totals>,
    namer: StackNamer,
    threads: Threads,
    phases: PhaseTracker,
    enclaves: EnclaveSets,
    sums: BTreeMap<Event, EventProfileBuilder>,
    start: Option<Time>,
    end: Time,
    timeline: Option<Timeline>,
    unreadable: u64,
    /// The sum of all periods. As it fits, so does any sum that a report makes of them.
    periods: u64,
}

impl<'a> ProfileReader<'a> {
    fn over(
        mut reader: Reader<impl Read + Seek>,
        files: Files,
        options: &'a ReadOptions,
        split: Split,
    ) -> Result<Profile> {
        let (filter, producer, mut notes) = (&options.filter, reader.producer, Vec::new());
        let totals = reader.totals().and_then(|json| {
            let complain =
                |error| notes.push(format!("The recorder's totals cannot be read: {error}."));
            json.and_then(|json| Totals::parse(&json)).map_err(complain).ok()
        });
        ensure!(
            filter.time.is_none() || reader.has_times(),
            "--time cannot be used: Gramine records no times"
        );
        if let (Some(WantedEnclave::Base(_)), None) = (&filter.enclave, &totals) {
            bail!(
                "it does not list its enclaves; give --enclave the name of an image, or use --pid"
            );
        }
        let mut reading = Self {
            filter,
            split,
            span: filter.time.unwrap_or_default(),
            namer: StackNamer::new(Images::new(files, producer), options),
            threads: Threads::default(),
            phases: PhaseTracker::new(totals.as_ref(), filter),
            enclaves: EnclaveSets::default(),
            sums: reader.events().map(|event| (event, EventProfileBuilder::default())).collect(),
            start: totals.as_ref().map(|totals| Time(totals.started_nanos)),
            end: Time::default(),
            timeline: None,
            unreadable: 0,
            periods: 0,
            totals,
        };
        let needs_start = filter.time.is_some() && reading.totals.is_none();
        if split.by_time || needs_start || matches!(filter.enclave, Some(WantedEnclave::Image(_))) {
            reader.walk(|record| reading.look_ahead(record))?;
            if split.by_time && reader.has_times() {
                reading.timeline = reading.duration().map(|duration| reading.slots(duration));
            }
        }
        let end = reading.take_all(&mut reader, &options.perf_maps)?;
        notes.extend(reading.remarks(end, &mut reader));
        if let Some(totals) = &mut reading.totals {
            reading.namer.images.drop_followed_advice(totals);
        }
        let Machine { hostname, kernel_release, command_line, .. } = reader.machine();
        let text = |word: &OsString| word.to_string_lossy().into_owned();
        let origin = Origin {
            producer,
            has_stacks: reader.has_stacks(),
            hostname: Some(text(&hostname)).filter(|name| !name.is_empty()),
            kernel: Some(text(&kernel_release)).filter(|name| !name.is_empty()),
            command_line: command_line.iter().map(text).collect(),
            ..Origin::default()
        };
        Ok(reading.finish(origin, notes, end))
    }

    fn look_ahead(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Mapping(mapping) => self.namer.look_ahead(&mapping, self.totals.as_ref()),
            Record::Sample(sample) => drop(self.since_start(&sample)),
            Record::Name(..) | Record::Other => {}
        }
        Ok(())
    }

    fn since_start(&mut self, sample: &Sample) -> Duration {
        let Some(time) = sample.time else { return Duration::ZERO };
        self.end = self.end.max(time);
        // Only the samples of one process are in order, so the first need not be the earliest.
        if self.totals.is_none() {
            self.start = self.start.map(|start| start.min(time));
        }
        time.since(*self.start.get_or_insert(time))
    }

    /// The length of the whole recording. It is zero if the file does not tell.
    fn length(&self) -> Duration {
        let stated = self.totals.as_ref().map(|totals| Duration::from_nanos(totals.duration_nanos));
        stated.or(self.start.map(|start| self.end.since(start))).unwrap_or_default()
    }

    /// The length of the part that was asked for.
    fn duration(&self) -> Option<Duration> {
        let part = self.span.len_within(self.length());
        Some(part).filter(|part| !part.is_zero())
    }

    fn slots(&self, duration: Duration) -> Timeline {
        let slots_of = |slot: Duration| nanos(duration).div_ceil(nanos(slot));
        let mut widths = (0..10).flat_map(|power| SLOTS.map(|slot| slot * 10u32.pow(power)));
        let fits = |width: &Duration| slots_of(*width) <= Timeline::MAX_SLOTS.into();
        let slot = widths.find(fits).unwrap_or(duration);
        Timeline { start: self.span.from, slot, slots: slots_of(slot) as u16 }
    }

    /// From the first generated code on, the file is read twice: once for the names.
    fn take_all(
        &mut self,
        reader: &mut Reader<impl Read + Seek>,
        given: &[GivenMap],
    ) -> Result<WalkEnd> {
        let needs_names =
            |record: &Record| matches!(record, Record::Mapping(own) if is_without_image(own));
        let stop = reader.walk_until(needs_names, |record| self.take(record))?;
        let mut names = GeneratedNames::default();
        if let Break(at) = stop {
            reader.walk_from(at, |record| match record {
                Record::Mapping(mapping) => names.look_ahead(&mapping),
                _ => Ok(()),
            })?;
        }
        names.add_given(given)?;
        names.add_late_maps(self.start);
        self.namer.generated = Some(names);
        match stop {
            Break(at) => reader.walk_from(at, |record| self.take(record)),
            Continue(end) => Ok(end),
        }
    }

    fn take(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Name(task, name) => self.threads.name(task, name),
            Record::Mapping(mapping) => self.namer.map(&mapping, self.totals.as_ref())?,
            Record::Sample(sample) => self.add(&sample)?,
            Record::Other => {}
        }
        Ok(())
    }

    fn add(&mut self, sample: &Sample) -> Result<()> {
        let time = self.since_start(sample);
        // An event that ends after the span may have begun within it.
        if time < self.span.from {
            return Ok(());
        }
        let notes = match sample.notes {
            [] => Ok(Notes::default()),
            json => serde_json::from_slice(json),
        };
        let periods = self.periods.checked_add(sample.period);
        let (Ok(mut notes), Some(periods), ..=MAX_PERIOD) = (notes, periods, sample.period) else {
            self.unreadable += u64::from(self.span.contains(time));
            return Ok(());
        };
        self.periods = periods;
        let whole = Extent::ending_at(time, notes.nanos);
        let Some(part) = whole.within(self.span) else { return Ok(()) };
        notes.narrow(part, whole);
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let label = notes.label.take().map(text);
        let Some(thread) = self.threads.of_sample(sample.task, label, self.filter)? else {
            return Ok(());
        };
        let Some(mut stack) = self.namer.stack(sample) else { return Ok(()) };
        for name in notes.markers(sample.event) {
            stack = self.namer.mark(stack, &name);
        }
        let stacks = self.namer.frames.stacks.len();
        ensure!(stacks < MAX_STACKS, "it has over {MAX_STACKS} different stacks; use --time");
        let (slot, earlier) = self.timeline.map_or((0, 0), |timeline| part.on(timeline));
        let weight = Weight::of_sample(part.share_of(whole, sample.period));
        if let (Event::Cpu, Some(at)) = (sample.event, sample.time) {
            self.phases.add(sample.task.pid, at, stack, weight, &self.namer.frames.stacks);
        }
        let mut cell = Cell { stack, slot, earlier, weight, count: 1, ..Cell::default() };
        if self.split.by_thread {
            (cell.thread, cell.enclaves) = (thread, self.enclaves.add(&mut self.namer.passed));
        }
        let is_idle = self.namer.frames.stacks.is_idle(stack, sample.event);
        self.sums.entry(sample.event).or_default().add(cell, thread, notes, is_idle);
        Ok(())
    }

    fn remarks(&self, end: WalkEnd, reader: &mut Reader<impl Read + Seek>) -> Vec<String> {
        let of_file = match end {
            WalkEnd::Cut(at) => Some(format!(
                "The file is cut short at byte {at}; copy it again. The report covers the samples before that."
            )),
            WalkEnd::Damaged(at) => {
                Some(format!("The file is damaged at byte {at}. The report covers the samples before that."))
            }
            WalkEnd::Complete if reader.producer == Producer::Gramine => Some(
                "Gramine's profiler wrote this file. It sees only the enclave, and its images are \
                 matched by path and size, so names are right only if none has been rebuilt."
                    .into(),
            ),
            WalkEnd::Complete if !reader.header.is_finished() => Some(
                "The recording is still running, or was killed. The report covers what it has written. After a \
                 kill, `sgxprof repair` finishes the file."
                    .into(),
            ),
            WalkEnd::Complete if !reader.has_event_names() => Some(
                "The file's end is cut or damaged, so samples may be missing. Copy it again, or run \
                 `sgxprof repair`."
                    .into(),
            ),
            WalkEnd::Complete => None,
        };
        let unreadable = (self.unreadable > 0)
            .then(|| format!("Left out as damaged: {}.", counted(self.unreadable, "sample")));
        let mut of_images = self.namer.images.notes(self.totals.as_ref());
        of_images.extend(self.namer.frames.notes(&self.namer.images));
        if let more @ 1.. = of_images.len().saturating_sub(MAX_NOTES) {
            of_images.truncate(MAX_NOTES);
            of_images.push(format!("The same applies to {}.", counted(more as u64, "more image")));
        }
        let of_maps = self.namer.generated.iter().flat_map(|names| names.notes.clone());
        of_file.into_iter().chain(unreadable).chain(of_maps).chain(of_images).collect()
    }

    fn finish(mut self, origin: Origin, notes: Vec<String>, end: WalkEnd) -> Profile {
        let (duration, filter) = (self.duration(), self.filter.words());
        let is_cut_by_filter = duration.unwrap_or_default() < self.length();
        let totals = self.totals.as_ref();
        let has_all = end == WalkEnd::Complete && !is_cut_by_filter;
        let finish = |(event, sums): (Event, EventProfileBuilder)| {
            let totals = totals.and_then(|totals| totals.events.get(&event));
            (event, sums.finish(event, totals, filter.is_some()))
        };
        self.namer.frames.stacks.seal();
        let (stacks, code) = self.namer.frames.finish(self.namer.images);
        Profile {
            is_whole_run: has_all
                && totals.is_some_and(|totals| is_whole_run(totals, &origin.command_line)),
            events: self.sums.into_iter().map(finish).collect(),
            other_events: Vec::new(),
            origin,
            duration,
            is_cut_by_filter,
            stacks,
            code,
            threads: self.threads.all.into_iter().collect(),
            enclaves: self.enclaves,
            phases: self.phases.finish(),
            timeline: self.timeline,
            totals: self.totals,
            filter,
            notes,
        }
    }
}
