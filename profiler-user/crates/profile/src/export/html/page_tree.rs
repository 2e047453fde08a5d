//! An event's call tree in the flat form that the page reads.
//!
//! The frames of a function are merged, but its inlined frames stay apart from its others, since
//! their time also counts for the function that holds them. Those of an application count
//! for themselves, and are merged too.

use crate::export::call_tree::{CallTree, NodeId};
use crate::model::{EventProfile, Frame, FrameId, FunctionId, StackId, Stacks, Weight};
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
    /// How many calls above the node the function is whose own time this is.
    pub owner: u32,
    /// The owner's frame, if it is one of an application.
    pub line: Option<FrameId>,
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
        let ends = tree.add(stacks, used.clone(), |frame| page_function(frame, stacks));

        let mut node_by_stack = vec![NodeId::ROOT; stacks.len()];
        let mut candidates = Vec::new();
        for (stack, node) in used.zip(ends) {
            node_by_stack[stack.index()] = node;
            let weight = weights[stack.index()];
            let frame = stacks.split(stack).and_then(|(_, frame)| stacks.shown_as(frame));
            candidates.extend(frame.or(stacks.stand_in(stack)).map(|frame| (node, frame, weight)));
        }
        let frames = heaviest_frames(candidates);

        let (mut positions, mut nodes) = (vec![0; tree.nodes().len()], Vec::new());
        for (position, node) in (0..).zip(tree.preorder()) {
            positions[node.index()] = position;
            let frame = node.index().checked_sub(1).map(|index| frames[index]);
            nodes.push(PageNode { depth: tree.depth(node), frame });
        }
        let mut leaves = Vec::new();
        for cells in event.cells.chunk_by(|a, b| a.stack == b.stack) {
            let stack = cells[0].stack;
            let owner = stacks.blame(stack).map(|blame| blame.owner);
            let part = TimePart::of(stacks, &cells[0], sees_paging);
            leaves.extend(cells.iter().map(|cell| Leaf {
                node: positions[node_by_stack[stack.index()].index()],
                slot: cell.slot,
                part,
                weight: cell.weight,
                owner: owner.map_or(0, |owner| owner.depth as u32),
                line: owner.filter(|owner| owner.function.is_application).map(|owner| owner.id),
            }));
        }
        let key = |leaf: &Leaf| (leaf.node, leaf.slot, leaf.part as u8, leaf.line);
        leaves.sort_unstable_by_key(key);
        leaves.dedup_by(|next, kept| {
            let is_same = key(next) == key(kept);
            if is_same {
                kept.weight += next.weight;
            }
            is_same
        });
        Self { nodes, leaves }
    }
}

/// What the page takes for one function: an id, and whether it counts for its holder.
pub fn page_function(frame: &Frame, stacks: &Stacks) -> (FunctionId, bool) {
    (frame.function, frame.is_inlined && !stacks[frame.function].is_application)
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
