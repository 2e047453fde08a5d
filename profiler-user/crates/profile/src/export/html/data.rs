//! The data that the page's script reads, as JSON.

use std::hash::Hash;
use std::io;

use serde_json::{Value, json};
use sgxprof_core::event::{Event, Group, Row};
use sgxprof_core::text::printable;

use super::packed::PackedNumbers;
use super::page_tree::{PageTree, page_function};
use crate::export::Interner;
use crate::model::{FrameId, Function, FunctionId, Profile, Stacks};
use crate::report::section::Section;
use crate::report::time::sees_paging;

/// Returns the content of a script element.
pub fn page_data(
    profile: &Profile,
    shown: Event,
    findings: &[String],
    sections: &[Section],
) -> io::Result<String> {
    let mut frames = Interner::default();
    let (mut events, mut trees) = (Vec::new(), Vec::new());
    for (event, recorded) in &profile.events {
        let sees_paging = *event == Event::Cpu && sees_paging(profile);
        let tree = PageTree::new(recorded, &profile.stacks, sees_paging);
        trees.push(pack_tree(&tree, &mut frames).text()?);
        // This figure heads the event's table.
        let (count, nanos) = Row::total(*event, &recorded.rows);
        let headline = if matches!(event, Event::Cpu | Event::Memory) {
            recorded.total.value
        } else {
            nanos.unwrap_or(count)
        };
        events.push(json!({
            "name": profile.event_name(*event),
            "unit": recorded.unit,
            "total": recorded.total,
            "headline": headline,
            "isEstimate": *event != Event::Cpu && !recorded.is_exact,
            "hasBuilding": recorded.rows.iter().any(|row| row.kind == Group::Building),
            "isUnmeasured": recorded.is_unmeasured,
            "notMeasured": recorded.not_measured,
        }));
    }
    let is_in_no_section =
        |note: &&String| !sections.iter().any(|section| section.notes.contains(note));
    let mut data = json!({
        "origin": profile.origin,
        "duration": profile.duration.map(|duration| duration.as_nanos() as f64),
        "timeline": profile.timeline.map(|timeline| json!({
            "start": timeline.start.as_nanos() as f64,
            "slot": timeline.slot.as_nanos() as f64,
            "slots": timeline.slots,
        })),
        "filter": profile.filter,
        "notes": Vec::from_iter(profile.reliability().iter().chain(&profile.notes).filter(is_in_no_section)),
        "shown": profile.event_name(shown),
        "events": events,
        "findings": findings,
        "sections": sections,
    });
    let frames = name_frames(&frames, &profile.stacks, &mut data).text()?;
    make_visible(&mut data);
    data["frames"] = frames.into();
    data["trees"] = trees.into();
    // Only a `<` can end the element, or keep it from ending.
    Ok(serde_json::to_string(&data)?.replace('<', r"\u003c"))
}

/// Numbers items from 1 on, as they turn up. The page takes 0 for none.
fn number_of<T: Eq + Hash>(item: T, known: &mut Interner<T>) -> u64 {
    known.insert_full(item).0 as u64 + 1
}

/// `readTree` in the page reads it.
fn pack_tree(tree: &PageTree, frames: &mut Interner<FrameId>) -> PackedNumbers {
    let mut packed = PackedNumbers::default();
    packed.push(&[tree.nodes.len() as u64, tree.leaves.len() as u64]);
    for (before, node) in tree.nodes.iter().zip(&tree.nodes[1..]) {
        let returns = before.depth + 1 - node.depth;
        packed.push(&[returns.into(), node.frame.map_or(0, |frame| number_of(frame, frames))]);
    }
    let mut before = 0;
    for leaf in &tree.leaves {
        let step = leaf.node - std::mem::replace(&mut before, leaf.node);
        packed.push(&[step.into(), leaf.slot.into(), leaf.part as u64]);
        packed.push(&[leaf.weight.samples, leaf.weight.value]);
        packed.push(&[leaf.owner.into(), leaf.line.map_or(0, |frame| number_of(frame, frames))]);
    }
    packed
}

/// Adds the functions and files of `frames` to `data`. `readFrames` in the page reads the result.
fn name_frames(frames: &Interner<FrameId>, stacks: &Stacks, data: &mut Value) -> PackedNumbers {
    let (mut functions, mut files) = (Interner::default(), Interner::default());
    let mut packed = PackedNumbers::default();
    packed.push(&[frames.len() as u64]);
    for frame in frames.iter().map(|id| &stacks[*id]) {
        let source = frame.source.as_ref();
        let (file, line) =
            source.map_or((0, 0), |source| (number_of(&*source.file, &mut files), source.line));
        let function = number_of(page_function(frame, stacks), &mut functions);
        packed.push(&[function, file, line.into()]);
    }
    let function = |(id, is_inlined): &(FunctionId, bool)| {
        let Function { name, place, image, is_marker, is_application, .. } = &stacks[*id];
        json!([&**name, place, &**image, is_marker, is_inlined, is_application])
    };
    data["functions"] = functions.iter().map(function).collect();
    data["files"] = files.into_iter().collect();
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
