//! Reads a file of `perf record` into a profile.

mod choice;
mod evidence;
mod images;
mod modules;
mod processes;
#[cfg(test)]
mod tests;

use std::io::{Read, Seek};
use std::ops::ControlFlow::Continue;

use anyhow::{Result, ensure};
use itertools::Itertools;
use sgxprof_core::event::{self, Event};
use sgxprof_core::ids::{Pid, Task, nanos};
use sgxprof_core::text::counted;

use self::evidence::Evidence;
pub use self::evidence::MappedFiles;
pub use self::images::PerfImage;
use self::processes::Processes;
use super::events::Notes;
use super::merge::Outline;
use super::read::{FileResult, ProfileReader, note_on_end};
use super::spread::Extent;
use super::{EventProfileBuilder, Unit};
use crate::perf_data::WalkEnd;
use crate::perf_data::stock::{
    PerfEvent, PerfRecord, PerfSample, StockFile, UserStack, WalkResult,
};
use crate::schema::{TOTALS_VERSION, Totals};

const LOST: (&str, &str) =
    ("perf_lost", "lost: perf could not keep up; give it a larger -m, or a lower -F");
const CUT: (&str, &str) = ("cut", "cut: outer frames are missing");

/// The samples of an event that sgxprof does not have.
pub struct NamedEvent {
    pub unit: Unit,
    pub sums: EventProfileBuilder,
}

/// Where the samples of one of the file's events are added up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Cpu,
    /// An index into the reader's named events.
    Named(usize),
    Nowhere,
}

#[derive(Default)]
struct Counts {
    samples: u64,
    lost_records: u64,
    lost_samples: u64,
    throttles: u64,
    cut_ticks: u64,
    foreign_stacks: u64,
    /// The first process that ran a program, and whether it has ended.
    command: Option<(Pid, bool)>,
}

impl ProfileReader<'_> {
    pub(super) fn read_perf(
        &mut self,
        mut file: StockFile<impl Read + Seek>,
        outline: &Outline,
    ) -> Result<FileResult> {
        ensure!(
            self.options.filter.enclave.is_none(),
            "--enclave cannot be used: perf does not see enclaves; use --pid"
        );
        let (destinations, names) = self.destinations(&file.facts.events);
        let (mut processes, mut counts) = (Processes::default(), Counts::default());
        let mut evidence = Evidence::new(outline, &file.facts);
        self.name_generated_code(outline.mapped.generated_names(evidence.is_this_boot));
        self.threads.rename(Task::default(), b"swapper");
        let walked = file.walk(|facts, record| {
            match record {
                PerfRecord::Sample(sample) => {
                    self.add_perf(&sample, &destinations, &mut processes, &mut counts)?;
                }
                PerfRecord::Mapping(mapping) => {
                    let (region, space) =
                        evidence.region(&mapping, facts, &mut self.namer.images)?;
                    processes.map(space, mapping.range, region)?;
                }
                PerfRecord::KernelCode(range, name) => {
                    let region = images::of_kernel_code(&range, name, &mut self.namer.images)?;
                    processes.map(processes::Space::Modules, range, region)?;
                }
                PerfRecord::Name { task, name, is_exec } => {
                    self.threads.rename(task, name);
                    processes.name(task, is_exec);
                    counts.command = counts.command.or(is_exec.then_some((task.pid, false)));
                }
                PerfRecord::Fork { child, parent, is_earlier } => {
                    self.threads.inherit(child, parent);
                    processes.fork(child, parent, is_earlier);
                }
                PerfRecord::Exit(task) => {
                    let has_ended = processes.exit(task);
                    if let Some((_, ended)) = counts.command.as_mut().filter(|it| it.0 == task.pid)
                    {
                        *ended |= has_ended;
                    }
                }
                PerfRecord::LostRecords(count) => {
                    counts.lost_records = counts.lost_records.saturating_add(count)
                }
                PerfRecord::LostSamples(count) => {
                    counts.lost_samples = counts.lost_samples.saturating_add(count)
                }
                PerfRecord::Throttle => counts.throttles += 1,
                PerfRecord::Other => {}
            }
            Ok(Continue(()))
        })?;
        let facts = &file.facts;
        let is_complete = walked.end == WalkEnd::Complete && !facts.is_unfinished;
        let is_whole_run = is_complete
            && facts.events.iter().any(PerfEvent::begins_at_exec)
            && counts.command.is_some_and(|(_, has_ended)| has_ended);
        let of_file = note_on_end(walked.end).or_else(|| match facts.is_unfinished {
            true => Some(
                "perf is still running, or was killed. The report covers what it has written."
                    .into(),
            ),
            false => facts
                .lacks_sections
                .then(|| "The file's end is cut or damaged; copy it again.".into()),
        });
        let mut notes = Vec::from_iter(of_file);
        notes.extend(counts.notes(&facts.events, walked));
        notes.extend(self.notes_of_file(walked.damaged));
        let totals = Totals {
            started_nanos: outline.start.0,
            duration_nanos: nanos(outline.length),
            whole_run: Some(is_whole_run),
            ..counts.totals(&facts.events)
        };
        // The missing end may have told of more.
        let lost = totals.lost.get(LOST.0).filter(|_| !is_complete);
        notes.extend(lost.map(|lost| format!("perf lost at least {}.", counted(*lost, "sample"))));
        Ok(FileResult { totals: is_complete.then_some(totals), notes, is_whole_run, events: names })
    }

    /// The first clock is `cpu`, as it is in a file of ours. It also returns the events' names.
    fn destinations(&mut self, events: &[PerfEvent]) -> (Vec<Destination>, Vec<String>) {
        let (clock, mut names) = (events.iter().position(PerfEvent::is_cpu_time), Vec::new());
        let has_only_dummies = events.iter().all(PerfEvent::is_dummy);
        let destination = |(index, event): (usize, &PerfEvent)| {
            if Some(index) == clock {
                self.sums.entry(Event::Cpu).or_default();
                names.push(event::name(Event::Cpu).into());
                return Destination::Cpu;
            }
            if event.is_dummy() && !has_only_dummies {
                return Destination::Nowhere;
            }
            let is_ours = |name: &String| Event::ALL.iter().any(|ours| event::name(*ours) == name);
            let numbered = (2..).map(|number| format!("{} #{number}", event.name()));
            let mut choices = [event.name()].into_iter().chain(numbered);
            let name =
                choices.find(|name| !names.contains(name) && !is_ours(name)).unwrap_or_default();
            let unit = if event.is_cpu_time() { Unit::Nanoseconds } else { Unit::Count };
            let entry = self.named.entry(name.clone());
            let index = entry.index();
            entry.or_insert_with(|| NamedEvent { unit, sums: EventProfileBuilder::default() });
            names.push(name);
            Destination::Named(index)
        };
        (events.iter().enumerate().map(destination).collect(), names)
    }

    fn add_perf(
        &mut self,
        sample: &PerfSample,
        destinations: &[Destination],
        processes: &mut Processes,
        counts: &mut Counts,
    ) -> Result<()> {
        counts.samples += 1;
        let time = self.since_start(sample.time);
        if !self.span.contains(time) {
            return Ok(());
        }
        let Some(thread) = self.threads.of_sample(sample.task, None, &self.options.filter)? else {
            return Ok(());
        };
        let (stack, is_cut) = processes.stack(sample, &mut self.namer);
        counts.foreign_stacks += u64::from(matches!(sample.user_stack, UserStack::Foreign));
        for &(event, period) in sample.periods {
            if !self.admit(period) {
                self.unreadable += 1;
                continue;
            }
            let cell = self.cell(stack, thread, Extent::ending_at(time, None), period)?;
            let sums = match destinations[event] {
                Destination::Cpu => self.sums.entry(Event::Cpu).or_default(),
                Destination::Named(index) => &mut self.named[index].sums,
                Destination::Nowhere => continue,
            };
            sums.add(cell, thread, Notes::default(), false);
            counts.cut_ticks += u64::from(is_cut && destinations[event] == Destination::Cpu);
        }
        Ok(())
    }
}

impl Counts {
    fn totals(&self, events: &[PerfEvent]) -> Totals {
        // At its end, a newer perf writes the kernel's count of what it has reported as lost before.
        let lost = match events.iter().any(PerfEvent::counts_losses) {
            true => self.lost_records.max(self.lost_samples),
            false => self.lost_records.saturating_add(self.lost_samples),
        };
        let by_cause =
            |key: &str, count| (count > 0).then(|| (key.into(), count)).into_iter().collect();
        let throttled = (self.throttles > 0).then(|| {
            format!(
                "The kernel throttled the sampling {}, and the samples lost in those pauses are not \
                 counted. Lower -F.",
                counted(self.throttles, "time")
            )
        });
        Totals {
            version: TOTALS_VERSION,
            lost: by_cause(LOST.0, lost),
            degraded: by_cause(CUT.0, self.cut_ticks),
            causes: [LOST, CUT].map(|(key, text)| (key.into(), text.into())).into(),
            notices: throttled.into_iter().collect(),
            ..Totals::default()
        }
    }

    fn notes(&self, events: &[PerfEvent], walked: WalkResult) -> Vec<String> {
        let sampled = events.iter().filter(|event| !event.is_dummy()).collect_vec();
        let lacks =
            |has: fn(&PerfEvent) -> bool| self.samples > 0 && !sampled.iter().any(|it| has(it));
        let foreign = format!(
            "The copied stacks of {} were not unwound, since only those of x86-64 can be. Record \
             with `perf record -g`.",
            counted(self.foreign_stacks, "sample")
        );
        let notes = [
            (self.samples == 0 && !walked.has_trace, "It has no sample."),
            (
                walked.has_trace,
                "The file has a trace of the processor, such as Intel PT's, which is left out. \
                 `perf inject --itrace` turns it into samples.",
            ),
            (
                walked.is_partly_sorted,
                "The records were too many to sort at once, so some samples may lack names.",
            ),
            (
                lacks(PerfEvent::has_stacks),
                "The samples have no callers; `perf record -g` adds them.",
            ),
            (lacks(PerfEvent::sees_kernel), "perf has left out the kernel."),
            (lacks(PerfEvent::sees_user), "perf has left out user space."),
            (self.foreign_stacks > 0, &foreign),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }
}
