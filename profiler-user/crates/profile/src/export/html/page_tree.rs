//! An event's call tree in the flat form that the page reads.
//!
//! The frames of a function are merged, but its inlined frames stay apart from its others, since
//! their time also counts for the function that holds them. Those of an application count
//! for themselves, and are merged too.

use super::groups::Membership;
use crate::export::Interner;
use crate::export::call_tree::{CallTree, NodeId};
use crate::model::{Cell, EventProfile, Frame, FrameId, FunctionId, StackId, Stacks, Weight};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageNode {
    pub depth: u32,
    /// The heaviest of the frames that were merged into the node. The root has none.
    pub frame: Option<FrameId>,
}

/// Some stacks have another frame at a node than its heaviest, and so another line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Detour {
    /// The number of the one before it on the way from the root, or 0.
    pub before: u32,
    pub node: u32,
    pub frame: FrameId,
}

/// The samples that agree in all that the page can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leaf {
    /// Where their stacks end.
    pub node: u32,
    pub slot: u16,
    pub groups: Membership,
    /// The number of their last detour, or 0.
    pub detour: u32,
    /// As in [`Cell`].
    pub earlier: u64,
    pub weight: Weight,
    pub count: u64,
    /// How many calls above the node the code ends, and an event's markers begin.
    pub end: u32,
    /// How many calls above the node the function is whose own time this is.
    pub owner: u32,
    /// The owner's frame, if it is one of an application.
    pub line: Option<FrameId>,
}

pub struct PageTree {
    /// Each is followed by all that it calls. The first is the root.
    pub nodes: Vec<PageNode>,
    /// They are numbered from 1 on.
    pub detours: Interner<Detour>,
    /// They are sorted by node and slot.
    pub leaves: Vec<Leaf>,
}

impl PageTree {
    pub fn new(
        event: &EventProfile,
        stacks: &Stacks,
        mut groups_of: impl FnMut(&Cell) -> Membership,
    ) -> Self {
        let weights = inclusive_weights(event, stacks);
        let used = (0..stacks.len() as u32).map(StackId).filter(|stack| weights[stack.index()] > 0);
        let mut tree = CallTree::new(Default::default());
        let ends = tree.add(stacks, used.clone(), |frame| page_function(frame, stacks));

        let mut node_by_stack = vec![NodeId::ROOT; stacks.len()];
        let mut candidates = Vec::new();
        for (stack, node) in used.clone().zip(ends) {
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
        let position = |stack: StackId| positions[node_by_stack[stack.index()].index()];

        let (mut detours, mut detour_by_stack) = (Interner::default(), vec![0; stacks.len()]);
        for (stack, (callers, frame)) in used.filter_map(|it| Some((it, stacks.split(it)?))) {
            let (before, node) = (detour_by_stack[callers.index()], position(stack));
            let other = stacks.shown_as(frame).filter(|it| Some(*it) != nodes[node as usize].frame);
            let number = |frame| detours.insert_full(Detour { before, node, frame }).0 as u32 + 1;
            detour_by_stack[stack.index()] = other.map_or(before, number);
        }

        let mut leaves = Vec::new();
        for cells in event.cells.chunk_by(|a, b| a.stack == b.stack) {
            let stack = cells[0].stack;
            let owner = stacks.blame(stack).map(|blame| blame.owner);
            let end = stacks.before_markers(stack).next().map_or(0, |shown| shown.depth as u32);
            leaves.extend(cells.iter().map(|cell| Leaf {
                node: position(stack),
                slot: cell.slot,
                groups: groups_of(cell),
                detour: detour_by_stack[stack.index()],
                earlier: cell.earlier,
                weight: cell.weight,
                count: cell.count,
                end,
                owner: owner.map_or(0, |owner| owner.depth as u32),
                line: owner.filter(|owner| owner.function.is_application).map(|owner| owner.id),
            }));
        }
        let key = |leaf: &Leaf| (leaf.node, leaf.slot, leaf.groups, leaf.detour, leaf.earlier);
        leaves.sort_unstable_by_key(key);
        leaves.dedup_by(|next, kept| {
            let is_same = key(next) == key(kept);
            if is_same {
                kept.weight += next.weight;
                kept.count = kept.count.saturating_add(next.count);
            }
            is_same
        });
        Self { nodes, detours, leaves }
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
