//! The stacks of two recordings, with labels that are equal where the functions are the same.
//!
//! Between two runs in one setting, a label is a function's name and place. Between an ordinary run
//! and an enclave, more has to be done:
//!
//! - An ordinary function takes the enclave's place, if the enclave has one of its name.
//! - A runtime's `main` or `memcpy` is not the program's, and gets its file's name added.
//! - A call into the C library is one frame, under a name that both libraries agree on.
//! - In a flame graph, stacks begin where the enclave's part of the program does.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use sgxprof_core::image::{FunctionToName, Identity};
use sgxprof_core::place::Place;

use super::Diff;
use super::c_library::{UNNAMED, is_in_c_library, is_version_for_cpu, plain_name};
use super::names::{paired, stable_name};
use super::setting::Crossing;
use crate::aggregate::{StackFrame, is_runtime_image, shown_names};
use crate::export::call_tree::FrameName;
use crate::model::{Frame, FrameId, Function, FunctionId, Profile, StackId, Stacks};
use crate::report::breakdown::{Layer, Layers};

/// One recording's side.
pub struct MatchedStacks<'a> {
    recorded: &'a Stacks,
    /// Stacks with fewer frames, and which of them stands for each recorded one. Their functions
    /// have the ids of the recorded ones.
    shortened: Option<(Stacks, FxHashMap<StackId, StackId>)>,
    labels: Vec<FrameName>,
}

impl<'a> MatchedStacks<'a> {
    /// Every function keeps its callers, so that its total is right.
    pub fn whole(diff: &Diff<'a>) -> [Self; 2] {
        let Some(crossing) = diff.crossing else {
            let names = paired(diff.profiles);
            return [0, 1].map(|side| {
                let recorded = &diff.profiles[side].stacks;
                let label = |function| FrameName::new(&names[side][function], function);
                let labels = recorded.functions().iter().map(label).collect();
                Self { recorded, shortened: None, labels }
            });
        };
        let mut labels = labels_across(diff.profiles, crossing);
        [0, 1].map(|side| {
            let (profile, labels) = (diff.profiles[side], std::mem::take(&mut labels[side]));
            let mut matched = Self { recorded: &profile.stacks, shortened: None, labels };
            matched.shorten(profile, |_| 0);
            matched
        })
    }

    /// The same call path is one tower on both sides, however the host has come to call it.
    pub fn for_graphs(diff: &Diff<'a>) -> [Self; 2] {
        let mut both = Self::whole(diff);
        let Some(crossing) = diff.crossing else { return both };
        let (inside, outside) = (&both[crossing.inside()], &both[crossing.outside()]);
        let shared = FxHashSet::from_iter(&outside.labels);
        let is_shared = |id: &FunctionId| {
            let (function, label) = (&inside.recorded[*id], inside.label(*id));
            let is_programs = !label.is_marker && !is_in_c_library(function);
            is_programs && label.place == Place::Enclave && shared.contains(label)
        };
        // The outermost function of a stack that is cut is no entry.
        let is_whole = |stack: &StackId| {
            let mut calls = inside.recorded.calls(*stack).map(|id| &inside.recorded[id]);
            !calls.any(|function| function.is_marker && function.place == Place::Host)
        };
        let outermost = |stack| inside.recorded.calls(stack).filter(is_shared).last();
        let stacks = sampled(diff.profiles[crossing.inside()]).filter(is_whole);
        let entries =
            FxHashSet::from_iter(stacks.filter_map(outermost).map(|id| inside.label(id).clone()));
        for (matched, profile) in both.iter_mut().zip(diff.profiles) {
            let is_entry = Vec::from_iter(matched.labels.iter().map(|it| entries.contains(it)));
            let start = |frames: &[&Frame]| {
                frames.iter().position(|frame| is_entry[frame.function.index()]).unwrap_or(0)
            };
            matched.shorten(profile, start);
        }
        both
    }

    pub fn stacks(&self) -> &Stacks {
        self.shortened.as_ref().map_or(self.recorded, |(stacks, _)| stacks)
    }

    /// The one of [`Self::stacks`] that stands for the stack of a cell.
    pub fn stack(&self, recorded: StackId) -> StackId {
        self.shortened.as_ref().map_or(recorded, |(_, ids)| ids[&recorded])
    }

    pub fn label(&self, function: FunctionId) -> &FrameName {
        &self.labels[function.index()]
    }

    pub fn labels(&self) -> &[FrameName] {
        &self.labels
    }

    /// Leaves out the C library's inner frames, and all before the one that `start` finds.
    fn shorten(&mut self, profile: &Profile, start: impl Fn(&[&Frame]) -> usize) {
        let (recorded, mut stacks) = (self.recorded, Stacks::default());
        for (index, function) in recorded.functions().iter().enumerate() {
            let mut copy = function.clone();
            if self.labels[index].text == UNNAMED {
                copy.identity = Identity::named(UNNAMED);
            }
            // This keeps it from being merged with another, and so keeps its id.
            copy.identity.copy = Some(index.to_string().into());
            stacks.function(copy);
        }
        let is_library = |frame: &Frame| is_in_c_library(&recorded[frame.function]);
        let ids = sampled(profile).map(|stack| {
            let mut frames = Vec::from_iter(recorded.shown(stack).map(|shown| shown.frame));
            frames.reverse();
            frames.dedup_by(|callee, caller| is_library(callee) && is_library(caller));
            let frames = frames[start(&frames)..].iter().map(|frame| (*frame).clone());
            let frames = Vec::<FrameId>::from_iter(frames.map(|frame| stacks.frame(frame)));
            (stack, frames.into_iter().fold(StackId::default(), |to, leaf| stacks.push(to, leaf)))
        });
        let ids = ids.collect();
        self.shortened = Some((stacks, ids));
    }
}

/// The stacks of all events' cells, each once.
fn sampled(profile: &Profile) -> impl Iterator<Item = StackId> {
    profile.events.values().flat_map(|event| &event.cells).map(|cell| cell.stack).unique()
}

/// Whether the code is there only because of the enclave. All of a library OS's host is.
pub fn is_runtimes(layers: &Layers, function: &Function, layer: Layer) -> bool {
    match layer {
        Layer::LibraryOs | Layer::Transitions => true,
        Layer::Host => {
            layers.has_library_os()
                || is_runtime_image(&function.image, function.place) && !is_in_c_library(function)
        }
        _ => false,
    }
}

/// What a function goes by, before namesakes are told apart.
struct Draft<'a> {
    function: &'a Function,
    name: String,
    is_runtimes: bool,
}

fn drafts(profile: &Profile, has_stripped_library: bool) -> Vec<Draft<'_>> {
    let layers = Layers::new(profile);
    let all = profile.stacks.functions().iter().zip((0..).map(FunctionId));
    all.map(|(function, id)| {
        let name = match stable_name(function) {
            name if !is_in_c_library(function) => name,
            _ if function.is_nameless() => UNNAMED,
            name if has_stripped_library && is_version_for_cpu(name) => UNNAMED,
            name => plain_name(name),
        };
        let is_runtimes = !function.is_marker && is_runtimes(&layers, function, layers.of_id(id));
        let name = without_file_version(function, name).unwrap_or_else(|| name.into());
        Draft { function, name, is_runtimes }
    })
    .collect()
}

/// Code without a name goes by its file, which one run may know as `libz.so.1` and the other as
/// `libz.so.1.3`.
fn without_file_version(function: &Function, name: &str) -> Option<String> {
    let offset = name.strip_prefix(&*function.image).filter(|_| function.is_nameless())?;
    Some(format!("{}.so{offset}", function.image.split_once(".so.")?.0))
}

/// Whether a program has called code of the C library that has no name.
fn calls_stripped_library(profile: &Profile) -> bool {
    let stacks = &profile.stacks;
    let has_versions = |it: &Function| is_in_c_library(it) && is_version_for_cpu(&it.identity.name);
    !stacks.functions().iter().any(has_versions)
        && sampled(profile).any(|stack| {
            stacks.calls(stack).map(|id| &stacks[id]).tuple_windows().any(|(callee, caller)| {
                is_in_c_library(callee) && callee.is_nameless() && !is_in_c_library(caller)
            })
        })
}

fn labels_across(profiles: [&Profile; 2], crossing: Crossing) -> [Vec<FrameName>; 2] {
    let has_stripped_library = profiles.into_iter().any(calls_stripped_library);
    let mut drafts = profiles.map(|profile| drafts(profile, has_stripped_library));
    let is_programs = |it: &&Draft| !it.is_runtimes && it.function.place != Place::Kernel;
    let taken =
        FxHashSet::from_iter(drafts.iter().flatten().filter(is_programs).map(|it| it.name.clone()));
    for draft in drafts.iter_mut().flatten().filter(|it| it.is_runtimes && taken.contains(&it.name))
    {
        draft.name = format!("{} ({})", draft.name, draft.function.image);
    }

    let is_inside = |it: &&Draft| it.function.place == Place::Enclave && !it.function.is_marker;
    let inside =
        FxHashSet::from_iter(drafts[crossing.inside()].iter().filter(is_inside).map(|it| &it.name));
    let no_identity = Identity::default();
    let to_name = [0, 1].into_iter().flat_map(|side| {
        let (inside, no_identity) = (&inside, &no_identity);
        drafts[side].iter().map(move |Draft { function, name, .. }| {
            let moves = side == crossing.outside()
                && function.place == Place::Host
                && inside.contains(name);
            let place = if moves { Place::Enclave } else { function.place };
            let identity = if is_in_c_library(function) { no_identity } else { &function.identity };
            let place = (place, function.is_application);
            FunctionToName { name, place, identity, ..function.shown(side) }
        })
    });
    let to_name = Vec::from_iter(to_name);
    let mut named = shown_names(&to_name).into_iter().zip(&to_name);
    [0, 1].map(|side| {
        let all = drafts[side].iter().zip(&mut named);
        all.map(|(draft, (text, it))| FrameName {
            place: it.place.0,
            ..FrameName::new(text, draft.function)
        })
        .collect()
    })
}
