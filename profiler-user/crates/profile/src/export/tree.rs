//! Stacks merged by the names of their functions. Nothing here recurses, as stacks can be deep.

use std::ops::{AddAssign, Index};

use rustc_hash::FxHashMap;
use sgxprof_core::place::Place;

use crate::model::{Function, StackId, Stacks};

/// What frames must have in common to be merged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub text: String,
    pub place: Place,
    pub is_marker: bool,
}

impl Name {
    pub fn new(text: impl Into<String>, function: &Function) -> Self {
        Self { text: text.into(), place: function.place, is_marker: function.is_marker }
    }
}

/// An index into [`Tree::names`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NameId(u32);

impl NameId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A node's id is above its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// It has the empty stack, and is its own parent.
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug)]
pub struct Node<W> {
    pub parent: NodeId,
    pub name: NameId,
    pub depth: u32,
    /// Of the stacks that end here.
    pub own: W,
    /// Of those that end here or further on.
    pub total: W,
}

pub struct Builder<W> {
    tree: Tree<W>,
    names: FxHashMap<Name, NameId>,
    nodes: FxHashMap<(NodeId, NameId), NodeId>,
}

impl<W: Copy + Default + AddAssign> Builder<W> {
    pub fn new() -> Self {
        let (own, total) = Default::default();
        let root = Node { parent: NodeId::ROOT, name: NameId(0), depth: 0, own, total };
        let all = Name { text: "all".into(), place: Place::Host, is_marker: true };
        let tree = Tree { names: vec![all], nodes: vec![root], by_parent: Vec::new() };
        Self { tree, names: FxHashMap::default(), nodes: FxHashMap::default() }
    }

    pub fn add(
        mut self,
        stacks: &Stacks,
        name_of: impl Fn(&Function) -> Name,
        weights: impl IntoIterator<Item = (StackId, W)>,
    ) -> Self {
        let mut names = vec![None; stacks.functions().len()];
        let mut nodes = vec![None; stacks.len()];
        let mut missing = Vec::new();
        for (mut stack, weight) in weights {
            while let (None, Some((callers, leaf))) = (nodes[stack.index()], stacks.split(stack)) {
                missing.push((stack, stacks[leaf].function));
                stack = callers;
            }
            let mut node = nodes[stack.index()].unwrap_or(NodeId::ROOT);
            while let Some((stack, function)) = missing.pop() {
                let new = || self.name(name_of(&stacks[function]));
                let name = *names[function.index()].get_or_insert_with(new);
                node = self.child(node, name);
                nodes[stack.index()] = Some(node);
            }
            self.tree.nodes[node.index()].own += weight;
        }
        self
    }

    fn name(&mut self, name: Name) -> NameId {
        *self.names.entry(name).or_insert_with_key(|name| {
            self.tree.names.push(name.clone());
            NameId(self.tree.names.len() as u32 - 1)
        })
    }

    fn child(&mut self, parent: NodeId, name: NameId) -> NodeId {
        *self.nodes.entry((parent, name)).or_insert_with(|| {
            let (depth, (own, total)) = (self.tree[parent].depth + 1, Default::default());
            self.tree.nodes.push(Node { parent, name, depth, own, total });
            NodeId(self.tree.nodes.len() as u32 - 1)
        })
    }

    pub fn finish(self) -> Tree<W> {
        let mut tree = self.tree;
        for index in (0..tree.nodes.len()).rev() {
            let node = &mut tree.nodes[index];
            node.total += node.own;
            let (parent, total) = (node.parent.index(), node.total);
            if index > 0 {
                tree.nodes[parent].total += total;
            }
        }
        let mut by_parent: Vec<_> = tree.ids().skip(1).collect();
        by_parent.sort_unstable_by_key(|id| (tree[*id].parent, tree.name(*id)));
        Tree { by_parent, ..tree }
    }
}

pub struct Tree<W> {
    names: Vec<Name>,
    nodes: Vec<Node<W>>,
    /// All but the root, by parent and then by name.
    by_parent: Vec<NodeId>,
}

impl<W> Tree<W> {
    pub fn names(&self) -> &[Name] {
        &self.names
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = NodeId> + use<W> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    pub fn name(&self, node: NodeId) -> &Name {
        &self.names[self[node].name.index()]
    }

    /// By name.
    pub fn children(&self, node: NodeId) -> &[NodeId] {
        let rest = &self.by_parent[self.by_parent.partition_point(|it| self[*it].parent < node)..];
        &rest[..rest.iter().take_while(|it| self[**it].parent == node).count()]
    }
}

impl<W> Index<NodeId> for Tree<W> {
    type Output = Node<W>;

    fn index(&self, id: NodeId) -> &Node<W> {
        &self.nodes[id.index()]
    }
}
