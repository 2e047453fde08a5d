//! Finds the functions whose CPU time grew.
//!
//! A function's own time here includes the kernel's work for it, inlined code, code without a name, and
//! callees that only one of the runs has. So a function that was renamed, inlined or split off changes
//! nothing: its time is its caller's on both sides.

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use sgxprof_core::event::Event;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use super::cpu::{CpuTime, Variation, times};
use super::figure::Figure;
use super::{Check, Judge, LEAST_SHARE, Subject};
use crate::aggregate::StackFrame;
use crate::diff::matching::MatchedStacks;
use crate::diff::noise::NoiseTest;
use crate::export::call_tree::FrameName;
use crate::model::{StackId, Stacks};

/// An index into the labels of both runs. The caller of all outermost functions has the last one.
type Label = usize;

/// The old and the new time of a function that both runs have.
#[derive(Clone, Default)]
struct Times {
    own: [CpuTime; 2],
    total: [CpuTime; 2],
    /// The new own time, by the caller, and by the callee in it that only the new run has.
    by_caller: FxHashMap<Label, f64>,
    by_new_callee: FxHashMap<Label, f64>,
}

/// Returns a check for each function that has failed.
pub fn failures(judge: Judge, mut variation: Variation, totals: [CpuTime; 2]) -> Vec<Check> {
    let matched = MatchedStacks::whole(judge.diff);
    let labels: IndexSet<&FrameName, FxBuildHasher> =
        matched.iter().flat_map(MatchedStacks::labels).collect();
    let (all, root) = (add_up(judge, &matched, &labels), labels.len());

    // A function seems to grow if fewer stacks were unreadable than before.
    let [old, new] = [0, 1].map(|side| {
        all[root].total[side].steady.value.max(1.0) / totals[side].steady.value.max(1.0)
    });
    variation.allowance += (new / old - 1.0).max(0.0);

    let whole = variation.figure(totals);
    let least = LEAST_SHARE * whole.rates()[0];
    let is_large = |times: &&Times| variation.figure(times.own).rates()[1] > least;
    let test = NoiseTest::among(2 * all.iter().filter(is_large).count());
    let has_grown = |figure: &Figure| {
        judge.limit.is_exceeded_by_part(figure.rates(), whole.rates()[0])
            && figure.grew_beyond_noise(test)
    };
    let unit = judge.diff.profiles[0].events[&Event::Cpu].unit;
    let failure = |kind, label: Label, figure: &Figure| Check {
        name: Some(labels[label].text.clone()),
        place: Some(labels[label].place),
        failed: true,
        ..judge.check(kind, unit, figure, test)
    };

    let by_own_time = all.iter().enumerate().filter_map(|(label, times)| {
        let own = Some(variation.figure(times.own)).filter(has_grown)?;
        let is_most = |part: f64| part >= own.growth() / 2.0;
        let from_callers = times.by_caller.iter().map(|(caller, time)| {
            let lost = -variation.figure(all[*caller].own).growth();
            lost.clamp(0.0, time / own.scales[1].exposure.size)
        });
        // Time that has come from its callees or from its callers has only moved.
        if !is_most(variation.figure(times.total).growth()) || is_most(from_callers.sum()) {
            return None;
        }
        let callees = times.by_new_callee.iter().map(|(callee, time)| (*time, *callee));
        let callee = callees.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let callee = callee.filter(|(time, _)| is_most(time / own.scales[1].exposure.size));
        let callee = callee.map(|(_, callee)| callee);
        let named = if label == root { callee? } else { label };
        let new_callee = callee.filter(|it| *it != named).map(|it| labels[it].text.clone());
        Some(Check { new_callee, ..failure(Subject::Function, named, &own) })
    });
    let growth = |check: &Check| check.new - check.old;
    let found = Vec::from_iter(by_own_time.sorted_by(|a, b| growth(b).total_cmp(&growth(a))));
    if !found.is_empty() {
        return found;
    }

    // Growth can be spread over many callees. Unless the whole run has it too, it has only moved from
    // another caller. All of a function's callers share it, so only the clearest case is named.
    let totals = all[..root].iter().map(|times| variation.figure(times.total)).enumerate();
    let grown = totals.filter(|(_, it)| has_grown(it) && whole.growth() >= it.growth() / 2.0);
    let clarity = |figure: &Figure| figure.growth() / figure.rates()[1].sqrt();
    let clearest = grown.max_by(|a, b| clarity(&a.1).total_cmp(&clarity(&b.1)));
    Vec::from_iter(clearest.map(|(label, it)| failure(Subject::FunctionWithCallees, label, &it)))
}

fn add_up(
    judge: Judge,
    matched: &[MatchedStacks; 2],
    labels: &IndexSet<&FrameName, FxBuildHasher>,
) -> Vec<Times> {
    let root = labels.len();
    let by_function = matched.each_ref().map(|side| {
        Vec::from_iter(side.labels().iter().filter_map(|label| labels.get_index_of(label)))
    });
    let chains = |side: usize| {
        let (profile, by_function) = (judge.diff.profiles[side], &by_function[side]);
        let readable = times(profile).filter(|(stack, _)| !is_unread(&profile.stacks, *stack));
        readable.map(move |(stack, time)| {
            let owners = owners(matched[side].stacks(), matched[side].stack(stack));
            (Vec::from_iter(owners.map(|index| by_function[index]).chain([root])), time)
        })
    };
    let mut is_sampled = vec![[false; 2]; root + 1];
    for side in [0, 1] {
        chains(side).flat_map(|(chain, _)| chain).for_each(|label| is_sampled[label][side] = true);
    }
    let is_in_both = |label: &Label| *label == root || is_sampled[*label] == [true; 2];

    let mut all = vec![Times::default(); root + 1];
    for side in [0, 1] {
        for (chain, time) in chains(side) {
            let shared = Vec::from_iter(chain.iter().copied().filter(is_in_both).unique());
            for label in &shared {
                all[*label].total[side] += time;
            }
            let owner = &mut all[shared[0]];
            owner.own[side] += time;
            if side == 1 {
                let new_callee = chain.iter().take_while(|label| !is_in_both(label)).last();
                let parts =
                    [(&mut owner.by_caller, shared.get(1)), (&mut owner.by_new_callee, new_callee)];
                for (sums, label) in parts.into_iter().filter_map(|(a, b)| Some((a, b?))) {
                    *sums.entry(*label).or_default() += time.steady.value;
                }
            }
        }
    }
    all
}

/// How many of an enclave's stacks can be read depends on the machine's load.
fn is_unread(stacks: &Stacks, stack: StackId) -> bool {
    let names = [Marker::Enclave, Marker::Unconfirmed].map(Marker::name);
    let mut functions = stacks.calls(stack).map(|id| &stacks[id]);
    functions.any(|function| function.is_marker && names.contains(&&*function.identity.name))
}

/// The indices of the functions that could own a stack's time, from its end on. In an interpreted
/// program those are the application's.
fn owners(stacks: &Stacks, stack: StackId) -> impl Iterator<Item = usize> {
    let is_interpreted = stacks.shown(stack).any(|shown| shown.is_application());
    let owners = stacks.shown(stack).filter(move |shown| {
        let is_user = !matches!(shown.place(), Place::Kernel | Place::GuestKernel);
        is_user
            && shown.has_own_row()
            && !shown.is_marker()
            && !shown.is_nameless()
            && shown.is_application() == is_interpreted
    });
    owners.map(|shown| shown.frame.function.index())
}
