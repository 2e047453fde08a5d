//! Reads a file of sgxprof or of Gramine's profiler into a profile.

use std::io::{Read, Seek};
use std::ops::ControlFlow::{Break, Continue};

use anyhow::{Result, bail};
use serde_json::Value;
use sgxprof_core::event::{self, Event};

use super::events::Notes;
use super::generated::GeneratedNames;
use super::merge::Outline;
use super::options::WantedEnclave;
use super::read::{FileResult, ProfileReader, note_on_end};
use super::spread::Extent;
use super::whole_run::is_whole_run;
use crate::perf_data::names::is_without_image;
use crate::perf_data::{Producer, Reader, Record, SampleRecord as Sample, WalkEnd};
use crate::schema::Totals;

impl ProfileReader<'_> {
    pub(super) fn read_own(
        &mut self,
        mut reader: Reader<impl Read + Seek>,
        outline: &Outline,
    ) -> Result<FileResult> {
        let mut notes = Vec::new();
        let totals = reader.totals().and_then(|json| {
            let complain =
                |error| notes.push(format!("The recorder's totals cannot be read: {error}."));
            json.and_then(|json| Totals::parse(&json)).map_err(complain).ok()
        });
        match &self.options.filter.enclave {
            Some(WantedEnclave::Base(_)) if totals.is_none() => bail!(
                "it does not list its enclaves; give --enclave the name of an image, or use --pid"
            ),
            Some(WantedEnclave::Image(_)) => {
                reader.walk(|record| {
                    if let Record::Mapping(mapping) = record {
                        self.namer.look_ahead(&mapping, totals.as_ref());
                    }
                    Ok(())
                })?;
            }
            _ => {}
        }
        for event in reader.events() {
            self.sums.entry(event).or_default();
        }
        let end = self.take_all(&mut reader, totals.as_ref())?;
        notes.extend(note_on_end(end).or_else(|| note_on_file(&mut reader).map(String::from)));
        notes.extend(self.notes_of_file(0));
        let is_whole = |totals| is_whole_run(totals, &outline.origin.command_line);
        let is_whole_run = end == WalkEnd::Complete && totals.as_ref().is_some_and(is_whole);
        let events = reader.events().map(|event| event::name(event).into()).collect();
        Ok(FileResult { totals, notes, is_whole_run, events })
    }

    /// From the first generated code on, the file is read twice: once for the names.
    fn take_all(
        &mut self,
        reader: &mut Reader<impl Read + Seek>,
        totals: Option<&Totals>,
    ) -> Result<WalkEnd> {
        let needs_names =
            |record: &Record| matches!(record, Record::Mapping(own) if is_without_image(own));
        let stop = reader.walk_until(needs_names, |record| self.take(record, totals))?;
        let mut names = GeneratedNames::default();
        if let Break(at) = stop {
            reader.walk_from(at, |record| match record {
                Record::Mapping(mapping) => names.look_ahead(&mapping),
                _ => Ok(()),
            })?;
        }
        self.name_generated_code(names);
        match stop {
            Break(at) => reader.walk_from(at, |record| self.take(record, totals)),
            Continue(end) => Ok(end),
        }
    }

    fn take(&mut self, record: Record, totals: Option<&Totals>) -> Result<()> {
        match record {
            Record::Name(task, name) => self.threads.name(task, name),
            Record::Mapping(mapping) => self.namer.map(&mapping, totals)?,
            Record::Sample(sample) => self.add(&sample)?,
            Record::Other => {}
        }
        Ok(())
    }

    fn add(&mut self, sample: &Sample) -> Result<()> {
        let time = self.since_start(sample.time);
        // An event that ends after the span may have begun within it.
        if time < self.span.from {
            return Ok(());
        }
        let notes = match sample.notes {
            [] => Ok(Notes::default()),
            json => serde_json::from_slice(json),
        };
        let Some(mut notes) = notes.ok().filter(|_| self.admit(sample.period)) else {
            self.unreadable += u64::from(self.span.contains(time));
            return Ok(());
        };
        let whole = Extent::ending_at(time, notes.nanos);
        let Some(part) = whole.within(self.span) else { return Ok(()) };
        notes.narrow(part, whole);
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let label = notes.label.take().map(text);
        let Some(thread) = self.threads.of_sample(sample.task, label, &self.options.filter)? else {
            return Ok(());
        };
        let Some(mut stack) = self.namer.stack(sample) else { return Ok(()) };
        for name in notes.markers(sample.event) {
            stack = self.namer.mark(stack, &name);
        }
        let cell = self.cell(stack, thread, part, part.share_of(whole, sample.period))?;
        if let (Event::Cpu, Some(at)) = (sample.event, sample.time) {
            self.phases.add(sample.task.pid, at, stack, cell.weight, &self.namer.frames.stacks);
        }
        let is_idle = self.namer.frames.stacks.is_idle(stack, sample.event);
        self.sums.entry(sample.event).or_default().add(cell, thread, notes, is_idle);
        Ok(())
    }
}

/// What there is to say of a file whose records are whole.
fn note_on_file(reader: &mut Reader<impl Read + Seek>) -> Option<&'static str> {
    if reader.producer == Producer::Gramine {
        Some(
            "Gramine's profiler wrote this file. It sees only the enclave, and its images are \
             matched by path and size, so names are right only if none has been rebuilt.",
        )
    } else if !reader.header.is_finished() {
        Some(
            "The recording is still running, or was killed. The report covers what it has written. \
             After a kill, `sgxprof repair` finishes the file.",
        )
    } else {
        (!reader.has_event_names()).then_some(
            "The file's end is cut or damaged, so samples may be missing. Copy it again, or run \
             `sgxprof repair`.",
        )
    }
}
