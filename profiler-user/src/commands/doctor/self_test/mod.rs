//! `doctor --self-test`: records a built-in enclave whose profile is known.

mod enclave;
mod figures;
mod recording;
pub mod workload;

use std::time::Duration;

use anyhow::{Context, Result};
pub use enclave::BuiltIn;
use serde::Serialize;
use sgxprof_profile::schema::Summary;

use self::figures::CheckedFigure;
use self::recording::TestRecording;
use super::check::{Check, Status};
use super::child::Role;
use super::judge::ESSENTIAL;

#[derive(Serialize)]
pub struct SelfTest {
    pub status: Status,
    pub figures: Vec<CheckedFigure>,
    /// Why it did not run or finish, and what else the recordings said.
    pub notes: Vec<String>,
}

impl SelfTest {
    pub fn run(checks: &[Check]) -> Self {
        let mut result =
            Self { status: Status::NotChecked, figures: Vec::new(), notes: Vec::new() };
        let unmet =
            |check: &&Check| ESSENTIAL.contains(&&*check.id) && check.status > Status::Warning;
        let unmet = Vec::from_iter(checks.iter().filter(unmet).map(|check| &*check.id));
        if !unmet.is_empty() {
            result.notes.push(format!("These checks must pass first: {}.", unmet.join(", ")));
            return result;
        }
        let has_exits =
            checks.iter().any(|check| check.id == "event aex" && check.status == Status::Ok);
        let ran = result.record(has_exits).unwrap_or_else(|error| {
            result.notes.push(format!("The self-test could not finish: {error:#}"));
            Status::Failed
        });
        let is_short =
            |figure: &CheckedFigure| figure.id == "CPU time" && figure.measured < figure.least;
        if result.figures.iter().any(is_short) {
            result.notes.push(
                "A virtual machine on a busy host misses timer ticks, so CPU time is too low."
                    .into(),
            );
        }
        result.status =
            Status::worst(result.figures.iter().map(|figure| figure.status).chain([ran]));
        result
    }

    /// Makes the recordings, and says whether that was all of them.
    fn record(&mut self, has_exits: bool) -> Result<Status> {
        let recording = TestRecording::make(Role::Shares, "cpu")?;
        self.note(&recording.summary);
        let nanos = recording.output.parse().context("the profiled process gave no CPU time")?;
        let samples = recording.samples().context("its perf.data is damaged")?;
        let (functions, cpu_time) = (enclave::functions()?, Duration::from_nanos(nanos));
        self.figures.extend(figures::of_shares(&recording.summary, &samples, &functions, cpu_time));
        if !has_exits {
            self.notes.push("Exits were not counted, since `-e aex` does not work here.".into());
            return Ok(Status::NotChecked);
        }
        let TestRecording { summary, .. } = TestRecording::make(Role::Faults, "aex")?;
        self.note(&summary);
        self.list("Exits", recording::exits(&summary).map(|row| (&row.name, &row.count)));
        self.figures.push(figures::of_faults(&summary));
        Ok(Status::Ok)
    }

    fn note(&mut self, summary: &Summary) {
        self.list("Samples with incomplete stacks", summary.degraded.iter());
        self.list("Samples lost", summary.lost.iter());
        for notice in &summary.notices {
            if !self.notes.contains(notice) {
                self.notes.push(notice.clone());
            }
        }
    }

    fn list<'a>(&mut self, title: &str, counts: impl Iterator<Item = (&'a String, &'a u64)>) {
        let counts = Vec::from_iter(counts.map(|(name, count)| format!("{count} {name}")));
        self.notes.extend((!counts.is_empty()).then(|| format!("{title}: {}.", counts.join(", "))));
    }
}
