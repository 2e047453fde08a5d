//! The one event that `report` or `annotate` shows.

use anyhow::{Context, Result, ensure};
use sgxprof_core::event::{Event, EventSet, name};
use sgxprof_profile::model::Profile;

pub fn one_event(text: &str) -> Result<Event, String> {
    match Vec::from_iter(text.parse::<EventSet>()?.iter())[..] {
        [only] => Ok(only),
        _ => Err("give one event; every report has the tables of all".into()),
    }
}

pub fn shown_event(asked: Option<Event>, profile: &Profile) -> Result<Event> {
    let recorded = profile.events.keys().copied();
    let first = || recorded.clone().min_by_key(|event| profile.events[event].total.samples == 0);
    let event = asked.or_else(first).context("it has no event")?;
    ensure!(
        profile.events.contains_key(&event),
        "{} was not recorded, only {}; record it with -e",
        name(event),
        EventSet::from_iter(recorded)
    );
    Ok(event)
}
