//! An event's weight by function.

use super::{EventProfile, FunctionId, Stacks, Weight};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub function: FunctionId,
    /// Of the samples that end in it.
    pub own: Weight,
    /// Of the samples that have it anywhere. Recursion counts once.
    pub total: Weight,
}

impl Usage {
    /// The functions that occur, by their own weight and then by their total.
    pub fn of(event: &EventProfile, stacks: &Stacks) -> Vec<Self> {
        let ids = (0..stacks.functions().len() as u32).map(FunctionId);
        let mut all: Vec<_> = ids.map(|function| Self { function, ..Self::default() }).collect();
        let mut counted_in = vec![usize::MAX; all.len()];
        for (index, same) in event.cells.chunk_by(|a, b| a.stack == b.stack).enumerate() {
            let mut weight = Weight::default();
            same.iter().for_each(|cell| weight += cell.weight);
            for (depth, function) in stacks.calls(same[0].stack).enumerate() {
                let usage = &mut all[function.index()];
                if depth == 0 {
                    usage.own += weight;
                }
                if std::mem::replace(&mut counted_in[function.index()], index) != index {
                    usage.total += weight;
                }
            }
        }
        all.retain(|it| it.total.samples > 0);
        all.sort_by(|a, b| {
            let by_weight = (b.own.value, b.total.value).cmp(&(a.own.value, a.total.value));
            by_weight.then_with(|| stacks[a.function].cmp(&stacks[b.function]))
        });
        all
    }
}
