//! An event's stacks as one call tree, in which the frames of a function are merged. Its inlined
//! frames stay apart from its others, since their time also counts for the function that holds them.

use rustc_hash::FxHashMap;

use crate::model::{EventProfile, FrameId, StackId, Stacks, Weight};
use crate::report::time::Part;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub depth: u32,
    /// The heaviest of those that were merged. The root has none.
    pub frame: Option<FrameId>,
}

/// The samples of one slot that end in one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leaf {
    pub node: u32,
    pub slot: u16,
    pub part: Part,
    pub weight: Weight,
}

pub struct Tree {
    /// Each is followed by all that it calls. The first is the root.
    pub nodes: Vec<Node>,
    /// Sorted by node and slot.
    pub leaves: Vec<Leaf>,
}

impl Tree {
    pub fn new(event: &EventProfile, stacks: &Stacks, sees_paging: bool) -> Self {
        let Merged { node_of, parents, frames } = Merged::new(event, stacks);
        let positions = preorder(&parents);
        let mut nodes = vec![Node::default(); parents.len()];
        for (node, parent) in parents.iter().enumerate().skip(1) {
            let depth = nodes[positions[*parent as usize] as usize].depth + 1;
            nodes[positions[node] as usize] = Node { depth, frame: Some(frames[node - 1]) };
        }
        let mut leaves = Vec::from_iter(event.cells.iter().map(|cell| Leaf {
            node: positions[node_of[cell.stack.index()] as usize],
            slot: cell.slot,
            part: Part::of(stacks, cell, sees_paging),
            weight: cell.weight,
        }));
        leaves.sort_unstable_by_key(|it| (it.node, it.slot));
        leaves.dedup_by(|next, kept| {
            let is_same = (next.node, next.slot) == (kept.node, kept.slot);
            if is_same {
                kept.weight += next.weight;
            }
            is_same
        });
        Self { nodes, leaves }
    }
}

/// Nodes in the order in which they were found, so that each comes after its parent.
struct Merged {
    /// By stack.
    node_of: Vec<u32>,
    parents: Vec<u32>,
    /// From the second node on.
    frames: Vec<FrameId>,
}

impl Merged {
    fn new(event: &EventProfile, stacks: &Stacks) -> Self {
        let splits = (1..stacks.len())
            .filter_map(|stack| Some((stack, stacks.split(StackId(stack as u32))?)));
        // A sample of no length still counts, so that only unused stacks have no weight.
        let mut weights = vec![0u64; stacks.len()];
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        for cell in &event.cells {
            add(&mut weights[cell.stack.index()], cell.weight.value.max(1));
        }
        for (stack, (callers, _)) in splits.clone().rev() {
            let weight = weights[stack];
            add(&mut weights[callers.index()], weight);
        }

        let (mut node_of, mut parents) = (vec![0; stacks.len()], vec![0]);
        let (mut children, mut candidates) = (FxHashMap::default(), Vec::new());
        for (stack, (callers, frame)) in splits.filter(|(stack, _)| weights[*stack] > 0) {
            let parent = node_of[callers.index()];
            node_of[stack] = *children
                .entry((parent, stacks[frame].function, stacks[frame].is_inlined))
                .or_insert_with(|| {
                    parents.push(parent);
                    parents.len() as u32 - 1
                });
            candidates.push((node_of[stack], frame, weights[stack]));
        }
        candidates.sort_unstable();
        let frames = candidates.chunk_by(|a, b| a.0 == b.0).filter_map(|of_node| {
            let of_frames = of_node.chunk_by(|a, b| a.1 == b.1);
            let heaviest =
                of_frames.max_by_key(|same| same.iter().map(|it| u128::from(it.2)).sum::<u128>());
            Some(heaviest?[0].1)
        });
        Self { node_of, parents, frames: frames.collect() }
    }
}

/// Where each node goes if its descendants are to follow it.
fn preorder(parents: &[u32]) -> Vec<u32> {
    let mut sizes = vec![1; parents.len()];
    for node in (1..parents.len()).rev() {
        sizes[parents[node] as usize] += sizes[node];
    }
    let (mut positions, mut next_child) = (vec![0; parents.len()], vec![1; parents.len()]);
    for node in 1..parents.len() {
        let parent = parents[node] as usize;
        positions[node] = next_child[parent];
        next_child[parent] += sizes[node];
        next_child[node] = positions[node] + 1;
    }
    positions
}
