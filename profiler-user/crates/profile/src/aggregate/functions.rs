//! The weight of live samples by function.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Frame, Sample};

use super::blame::{Blame, CalleeFacts, StackFrame, blame};
use super::libraries::CodeOrigin;
use super::live_frame::{LiveFrame, kernel_function};
use super::naming::{FunctionKey, shown_names};
use super::{
    Function, KernelNames, NativePart, SelfAndTotal, ShownFrames, Sums, Weight, source_words,
};

#[derive(Clone, Debug)]
pub struct FunctionWeight {
    pub function: Function,
    pub weight: SelfAndTotal,
    /// The hottest line of an interpreted function.
    pub line: Option<u32>,
    pub parts: Vec<NativePart>,
}

impl FunctionWeight {
    /// The file of an interpreted function.
    pub fn file(&self) -> Option<&str> {
        self.function.identity.file.as_deref().filter(|_| self.function.is_application)
    }

    /// Its hottest line if it is interpreted, or else its image.
    pub fn source(&self) -> String {
        let image = || self.function.image.to_string();
        self.file().map_or_else(image, |file| source_words(file, self.line))
    }
}

/// The function is boxed, so that the table's slots stay small.
struct NamedSum<W> {
    function: Box<Function>,
    weight: W,
}

type PlacedKey = (Place, FunctionKey);
type Key<G> = (G, PlacedKey);

/// A function is named when it is first seen, so no image has to be kept for that. `G` keeps groups
/// of samples apart, such as those of different enclaves.
pub struct FunctionSums<G = ()> {
    sums: Sums<Key<G>, NamedSum<SelfAndTotal>>,
    lines: Sums<(Key<G>, u32), SelfAndTotal>,
    /// The callees that each function has been blamed for.
    callees: Sums<(Key<G>, PlacedKey, CalleeFacts), NamedSum<Weight>>,
    stack_number: usize,
    frames: ShownFrames,
}

impl<G: Copy + Eq + Hash> FunctionSums<G> {
    /// With more functions than `limit`, the light ones are forgotten.
    pub fn with_limit(limit: usize) -> Self {
        Self {
            sums: Sums::new(limit, |sum| sum.weight.total.value),
            lines: Sums::new(limit, |sum| sum.total.value),
            callees: Sums::new(limit, |sum| sum.weight.value),
            stack_number: 0,
            frames: ShownFrames::Mixed,
        }
    }

    pub fn showing(self, frames: ShownFrames) -> Self {
        Self { frames, ..self }
    }

    fn shown<'a>(
        &self,
        sample: &Sample<'a>,
    ) -> impl Iterator<Item = LiveFrame<'a>> + Clone + use<'a, G> {
        let frames = self.frames;
        let shown = LiveFrame::all(sample).filter_map(move |frame| frame.shown(frames));
        let is_empty = frames == ShownFrames::App && shown.clone().next().is_none();
        shown.chain(is_empty.then_some(LiveFrame::Hidden(sample.place)))
    }

    /// Adds only the function that gets the sample's own time.
    #[inline]
    pub fn add_leaf(&mut self, group: G, sample: &Sample, weight: Weight) {
        self.stack_number += 1;
        // This is the usual case, and `blame` would take 2% of a sample's cost to find that out.
        if self.frames == ShownFrames::Mixed
            && !sample.frames.iter().any(|frame| matches!(frame, Frame::Interpreted(_)))
            && let Some(leaf) = LiveFrame::all(sample).next().filter(|leaf| !leaf.is_nameless())
        {
            self.add(group, leaf, weight, true);
            return;
        }
        let Some(Blame { owner, callee, .. }) = blame(self.shown(sample)) else { return };
        let key = self.add(group, owner, weight, true);
        let Some((frame, facts)) = callee else { return };
        let new = || NamedSum { function: Box::new(frame.function()), weight: Weight::default() };
        self.callees.entry((key, frame.key(), facts), new).weight += weight;
    }

    /// Adds every function on the stack.
    pub fn add_stack(&mut self, group: G, sample: &Sample, weight: Weight) {
        self.add_leaf(group, sample, weight);
        for frame in self.shown(sample).filter(|frame| !frame.is_cut()) {
            self.add(group, frame, weight, false);
        }
    }

    /// Adds the function of an interpreted application that has caused an event, if there is one.
    pub(super) fn add_application(&mut self, group: G, sample: &Sample, weight: Weight) -> bool {
        self.stack_number += 1;
        let origin = |frame: &LiveFrame| {
            let function = &frame.interpreted()?.function;
            Some(CodeOrigin::of(&function.name, function.file.as_deref()))
        };
        let frames = LiveFrame::of_user(sample).filter(|frame| frame.is_application());
        frames.min_by_key(origin).map(|cause| self.add(group, cause, weight, true)).is_some()
    }

    /// Adds the function outside the kernel that an event has interrupted.
    pub(super) fn add_interrupted(&mut self, group: G, sample: &Sample, weight: Weight) {
        self.stack_number += 1;
        if let Some(Blame { owner, .. }) = blame(LiveFrame::of_user(sample)) {
            self.add(group, owner, weight, true);
        }
    }

    #[inline]
    fn add(&mut self, group: G, frame: LiveFrame, weight: Weight, is_own: bool) -> Key<G> {
        let (key, number) = ((group, frame.key()), self.stack_number);
        let new = || NamedSum { function: Box::new(frame.function()), weight: Default::default() };
        self.sums.entry(key, new).weight.add(number, weight, is_own);
        if let Some(line) = frame.interpreted().and_then(|frame| frame.line) {
            self.lines.entry((key, line.get()), Default::default).add(number, weight, is_own);
        }
        key
    }

    /// The functions of the wanted groups in all `tables`, sorted by their own weight. Namesakes in
    /// one image get distinct names, and those in different images stay apart.
    pub fn ranked<'a>(
        tables: impl IntoIterator<Item = &'a Self>,
        is_wanted: impl Fn(G) -> bool,
        kernel: &impl KernelNames,
    ) -> Vec<FunctionWeight>
    where
        G: 'a,
    {
        let tables = Vec::from_iter(tables);
        let in_kernel = Self::kernel_functions(&tables, kernel);
        let named = |key: &FunctionKey, found| in_kernel.get(key).unwrap_or(found);
        let mut by_function = FxHashMap::<&Function, Details>::default();
        for table in &tables {
            let function_of = |key: &Key<G>| {
                let sum = table.sums.get(key).filter(|_| is_wanted(key.0))?;
                Some(named(&key.1.1, &sum.function))
            };
            for (key, sum) in table.sums.iter() {
                let Some(function) = function_of(key) else { continue };
                by_function.entry(function).or_default().weight.merge(&sum.weight);
            }
            for ((key, line), sum) in table.lines.iter() {
                let Some(function) = function_of(key) else { continue };
                by_function.entry(function).or_default().lines.push((*line, *sum));
            }
            for ((key, (_, callee), facts), sum) in table.callees.iter() {
                let Some(function) = function_of(key) else { continue };
                let callee = (named(callee, &sum.function), *facts, sum.weight);
                by_function.entry(function).or_default().callees.push(callee);
            }
        }

        // A function and the pieces that the compiler has split off it get one name, and so one sum.
        let found = Vec::from_iter(by_function);
        let names = shown_names(&Vec::from_iter(found.iter().map(|(it, _)| it.shown(0))));
        let mut by_name = BTreeMap::new();
        for ((function, details), name) in found.into_iter().zip(names) {
            let function = Function { name: name.into(), ..function.clone() };
            let key = (function.name.clone(), function.place, function.image.clone());
            by_name.entry(key).or_insert((function, Details::default())).1.merge(details);
        }
        let ranked = by_name.into_values().map(|(function, details)| details.finish(function));
        let rank = |FunctionWeight { function, weight, .. }: &_| {
            Reverse((weight.own.value, function.is_application, weight.total.value))
        };
        ranked.sorted_by_key(rank).collect()
    }

    fn kernel_functions(
        tables: &[&Self],
        kernel: &impl KernelNames,
    ) -> FxHashMap<FunctionKey, Function> {
        let keys = tables.iter().flat_map(|table| {
            let callees = table.callees.iter().map(|((_, (_, key), _), _)| key);
            table.sums.iter().map(|((_, (_, key)), _)| key).chain(callees)
        });
        let address = |key: &_| if let FunctionKey::Kernel(at) = key { Some(*at) } else { None };
        let addresses = keys.filter_map(address).sorted_unstable().dedup().collect_vec();
        if addresses.is_empty() {
            return FxHashMap::default();
        }
        let functions = kernel.names_at(&addresses).into_iter().map(kernel_function);
        addresses.iter().copied().map(FunctionKey::Kernel).zip(functions).collect()
    }
}

/// All that the tables hold of one function.
#[derive(Default)]
struct Details<'a> {
    weight: SelfAndTotal,
    lines: Vec<(u32, SelfAndTotal)>,
    callees: Vec<(&'a Function, CalleeFacts, Weight)>,
}

impl Details<'_> {
    fn merge(&mut self, other: Self) {
        self.weight.merge(&other.weight);
        self.lines.extend(other.lines);
        self.callees.extend(other.callees);
    }

    fn finish(self, function: Function) -> FunctionWeight {
        let mut by_line = BTreeMap::<u32, SelfAndTotal>::new();
        for (line, sum) in &self.lines {
            by_line.entry(*line).or_default().merge(sum);
        }
        let hottest = by_line.into_iter().max_by_key(|(_, sum)| (sum.own.value, sum.total.value));
        let parts = NativePart::of(self.callees, self.weight.own);
        FunctionWeight { function, weight: self.weight, line: hottest.map(|(line, _)| line), parts }
    }
}
