//! `--fail-above`: whether the new run is worse than the old. docs/ci.md describes the rules.
//!
//! The tables of a comparison mark what the chance of sampling does not explain. A gate must also let
//! pass what a shared machine does to an unchanged program, so it asks for more.

mod cpu;
mod events;
mod figure;
mod functions;
#[cfg(test)]
mod tests;
mod text;

use std::str::FromStr;

use serde::Serialize;
use sgxprof_core::event::{self, Event, EventSet};
use sgxprof_core::place::Place;

use self::figure::Figure;
use super::Diff;
use super::noise::{Exposure, NoiseTest};
use crate::model::{Profile, Unit};

/// A function or a call must grow by this share of the old run's total.
const LEAST_SHARE: f64 = 0.01;
/// One that had less than this share counts as if it had this much, so that a new one has a percentage.
const LEAST_BASE: f64 = 0.05;
/// A run with less CPU time than this may be all waiting.
const IDLE_CPU_NANOS: u64 = 100_000_000;

/// The value of `--fail-above`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Limit(f64);

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.trim().strip_suffix('%').unwrap_or(text).trim().parse::<f64>().ok();
        let percent = number.filter(|percent| (0.0..1e9).contains(percent));
        percent.map(|it| Self(it.abs())).ok_or("give a percentage of 0 or more, as in 5 or 2.5%")
    }
}

impl Limit {
    fn fraction(self) -> f64 {
        self.0 / 100.0
    }

    fn is_exceeded_by_total(self, [old, new]: [f64; 2]) -> bool {
        new - old > self.fraction() * old
    }

    /// `whole` is the old total of which the figure is a part.
    fn is_exceeded_by_part(self, [old, new]: [f64; 2], whole: f64) -> bool {
        new - old > (self.fraction() * old.max(LEAST_BASE * whole)).max(LEAST_SHARE * whole)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    /// Nothing has failed, but the recordings do not show that nothing would.
    Undecided,
}

#[derive(Clone, Debug, Serialize)]
pub struct Gate {
    #[serde(rename = "limit_percent")]
    limit: Limit,
    pub outcome: Outcome,
    /// Every total that was judged, and the calls and functions that failed. Failures come first.
    checks: Vec<Check>,
    not_judged: Vec<NotJudged>,
    /// Sentences on what could have kept a regression from showing.
    warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
struct Check {
    event: String,
    kind: Subject,
    /// A total has none.
    name: Option<String>,
    place: Option<Place>,
    /// The function that only the new run has, if most of the growth is in it.
    new_callee: Option<String>,
    unit: Unit,
    old: f64,
    new: f64,
    /// The least growth that would be beyond noise, if any would.
    noise_percent: Option<f64>,
    failed: bool,
}

impl Check {
    /// Whether a doubling would show.
    fn is_telling(&self) -> bool {
        self.noise_percent.is_some_and(|percent| percent <= 100.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Subject {
    Total,
    Row,
    Function,
    FunctionWithCallees,
}

#[derive(Clone, Debug, Serialize)]
struct NotJudged {
    event: String,
    reason: String,
    /// Whether the gate cannot pass without it.
    required: bool,
}

/// What the checks of one event share.
#[derive(Clone, Copy)]
struct Judge<'a> {
    diff: &'a Diff<'a>,
    event: Event,
    limit: Limit,
    exposures: [Exposure; 2],
}

impl Judge<'_> {
    /// Returns a check that has not failed.
    fn check(&self, kind: Subject, unit: Unit, figure: &Figure, test: NoiseTest) -> Check {
        let [old, new] = figure.rates();
        Check {
            event: self.diff.profiles[0].event_name(self.event).into(),
            kind,
            name: None,
            place: None,
            new_callee: None,
            unit,
            old,
            new,
            noise_percent: figure.noise(test).map(|fraction| fraction * 100.0),
            failed: false,
        }
    }

    fn total(&self, unit: Unit, figure: &Figure) -> Check {
        let test = NoiseTest::of_totals();
        let failed =
            self.limit.is_exceeded_by_total(figure.rates()) && figure.grew_beyond_noise(test);
        Check { failed, ..self.check(Subject::Total, unit, figure, test) }
    }
}

impl Gate {
    /// The events that were asked for must be judged for it to pass, and so must `cpu` if it is compared.
    pub(super) fn new(diff: &Diff, limit: Limit) -> Self {
        let asked = diff.asked;
        let (mut checks, mut not_judged) = (Vec::new(), Vec::new());
        for event in EventSet::from_iter(diff.events.iter().chain(asked.iter())).iter() {
            match judged(diff, event, limit) {
                Ok(more) => checks.extend(more),
                Err(reason) => not_judged.push(NotJudged {
                    event: diff.profiles[0].event_name(event).into(),
                    reason,
                    required: asked.has(event) || event == Event::Cpu,
                }),
            }
        }
        checks.sort_by_key(|check: &Check| !check.failed);
        // A program that hardly runs can still be judged by its calls or its waits.
        let is_idle = |profile: &&Profile| {
            profile.cpu_time().is_some_and(|cpu| cpu.total.value < IDLE_CPU_NANOS)
        };
        if !asked.has(Event::Cpu)
            && diff.profiles.iter().all(is_idle)
            && checks.iter().any(Check::is_telling)
        {
            not_judged.iter_mut().for_each(|it| it.required &= it.event != event::name(Event::Cpu));
        }
        let outcome = match checks.first() {
            Some(check) if check.failed => Outcome::Failed,
            Some(_) if !not_judged.iter().any(|it| it.required) => Outcome::Passed,
            _ => Outcome::Undecided,
        };
        let warnings = text::warnings(diff, limit, &checks);
        Self { limit, outcome, checks, not_judged, warnings }
    }
}

/// Returns an event's checks, or why it has none.
fn judged(diff: &Diff, event: Event, limit: Limit) -> Result<Vec<Check>, String> {
    for (side, profile) in ["old", "new"].into_iter().zip(diff.profiles) {
        let recorded = profile.events.get(&event);
        let recorded = recorded.ok_or_else(|| format!("it was not recorded in {side}"))?;
        if recorded.is_unmeasured {
            let why = recorded.not_measured.join("; ");
            return Err(format!("it was not measured in {side}: {why}"));
        }
        if profile.events.values().all(|it| it.total.samples == 0 && it.rows.is_empty()) {
            let by_filter = if profile.filter.is_some() { " that the filter keeps" } else { "" };
            return Err(format!("{side} has no sample{by_filter}"));
        }
    }
    let [old, new] = diff.profiles;
    if old.event_name(event) != new.event_name(event) {
        return Err(format!("new has {} in its place", new.event_name(event)));
    }
    if old.gaps(event) != new.gaps(event) {
        return Err("different parts of it were measured in old and in new".into());
    }
    let exposures = diff.basis.exposures.ok_or(
        "a recording does not store its length, so only shares are known; give --per run if both \
         did the same work",
    )?;
    let judge = Judge { diff, event, limit, exposures };
    if event == Event::Cpu { cpu::checks(judge) } else { events::checks(judge) }
}
