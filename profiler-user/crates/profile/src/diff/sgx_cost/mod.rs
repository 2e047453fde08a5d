//! What SGX costs: the CPU time of a run in an enclave less that of a run outside, by its causes.
//!
//! Both runs are divided by the same rules, so the parts add up to the difference. The order of the
//! two files changes nothing here.

mod parts;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;

use self::parts::{Part, Parts};
use super::Diff;
use super::amounts::{AmountPair, scale};
use super::basis::BasisKind;
use super::matching::MatchedStacks;
use super::noise::{Amount, NoiseTest, Scale};
use super::setting::{Crossing, Setting};
use crate::aggregate::blame;
use crate::export::call_tree::FrameName;
use crate::model::Profile;
use crate::perf_data::Producer;
use crate::report::time::sees_paging;

/// These are listed even without a sample.
const ALWAYS: [Part; 5] =
    [Part::Transitions, Part::Paging, Part::Runtime, Part::SameCode, Part::Kernel];

#[derive(Debug, Serialize)]
pub struct SgxCost {
    old: Setting,
    new: Setting,
    /// It is absent if the recordings do not give CPU time, and then there are no parts.
    total: Option<Extra>,
    /// A part that could not be measured is absent. Its time is in another.
    parts: BTreeMap<Part, Option<Extra>>,
    notes: Vec<String>,
}

/// The time of both runs, divided as the basis has it.
#[derive(Clone, Debug, Serialize)]
struct Extra {
    outside_nanos: f64,
    inside_nanos: f64,
    extra_nanos: f64,
    beyond_noise: bool,
    /// The function that has over half of the extra time.
    mostly_in: Option<String>,
}

/// The time of the run outside and of the run inside, by part and by the code that was running.
type Sums<'a> = FxHashMap<(Part, Option<&'a FrameName>), AmountPair>;

impl SgxCost {
    /// It is absent unless the runs differ in their setting, and `cpu` is compared.
    pub fn new(diff: &Diff, matched: &[MatchedStacks; 2]) -> Option<Self> {
        let crossing = diff.crossing.filter(|_| diff.events.has(Event::Cpu))?;
        let ([old, new], parts, notes) = (crossing.settings, BTreeMap::new(), Vec::new());
        let mut cost = Self { old, new, total: None, parts, notes };
        let scale_of = |side: usize| {
            let total = diff.profiles[side].cpu_time()?.total.value as f64;
            scale(diff, side, Event::Cpu, total, false)
        };
        match [crossing.outside(), crossing.inside()].map(scale_of) {
            _ if diff.basis.kind == BasisKind::Share => cost.notes.push(
                "A recording does not store its length. If both did the same work, give --per run."
                    .into(),
            ),
            [Some(outside), Some(inside)] => cost.divide(diff, crossing, matched, [outside, inside]),
            _ => cost.notes.push(
                "It takes the CPU time of both runs. Record them with sgxprof record -e cpu, or the \
                 ordinary one with perf record -e cpu-clock --call-graph dwarf."
                    .into(),
            ),
        }
        Some(cost)
    }

    fn divide(
        &mut self,
        diff: &Diff,
        crossing: Crossing,
        matched: &[MatchedStacks; 2],
        scales: [Scale; 2],
    ) {
        let inside = diff.profiles[crossing.inside()];
        let (sums, faults) = add_up(diff, crossing, matched);
        let rates =
            |pair: &AmountPair| [0, 1].map(|at| pair.0[at].value / scales[at].exposure.size);
        let extra = |pair: &AmountPair| rates(pair)[1] - rates(pair)[0];
        let inside_time = |is_wanted: &dyn Fn(Part, Option<&FrameName>) -> bool| -> f64 {
            let wanted = sums.iter().filter(|((part, label), _)| is_wanted(*part, *label));
            wanted.map(|(_, pair)| pair.0[1].value).sum()
        };
        let is_opaque = inside_time(&|part, _| part == Part::Unsplit)
            > inside_time(&|part, label| {
                matches!(part, Part::SameCode | Part::Runtime)
                    && label.is_some_and(|label| label.place == Place::Enclave)
            });
        // The CPU's exit and resume count as time of the instruction that has faulted. Faults whose
        // stacks are not known are taken to be spread as the others are.
        let for_each_known = inside_time(&|part, _| part == Part::Paging)
            / faults.values().sum::<f64>().max(1.0)
            / scales[1].exposure.size;
        let pages = |label: Option<&FrameName>, extra: f64| {
            let own = label.and_then(|label| faults.get(label));
            own.is_some_and(|own| extra > 0.0 && own * for_each_known >= extra / 2.0)
        };

        let mut by_part = BTreeMap::from(ALWAYS.map(|part| (part, Vec::new())));
        for (&(part, label), pair) in &sums {
            let part = match part {
                Part::SameCode | Part::Runtime if is_opaque => Part::Unsplit,
                Part::SameCode if pages(label, extra(pair)) => Part::CodeThatPages,
                part => part,
            };
            by_part.entry(part).or_default().push((label, *pair));
        }
        let test = NoiseTest::among(by_part.len());
        let sum_up = |items: &[(Option<&FrameName>, AmountPair)]| {
            let mut sum = AmountPair::default();
            items.iter().for_each(|(_, pair)| sum += *pair);
            let change = test.compare([0, 1].map(|at| Some((sum.0[at], scales[at]))));
            let largest = items.iter().max_by(|a, b| extra(&a.1).total_cmp(&extra(&b.1)));
            let is_most = |pair: &AmountPair| extra(&sum) > 0.0 && extra(pair) > extra(&sum) / 2.0;
            let most = largest.filter(|(_, pair)| change.is_significant() && is_most(pair));
            Extra {
                outside_nanos: rates(&sum)[0],
                inside_nanos: rates(&sum)[1],
                extra_nanos: extra(&sum),
                beyond_noise: change.is_significant(),
                mostly_in: most
                    .and_then(|it| it.0)
                    .filter(|it| !it.is_marker)
                    .map(|it| it.text.clone()),
            }
        };
        let all = Vec::from_iter(by_part.values().flatten().copied());
        self.total = Some(Extra { mostly_in: None, ..sum_up(&all) });

        let is_ours = inside.origin.producer == Producer::Sgxprof;
        let is_real = crossing.settings[crossing.inside()] == Setting::Enclave;
        let unmeasured = [
            (Part::Transitions, !is_ours),
            (Part::Paging, is_real && !sees_paging(inside)),
            (Part::Runtime, is_opaque),
            (Part::SameCode, is_opaque),
        ];
        let unmeasured = FxHashSet::from_iter(unmeasured.iter().filter(|it| it.1).map(|it| it.0));
        self.parts.extend(by_part.iter().map(|(part, items)| {
            (*part, (!items.is_empty() || !unmeasured.contains(part)).then(|| sum_up(items)))
        }));
        self.notes = self.remarks(diff, crossing);
    }
}

/// Also returns the time of the page faults that each function in the enclave has caused.
fn add_up<'a>(
    diff: &Diff<'a>,
    crossing: Crossing,
    matched: &'a [MatchedStacks<'a>; 2],
) -> (Sums<'a>, FxHashMap<&'a FrameName, f64>) {
    let (mut sums, mut faults) = (Sums::default(), FxHashMap::default());
    for (at, side) in [crossing.outside(), crossing.inside()].into_iter().enumerate() {
        let profile: &Profile = diff.profiles[side];
        let (cells, own) = (&profile.events[&Event::Cpu].cells, &matched[side]);
        let parts = Parts::new(profile, cells, own, &matched[1 - side]);
        for cells in cells.chunk_by(|a, b| a.stack == b.stack) {
            let part = parts.of(&cells[0]);
            // The kernel works for the user code that has entered it.
            let frames =
                own.stacks().shown(own.stack(cells[0].stack)).filter(|it| it.has_own_row());
            let frames = frames.skip_while(|shown| shown.function.place == Place::Kernel);
            let owner = blame(frames).map(|blame| blame.owner.frame.function);
            let label = owner.map(|function| own.label(function));
            let mut amount = Amount::default();
            cells.iter().for_each(|it| amount += Amount::even(it.weight.value, it.weight.samples));
            let label = label.filter(|_| part != Part::Startup);
            sums.entry((part, label)).or_default().0[at] += amount;
            if let Some(label) = label.filter(|label| part == Part::Paging && !label.is_marker) {
                *faults.entry(label).or_default() += amount.value;
            }
        }
    }
    (sums, faults)
}
