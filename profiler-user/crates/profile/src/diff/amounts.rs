//! What two recordings hold of one event, in the terms of the test for noise.

use std::ops::AddAssign;

use sgxprof_core::event::Event;

use super::Diff;
use super::matching::MatchedStacks;
use super::noise::{Amount, Change, Exposure, NoiseTest, Scale};
use crate::aggregate::blame;
use crate::export::call_tree::{CallTree, FrameName, NodeSums};
use crate::model::{Frame, Row, StackId, Stacks};

/// Returns the scale for the amounts of one side, which add up to `total`. They are exact, or else
/// estimates from samples.
pub fn scale(diff: &Diff, side: usize, event: Event, total: f64, is_exact: bool) -> Option<Scale> {
    let own = diff.profiles[side].measured(event)?;
    let other = diff.profiles[1 - side].measured(event);
    let is_shared = |why| other.is_some_and(|other| other.not_measured.contains(why));
    Some(Scale {
        exposure: diff.basis.exposures.map_or(Exposure::exact(total), |exposures| exposures[side]),
        usual_weight: if is_exact { 0.0 } else { total / own.total.samples.max(1) as f64 },
        is_partial: !own.not_measured.iter().all(is_shared),
    })
}

/// The old amount and the new.
#[derive(Clone, Copy, Debug, Default)]
pub struct AmountPair(pub [Amount; 2]);

impl AddAssign for AmountPair {
    fn add_assign(&mut self, other: Self) {
        self.0[0] += other.0[0];
        self.0[1] += other.0[1];
    }
}

/// The stacks of both recordings, matched by the names and places of their functions.
pub struct MergedStacks {
    pub tree: CallTree<FrameName>,
    pub sums: NodeSums<AmountPair>,
    /// Each stack's amount, in the node of the function that it is blamed on.
    blamed: NodeSums<AmountPair>,
    /// A recording in which the event was not measured has none.
    pub scales: [Option<Scale>; 2],
}

impl MergedStacks {
    /// The tree is for flame graphs.
    pub fn new(diff: &Diff, event: Event) -> Self {
        Self::of(diff, event, &MatchedStacks::for_graphs(diff))
    }

    pub fn of(diff: &Diff, event: Event, matched: &[MatchedStacks; 2]) -> Self {
        // The timer's periods are nearly equal. Other weights depend on the odds and the duration.
        let amount = if event == Event::Cpu { Amount::even } else { Amount::uneven };
        let (mut tree, mut weights) = (CallTree::new(FrameName::root()), Vec::new());
        for (side, profile) in diff.profiles.into_iter().enumerate() {
            let cells = profile.measured(event).map_or(&[][..], |measured| &measured.cells);
            let own = &matched[side];
            let name_of = |frame: &Frame| own.label(frame.function).clone();
            let ends = tree.add(own.stacks(), cells.iter().map(|it| own.stack(it.stack)), name_of);
            let mut latest = None;
            for (node, cell) in ends.into_iter().zip(cells) {
                let mut pair = AmountPair::default();
                pair.0[side] = amount(cell.weight.value, cell.weight.samples);
                let depth = || owners_depth(own.stacks(), own.stack(cell.stack));
                let known = latest.filter(|(stack, _)| *stack == cell.stack);
                let (_, owner) = *latest
                    .insert(known.unwrap_or_else(|| (cell.stack, tree.ancestor(node, depth()))));
                weights.push((node, owner, pair));
            }
        }
        let scales = [0, 1].map(|side| {
            let total = diff.profiles[side].measured(event)?.total.value as f64;
            scale(diff, side, event, total, false)
        });
        let sums = tree.sums(weights.iter().map(|(node, _, pair)| (*node, *pair)));
        let blamed = tree.sums(weights.iter().map(|(_, owner, pair)| (*owner, *pair)));
        Self { tree, sums, blamed, scales }
    }

    pub fn compare(&self, test: NoiseTest, pair: AmountPair) -> Change {
        test.compare([0, 1].map(|side| Some((pair.0[side], self.scales[side]?))))
    }

    /// Returns each name with its own amount and its total, in which recursion counts once.
    pub fn by_function(&self) -> Vec<(&FrameName, AmountPair, AmountPair)> {
        let tree = &self.tree;
        let zero = AmountPair::default();
        let mut all = Vec::from_iter(tree.labels().map(|name| (name, zero, zero)));
        let mut times_on_path = vec![0_u32; all.len()];
        let mut path: Vec<usize> = Vec::new();
        for node in tree.preorder() {
            let Some(name) = tree.label_index(node) else { continue };
            for left in path.drain(tree.depth(node) as usize - 1..) {
                times_on_path[left] -= 1;
            }
            all[name].1 += self.blamed[node].own;
            if times_on_path[name] == 0 {
                all[name].2 += self.sums[node].total;
            }
            times_on_path[name] += 1;
            path.push(name);
        }
        all
    }
}

/// How many shown frames lie between the end of a stack and the function whose own amount it is. An
/// inlined function is one like any other here.
fn owners_depth(stacks: &Stacks, stack: StackId) -> usize {
    let owner = blame(stacks.before_markers(stack)).map(|blame| blame.owner);
    let owner = owner.or_else(|| stacks.shown(stack).last());
    owner.map_or(0, |owner| owner.depth)
}

/// Even an exact count differs from run to run, as one of independent events would.
pub fn count_of(row: &Row) -> Option<Amount> {
    Some(Amount::uneven(row.count, row.samples.unwrap_or(row.count)))
}

/// The time of an exact row varies more if it has a tail, which its longest and its p99 show.
pub fn time_of(row: &Row) -> Option<Amount> {
    let nanos = row.nanos?;
    let (None, Some(longest)) = (row.samples, row.max_nanos) else {
        return Some(Amount::uneven(nanos, row.samples.unwrap_or(row.count)));
    };
    let others = Amount::uneven(nanos.saturating_sub(longest), row.count.saturating_sub(1));
    let tail = (row.count / 100) as f64 * (row.p99_nanos.unwrap_or(0) as f64).powi(2);
    let (value, longest) = (nanos as f64, longest.max(1) as f64);
    let squares = longest.powi(2) + others.squares.max(tail);
    Some(Amount { value, squares: squares.min(longest * value) })
}
