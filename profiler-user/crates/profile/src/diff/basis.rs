//! What each recording's figures are divided by, so that the two can be compared.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use sgxprof_core::event;
use sgxprof_core::event::{Event, EventSet};

use super::amounts::count_of;
use super::noise::{Amount, Exposure};
use crate::model::{Profile, Row};

const SUGGESTIONS: usize = 8;

/// The value of `--per`.
#[derive(Clone, Debug, PartialEq)]
pub enum Per {
    Run,
    Second,
    /// The units of work in the old recording and in the new.
    Work([f64; 2]),
    /// Each occurrence of one row of an event is a unit of work.
    Row(Event, String),
}

impl FromStr for Per {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const HOW: &str = "give run, second, the work that each recording did, as in 467,5982, \
                           or an event that counts it, as in ocall:recv";
        if let Some((event, name)) = text.split_once(':') {
            return match (&Vec::from_iter(event.parse::<EventSet>()?.iter())[..], name.trim()) {
                (&[event], name) if event != Event::Cpu && !name.is_empty() => {
                    Ok(Self::Row(event, name.into()))
                }
                _ => Err("give one event other than cpu and a name, as in ocall:recv".into()),
            };
        }
        let work = |text: &str| {
            let number = text.trim().replace('_', "").parse::<f64>().ok();
            number.filter(|number| (1e-9..1e18).contains(number))
        };
        match (&*text.trim().to_ascii_lowercase(), text.split_once(',')) {
            ("run", _) => Ok(Self::Run),
            ("second" | "sec" | "s", _) => Ok(Self::Second),
            (_, Some((old, new))) => match work(old).zip(work(new)) {
                Some(both) => Ok(Self::Work(both.into())),
                None => Err("give two numbers above zero, as in 467,5982".into()),
            },
            _ => Err(HOW.into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BasisKind {
    PerRun,
    PerSecond,
    PerUnit,
    /// Figures are shares of the event's total, because a recording's length is not known.
    Share,
}

#[derive(Clone, Debug, Serialize)]
pub struct Basis {
    #[serde(rename = "basis")]
    pub kind: BasisKind,
    /// The words that follow a figure, such as `per second`.
    #[serde(skip)]
    pub words: String,
    /// A sentence that says what is compared, and why.
    #[serde(rename = "basis_reason")]
    pub reason: String,
    /// The divisors of the old and the new recording. Shares have none.
    #[serde(skip)]
    pub exposures: Option<[Exposure; 2]>,
}

impl Basis {
    pub fn new(profiles: [&Profile; 2], asked: Option<&Per>) -> Result<Self> {
        Ok(match asked {
            None => Self::usual(profiles),
            Some(Per::Run) => Self::per_run("Whole recordings are compared, as --per asks."),
            Some(Per::Second) => Self::per_second(profiles, "as --per asks")
                .context("one of the recordings does not store its length; use --per run")?,
            Some(Per::Work(work)) => Self::per_unit("unit of work", work.map(Exposure::exact)),
            Some(Per::Row(event, name)) => {
                let [old, new] = profiles.map(|profile| occurrences(profile, *event, name));
                Self::per_unit(&format!("{} {name}", event::name(*event)), [old?, new?])
            }
        })
    }

    /// A job that gets faster is as busy in each second as before, so only its whole runs show the
    /// gain. A part of a run has a length that the user chose, which says nothing of the program.
    fn usual(profiles: [&Profile; 2]) -> Self {
        let partial = match profiles.map(|profile| profile.is_whole_run) {
            [true, true] => {
                return Self::per_run(
                    "Whole runs are compared, since both files hold a command from its start to its end.",
                );
            }
            [false, true] => "the old file does not hold",
            [true, false] => "the new file does not hold",
            [false, false] => "neither file holds",
        };
        let why = match profiles.iter().any(|profile| profile.is_cut_by_filter) {
            true => "since --time takes a part of a recording".into(),
            false => format!(
                "since {partial} a command from its start to its end. If they did different \
                 amounts of work, give those with --per"
            ),
        };
        Self::per_second(profiles, &why).unwrap_or_else(|| Self {
            kind: BasisKind::Share,
            words: "as shares of the total".into(),
            reason: "A recording does not store its length, so figures are shares of their \
                     event's total, and totals are not compared."
                .into(),
            exposures: None,
        })
    }

    fn per_run(reason: &str) -> Self {
        let exposures = Some([Exposure::exact(1.0); 2]);
        Self { kind: BasisKind::PerRun, words: "per run".into(), reason: reason.into(), exposures }
    }

    fn per_second([old, new]: [&Profile; 2], why: &str) -> Option<Self> {
        Some(Self {
            kind: BasisKind::PerSecond,
            words: "per second".into(),
            reason: format!("Figures are per second, {why}."),
            exposures: Some([old.seconds()?, new.seconds()?].map(Exposure::exact)),
        })
    }

    fn per_unit(unit: &str, exposures: [Exposure; 2]) -> Self {
        let [old, new] = exposures.map(|exposure| {
            format!("{}{}", if exposure.error > 0.0 { "about " } else { "" }, exposure.size)
        });
        Self {
            kind: BasisKind::PerUnit,
            words: format!("per {unit}"),
            reason: format!("Figures are per {unit}, of which old has {old} and new has {new}."),
            exposures: Some(exposures),
        }
    }
}

/// Counts how often the row of that name occurs. A call counts whether it was switchless or not.
fn occurrences(profile: &Profile, event: Event, name: &str) -> Result<Exposure> {
    let (path, event_name) = (profile.origin.path.display(), event::name(event));
    let Some(all) = profile.events.get(&event) else {
        bail!("{path} has no {event_name} to count; record it with -e cpu,{event_name}");
    };
    let recorded = profile.measured(event).with_context(|| {
        format!("{event_name} was not measured in {path}: {}", all.not_measured.join("; "))
    })?;
    let rows = recorded.rows.iter().filter(|row| !row.kind.is_apart());
    let is_wanted = |row: &&Row| row.name == name || row.short_title(event) == name;
    let mut count = Amount::default();
    for amount in rows.clone().filter(is_wanted).filter_map(count_of) {
        count += amount;
    }
    let others = Vec::from_iter(rows.take(SUGGESTIONS).map(|row| &*row.name));
    ensure!(
        count.value > 0.0,
        "{path} has no {event_name} `{name}`; it has {}",
        if others.is_empty() { "none at all".into() } else { others.join(", ") }
    );
    let error = if recorded.is_exact { 0.0 } else { count.squares / count.value.powi(2) };
    Ok(Exposure { size: count.value, error })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn per_works_as_people_write_it() {
        for (text, expected) in [
            ("run", Per::Run),
            ("Second", Per::Second),
            ("467,5982", Per::Work([467.0, 5982.0])),
            ("0.5, 1e6", Per::Work([0.5, 1e6])),
            ("ocall:recv", Per::Row(Event::Ocall, "recv".into())),
            ("ECALLs: app::serve", Per::Row(Event::Ecall, "app::serve".into())),
        ] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for text in ["", "467", "0,5", "-1,5", "1,2,3", "nan,inf", "cpu:main", "all:x", "ocall:"] {
            assert!(text.parse::<Per>().is_err(), "{text}");
        }
    }
}
