//! The usual ways in which an enclave is slow. docs/commands.md states the thresholds.

mod events;
mod files;
mod remedies;
mod signs;
mod sizing;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use serde::Serialize;
use serde_json::Value;
use sgxprof_core::event::Event;
use sgxprof_core::text::time;

use self::signs::{Sign, Signs};
use super::attribution::Attribution;
use super::section::Section;
use super::time::Times;
use crate::model::{Cell, Profile, Stacks, Weight};

const GRAMINE: &str = "gramine";

/// Work of the runtime matters from this share of the CPU time on.
const CPU_SHARE: f64 = 0.1;
/// In an idle program, a share of the CPU time says nothing.
const ELAPSED_SHARE: f64 = 0.01;
const MIN_NANOS: u64 = 50_000_000;
const MIN_SAMPLES: u64 = 20;
/// What is paid once, as at a start, is a part of every short run. It matters from this time on.
const LONG_START_NANOS: u64 = 2_000_000_000;

/// The time that is seen to go to what a finding is about, summed over all threads.
#[derive(Clone, Copy, Debug)]
enum Stake {
    Cpu(u64),
    Elapsed(u64),
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    /// What is wrong, with its figure.
    pub text: String,
    pub remedy: String,
    /// It is absent if the recording does not show it.
    pub at_stake_nanos: Option<u64>,
    /// `cpu` or `elapsed`.
    pub at_stake_clock: Option<&'static str>,
    /// An object whose keys depend on the kind.
    pub numbers: Value,
}

impl Finding {
    fn new(kind: &'static str, stake: Stake, text: String, remedy: String, numbers: Value) -> Self {
        let (at_stake_nanos, at_stake_clock) = match stake {
            Stake::Cpu(nanos) => (Some(nanos), Some("cpu")),
            Stake::Elapsed(nanos) => (Some(nanos), Some("elapsed")),
            Stake::Unknown => (None, None),
        };
        Self { kind, text, remedy, at_stake_nanos, at_stake_clock, numbers }
    }

    /// Those with the most time at stake come first, and those with an unknown time last.
    pub fn all(profile: &Profile, times: &Times, attribution: &Attribution) -> Vec<Self> {
        let Some(elapsed) = profile.seconds() else { return Vec::new() };
        // Many busy CPUs make many calls, and one idle thread must not make few look like many.
        let seconds = elapsed.max(times.cpu_nanos.unwrap_or(0) as f64 / 1e9);
        let (stacks, signs) = (&profile.stacks, Signs::of(profile));
        let evidence = Evidence { profile, stacks, signs, attribution, elapsed, seconds };
        let found = [
            evidence.page_ins().or_else(|| evidence.sampled_paging(times)),
            evidence.short_calls(Event::Ocall),
            evidence.short_calls(Event::Ecall),
            evidence.emulation(),
            evidence.lock(),
            evidence.forks(),
            evidence.oversized_enclave(),
            evidence.memory_growth(),
            evidence.refused_threads().or_else(|| evidence.awaited_threads()),
        ];
        let mut found = Vec::from_iter(found.into_iter().chain(evidence.files()).flatten());
        found.sort_by_key(|finding| Reverse(finding.at_stake_nanos));
        found
    }

    pub fn sentences(&self) -> String {
        let clock = if self.at_stake_clock == Some("cpu") { "CPU" } else { "elapsed" };
        let stake =
            self.at_stake_nanos.map(|nanos| format!(" At stake: {} of {clock} time.", time(nanos)));
        format!("{}{} {}", self.text, stake.unwrap_or_default(), self.remedy)
    }

    pub fn section(findings: &[Self]) -> Option<Section> {
        let notes = findings.iter().map(|finding| format!("* {}", finding.sentences())).collect();
        (!findings.is_empty()).then(|| Section { notes, ..Section::new("Findings", &[]) })
    }
}

struct Evidence<'a> {
    profile: &'a Profile,
    stacks: &'a Stacks,
    signs: Signs,
    attribution: &'a Attribution<'a>,
    elapsed: f64,
    /// The CPU time, or the elapsed time if that is more.
    seconds: f64,
}

impl<'a> Evidence<'a> {
    /// The end of a sentence about a figure, which names the function that has most of it.
    fn mostly_in(&self, cells: impl Iterator<Item = &'a Cell>, call: &str) -> String {
        self.attribution.top_caller(cells, call).map(|top| top.words()).unwrap_or_default()
    }

    fn has_gramine(&self) -> bool {
        let mut enclaves = self.profile.totals.iter().flat_map(|totals| &totals.enclaves);
        enclaves.any(|enclave| enclave.runtime.as_deref() == Some(GRAMINE))
    }

    /// The summary of `record` has only totals.
    fn has_ticks(&self) -> bool {
        self.profile.cpu_time().is_some_and(|cpu| !cpu.cells.is_empty())
    }

    fn cpu_cells(&self, sign: Sign) -> impl Iterator<Item = &'a Cell> + Clone {
        let cells = self.profile.cpu_time().into_iter().flat_map(|cpu| &cpu.cells);
        cells.filter(move |cell| self.signs.has(cell.stack, sign))
    }

    fn cpu_weight(&self, sign: Sign) -> Weight {
        self.cpu_cells(sign).map(|cell| cell.weight).sum()
    }

    fn cpu_share(&self, nanos: u64) -> f64 {
        nanos as f64 / self.profile.cpu_time().map_or(0, |cpu| cpu.total.value).max(1) as f64
    }

    /// The same to one decimal place.
    fn percent(&self, nanos: u64) -> f64 {
        (self.cpu_share(nanos) * 1000.0).round() / 10.0
    }

    /// Whether so much CPU time is worth a finding.
    fn matters(&self, Weight { samples, value }: Weight) -> bool {
        samples >= MIN_SAMPLES
            && value >= MIN_NANOS
            && self.cpu_share(value) >= CPU_SHARE
            && value as f64 >= ELAPSED_SHARE * self.elapsed * 1e9
    }
}
