//! Functions, frames and call stacks, each kept once.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::ops::Index;
use std::sync::Arc;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use sgxprof_core::event::Event;
use sgxprof_core::image::Identity;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use super::Function;
use crate::aggregate::{
    Blame, FrameDisplay, IdleSigns, ShownFrames, StackFrame, blame, shown_names,
};

macro_rules! index {
    ($(#[$doc:meta] $name:ident)+) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl $name {
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )+};
}

index! {
    /// An index into [`Stacks::functions`].
    FunctionId
    /// An index into [`Stacks::frames`].
    FrameId
    /// A frame with all its callers. The default is the empty stack.
    StackId
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceLine {
    pub file: Arc<str>,
    pub line: u32,
}

impl SourceLine {
    /// Line 0 stands for none.
    pub fn new(file: Arc<str>, line: u64) -> Option<Self> {
        Some(Self { file, line: line.try_into().ok().filter(|line| *line > 0)? })
    }
}

/// A place in a function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: FunctionId,
    pub source: Option<SourceLine>,
    /// Whether the compiler has copied the function into its caller.
    pub is_inlined: bool,
}

/// It takes less memory than an `IndexSet`, which matters for millions of stacks.
#[derive(Debug)]
struct Interned<T> {
    items: Vec<T>,
    indices: HashTable<u32>,
}

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self { items: Vec::new(), indices: HashTable::new() }
    }
}

impl<T: Eq + Hash> Interned<T> {
    fn add(&mut self, item: T) -> u32 {
        let Self { items, indices } = self;
        let hash = |item: &T| FxBuildHasher.hash_one(item);
        let item_at = |index: &u32| &items[*index as usize];
        let entry = indices.entry(hash(&item), |at| *item_at(at) == item, |at| hash(item_at(at)));
        let new = || {
            items.push(item);
            items.len() as u32 - 1
        };
        *entry.or_insert_with(new).get()
    }
}

#[derive(Debug, Default)]
pub struct Stacks {
    functions: Interned<Function>,
    frames: Interned<Frame>,
    /// Stack N is item N - 1: its callers and its leaf.
    stacks: Interned<(StackId, FrameId)>,
    /// What `--frames` shows for each frame. It is empty while all are shown.
    shown: Vec<Option<FrameId>>,
    /// With `--frames app`, this has the frame `[native]` of each place.
    for_hidden: BTreeMap<Place, FrameId>,
}

/// A frame that tables and graphs show.
#[derive(Clone, Copy)]
pub(crate) struct ShownFrame<'a> {
    pub id: FrameId,
    pub frame: &'a Frame,
    pub function: &'a Function,
    /// How many shown frames lie between it and the end of its stack.
    pub depth: usize,
}

impl ShownFrame<'_> {
    /// Inlined native code is a part of its holder, but an application's function stands for itself.
    pub fn has_own_row(&self) -> bool {
        !self.frame.is_inlined || self.function.is_application
    }
}

impl StackFrame for ShownFrame<'_> {
    fn is_application(self) -> bool {
        self.function.is_application
    }

    fn is_nameless(self) -> bool {
        self.function.is_nameless()
    }

    fn is_marker(self) -> bool {
        self.function.is_marker
    }

    fn place(self) -> Place {
        self.function.place
    }

    fn image(&self) -> &str {
        &self.function.image
    }
}

impl Stacks {
    pub fn function(&mut self, function: Function) -> FunctionId {
        FunctionId(self.functions.add(function))
    }

    pub fn frame(&mut self, frame: Frame) -> FrameId {
        FrameId(self.frames.add(frame))
    }

    /// Adds it even if an equal frame exists, so that the frames of different addresses stay apart.
    pub(super) fn distinct_frame(&mut self, frame: Frame) -> FrameId {
        self.frames.items.push(frame);
        FrameId(self.frames.items.len() as u32 - 1)
    }

    /// The stack in which `callers` have called `leaf`. Its id is above theirs.
    pub fn push(&mut self, callers: StackId, leaf: FrameId) -> StackId {
        StackId(self.stacks.add((callers, leaf)) + 1)
    }

    pub fn functions(&self) -> &[Function] {
        &self.functions.items
    }

    pub fn frames(&self) -> &[Frame] {
        &self.frames.items
    }

    /// One more than the highest id of a stack.
    pub(crate) fn len(&self) -> usize {
        self.stacks.items.len() + 1
    }

    /// Returns a stack's callers and its leaf, unless the stack is empty.
    pub fn split(&self, stack: StackId) -> Option<(StackId, FrameId)> {
        Some(self.stacks.items[stack.index().checked_sub(1)?])
    }

    /// Returns the frames from the leaf to the root.
    pub fn walk(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> + Clone {
        std::iter::from_fn(move || {
            let (callers, leaf) = self.split(stack)?;
            stack = callers;
            Some(leaf)
        })
    }

    /// Returns the functions from the leaf to the root.
    pub fn calls(&self, stack: StackId) -> impl Iterator<Item = FunctionId> + Clone {
        self.walk(stack).map(|frame| self[frame].function)
    }

    /// Returns the functions whose code is on the stack, from the leaf to the root. An event's own
    /// markers are left out, and so is inlined native code, which is a part of its holder.
    pub fn code_ids(&self, stack: StackId) -> impl Iterator<Item = FunctionId> + Clone {
        let is_held = |frame: &Frame| frame.is_inlined && !self[frame.function].is_application;
        let frames = self.walk(stack).map(|id| &self[id]).filter(move |frame| !is_held(frame));
        frames.map(|frame| frame.function).skip_while(|id| self[*id].is_event_marker())
    }

    /// The same as [`Self::code_ids`].
    pub fn code(&self, stack: StackId) -> impl Iterator<Item = &Function> + Clone {
        self.code_ids(stack).map(|id| &self[id])
    }

    /// Whether it is the stack of a runtime's helper thread that waits for work.
    pub(super) fn is_idle(&self, stack: StackId, event: Event) -> bool {
        let signs = self.calls(stack).map(|id| IdleSigns::of(&self[id]));
        IdleSigns::can_show_in(event) && signs.sum::<IdleSigns>().is_idle()
    }

    /// The function in which a stack ends, unless the stack is empty.
    pub fn leaf(&self, stack: StackId) -> Option<&Function> {
        self.calls(stack).next().map(|function| &self[function])
    }

    /// Chooses the frames of tables and graphs. The stacks stay whole, so the time by place, the
    /// findings and the losses do not change.
    pub fn show(&mut self, frames: ShownFrames) {
        let mut generated = BTreeMap::new();
        for id in (0..self.frames().len() as u32).map(FrameId) {
            let function = &self[self[id].function];
            let place = function.place;
            let shown = match frames.display(function, self[id].is_inlined) {
                FrameDisplay::Shown => Some(id),
                FrameDisplay::Hidden => None,
                FrameDisplay::Generated => {
                    let new = || self.add_marker(Function::of_generated_code(place));
                    Some(*generated.entry(place).or_insert_with(new))
                }
            };
            self.shown.push(shown);
            if frames == ShownFrames::App && !self.for_hidden.contains_key(&place) {
                let frame = self.add_marker(Function::of_hidden_frames(place));
                self.for_hidden.insert(place, frame);
            }
        }
    }

    /// Sealed stacks may have its function already, without knowing where.
    fn add_marker(&mut self, marker: Function) -> FrameId {
        let known = self.functions().iter().position(|function| *function == marker);
        let function = known.map_or_else(|| self.function(marker), |at| FunctionId(at as u32));
        self.frame(Frame { function, source: None, is_inlined: false })
    }

    /// A stack of one marker.
    pub(crate) fn new_root(&mut self, name: &str) -> StackId {
        let marker = Function { is_marker: true, ..Function::without_image(name, Place::Host) };
        let frame = self.add_marker(marker);
        self.push(StackId::default(), frame)
    }

    /// The stack in which `root` has called the shown frames of `stack`.
    pub(crate) fn copy_onto(&mut self, root: StackId, stack: StackId) -> StackId {
        let frames = Vec::from_iter(self.shown(stack).map(|shown| shown.id));
        frames.into_iter().rev().fold(root, |callers, frame| self.push(callers, frame))
    }

    /// The frame `[native]`, if all frames of the stack are hidden.
    pub(crate) fn stand_in(&self, stack: StackId) -> Option<FrameId> {
        if self.for_hidden.is_empty() || self.walk(stack).any(|id| self.shown_as(id).is_some()) {
            return None;
        }
        self.for_hidden.get(&self.leaf(stack)?.place).copied()
    }

    pub(crate) fn shown_as(&self, frame: FrameId) -> Option<FrameId> {
        self.shown.get(frame.index()).copied().unwrap_or(Some(frame))
    }

    /// Returns the shown frames from the leaf to the root.
    pub(crate) fn shown(&self, stack: StackId) -> impl Iterator<Item = ShownFrame<'_>> + Clone {
        self.walk(stack)
            .filter_map(|id| self.shown_as(id))
            .chain(self.stand_in(stack))
            .enumerate()
            .map(|(depth, id)| ShownFrame {
                id,
                frame: &self[id],
                function: &self[self[id].function],
                depth,
            })
    }

    /// Whose own time a stack is, among the functions that have rows.
    pub(crate) fn blame(&self, stack: StackId) -> Option<Blame<ShownFrame<'_>>> {
        blame(self.before_markers(stack).filter(ShownFrame::has_own_row))
    }

    /// Returns the shown frames without the markers that end the stack of an event, which only repeat
    /// its row. `[enclave]` stands for a function and stays. So does the last of nothing but markers.
    pub(crate) fn before_markers(
        &self,
        stack: StackId,
    ) -> impl Iterator<Item = ShownFrame<'_>> + Clone {
        let frames = self.shown(stack);
        let is_code = |shown: &ShownFrame| {
            !shown.is_marker()
                || shown.is_nameless()
                || *shown.function.name == *Marker::Enclave.name()
        };
        let markers = match self.leaf(stack).is_some_and(Function::is_event_marker) {
            true => frames.clone().find(is_code).or(frames.clone().last()).map_or(0, |it| it.depth),
            false => 0,
        };
        frames.skip(markers)
    }

    /// Gives namesakes names of their own, and frees what only adding needs. Nothing may be added
    /// afterwards. Functions of different builds are no namesakes, although their lines have moved.
    pub(super) fn seal(&mut self, build_of: impl Fn(FunctionId) -> usize) {
        self.stacks.indices = HashTable::new();
        self.frames.indices = HashTable::new();
        let found = std::mem::take(&mut self.functions).items;
        let shown =
            (0..).zip(&found).map(|(id, function)| function.shown(build_of(FunctionId(id))));
        let names = shown_names(&Vec::from_iter(shown));
        // A function's symbol, its pieces and its inlined copies each tell a part of its identity.
        let merge = |(function, name): (&Function, String)| {
            let identity = Identity::default();
            self.function(Function { name: name.into(), identity, ..function.clone() })
        };
        let ids = Vec::from_iter(found.iter().zip(names).map(merge));
        for (function, id) in found.iter().zip(&ids) {
            self.functions.items[id.index()].identity.complete(&function.identity);
        }
        self.functions.indices = HashTable::new();
        for frame in &mut self.frames.items {
            frame.function = ids[frame.function.index()];
        }
    }
}

impl Index<FunctionId> for Stacks {
    type Output = Function;

    fn index(&self, id: FunctionId) -> &Function {
        &self.functions.items[id.index()]
    }
}

impl Index<FrameId> for Stacks {
    type Output = Frame;

    fn index(&self, id: FrameId) -> &Frame {
        &self.frames.items[id.index()]
    }
}
