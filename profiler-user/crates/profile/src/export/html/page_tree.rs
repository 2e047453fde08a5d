//! An event's call tree in the flat form that the page reads.
//!
//! The frames of a function are merged, but its inlined frames stay apart from its others, since
//! their time also counts for the function that holds them.

use crate::export::call_tree::{CallTree, NodeId};
use crate::model::{EventProfile, FrameId, StackId, Stacks, Weight};
use crate::report::time::TimePart;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageNode {
    pub depth: u32,
    /// The heaviest of the frames that were merged into the node. The root has none.
    pub frame: Option<FrameId>,
}

/// The samples of one slot that end in one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leaf {
    pub node: u32,
    pub slot: u16,
    pub part: TimePart,
    pub weight: Weight,
}

pub struct PageTree {
    /// Each is followed by all that it calls. The first is the root.
    pub nodes: Vec<PageNode>,
    /// They are sorted by node and slot.
    pub leaves: Vec<Leaf>,
}

impl PageTree {
    pub fn new(event: &EventProfile, stacks: &Stacks, sees_paging: bool) -> Self {
        let weights = inclusive_weights(event, stacks);
        let used = (0..stacks.len() as u32).map(StackId).filter(|stack| weights[stack.index()] > 0);
        let mut tree = CallTree::new(Default::default());
        let ends = tree.add(stacks, used.clone(), |frame| (frame.function, frame.is_inlined));

        let mut node_by_stack = vec![NodeId::ROOT; stacks.len()];
        let mut candidates = Vec::new();
        for (stack, node) in used.zip(ends) {
            node_by_stack[stack.index()] = node;
            let weight = weights[stack.index()];
            candidates.extend(stacks.split(stack).map(|(_, frame)| (node, frame, weight)));
        }
        let frames = heaviest_frames(candidates);

        let (mut positions, mut nodes) = (vec![0; tree.nodes().len()], Vec::new());
        for (position, node) in (0..).zip(tree.preorder()) {
            positions[node.index()] = position;
            let frame = node.index().checked_sub(1).map(|index| frames[index]);
            nodes.push(PageNode { depth: tree.depth(node), frame });
        }
        let mut leaves = Vec::from_iter(event.cells.iter().map(|cell| Leaf {
            node: positions[node_by_stack[cell.stack.index()].index()],
            slot: cell.slot,
            part: TimePart::of(stacks, cell, sees_paging),
            weight: cell.weight,
        }));
        leaves.sort_unstable_by_key(|leaf| (leaf.node, leaf.slot));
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

/// Returns, for each stack, the weight of the samples that end in it or pass through it. A sample
/// of no length counts as 1, so that only unused stacks have no weight.
fn inclusive_weights(event: &EventProfile, stacks: &Stacks) -> Vec<u64> {
    let mut weights = vec![0u64; stacks.len()];
    for cell in &event.cells {
        let sum = &mut weights[cell.stack.index()];
        *sum = sum.saturating_add(cell.weight.value.max(1));
    }
    for stack in (0..stacks.len() as u32).rev().map(StackId) {
        if let Some((callers, _)) = stacks.split(stack) {
            weights[callers.index()] =
                weights[callers.index()].saturating_add(weights[stack.index()]);
        }
    }
    weights
}

/// Returns, in the order of the nodes, the frame that has the most weight in each.
fn heaviest_frames(mut candidates: Vec<(NodeId, FrameId, u64)>) -> Vec<FrameId> {
    candidates.sort_unstable();
    let heaviest = candidates.chunk_by(|a, b| a.0 == b.0).filter_map(|of_node| {
        let of_frames = of_node.chunk_by(|a, b| a.1 == b.1);
        let weight =
            |same: &&[(_, _, u64)]| same.iter().map(|entry| u128::from(entry.2)).sum::<u128>();
        Some(of_frames.max_by_key(weight)?[0].1)
    });
    heaviest.collect()
}
