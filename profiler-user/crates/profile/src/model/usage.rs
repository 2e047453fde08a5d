//! An event's weight by function.

use super::{EventProfile, FunctionId, Stacks, Weight};
use crate::aggregate::SelfAndTotal;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FunctionUsage {
    pub function: FunctionId,
    /// The weight of the samples that end in it.
    pub own: Weight,
    /// The weight of the samples that have it anywhere. Recursion counts once.
    pub total: Weight,
}

impl FunctionUsage {
    /// The functions that occur, by their own weight and then by their total.
    pub fn of(event: &EventProfile, stacks: &Stacks) -> Vec<Self> {
        let mut sums = vec![SelfAndTotal::default(); stacks.functions().len()];
        for (number, cells) in event.cells.chunk_by(|a, b| a.stack == b.stack).enumerate() {
            let weight = cells.iter().map(|cell| cell.weight).sum();
            for (depth, function) in stacks.calls(cells[0].stack).enumerate() {
                sums[function.index()].add(number, weight, depth == 0);
            }
        }
        let usage = |(function, SelfAndTotal { own, total, .. })| Self { function, own, total };
        let mut all = Vec::from_iter((0..).map(FunctionId).zip(sums).map(usage));
        all.retain(|usage| usage.total.samples > 0);
        all.sort_by(|a, b| {
            let by_weight = (b.own.value, b.total.value).cmp(&(a.own.value, a.total.value));
            by_weight.then_with(|| stacks[a.function].cmp(&stacks[b.function]))
        });
        all
    }
}
