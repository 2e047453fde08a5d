//! Where in one function its samples fell.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::Serialize;
use sgxprof_core::addr::ElfAddr;
use sgxprof_core::event::Event;
use sgxprof_core::interpreted::Language;
use sgxprof_core::place::Place;

use crate::model::{
    CodeAddress, EventProfile, Function, ImageId, RecordedCode, SourceLine, Stacks, Weight,
};

/// The samples of an instruction, a line or a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sampled {
    /// Those in which it was running.
    #[serde(rename = "self")]
    pub own: Weight,
    /// Those in which it had called other code, or had entered the kernel.
    pub callees: Weight,
}

impl Sampled {
    pub fn add(&mut self, other: Self) {
        self.own += other.own;
        self.callees += other.callees;
    }

    pub fn is_empty(&self) -> bool {
        self.own.samples == 0 && self.callees.samples == 0
    }
}

/// A stretch of machine code that holds the function or an inlined copy of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder<'a> {
    pub image: ImageId,
    pub image_name: &'a str,
    pub place: Place,
    pub range: Range<ElfAddr>,
}

#[derive(Debug, Default)]
pub struct HolderSamples {
    pub all: Sampled,
    pub by_address: BTreeMap<ElfAddr, Sampled>,
    /// The addresses that samples have as their own, and not as a caller's.
    pub executed: BTreeSet<ElfAddr>,
}

#[derive(Debug, Default)]
pub struct FunctionSamples<'a> {
    pub all: Sampled,
    pub holders: IndexMap<Holder<'a>, HolderSamples, FxBuildHasher>,
    /// By the innermost line, which may be one of inlined code.
    pub lines: BTreeMap<Option<&'a SourceLine>, (Option<ImageId>, Sampled)>,
}

impl<'a> FunctionSamples<'a> {
    /// A recursive function's sample counts once, in its innermost frame.
    pub fn collect(
        wanted: &Function,
        (event, sampled): (Event, &EventProfile),
        stacks: &'a Stacks,
        code: &RecordedCode,
    ) -> Self {
        let is_wanted =
            |it: &Function| (&it.name, it.is_application) == (&wanted.name, wanted.is_application);
        let (mut found, mut frames) = (Self::default(), Vec::new());
        for cell in &sampled.cells {
            frames.clear();
            frames.extend(stacks.walk(cell.stack));
            let function_at = |depth: usize| &stacks[stacks[frames[depth]].function];
            let Some(depth) = (0..frames.len()).find(|depth| is_wanted(function_at(*depth))) else {
                continue;
            };
            let is_inlined_code =
                |at: &usize| !wanted.is_application && stacks[frames[*at]].is_inlined;
            let innermost = (0..depth).rev().take_while(is_inlined_code).last().unwrap_or(depth);
            // A Python frame lies above the native frame that runs it, and is no code of its own.
            let is_code = |function: &&Function| *function.image != *Language::Python.image_name();
            let mut above = (0..innermost).map(function_at);
            let is_own = match wanted.is_application {
                true => !above.any(|function| function.is_application),
                false => {
                    above.filter(is_code).all(|function| event != Event::Cpu && function.is_marker)
                }
            };
            let mut sample = Sampled::default();
            *(if is_own { &mut sample.own } else { &mut sample.callees }) = cell.weight;
            found.all.add(sample);
            let address = code.address_of(frames[depth]);
            let source = stacks[frames[innermost]].source.as_ref();
            let image = address.map(|address| address.image);
            found.lines.entry(source).or_insert((image, Sampled::default())).1.add(sample);
            let Some(address) = address else { continue };
            let Some(holder) = holder_of(address, function_at(depth), code) else { continue };
            let samples = found.holders.entry(holder).or_default();
            samples.all.add(sample);
            samples.by_address.entry(address.at).or_default().add(sample);
            samples.executed.extend((innermost == 0).then_some(address.at));
        }
        found
    }
}

fn holder_of<'a>(
    CodeAddress { image: id, at }: CodeAddress,
    function: &'a Function,
    code: &RecordedCode,
) -> Option<Holder<'a>> {
    let image = code.image(id)?;
    let range =
        image.symbols.at(at).map(|symbol| symbol.range()).or(image.rules.function_at(at))?;
    Some(Holder { image: id, image_name: &function.image, place: function.place, range })
}
