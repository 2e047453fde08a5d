use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::groups::Membership;
use super::page_tree::{Detour, PageTree};
use super::*;
use crate::model::example::PERIOD;
use crate::model::{Cell, Frame, FrameId, SourceLine, StackId, Timeline, Weight};
use crate::report::section::{Column, Section};

fn page(profile: &Profile, findings: &[String], sections: &[Section]) -> (String, Value) {
    let mut out = Vec::new();
    let data = page_data(profile, Opening::with_event(Event::Cpu), findings, sections).unwrap();
    document::REPORT.write(data, &mut out).unwrap();
    let page = String::from_utf8(out).unwrap();
    let data = page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0;
    let data = serde_json::from_str(data).unwrap();
    (page, data)
}

fn one_group(_: &Cell) -> Membership {
    Membership::default()
}

#[test]
fn a_node_is_followed_by_its_callees_and_other_events_are_left_out() {
    let stacks: [(&[&str], _); 4] =
        [(&["main", "a"], 1), (&["other"], 2), (&["main", "b", "a"], 3), (&[], 4)];
    let profile = Profile::example(Event::Cpu, &stacks).with(Event::Aex, &[(&["main", "c"], 5)]);
    let tree = PageTree::new(&profile.events[&Event::Cpu], &profile.stacks, one_group);
    let name = |frame: FrameId| &*profile.stacks[profile.stacks[frame].function].name;
    let nodes =
        Vec::from_iter(tree.nodes.iter().map(|node| (node.depth, node.frame.map_or("", name))));
    assert_eq!(nodes, [(0, ""), (1, "main"), (2, "a"), (2, "b"), (3, "a"), (1, "other")]);
    let leaves = Vec::from_iter(tree.leaves.iter().map(|leaf| (leaf.node, leaf.weight.samples)));
    assert_eq!(leaves, [(0, 4), (2, 1), (4, 3), (5, 2)]);
}

#[test]
fn a_node_has_its_heaviest_line_and_the_others_are_detours() {
    let mut profile = Profile::example(Event::Cpu, &[(&["main"], 1)]);
    let function = profile.stacks.frames()[0].function;
    let event = profile.events.get_mut(&Event::Cpu).unwrap();
    for (line, slot, samples) in [(10, 0, 4), (20, 0, 3), (20, 1, 3), (30, 1, 5)] {
        let source = Some(SourceLine { file: "main.c".into(), line });
        let frame = profile.stacks.frame(Frame { function, source, is_inlined: false });
        let stack = profile.stacks.push(StackId::default(), frame);
        let weight = Weight { samples, value: samples * PERIOD };
        event.cells.push(Cell { stack, slot, weight, ..Cell::default() });
    }
    let tree = PageTree::new(event, &profile.stacks, one_group);
    assert_eq!(tree.nodes.len(), 2);
    assert_eq!(profile.stacks[tree.nodes[1].frame.unwrap()].source.as_ref().unwrap().line, 20);
    let line = |detour: u32| {
        let Detour { before, node, frame } = tree.detours[detour.checked_sub(1)? as usize];
        assert_eq!((before, node), (0, 1));
        Some(profile.stacks[frame].source.as_ref().map_or(0, |source| source.line))
    };
    let leaves = tree.leaves.iter().map(|it| (it.slot, line(it.detour), it.weight.samples));
    let expected =
        [(0, None, 3), (0, Some(0), 1), (0, Some(10), 4), (1, None, 3), (1, Some(30), 5)];
    assert_eq!(Vec::from_iter(leaves), expected);
}

#[test]
fn no_text_can_leave_its_element_or_disturb_its_neighbours() {
    let name = "</script><b><!--\u{2028}\u{202e}\u{200f}\x1b\0";
    let visible = r"</script><b><!--\u{2028}\u{202e}\u{200f}\u{1b}\u{0}";
    let mut profile = Profile::example(Event::Cpu, &[(&[name], 1)]);
    profile.origin.path = name.into();
    (profile.threads[0].name, profile.threads[0].label) = (name.into(), Some(name.into()));
    let mut section = Section::new(name, &[Column::text("function")]);
    section.rows.push(vec![name.into()]);
    let (page, data) = page(&profile, &[name.into()], &[section]);
    for at in [
        "/functions/0/0",
        "/origin/path",
        "/findings/0",
        "/sections/0/rows/0/0",
        "/sources/0/name",
        "/sources/0/label",
    ] {
        assert_eq!(data.pointer(at), Some(&json!(visible)), "{at}");
    }
    assert_eq!(page.matches("</script").count(), 2);
    assert!(!page.contains("<!--") && !page.contains("<b>"));
}

#[test]
fn numbers_are_packed_as_the_page_reads_them() {
    let mut packed = packed::PackedNumbers::default();
    packed.push(&[0, 127, 300, u64::MAX]);
    let mut bytes = flate2::write::ZlibDecoder::new(Vec::new());
    bytes.write_all(&BASE64_STANDARD.decode(packed.text().unwrap()).unwrap()).unwrap();
    assert_eq!(bytes.finish().unwrap(), [&[0, 127, 0xac, 2][..], &[0xff; 9], &[1]].concat());
}

/// 300,000 stacks of 20,000 functions, in no order over time, and one that is 2,000 frames deep.
fn a_million_samples() -> Profile {
    let names = Vec::from_iter((0..20_000).map(|n| {
        format!("{}module_{}::Type<T>::function_{n}", ["e:", "e:", "", "k:"][n % 4], n / 50)
    }));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let deep = [&["recurse"; 1999][..], &["bottom"]].concat();
    let mut profile =
        Profile::example(Event::Cpu, &[(&deep, 20_000)]).with(Event::Aex, &[(&names, 1)]);
    profile.events.remove(&Event::Aex);
    let mut random = fastrand::Rng::with_seed(1);
    let mut cells = Vec::new();
    let mut stacks = Vec::new();
    for _ in 0..300_000 {
        let (mut stack, mut function) = (StackId::default(), 0);
        for _ in 0..random.u32(15..45) {
            // Each function has one usual callee, and a few others.
            let choice = if random.f32() < 0.75 { 0 } else { random.u32(1..4) };
            function = (function * 31 + choice * 977 + 1) % names.len() as u32;
            stack = profile.stacks.push(stack, FrameId(2 + function));
        }
        stacks.push(stack);
    }
    for stack in stacks.into_iter().cycle().take(980_000) {
        let (slot, weight) = (random.u16(..400), Weight { samples: 1, value: PERIOD });
        cells.push(Cell { stack, slot, weight, count: 1, ..Cell::default() });
    }
    let event = profile.events.get_mut(&Event::Cpu).unwrap();
    for cell in &cells {
        event.total += cell.weight;
    }
    event.cells.extend(cells);
    event.cells.sort_by_key(|cell| (cell.stack, cell.slot));
    let slot = Duration::from_millis(250);
    profile.timeline = Some(Timeline { start: Duration::ZERO, slot, slots: 400 });
    profile.duration = Some(slot * 400);
    profile
}

/// The browser's tests ask for the page with `SGXPROF_LARGE_PAGE`.
#[test]
#[ignore = "is slow: run with cargo xtask test"]
fn a_million_samples_fit_a_small_page() {
    let profile = a_million_samples();
    let (page, data) = page(&profile, &[], &[]);
    let cells = &profile.events[&Event::Cpu].cells;
    let stacks = cells.chunk_by(|a, b| a.stack == b.stack).count();
    println!("{stacks} stacks, {} nodes, {} bytes", profile.stacks.len(), page.len());
    assert_eq!(data["events"][0]["total"]["samples"], 1_000_000);
    assert!(stacks > 250_000 && page.len() < 25_000_000);
    if let Some(path) = std::env::var_os("SGXPROF_LARGE_PAGE") {
        std::fs::write(path, page).unwrap();
    }
}
