//! What the page is told, as JSON.

use std::hash::Hash;
use std::io;

use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use sgxprof_core::event;
use sgxprof_core::event::{Event, Group, Row};
use sgxprof_core::text::printable;

use super::packed::Packed;
use super::tree::Tree;
use crate::model::{FrameId, FunctionId, Profile, Stacks};
use crate::report::section::Section;
use crate::report::time::sees_paging;

pub struct Data(pub Value);

impl Data {
    pub fn new(
        profile: &Profile,
        shown: Event,
        findings: &[String],
        sections: &[Section],
    ) -> io::Result<Self> {
        let mut frames = Numbering::default();
        let (mut events, mut trees) = (Vec::new(), Vec::new());
        for (event, it) in &profile.events {
            let tree = Tree::new(it, &profile.stacks, *event == Event::Cpu && sees_paging(profile));
            trees.push(pack_tree(&tree, &mut frames).text()?);
            // The figure that heads the event's table.
            let (count, nanos) = Row::total(*event, &it.rows);
            let headline =
                if *event == Event::Cpu { it.total.value } else { nanos.unwrap_or(count) };
            events.push(json!({
                "name": event::name(*event),
                "unit": it.unit,
                "total": it.total,
                "headline": headline,
                "isEstimate": *event != Event::Cpu && !it.is_exact,
                "hasBuilding": it.rows.iter().any(|row| row.kind == Group::Building),
                "isUnmeasured": it.is_unmeasured,
                "notMeasured": it.not_measured,
            }));
        }
        let is_in_no_section = |note: &&String| !sections.iter().any(|it| it.notes.contains(note));
        let mut data = json!({
            "origin": profile.origin,
            "duration": profile.duration.map(|it| it.as_nanos() as f64),
            "timeline": profile.timeline.map(|it| json!({
                "start": it.start.as_nanos() as f64,
                "slot": it.slot.as_nanos() as f64,
                "slots": it.slots,
            })),
            "filter": profile.filter,
            "notes": Vec::from_iter(profile.reliability().iter().chain(&profile.notes).filter(is_in_no_section)),
            "shown": event::name(shown),
            "events": events,
            "findings": findings,
            "sections": sections,
        });
        let frames = name_frames(&frames.items, &profile.stacks, &mut data).text()?;
        make_visible(&mut data);
        data["frames"] = frames.into();
        data["trees"] = trees.into();
        Ok(Self(data))
    }

    /// Only a `<` can end the element, or keep it from ending.
    pub fn for_a_script_element(&self) -> io::Result<String> {
        Ok(serde_json::to_string(&self.0)?.replace('<', r"\u003c"))
    }
}

/// Numbers things from 1 on, as they turn up. The page takes 0 for none.
struct Numbering<T> {
    items: Vec<T>,
    numbers: FxHashMap<T, u64>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { items: Vec::new(), numbers: FxHashMap::default() }
    }
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    fn of(&mut self, item: T) -> u64 {
        let next = self.items.len() as u64 + 1;
        let number = *self.numbers.entry(item).or_insert(next);
        self.items.extend((number == next).then_some(item));
        number
    }
}

/// `readTree` in the page reads it.
fn pack_tree(tree: &Tree, frames: &mut Numbering<FrameId>) -> Packed {
    let mut packed = Packed::default();
    packed.push(&[tree.nodes.len() as u64, tree.leaves.len() as u64]);
    for (before, node) in tree.nodes.iter().zip(&tree.nodes[1..]) {
        let returns = before.depth + 1 - node.depth;
        packed.push(&[returns.into(), node.frame.map_or(0, |it| frames.of(it))]);
    }
    let mut before = 0;
    for leaf in &tree.leaves {
        let step = leaf.node - std::mem::replace(&mut before, leaf.node);
        packed.push(&[step.into(), leaf.slot.into(), leaf.part as u64]);
        packed.push(&[leaf.weight.samples, leaf.weight.value]);
    }
    packed
}

/// Adds the functions and files of `frames` to `data`. `readFrames` in the page reads the result.
fn name_frames(frames: &[FrameId], stacks: &Stacks, data: &mut Value) -> Packed {
    let (mut functions, mut files) = (Numbering::default(), Numbering::default());
    let mut packed = Packed::default();
    packed.push(&[frames.len() as u64]);
    for frame in frames.iter().map(|it| &stacks[*it]) {
        let source = frame.source.as_ref();
        let (file, line) = source.map_or((0, 0), |it| (files.of(&*it.file), it.line));
        packed.push(&[functions.of((frame.function, frame.is_inlined)), file, line.into()]);
    }
    let function = |(id, is_inlined): &(FunctionId, bool)| {
        let it = &stacks[*id];
        json!([&*it.name, it.place, &*it.image, it.is_marker, is_inlined])
    };
    data["functions"] = functions.items.iter().map(function).collect();
    data["files"] = files.items.into();
    packed
}

/// Spells out the characters that would hide, break or reorder the text around them.
fn make_visible(value: &mut Value) {
    match value {
        Value::String(text) => {
            *text = printable(text);
            for c in ['\u{61c}', '\u{200e}', '\u{200f}', '\u{2028}', '\u{2029}'] {
                if text.contains(c) {
                    *text = text.replace(c, &c.escape_default().to_string());
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(make_visible),
        Value::Object(fields) => fields.values_mut().for_each(make_visible),
        _ => {}
    }
}
