//! The weight of live samples by function.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use sgxprof_core::image::{Identity, distinct_names};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Frame, Sample};
use sgxprof_os::kernel::KernelSymbols;

use super::naming::{FunctionKey, place_of};
use super::{Function, SelfAndTotal, Sums, UNKNOWN, Weight};

const KERNEL: &str = "[kernel]";

#[derive(Clone, Debug)]
pub struct FunctionWeight {
    pub function: Function,
    pub weight: SelfAndTotal,
}

/// The function is boxed, so that the table's slots stay small.
struct NamedSum {
    function: Box<Function>,
    weight: SelfAndTotal,
}

/// A function is named when it is first seen, so no image has to be kept for that. `G` keeps groups
/// of samples apart, such as those of different enclaves.
pub struct FunctionSums<G = ()> {
    sums: Sums<(G, Place, FunctionKey), NamedSum>,
    stack_number: usize,
}

impl<G: Copy + Eq + Hash> FunctionSums<G> {
    /// With more functions than `limit`, the light ones are forgotten.
    pub fn with_limit(limit: usize) -> Self {
        Self { sums: Sums::new(limit, |sum| sum.weight.total.value), stack_number: 0 }
    }

    /// Adds the function that was running.
    #[inline]
    pub fn add_leaf(&mut self, group: G, sample: &Sample, weight: Weight) {
        self.stack_number += 1;
        if let Some(at) = sample.kernel_frames.first() {
            let new = || kernel_function(UNKNOWN);
            self.add((group, Place::Kernel, FunctionKey::Kernel(*at)), new, weight, true);
        } else if let Some(leaf) = sample.frames.first() {
            self.add_frame(group, leaf, sample.place, weight, true);
        }
    }

    /// Adds the innermost function outside the kernel, which is the one that an event interrupted.
    pub(super) fn add_interrupted(&mut self, group: G, sample: &Sample, weight: Weight) {
        self.stack_number += 1;
        if let Some(leaf) = sample.frames.first() {
            self.add_frame(group, leaf, place_of(leaf), weight, true);
        }
    }

    /// Adds every function on the stack. All of the kernel counts as the one function `[kernel]`.
    pub fn add_stack(&mut self, group: G, sample: &Sample, weight: Weight) {
        self.stack_number += 1;
        let is_cut = |frame: &&Frame| matches!(frame, Frame::Marker(Marker::Cut));
        let mut frames = sample.frames.iter().filter(|frame| !is_cut(frame));
        let key = (group, sample.place, FunctionKey::Unknown);
        if sample.place == Place::Kernel {
            self.add(key, || kernel_function(KERNEL), weight, true);
        } else if let Some(leaf) = frames.next() {
            self.add_frame(group, leaf, sample.place, weight, true);
        } else {
            self.add(key, || Function::without_image(UNKNOWN, sample.place), weight, true);
        }
        for caller in frames {
            self.add_frame(group, caller, place_of(caller), weight, false);
        }
    }

    #[inline]
    fn add_frame(&mut self, group: G, frame: &Frame, place: Place, weight: Weight, is_leaf: bool) {
        let key = (group, place, FunctionKey::of(frame));
        self.add(key, || Function::of_frame(frame, place), weight, is_leaf);
    }

    #[inline]
    fn add(
        &mut self,
        key: (G, Place, FunctionKey),
        function: impl FnOnce() -> Function,
        weight: Weight,
        is_leaf: bool,
    ) {
        let new = || NamedSum { function: Box::new(function()), weight: SelfAndTotal::default() };
        self.sums.entry(key, new).weight.add(self.stack_number, weight, is_leaf);
    }

    /// The functions of the wanted groups in all `tables`, sorted by their own weight. Namesakes in
    /// one image get distinct names, and those in different images stay apart.
    pub fn ranked<'a>(
        tables: impl IntoIterator<Item = &'a Self>,
        is_wanted: impl Fn(G) -> bool,
        kernel: &KernelSymbols,
    ) -> Vec<FunctionWeight>
    where
        G: 'a,
    {
        let (mut by_function, mut in_kernel) = (FxHashMap::default(), Vec::new());
        let mut add = |function: Function, weight: &SelfAndTotal| {
            by_function.entry(function).or_insert_with(SelfAndTotal::default).merge(weight);
        };
        for ((group, _, key), entry) in tables.into_iter().flat_map(|table| table.sums.iter()) {
            match key {
                _ if !is_wanted(*group) => {}
                FunctionKey::Kernel(at) => in_kernel.push((*at, &entry.weight)),
                _ => add((*entry.function).clone(), &entry.weight),
            }
        }
        in_kernel.sort_unstable_by_key(|(at, _)| *at);
        let names = kernel.names(in_kernel.iter().map(|(at, _)| *at));
        for (name, (_, weight)) in names.zip(&in_kernel) {
            add(kernel_function(name.unwrap_or(UNKNOWN)), weight);
        }

        // A function and the pieces that the compiler has split off it get one name, and so one sum.
        let shown = Vec::from_iter(by_function.keys().map(|function| function.shown(0)));
        let mut by_name = BTreeMap::new();
        for ((function, weight), name) in by_function.iter().zip(distinct_names(&shown)) {
            let function = Function { name: name.into(), ..function.clone() };
            let key = (function.name.clone(), function.place, function.image.clone());
            let new = FunctionWeight { function, weight: SelfAndTotal::default() };
            by_name.entry(key).or_insert(new).weight.merge(weight);
        }
        let mut ranked = Vec::from_iter(by_name.into_values());
        ranked.sort_by_key(|sum| Reverse((sum.weight.own.value, sum.weight.total.value)));
        ranked
    }
}

fn kernel_function(name: &str) -> Function {
    Function::new(Identity::named(name), Place::Kernel, KERNEL.into())
}
