//! Which of the inputs count, and in which order.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use sgxprof_core::ids::nanos;
use sgxprof_core::text::{counted, time};

use super::Outline;
use crate::model::inputs::{Inputs, LeftOut, listed};
use crate::model::recording::Recording;
use crate::model::unpack::Wanted;
use crate::perf_data::Producer;

/// The name of a series' file has its start in UTC with so many digits, as has one of perf's series.
const TIME_DIGITS: usize = 16;

pub struct Plan {
    /// There is at least one.
    pub files: Vec<Outline>,
    /// A single recording stays open.
    pub only: Option<Recording>,
    left_out: LeftOut,
}

impl Plan {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let mut plan = Self { files: Vec::new(), only: None, left_out: inputs.left_out.clone() };
        let is_single = inputs.found.len() == 1;
        for input in &inputs.found {
            let outline = || {
                let wanted = if is_single { Wanted::All } else { Wanted::Recording };
                let mut recording = Recording::open(&input.path, wanted)?;
                anyhow::Ok((Outline::of(input, &mut recording)?, is_single.then_some(recording)))
            };
            match outline() {
                Err(error) if !input.is_named => {
                    plan.left_out.add(&input.name, &format!("{error:#}"))
                }
                result => {
                    let (outline, recording) =
                        result.with_context(|| format!("cannot read {}", input.name.display()))?;
                    plan.files.push(outline);
                    plan.only = recording;
                }
            }
        }
        ensure!(
            !plan.files.is_empty(),
            "no recording can be read. {}",
            plan.left_out.notes().join(" ")
        );
        plan.drop_copies();
        // The samples' clock starts again with each boot, and the time in a name does not.
        plan.files.sort_by_cached_key(|file| (file.origin.hostname.clone(), file.start));
        for of_host in plan.files.chunk_by_mut(|a, b| a.origin.hostname == b.origin.hostname) {
            if of_host.iter().all(|file| time_in_name(file).is_some()) {
                of_host.sort_by_cached_key(time_in_name);
            }
        }
        Ok(plan)
    }

    /// Of the files that hold one recording, it keeps the most complete.
    fn drop_copies(&mut self) {
        let mut all = std::mem::take(&mut self.files);
        all.sort_by_key(|it| (Reverse((it.processes.is_some(), it.length, it.bytes)), it.is_pack));
        let mut by_first = HashMap::<_, Vec<usize>>::new();
        for file in all {
            let similar = by_first.entry(file.beginning[0]).or_default();
            let is_same = |index: &usize| {
                let kept = &self.files[*index];
                // perf writes the host's name last, so a cut copy has none.
                let hosts = kept.origin.hostname.as_ref().zip(file.origin.hostname.as_ref());
                hosts.is_none_or(|(a, b)| a == b)
                    && kept.beginning.iter().zip(&file.beginning).all(|(a, b)| a == b)
            };
            let Some(index) = similar.iter().copied().find(is_same) else {
                similar.push(self.files.len());
                self.files.push(file);
                continue;
            };
            let why = match file.is_pack {
                true => "a pack of a recording that is counted already",
                false => "the same recording as another file, and counted once",
            };
            self.left_out.add(&file.name, why);
            if file.is_pack {
                self.files[index].pack = Some(file.path);
            }
        }
    }

    /// It is absent if a file has no times.
    pub fn length(&self) -> Option<Duration> {
        let add =
            |sum: Duration, file: &Outline| file.has_times.then(|| sum.saturating_add(file.length));
        self.files.iter().try_fold(Duration::ZERO, add)
    }

    /// What was merged, and what was not.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.order_note());
        let names = |files: Vec<&Outline>| {
            (!files.is_empty()).then(|| listed(files.iter().map(|file| file.name.display())))
        };
        let overlaps = |(a, b): &(&Outline, &Outline)| {
            a.origin.hostname == b.origin.hostname && a.start <= b.start && b.start < a.end()
        };
        let overlapping =
            self.files.iter().tuple_windows().filter(overlaps).map(|(_, later)| later);
        notes.extend(names(overlapping.collect()).map(|names| {
            format!(
                "By its machine's clock, {names} began before the previous file ended. A process \
                 that both have recorded counts twice."
            )
        }));
        for (producer, what) in [
            (Producer::Perf, "perf wrote {}, so time in an enclave counts as the host's there."),
            (Producer::Gramine, "Gramine wrote {}, so time outside the enclave is missing there."),
        ] {
            let (own, others): (_, Vec<_>) =
                self.files.iter().partition(|file| file.origin.producer == producer);
            notes.extend(
                names(own).filter(|_| !others.is_empty()).map(|it| what.replace("{}", &it)),
            );
        }
        let (with, without): (Vec<_>, _) = self.files.iter().partition(|it| it.origin.has_stacks);
        let without = names(without).filter(|_| !with.is_empty());
        notes.extend(without.map(|names| format!("The samples of {names} have no callers.")));
        notes.extend(self.left_out.notes());
        notes
    }

    fn order_note(&self) -> Option<String> {
        let hosts =
            self.files.iter().map(|file| file.origin.hostname.as_deref().unwrap_or("unknown"));
        let (hosts, files) = (hosts.dedup().collect_vec(), self.files.len() as u64);
        let pairs = self.files.iter().tuple_windows();
        let gaps: Duration = pairs
            .map(|(a, b)| b.start.since(a.end()))
            .fold(Duration::ZERO, Duration::saturating_add);
        let files = (files > 1).then(|| counted(files, "recording"))?;
        Some(match hosts.len() {
            _ if self.length().is_none() => format!("Merged {files}."),
            1 if gaps.is_zero() => format!("Merged {files}, end to end in time."),
            1 => format!(
                "Merged {files}, end to end in time: the {} between them do not count.",
                time(nanos(gaps))
            ),
            _ => format!(
                "Merged {files}, end to end in time, and one host after another: {}.",
                listed(hosts.iter())
            ),
        })
    }
}

fn time_in_name(file: &Outline) -> Option<u64> {
    let mut parts = file.name.file_name()?.to_str()?.rsplit('.');
    parts.find_map(|part| part.parse().ok().filter(|_| part.len() == TIME_DIGITS))
}
