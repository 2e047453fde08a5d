//! The events that `report`, `annotate` and `diff` show.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use sgxprof_core::event::{Event, EventSet, name};
use sgxprof_core::text::printable;
use sgxprof_profile::model::{EventProfile, Profile};

/// The value of `-e`. Only a file can tell whether a name that is not ours is one of perf's.
#[derive(Clone, Debug)]
pub struct AskedEvents {
    text: String,
    ours: Result<EventSet, String>,
}

/// It is a wrong argument like those that the parser finds, and has their exit status.
#[derive(Debug)]
pub struct NoSuchEvent(String);

impl NoSuchEvent {
    pub const STATUS: u8 = 2;
}

impl fmt::Display for NoSuchEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "-e cannot be used: {}", self.0)
    }
}

impl std::error::Error for NoSuchEvent {}

impl FromStr for AskedEvents {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { text: text.trim().into(), ours: text.parse() })
    }
}

impl AskedEvents {
    /// An event of perf takes the place of `cpu`, in each profile that has it.
    fn choose(&self, profiles: &mut [&mut Profile]) -> Result<EventSet> {
        let ours = self.ours.clone().ok().filter(|ours| !ours.has(Event::Cpu));
        if let Some(ours) = ours {
            return Ok(ours);
        }
        let name = if self.ours == Ok(EventSet::CPU) { name(Event::Cpu) } else { &self.text };
        let mut lacking = None;
        for profile in profiles.iter_mut() {
            let has_perfs = profile.sampled_events().any(|event| event.name.is_some());
            if !profile.choose_event(name) && (has_perfs || self.ours.is_err()) {
                lacking = Some((has_perfs, profile.origin.path.clone(), recorded(profile)));
            }
        }
        match (&self.ours, lacking) {
            (Ok(ours), _) if *ours != EventSet::CPU => Ok(*ours),
            (_, None) => Ok(EventSet::CPU),
            (Err(why), Some((false, ..))) => Err(NoSuchEvent(why.clone()).into()),
            (_, Some((_, path, recorded))) => {
                bail!("{} has no event {}, only {recorded}", path.display(), printable(&self.text))
            }
        }
    }
}

fn recorded(profile: &Profile) -> String {
    let own = profile.events.keys().map(|event| profile.event_name(*event));
    printable(&own.chain(profile.other_events.iter().map(EventProfile::sampled_name)).join(","))
}

pub fn one_event(text: &str) -> Result<AskedEvents, String> {
    match text.parse::<AskedEvents>()? {
        AskedEvents { ours: Ok(ours), .. } if ours.iter().count() > 1 => {
            Err("give one event; every report has the tables of all".into())
        }
        asked => Ok(asked),
    }
}

/// It must come before [`Profile::show`].
pub fn shown_event(asked: Option<&AskedEvents>, profile: &mut Profile) -> Result<Event> {
    let asked = asked.map(|asked| asked.choose(&mut [profile])).transpose()?;
    let events = profile.events.keys().copied();
    let first = || events.min_by_key(|event| profile.events[event].total.samples == 0);
    let event =
        asked.and_then(|set| set.iter().next()).or_else(first).context("it has no event")?;
    ensure!(
        profile.events.contains_key(&event),
        "{} was not recorded, only {}; record it with -e",
        name(event),
        recorded(profile)
    );
    Ok(event)
}

/// The events that `diff` compares, or none for all. Of perf's events it compares one, which both
/// files must have.
pub fn compared_events(asked: &[AskedEvents], [old, new]: [&mut Profile; 2]) -> Result<EventSet> {
    let is_shared = old.choose_shared_event(new);
    let sets: Vec<_> = asked.iter().map(|asked| asked.choose(&mut [old, new])).try_collect()?;
    ensure!(
        asked.iter().filter(|asked| asked.ours.is_err()).count() <= 1,
        "one of perf's events is compared at a time; give -e only one"
    );
    let events: EventSet = sets.into_iter().flat_map(EventSet::iter).collect();
    let has_both = [&old, &new].iter().all(|profile| profile.events.contains_key(&Event::Cpu));
    ensure!(
        is_shared || !has_both || (events != EventSet::default() && !events.has(Event::Cpu)),
        "{} has {} and {} has {}, which cannot be compared; for CPU time, use `perf record -e cpu-clock`",
        old.origin.path.display(),
        recorded(old),
        new.origin.path.display(),
        recorded(new)
    );
    for profile in [old, new].into_iter().filter(|_| asked.is_empty()) {
        let others = profile.other_events.iter().map(EventProfile::sampled_name).join(", ");
        let note = format!("It also has {others}, which -e compares one at a time.");
        profile.notes.extend((!others.is_empty()).then_some(note));
    }
    Ok(events)
}
