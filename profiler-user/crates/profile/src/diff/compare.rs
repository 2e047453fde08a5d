//! Every figure of a comparison. Its JSON is part of the interface; docs/formats.md describes it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Serialize, Serializer};
use sgxprof_core::event::{Event, Group};
use sgxprof_core::place::Place;
use sgxprof_core::text::counted;

use super::Diff;
use super::amounts::{MergedStacks, count_of, scale, time_of};
use super::basis::{Basis, BasisKind};
use super::gate::Gate;
use super::matching::MatchedStacks;
use super::noise::{Amount, Change, FALSE_ALARM_RATE, MIN_CHANGE, NoiseTest, Scale};
use super::setting::Setting;
use super::sgx_cost::SgxCost;
use crate::export::call_tree::NodeId;
use crate::model::{EventProfile, Profile, Row, Unit};

const VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Comparison {
    version: u32,
    pub old: ComparedRecording,
    pub new: ComparedRecording,
    #[serde(flatten)]
    pub basis: Basis,
    false_alarms: f64,
    least_change: f64,
    pub gate: Option<Gate>,
    pub sgx_cost: Option<SgxCost>,
    #[serde(serialize_with = "by_name")]
    pub events: BTreeMap<Event, EventChange>,
}

#[derive(Debug, Serialize)]
pub struct ComparedRecording {
    pub path: String,
    pub duration_seconds: Option<f64>,
    whole_run: bool,
    /// What its figures were divided by. Shares have none.
    divisor: Option<f64>,
    pub filter: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct EventChange {
    /// For a file of perf, `cpu` may be `cycles` or any other.
    #[serde(skip)]
    pub name: String,
    pub old: Presence,
    pub new: Presence,
    /// The unit of the functions' figures.
    pub unit: Unit,
    pub count: Change,
    pub nanos: Change,
    /// In both lists, changes beyond noise come first, and large ones before small ones.
    pub rows: Vec<RowChange>,
    pub functions: Vec<FunctionChange>,
}

/// What one recording has of an event.
#[derive(Debug, PartialEq, Serialize)]
pub struct Presence {
    pub state: Coverage,
    pub samples: Option<u64>,
    pub not_measured: Vec<String>,
    /// The waits of a runtime's idle threads, which all other figures leave out.
    pub idle: Option<Idle>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Idle {
    count: u64,
    nanos: u64,
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Coverage {
    Exact,
    Sampled,
    NotMeasured,
    NotRecorded,
}

#[derive(Debug, Serialize)]
pub struct RowChange {
    pub kind: Group,
    pub name: String,
    pub count: Change,
    pub nanos: Change,
    pub p50_nanos: DurationPair,
    pub p99_nanos: DurationPair,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct DurationPair {
    pub old: Option<u64>,
    pub new: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct FunctionChange {
    pub name: String,
    pub place: Place,
    /// Whether an ordinary run has it in the host, and the other run in its enclave.
    pub across_places: bool,
    pub is_marker: bool,
    pub is_application: bool,
    #[serde(rename = "self")]
    pub own: Change,
    pub total: Change,
}

fn by_name<S: Serializer>(all: &BTreeMap<Event, EventChange>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(all.values().map(|change| (&change.name, change)))
}

/// Returns a file's notes, and one more if it lost samples, which would have added to the figures.
fn notes(profile: &Profile) -> Vec<String> {
    let lost = profile.totals.iter().flat_map(|totals| totals.lost.values());
    let lost = lost.copied().fold(0, u64::saturating_add);
    let lost = (lost > 0)
        .then(|| format!("It lost {}, so sampled figures are too low.", counted(lost, "sample")));
    profile.reliability().into_iter().chain(profile.notes.iter().cloned()).chain(lost).collect()
}

impl Comparison {
    pub fn new(diff: &Diff) -> Self {
        let Diff { profiles, basis, events, .. } = diff;
        let matched = MatchedStacks::whole(diff);
        let change = |event| (event, EventChange::new(diff, event, &matched));
        let [old, new] = [0, 1].map(|side| {
            let profile = profiles[side];
            ComparedRecording {
                path: profile.origin.path.display().to_string(),
                duration_seconds: profile.seconds(),
                whole_run: profile.is_whole_run,
                divisor: basis.exposures.map(|exposures| exposures[side].size),
                filter: profile.filter.clone(),
                notes: notes(profile),
            }
        });
        Self {
            version: VERSION,
            old,
            new,
            basis: basis.clone(),
            false_alarms: FALSE_ALARM_RATE,
            least_change: MIN_CHANGE,
            gate: diff.gate.clone(),
            sgx_cost: SgxCost::new(diff, &matched),
            events: events.iter().map(change).collect(),
        }
    }

    pub fn truncate(&mut self, rows: usize) {
        for event in self.events.values_mut() {
            event.rows.truncate(rows);
            event.functions.truncate(rows);
        }
    }
}

impl Presence {
    fn new(profile: &Profile, event: Event) -> Self {
        let state = match profile.events.get(&event) {
            None => Coverage::NotRecorded,
            Some(recorded) if recorded.is_unmeasured => Coverage::NotMeasured,
            Some(recorded) if recorded.is_exact && event != Event::Cpu => Coverage::Exact,
            Some(_) => Coverage::Sampled,
        };
        let samples = profile.measured(event).map(|recorded| recorded.total.samples);
        let idle = profile.measured(event).and_then(|recorded| {
            let (idle, note) = (recorded.idle.as_ref()?, recorded.idle_note(event)?);
            Some(Idle { count: idle.count(), nanos: idle.nanos(), note })
        });
        Self { state, samples, not_measured: profile.gaps(event).into(), idle }
    }
}

impl EventChange {
    pub fn is_in_both(&self) -> bool {
        self.old.samples.and(self.new.samples).is_some()
    }

    fn new(diff: &Diff, event: Event, stacks: &[MatchedStacks; 2]) -> Self {
        let (profiles, merged) = (diff.profiles, MergedStacks::of(diff, event, stacks));
        let functions = merged.by_function();
        let mut matched = BTreeMap::<_, [Option<&Row>; 2]>::new();
        for (side, profile) in profiles.into_iter().enumerate() {
            for row in profile.measured(event).into_iter().flat_map(|recorded| &recorded.rows) {
                matched.entry((row.kind, &row.name)).or_default()[side] = Some(row);
            }
        }
        let test = NoiseTest::among(2 * (functions.len() + matched.len()));

        let ordinary =
            diff.crossing.and_then(|it| it.settings.iter().position(|it| *it == Setting::Ordinary));
        let functions = functions.into_iter().map(|(name, own, total)| FunctionChange {
            name: name.text.clone(),
            place: name.place,
            across_places: name.place == Place::Enclave
                && ordinary.is_some_and(|side| total.0[side].value > 0.0),
            is_marker: name.is_marker,
            is_application: name.is_application,
            own: merged.compare(test, own),
            total: merged.compare(test, total),
        });
        // An interpreter's functions repeat the changes of its application, in their totals alone.
        let is_interpreted = merged.tree.labels().any(|name| name.is_application);
        let key = |FunctionChange { is_application, own, total, .. }: &FunctionChange| {
            let repeats = is_interpreted && !is_application && !own.is_significant();
            (!own.is_significant() && !total.is_significant(), repeats, rank([*own, *total]))
        };
        let functions = functions.sorted_by_key(key).collect();

        let counts = RowMeasure::new(diff, event, test, count_of);
        let times = sgxprof_core::event::is_timed(event)
            .then(|| RowMeasure::new(diff, event, test, time_of));
        let rows = matched.into_iter().map(|((kind, name), rows)| {
            let both = |of: fn(&Row) -> _| DurationPair {
                old: rows[0].and_then(of),
                new: rows[1].and_then(of),
            };
            RowChange {
                kind,
                name: name.clone(),
                count: counts.row(rows),
                nanos: times.as_ref().map(|times| times.row(rows)).unwrap_or_default(),
                p50_nanos: both(|row| row.p50_nanos),
                p99_nanos: both(|row| row.p99_nanos),
            }
        });
        let key = |row: &RowChange| (row.kind == Group::Profiler, rank([row.nanos, row.count]));
        let rows = rows.sorted_by_key(key).collect();

        let (count, nanos) = match event {
            // The whole is always the same share of itself.
            _ if diff.basis.kind == BasisKind::Share => Default::default(),
            Event::Cpu => {
                let all = merged.sums[NodeId::ROOT].total;
                let all = merged.compare(NoiseTest::of_totals(), all);
                let is_time = profiles.iter().any(|profile| profile.cpu_time().is_some());
                if is_time { (Change::default(), all) } else { (all, Change::default()) }
            }
            _ => (counts.all(), times.map(|times| times.all()).unwrap_or_default()),
        };
        let [old, new] = profiles.map(|profile| Presence::new(profile, event));
        let measured = profiles.iter().find_map(|profile| profile.measured(event));
        let unit = measured.map(|recorded| recorded.unit).unwrap_or_default();
        Self { name: diff.event_name(event).into(), old, new, unit, count, nanos, rows, functions }
    }
}

/// Sorts by the first change that is beyond noise, and then by the changes' sizes.
fn rank(changes: [Change; 2]) -> impl Ord {
    let real = changes.map(|change| if change.is_significant() { change.size() } else { 0.0 });
    // Floats that are not negative have the order of their bits.
    Reverse([real, changes.map(|change| change.size())].map(|sizes| sizes.map(f64::to_bits)))
}

/// The counts or the times of one event's rows.
struct RowMeasure<'a> {
    test: NoiseTest,
    of: fn(&Row) -> Option<Amount>,
    /// A side is absent if the event was not measured, or its rows lack this measure.
    sides: [Option<(&'a EventProfile, Amount, Scale)>; 2],
}

impl<'a> RowMeasure<'a> {
    fn new(diff: &Diff<'a>, event: Event, test: NoiseTest, of: fn(&Row) -> Option<Amount>) -> Self {
        let sides = [0, 1].map(|side| {
            let (recorded, mut total) = (diff.profiles[side].measured(event)?, Amount::default());
            for row in recorded.rows.iter().filter(|row| !row.kind.is_apart()) {
                total += of(row)?;
            }
            Some((recorded, total, scale(diff, side, event, total.value, recorded.is_exact)?))
        });
        Self { test, of, sides }
    }

    fn all(&self) -> Change {
        NoiseTest::of_totals()
            .compare(self.sides.map(|side| side.map(|(_, total, scale)| (total, scale))))
    }

    fn row(&self, rows: [Option<&Row>; 2]) -> Change {
        let is_apart = rows.iter().flatten().any(|row| row.kind.is_apart());
        self.test.compare([0, 1].map(|side| {
            let (event, _, scale) = self.sides[side]?;
            // Rows that are counted apart have no samples to be estimated from.
            let would_show = event.is_exact || !is_apart;
            Some((rows[side].map_or(would_show.then(Amount::default), self.of)?, scale))
        }))
    }
}
