//! What two recordings hold of one event, in the terms of the test for noise.

use std::ops::AddAssign;

use sgxprof_core::event::Event;

use super::basis::Basis;
use super::names::paired;
use super::noise::{Amount, Change, Exposure, Scale, Test};
use crate::export::tree::{Builder, Name, NodeId, Tree};
use crate::model::{EventProfile, Function, Profile, Row};

pub fn measured(profile: &Profile, event: Event) -> Option<&EventProfile> {
    profile.events.get(&event).filter(|it| !it.is_unmeasured)
}

/// Why all or a part of a recorded event is missing.
pub fn gaps(profile: &Profile, event: Event) -> Vec<String> {
    profile.events.get(&event).map(|it| it.not_measured.clone()).unwrap_or_default()
}

pub fn seconds(profile: &Profile) -> Option<f64> {
    profile.duration.map(|it| it.as_secs_f64()).filter(|it| *it > 0.0)
}

/// For the amounts of one side, which come to `total`. They are estimates if `is_sampled`.
pub fn scale(
    profiles: [&Profile; 2],
    basis: &Basis,
    side: usize,
    event: Event,
    total: f64,
    is_sampled: bool,
) -> Option<Scale> {
    let (own, other) = (measured(profiles[side], event)?, measured(profiles[1 - side], event));
    let is_shared = |why| other.is_some_and(|it| it.not_measured.contains(why));
    Some(Scale {
        exposure: basis.exposures.map_or(Exposure::exact(total), |it| it[side]),
        usual_weight: if is_sampled { total / own.total.samples.max(1) as f64 } else { 0.0 },
        is_partial: !own.not_measured.iter().all(is_shared),
    })
}

/// The old amount and the new.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pair(pub [Amount; 2]);

impl AddAssign for Pair {
    fn add_assign(&mut self, other: Self) {
        self.0[0] += other.0[0];
        self.0[1] += other.0[1];
    }
}

/// The stacks of both recordings, matched by the names and places of their functions.
pub struct Sampled {
    pub tree: Tree<Pair>,
    /// Absent for a recording in which the event was not measured.
    pub scales: [Option<Scale>; 2],
}

impl Sampled {
    pub fn new(profiles: [&Profile; 2], basis: &Basis, event: Event) -> Self {
        let names = paired(profiles);
        // The timer's periods are nearly equal. Other weights depend on the odds and the duration.
        let amount = if event == Event::Cpu { Amount::even } else { Amount::uneven };
        let mut tree = Builder::new();
        for (side, profile) in profiles.into_iter().enumerate() {
            let cells = measured(profile, event).into_iter().flat_map(|it| &it.cells);
            let weights = cells.map(|cell| {
                let mut pair = Pair::default();
                pair.0[side] = amount(cell.weight.value, cell.weight.samples);
                (cell.stack, pair)
            });
            let name_of = |function: &Function| Name::new(&names[side][function], function);
            tree = tree.add(&profile.stacks, name_of, weights);
        }
        let scales = [0, 1].map(|side| {
            let total = measured(profiles[side], event)?.total.value as f64;
            scale(profiles, basis, side, event, total, true)
        });
        Self { tree: tree.finish(), scales }
    }

    pub fn compare(&self, test: Test, pair: Pair) -> Change {
        test.compare([0, 1].map(|side| Some((pair.0[side], self.scales[side]?))))
    }

    /// Each name with its own amount and its total, in which recursion counts once.
    pub fn by_function(&self, event: Event) -> Vec<(&Name, Pair, Pair)> {
        let tree = &self.tree;
        let mut all =
            Vec::from_iter(tree.names().iter().map(|it| (it, Pair::default(), Pair::default())));
        let mut open = vec![0_u32; all.len()];
        // The names from the root on, each with the one that owns what ends in it.
        let mut path: Vec<(usize, usize)> = Vec::new();
        let mut pending = tree.children(NodeId::ROOT).to_vec();
        while let Some(id) = pending.pop() {
            let (node, name) = (&tree[id], tree[id].name.index());
            path.drain(node.depth as usize - 1..).for_each(|(left, _)| open[left] -= 1);
            // The markers that end another event's stacks only repeat its rows.
            let is_passed_on = event != Event::Cpu && tree.name(id).is_marker;
            let owner = path.last().filter(|_| is_passed_on).map_or(name, |(_, owner)| *owner);
            all[owner].1 += node.own;
            if open[name] == 0 {
                all[name].2 += node.total;
            }
            open[name] += 1;
            path.push((name, owner));
            pending.extend(tree.children(id));
        }
        all.split_off(1)
    }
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
