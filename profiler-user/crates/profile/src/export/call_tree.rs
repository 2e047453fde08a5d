//! The call tree behind folded stacks, both flame graphs and comparisons.
//!
//! Each user chooses a label for every frame, and frames with equal labels under one parent become
//! one node. Nothing here recurses, because stacks can be very deep.

use std::hash::Hash;
use std::ops::{AddAssign, Index};

use sgxprof_core::place::Place;

use super::Interner;
use crate::model::{Frame, FrameId, Function, StackId, Stacks};

/// A label that merges frames by the name and the place of their function.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameName {
    pub text: String,
    pub place: Place,
    pub is_marker: bool,
    pub is_application: bool,
}

impl FrameName {
    pub fn new(text: impl Into<String>, function: &Function) -> Self {
        let &Function { place, is_marker, is_application, .. } = function;
        Self { text: text.into(), place, is_marker, is_application }
    }

    pub fn root() -> Self {
        Self { text: "all".into(), place: Place::Host, is_marker: true, is_application: false }
    }

    /// The start of a tooltip's details, such as `enclave, `.
    pub fn place_prefix(&self) -> String {
        let kind = if self.is_application { "application, " } else { "" };
        if self.is_marker { String::new() } else { format!("{kind}{}, ", self.place.name()) }
    }
}

/// Nodes are numbered as they are added, so a node's id is above its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// The root stands for the empty stack.
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct CallTree<L> {
    root_label: L,
    labels: Interner<L>,
    /// Entry N holds the parent and the index of the label of node N + 1.
    edges: Interner<(NodeId, u32)>,
    depths: Vec<u32>,
}

impl<L: Eq + Hash> CallTree<L> {
    pub fn new(root_label: L) -> Self {
        Self {
            root_label,
            labels: Interner::default(),
            edges: Interner::default(),
            depths: vec![0],
        }
    }

    /// Adds the shown frames of the `wanted` stacks, and returns the node in which each of them ends.
    pub fn add(
        &mut self,
        stacks: &Stacks,
        wanted: impl IntoIterator<Item = StackId>,
        label_of: impl Fn(&Frame) -> L,
    ) -> Vec<NodeId> {
        let mut label_by_frame = vec![None; stacks.frames().len()];
        let mut node_by_stack = vec![None; stacks.len()];
        let (mut missing, mut ends) = (Vec::new(), Vec::new());
        let mut call = |tree: &mut Self, caller: NodeId, frame: Option<FrameId>| {
            let Some(frame) = frame else { return caller };
            let intern = || tree.labels.insert_full(label_of(&stacks[frame])).0 as u32;
            let label = *label_by_frame[frame.index()].get_or_insert_with(intern);
            tree.child(caller, label)
        };
        for whole in wanted {
            let mut stack = whole;
            while node_by_stack[stack.index()].is_none()
                && let Some((callers, leaf)) = stacks.split(stack)
            {
                missing.push((stack, leaf));
                stack = callers;
            }
            let mut node = node_by_stack[stack.index()].unwrap_or(NodeId::ROOT);
            while let Some((stack, frame)) = missing.pop() {
                node = call(self, node, stacks.shown_as(frame));
                node_by_stack[stack.index()] = Some(node);
            }
            ends.push(call(self, node, stacks.stand_in(whole)));
        }
        ends
    }

    fn child(&mut self, parent: NodeId, label: u32) -> NodeId {
        let (index, is_new) = self.edges.insert_full((parent, label));
        if is_new {
            self.depths.push(self.depth(parent) + 1);
        }
        NodeId(index as u32 + 1)
    }
}

impl<L> CallTree<L> {
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = NodeId> + use<L> {
        (0..self.depths.len() as u32).map(NodeId)
    }

    /// The labels of all nodes but the root, each once.
    pub fn labels(&self) -> impl Iterator<Item = &L> {
        self.labels.iter()
    }

    pub fn label(&self, node: NodeId) -> &L {
        self.label_index(node).map_or(&self.root_label, |index| &self.labels[index])
    }

    /// The index of the node's label in [`Self::labels`]. The root has none.
    pub fn label_index(&self, node: NodeId) -> Option<usize> {
        Some(self.edges[node.index().checked_sub(1)?].1 as usize)
    }

    pub fn depth(&self, node: NodeId) -> u32 {
        self.depths[node.index()]
    }

    /// `node` must not be the root.
    fn parent(&self, node: NodeId) -> NodeId {
        self.edges[node.index() - 1].0
    }

    /// The node that lies so many calls nearer to the root. There must be one.
    pub fn ancestor(&self, node: NodeId, calls: usize) -> NodeId {
        (0..calls).fold(node, |node, _| self.parent(node))
    }

    /// Adds up the weights of stacks, each of which is given with the node in which it ends.
    pub fn sums<W: Copy + Default + AddAssign>(
        &self,
        weights: impl IntoIterator<Item = (NodeId, W)>,
    ) -> NodeSums<W> {
        let mut sums = vec![NodeSum::<W>::default(); self.depths.len()];
        for (node, weight) in weights {
            sums[node.index()].own += weight;
        }
        for index in (0..sums.len()).rev() {
            let NodeSum { own, mut total } = sums[index];
            total += own;
            sums[index].total = total;
            if index > 0 {
                sums[self.parent(NodeId(index as u32)).index()].total += total;
            }
        }
        NodeSums(sums)
    }

    /// Lists each node's children in the order of their keys.
    pub fn children_by<K: Ord>(&self, key: impl Fn(NodeId) -> K) -> Children {
        let mut nodes = Vec::from_iter(self.nodes().skip(1));
        nodes.sort_unstable_by_key(|node| (self.parent(*node), key(*node)));
        let mut starts = vec![0; self.depths.len() + 1];
        for node in &nodes {
            starts[self.parent(*node).index() + 1] += 1;
        }
        for index in 1..starts.len() {
            starts[index] += starts[index - 1];
        }
        Children { nodes, starts }
    }

    /// Returns all nodes, each followed by its descendants. Siblings come in the order of their ids.
    pub fn preorder(&self) -> impl Iterator<Item = NodeId> + use<L> {
        let (children, mut pending) = (self.children_by(|node| node), vec![NodeId::ROOT]);
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            pending.extend(children.of(node).iter().rev());
            Some(node)
        })
    }
}

pub struct Children {
    /// All nodes but the root, sorted by parent.
    nodes: Vec<NodeId>,
    /// For each node, this is where its children begin in `nodes`.
    starts: Vec<u32>,
}

impl Children {
    pub fn of(&self, node: NodeId) -> &[NodeId] {
        &self.nodes[self.starts[node.index()] as usize..self.starts[node.index() + 1] as usize]
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct NodeSum<W> {
    /// The weight of the stacks that end in the node.
    pub own: W,
    /// The weight of the stacks that end in the node or in one of its descendants.
    pub total: W,
}

pub struct NodeSums<W>(Vec<NodeSum<W>>);

impl<W> Index<NodeId> for NodeSums<W> {
    type Output = NodeSum<W>;

    fn index(&self, node: NodeId) -> &NodeSum<W> {
        &self.0[node.index()]
    }
}
