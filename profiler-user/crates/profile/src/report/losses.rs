//! What a recording lacks.

use serde::Serialize;
use sgxprof_core::event;
use sgxprof_core::event::Event;
use sgxprof_core::marker::Marker;
use sgxprof_core::text::{grouped, percent};

use super::section::{Column, Section};
use crate::model::{EventProfile, Profile, Stacks};
use crate::perf_data::Producer;
use crate::schema::{ByCause, Totals};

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
    event: Option<String>,
    cause: String,
    text: String,
    samples: u64,
    /// If this is false, the samples are in the file, but their stacks are incomplete.
    lost: bool,
    /// The number of the event's samples, of which these are a share.
    #[serde(skip)]
    of: Option<u64>,
}

impl Loss {
    /// Samples that are a share `of` others are in the file, and all the rest are lost.
    fn new(event: Option<Event>, cause: &str, text: &str, samples: u64, of: Option<u64>) -> Self {
        let (event, lost) = (event.map(|event| event::name(event).into()), of.is_none());
        Self { event, cause: cause.into(), text: text.into(), samples, lost, of }
    }
}

const SLOW_MISSED: &str =
    "lasted longer than --slow and were counted, but got no stack; raise --slow";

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
        let totals = profile.totals.as_ref();
        let mut causes =
            totals.map_or(Vec::new(), |totals| listed(totals, &totals.lost, None, None));
        for (&event, sampled) in &profile.events {
            let (own, of) = (profile.totals_of(event), Some(sampled.total.samples));
            if let Some(totals) =
                totals.filter(|_| profile.filter.is_none() && sampled.name.is_none())
            {
                let degraded = own.map_or(&totals.degraded, |own| &own.degraded);
                causes.extend(listed(totals, degraded, Some(event), of));
            } else {
                let found = MARKED.iter().zip(marked(sampled, &profile.stacks));
                for ((_, cause, text), samples) in found.filter(|(_, samples)| *samples > 0) {
                    let event = Some(profile.event_name(event).into());
                    causes.push(Loss { event, ..Loss::new(None, cause, text, samples, of) });
                }
            }
            if let Some(samples @ 1..) = own.map(|own| own.slow_missed) {
                causes.push(Loss::new(Some(event), "slow_missed", SLOW_MISSED, samples, None));
            }
        }
        causes.sort_by_key(|loss| (!loss.lost, std::cmp::Reverse(loss.samples)));
        let lost_nanos = totals.and_then(|totals| totals.lost_nanos);
        Self { lost_is_known: totals.is_some(), lost_nanos, causes }
    }

    pub fn section(&self, profile: &Profile) -> Section {
        let texts = ["event", "cause"].map(Column::text);
        let row = |Loss { event, text, samples, of, .. }: &Loss| {
            let share = of.map(|of| percent(*samples, of)).unwrap_or_default();
            vec![grouped(*samples), share, event.as_deref().unwrap_or("any").into(), text.clone()]
        };
        let has = |lost| self.causes.iter().any(|loss| loss.lost == lost);
        let note = match (self.lost_is_known, has(true)) {
            (false, _) if profile.origin.producer == Producer::Gramine => {
                Some("Lost samples are not measured: Gramine does not count them.")
            }
            (false, _) => Some(
                "Lost samples are not measured: the file has no totals, which a recording gets at its end.",
            ),
            // Nothing tells whether a chain of frame pointers has reached its root.
            (true, false)
                if has(false)
                    || !profile.origin.has_stacks
                    || profile.origin.producer == Producer::Perf =>
            {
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
            ..Section::with_figures("Losses", &["samples", "share"], &texts)
        }
    }
}

/// The recorder's `counts`, each with its words.
fn listed(totals: &Totals, counts: &ByCause, event: Option<Event>, of: Option<u64>) -> Vec<Loss> {
    let text = |cause| totals.causes.get(cause).unwrap_or(cause);
    counts.iter().map(|(cause, count)| Loss::new(event, cause, text(cause), *count, of)).collect()
}

/// Counts each sample under the first of [`MARKED`] that its stack has.
fn marked(sampled: &EventProfile, stacks: &Stacks) -> [u64; MARKED.len()] {
    let ranks = Vec::from_iter(stacks.functions().iter().map(|function| {
        let is_it = |marker: Marker| function.is_marker && *function.name == *marker.name();
        MARKED.iter().position(|(marker, ..)| is_it(*marker))
    }));
    let mut counts = [0; MARKED.len()];
    for cell in &sampled.cells {
        if let Some(rank) = stacks.calls(cell.stack).filter_map(|id| ranks[id.index()]).min() {
            counts[rank] += cell.weight.samples;
        }
    }
    counts
}
