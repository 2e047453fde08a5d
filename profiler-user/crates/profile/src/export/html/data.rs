//! The data that the page's script reads, as JSON.

use std::hash::Hash;
use std::io;

use serde_json::{Value, json};
use sgxprof_core::event::{Event, Group, Row};

use super::Opening;
use super::groups::Groups;
use super::packed::PackedNumbers;
use super::page_tree::{PageTree, page_function};
use crate::export::{Interner, starts_paging};
use crate::model::{FrameId, Function, FunctionId, Profile, Stacks, Weighting};
use crate::report::Order;
use crate::report::breakdown::{Breakdown, BreakdownRow, By};
use crate::report::section::Section;

/// How many rows a folded table shows.
const FOLDED_ROWS: usize = 12;

pub fn page_data(
    profile: &Profile,
    opening: Opening,
    findings: &[String],
    sections: &[Section],
) -> io::Result<Value> {
    let (mut frames, mut groups, mut trees) = (Interner::default(), Groups::new(profile), vec![]);
    for (event, recorded) in &profile.events {
        let tree = PageTree::new(recorded, &profile.stacks, |cell| groups.of(*event, cell));
        trees.push(pack_tree(&tree, &mut frames).text()?);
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
        "opening": {
            "event": profile.event_name(opening.event),
            "by": opening.by.map_or(json!("function"), |by| json!(by)),
            "weight": if opening.weighting == Weighting::Count { "count" } else { "time" },
            "sort": if opening.order == Order::Total { "total" } else { "self" },
            "rows": opening.rows.unwrap_or(FOLDED_ROWS),
        },
        "events": Value::from_iter(profile.events.keys().map(|event| event_data(profile, *event))),
        "parts": Groups::PARTS,
        "belowSyscalls": below_syscalls(profile),
        "findings": findings,
        "sections": sections,
    });
    data["frames"] = name_frames(&frames, &profile.stacks, &mut data).text()?.into();
    data["trees"] = trees.into();
    data["sources"] = groups.sources();
    data["work"] = groups.work();
    Ok(data)
}

fn event_data(profile: &Profile, event: Event) -> Value {
    let recorded = &profile.events[&event];
    // This figure heads the event's table.
    let (count, nanos) = Row::total(event, &recorded.rows);
    let headline = if matches!(event, Event::Cpu | Event::Memory) {
        recorded.total.value
    } else {
        nanos.unwrap_or(count)
    };
    // The page says itself what was not measured.
    let notes = |by| {
        let mut notes = Breakdown::new(profile, event, by, Weighting::Own).notes;
        notes.retain(|note| !recorded.not_measured.iter().any(|why| note.contains(why)));
        notes
    };
    json!({
        "name": profile.event_name(event),
        "unit": recorded.unit,
        "total": recorded.total,
        "headline": headline,
        "isTimer": event == Event::Cpu,
        "isEstimate": event != Event::Cpu && !recorded.is_exact,
        "hasBuilding": recorded.rows.iter().any(|row| row.kind == Group::Building),
        "isUnmeasured": recorded.is_unmeasured,
        "notMeasured": recorded.not_measured,
        "idleNote": recorded.idle_note(event),
        "notesByView": {
            "layer": notes(By::Layer),
            "syscall": notes(By::Syscall),
            "file": notes(By::File),
        },
    })
}

/// The OCALLs and the waits below each system call. `Below` in the page explains a row.
fn below_syscalls(profile: &Profile) -> Value {
    // The table of any event but `off-cpu` has both, and that of `off-cpu` has no need of the waits.
    let has_any = [Event::Ocall, Event::OffCpu].iter().any(|it| profile.measured(*it).is_some());
    let event = profile.events.keys().min_by_key(|event| **event == Event::OffCpu);
    let table = |event: &Event| Breakdown::new(profile, *event, By::Syscall, Weighting::Own).rows;
    let rows = event.filter(|_| has_any).map(table).unwrap_or_default();
    let is_exact = rows.iter().flat_map(|row| &row.ocalls).all(|ocalls| ocalls.exact);
    let below = |BreakdownRow { name, ocalls, blocked_nanos, .. }| {
        let (ocalls, blocked) = (ocalls.unwrap_or_default(), blocked_nanos.unwrap_or(0));
        let (count, nanos, kinds) = (ocalls.count, ocalls.nanos, Vec::from_iter(ocalls.by_name));
        let row = json!({"name": name, "blocked": blocked, "count": count, "nanos": nanos, "kinds": kinds});
        (count > 0 || blocked > 0).then_some(row)
    };
    json!({"isExact": is_exact, "rows": Vec::from_iter(rows.into_iter().filter_map(below))})
}

/// Numbers items from 1 on, as they turn up. The page takes 0 for none.
fn number_of<T: Eq + Hash>(item: T, known: &mut Interner<T>) -> u64 {
    known.insert_full(item).0 as u64 + 1
}

/// `Samples` in the page reads it.
fn pack_tree(tree: &PageTree, frames: &mut Interner<FrameId>) -> PackedNumbers {
    let mut packed = PackedNumbers::default();
    let mut number = |frame: Option<FrameId>| frame.map_or(0, |frame| number_of(frame, frames));
    packed.push_tree(tree.nodes.iter().map(|node| (node.depth, number(node.frame))));
    packed.push(&[tree.detours.len() as u64]);
    for (own, detour) in (1..).zip(&tree.detours) {
        packed.push(&[
            own - u64::from(detour.before),
            detour.node.into(),
            number(Some(detour.frame)),
        ]);
    }
    packed.push(&[tree.leaves.len() as u64]);
    let mut before = 0;
    for leaf in &tree.leaves {
        let step = leaf.node - std::mem::replace(&mut before, leaf.node);
        packed.push(&[step.into(), leaf.slot.into()]);
        packed.push(&[leaf.groups.source, leaf.groups.work, leaf.detour].map(u64::from));
        packed.push(&[leaf.earlier, leaf.weight.samples, leaf.weight.value, leaf.count]);
        packed.push(&[leaf.end.into(), leaf.owner.into(), number(leaf.line)]);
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
        let (pages, of_event) = (starts_paging(name, *place), stacks[*id].is_event_marker());
        let (name, place, image) = (&**name, place.name(), &**image);
        json!([name, place, image, is_marker, is_inlined, is_application, pages, of_event])
    };
    data["functions"] = functions.iter().map(function).collect();
    data["files"] = files.into_iter().collect();
    packed
}
