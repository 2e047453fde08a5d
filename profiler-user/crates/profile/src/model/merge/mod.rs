//! Reads one recording or many into a profile.
//!
//! Many lie end to end in time, so that each second of the result is a second of one of them. A series
//! then has its true times. A *run* is a single file, or files of a series without a gap. They are read one by one, and share their images and stacks, so memory
//! does not grow with their number.

mod outline;
mod plan;
#[cfg(test)]
mod tests;
mod totals;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use sgxprof_core::text::counted;

pub(super) use self::outline::Outline;
use self::plan::Plan;
use self::totals::{TotalsSum, add_histories};
use super::inputs::{Inputs, listed};
use super::read::{FileResult, ProfileReader};
use super::recording::{Recording, Records};
use super::unpack::Wanted;
use super::{Origin, Profile, ReadOptions, Split};
use crate::perf_data::Producer;
use crate::schema::Totals;

/// The most different notes on single files.
const MAX_NOTES: usize = 10;

impl Profile {
    /// Reads a perf.data, a pack, or a folder of them.
    pub fn read(path: &Path, options: &ReadOptions, split: Split) -> Result<Self> {
        Self::read_all(&Inputs::find(&[path.into()])?, options, split)
    }

    pub fn read_all(inputs: &Inputs, options: &ReadOptions, split: Split) -> Result<Self> {
        sgxprof_os::limits::Limits::raise();
        let mut plan = Plan::new(inputs)?;
        let length = plan.length();
        let mut reader = ProfileReader::new(options, split, length)?;
        let (mut merged, mut offset) = (Merged::default(), Duration::ZERO);
        let has_hosts = !plan.files.iter().map(|file| &file.origin.hostname).all_equal();
        for run in plan.files.chunk_by(Outline::is_continued_by) {
            reader.begin_run(processes_of(run).as_ref(), offset);
            for (index, file) in run.iter().enumerate() {
                let host =
                    has_hosts.then(|| file.origin.hostname.clone().unwrap_or("unknown".into()));
                let read = || {
                    let open = || Recording::open(&file.path, Wanted::All);
                    let Recording { records, symbols, .. } =
                        plan.only.take().map_or_else(open, Ok)?;
                    reader.begin_file(file, offset, host, symbols)?;
                    match records {
                        Records::Own(own) => reader.read_own(*own, file),
                        Records::Perf(perf) => reader.read_perf(*perf, file),
                    }
                };
                let result =
                    read().with_context(|| format!("cannot read {}", file.name.display()))?;
                merged.add(file, result, index > 0);
                offset = offset.saturating_add(file.length);
            }
        }
        reader.check_given_maps()?;
        let is_single = inputs.found.len() == 1 && inputs.found[0].is_named;
        let path = match &inputs.given[..] {
            _ if is_single => plan.files[0].name.clone(),
            [folder] => folder.clone(),
            _ => counted(plan.files.len() as u64, "recording").into(),
        };
        let names = plan.files.iter().map(|file| file.name.to_string_lossy().into());
        let files = if is_single { Vec::new() } else { names.collect() };
        let origin = Origin { path, files, ..common_origin(&plan.files) };
        let (result, gaps) = merged.finish(plan.notes(), &origin);
        Ok(reader.finish(origin, result, &gaps))
    }
}

/// The enclaves and processes of a run. A start or a fork can reach over several of its files.
fn processes_of(run: &[Outline]) -> Option<Totals> {
    let (mut enclaves, mut processes) = (BTreeMap::new(), Vec::new());
    for file in run {
        let (own, histories) = file.processes.as_ref()?;
        enclaves.extend(own.iter().map(|enclave| ((enclave.pid, enclave.base), enclave)));
        processes.extend(histories);
    }
    let enclaves = enclaves.into_values().cloned().collect();
    let mut totals = Totals { started_nanos: run[0].start.0, enclaves, ..Totals::default() };
    add_histories(&mut totals.processes, processes);
    Some(totals)
}

/// What all files agree on.
fn common_origin(files: &[Outline]) -> Origin {
    fn shared<T: PartialEq + Clone + Default>(files: &[Outline], of: fn(&Origin) -> &T) -> T {
        files.iter().map(|file| of(&file.origin)).all_equal_value().cloned().unwrap_or_default()
    }
    let has = |producer: &Producer| files.iter().any(|file| file.origin.producer == *producer);
    Origin {
        producer: [Producer::Sgxprof, Producer::Perf]
            .into_iter()
            .find(has)
            .unwrap_or(Producer::Gramine),
        has_stacks: files.iter().all(|file| file.origin.has_stacks),
        excluded: files.iter().flat_map(|file| file.origin.excluded.clone()).unique().collect(),
        hostname: shared(files, |origin| &origin.hostname),
        kernel: shared(files, |origin| &origin.kernel),
        command_line: shared(files, |origin| &origin.command_line),
        ..Origin::default()
    }
}

/// The results of the files so far.
#[derive(Default)]
struct Merged<'a> {
    files: usize,
    is_whole_run: bool,
    totals: TotalsSum,
    without_totals: Vec<&'a Path>,
    /// How many files have recorded each event.
    events: BTreeMap<String, usize>,
    /// Each note, with the files that it is about.
    notes: Vec<(String, Vec<&'a Path>)>,
    unlisted_notes: u64,
}

impl<'a> Merged<'a> {
    fn add(&mut self, file: &'a Outline, result: FileResult, is_same_run: bool) {
        self.files += 1;
        self.is_whole_run = result.is_whole_run && self.files == 1;
        match result.totals {
            Some(totals) => self.totals.add(totals, is_same_run),
            None => self.without_totals.push(&file.name),
        }
        for event in result.events {
            *self.events.entry(event).or_default() += 1;
        }
        for note in result.notes {
            match self.notes.iter().position(|(known, _)| *known == note) {
                Some(index) => self.notes[index].1.push(&file.name),
                None if self.files > 1 && self.notes.len() >= MAX_NOTES => self.unlisted_notes += 1,
                None => self.notes.push((note, vec![&file.name])),
            }
        }
    }

    /// It also returns why a part of an event is missing, by the event's name.
    fn finish(
        self,
        mut notes: Vec<String>,
        origin: &Origin,
    ) -> (FileResult, BTreeMap<String, String>) {
        let names = |files: &[&Path]| listed(files.iter().map(|file| file.display()));
        notes.extend(self.notes.into_iter().map(|(note, files)| match origin.files.is_empty() {
            true => note,
            false => format!("{}: {note}", names(&files)),
        }));
        if self.unlisted_notes > 0 {
            let more = counted(self.unlisted_notes, "more note");
            notes.push(format!("The reports of the single files have {more}."));
        }
        let mut totals = self.totals.finish();
        if let Some(totals) = totals.take_if(|_| !self.without_totals.is_empty()) {
            let lost = totals.lost.values().copied().fold(0, u64::saturating_add);
            notes.push(format!(
                "The recorder's totals are missing from {}, so all counts are estimates from the \
                 samples. The other files lost {}.",
                names(&self.without_totals),
                counted(lost, "sample")
            ));
        }
        let partial = self.events.iter().filter(|(_, files)| **files < self.files);
        let why = |files| format!("only {files} of the {} files recorded it", self.files);
        let gaps = BTreeMap::from_iter(partial.map(|(event, files)| (event.clone(), why(files))));
        notes.extend(
            gaps.iter().map(|(event, why)| format!("The event {event} is incomplete: {why}.")),
        );
        let (is_whole_run, events) = (self.is_whole_run, self.events.into_keys().collect());
        (FileResult { totals, notes, is_whole_run, events }, gaps)
    }
}
