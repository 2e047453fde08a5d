//! What a recording lacks.

use serde::Serialize;
use sgxprof_core::event;
use sgxprof_core::event::Event;
use sgxprof_core::marker::Marker;
use sgxprof_core::text::{grouped, percent};

use super::section::{Column, Section};
use crate::model::{EventProfile, Profile};
use crate::perf_data::Producer;
use crate::schema::ByCause;

#[derive(Debug, Serialize)]
pub struct Losses {
    /// Whether the file says how many samples it lacks.
    lost_is_known: bool,
    /// The CPU time that no sample stands for, if the file tells.
    lost_nanos: Option<u64>,
    causes: Vec<Loss>,
}

#[derive(Debug, Serialize)]
struct Loss {
    /// It is absent for lost samples, whose event is not known.
    event: Option<&'static str>,
    cause: String,
    text: String,
    samples: u64,
    /// If this is false, the samples are in the file, but their stacks are incomplete.
    lost: bool,
    /// The number of the event's samples, of which these are a share.
    #[serde(skip)]
    of: Option<u64>,
}

/// What the markers alone tell.
const MARKED: [(Marker, &str, &str); 3] = [
    (Marker::Unconfirmed, "unconfirmed", "unconfirmed: the thread may have run while it was read"),
    (
        Marker::Enclave,
        "unreadable",
        "not read: in an enclave that could not be read, such as a production one",
    ),
    (Marker::Cut, "cut", "cut: outer frames are missing"),
];

impl Losses {
    pub fn of(profile: &Profile) -> Self {
        let mut causes = Vec::new();
        if let Some(totals) = &profile.totals {
            let mut add = |event: Option<Event>, counts: &ByCause| {
                causes.extend(counts.iter().map(|(cause, samples)| {
                    Loss {
                        event: event.map(event::name),
                        text: totals.causes.get(cause).unwrap_or(cause).clone(),
                        cause: cause.clone(),
                        samples: *samples,
                        lost: event.is_none(),
                        of: event
                            .and_then(|event| profile.events.get(&event))
                            .map(|sampled| sampled.total.samples),
                    }
                }));
            };
            add(None, &totals.lost);
            for event in profile.events.keys().filter(|_| profile.filter.is_none()) {
                add(
                    Some(*event),
                    totals.events.get(event).map_or(&totals.degraded, |own| &own.degraded),
                );
            }
            let missed = profile
                .events
                .keys()
                .filter_map(|event| Some((*event, totals.events.get(event)?.slow_missed)));
            causes.extend(missed.filter(|(_, samples)| *samples > 0).map(|(event, samples)| {
                Loss {
                    event: Some(event::name(event)),
                    cause: "slow_missed".into(),
                    text:
                        "lasted longer than --slow and were counted, but got no stack; raise --slow"
                            .into(),
                    samples,
                    lost: true,
                    of: None,
                }
            }));
        }
        if profile.totals.is_none() || profile.filter.is_some() {
            causes.extend(
                profile.events.iter().flat_map(|(event, sampled)| marked(*event, sampled, profile)),
            );
        }
        causes.sort_by_key(|loss| (!loss.lost, std::cmp::Reverse(loss.samples)));
        let lost_nanos = profile.totals.as_ref().and_then(|totals| totals.lost_nanos);
        Self { lost_is_known: profile.totals.is_some(), lost_nanos, causes }
    }

    pub fn section(&self, profile: &Profile) -> Section {
        let columns = [
            Column::figure("samples"),
            Column::figure("share"),
            Column::text("event"),
            Column::text("cause"),
        ];
        let row = |loss: &Loss| {
            let share = loss.of.map(|of| percent(loss.samples, of)).unwrap_or_default();
            vec![
                grouped(loss.samples),
                share,
                loss.event.unwrap_or("any").into(),
                loss.text.clone(),
            ]
        };
        let has = |lost| self.causes.iter().any(|loss| loss.lost == lost);
        let note = match (self.lost_is_known, has(true)) {
            (false, _) if profile.origin.producer == Producer::Gramine => {
                Some("Lost samples are not measured: Gramine does not count them.")
            }
            (false, _) => Some(
                "Lost samples are not measured: the file has no totals, which a recording gets at its end.",
            ),
            (true, false) if has(false) || !profile.origin.has_stacks => {
                Some("No sample was lost.")
            }
            (true, false) => Some("No sample was lost, and every stack is whole."),
            (true, true) => profile
                .filter
                .as_ref()
                .map(|_| "The lost samples are those of the whole recording, whatever the filter."),
        };
        Section {
            rows: self.causes.iter().map(row).collect(),
            notes: note.into_iter().map(String::from).collect(),
            ..Section::new("Losses", &columns)
        }
    }
}

fn marked(event: Event, sampled: &EventProfile, profile: &Profile) -> impl Iterator<Item = Loss> {
    let stacks = &profile.stacks;
    let ranks = Vec::from_iter(stacks.functions().iter().map(|function| {
        MARKED
            .iter()
            .position(|(marker, ..)| function.is_marker && *function.name == *marker.name())
    }));
    let mut counts = [0; MARKED.len()];
    for cell in &sampled.cells {
        if let Some(rank) = stacks.calls(cell.stack).filter_map(|id| ranks[id.index()]).min() {
            counts[rank] += cell.weight.samples;
        }
    }
    let of = Some(sampled.total.samples);
    let loss = move |((_, cause, text), samples): ((Marker, &str, &str), u64)| Loss {
        event: Some(event::name(event)),
        cause: cause.into(),
        text: text.into(),
        samples,
        lost: false,
        of,
    };
    MARKED.into_iter().zip(counts).filter(|(_, samples)| *samples > 0).map(loss)
}
