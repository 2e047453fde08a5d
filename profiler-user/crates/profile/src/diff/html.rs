//! A comparison as one page: its overview, the two flame graphs of each event, and the other tables.

use std::io::{self, Write};

use serde_json::{Value, json};
use sgxprof_core::event::Event;

use super::graphs::{Graphs, LEGEND, shade};
use super::{Diff, TABLE_ROWS};
use crate::export::call_tree::FrameName;
use crate::export::html::document::DIFF;
use crate::export::html::packed::PackedNumbers;
use crate::export::{Interner, starts_paging};

/// What the trees of all events refer to.
#[derive(Default)]
struct Lists {
    functions: Interner<FrameName>,
    words: Interner<String>,
}

/// Each table shows `rows` rows until it is unfolded.
pub fn write(diff: &Diff, rows: Option<usize>, out: &mut dyn Write) -> io::Result<()> {
    let (mut lists, mut events, mut trees) = (Lists::default(), Vec::new(), Vec::new());
    let is_in_both = |event: &_| diff.profiles.iter().all(|side| side.measured(*event).is_some());
    for event in diff.events.iter().filter(is_in_both) {
        let graphs = Graphs::new(diff, event);
        trees.push(pack_tree(&graphs, &mut lists).text()?);
        let [captions, exposures] = [
            json!([0, 1].map(|side| graphs.caption(side))),
            json!([0, 1].map(|it| graphs.exposure(it))),
        ];
        events.push(json!({
            "name": diff.event_name(event),
            "isEstimate": event != Event::Cpu,
            "captions": captions,
            "exposures": exposures,
            "gaps": graphs.gaps(),
        }));
    }
    let function = |FrameName { text, place, is_marker, is_application }: &FrameName| {
        json!([
            text,
            place.name(),
            "",
            is_marker,
            false,
            is_application,
            starts_paging(text, *place)
        ])
    };
    let changes = LEGEND.map(|(paint, meaning)| json!({"colour": paint.name, "meaning": meaning}));
    let sections = diff.sections(Some(usize::MAX));
    let (above, below) = sections.split_at(diff.leading_sections().min(sections.len()));
    let data = json!({
        "meaning": format!("Widths are {}. Both graphs have one scale and one zoom.", diff.basis.words),
        "headlines": diff.headlines(),
        "above": above,
        "sections": below,
        "rows": rows.unwrap_or(TABLE_ROWS),
        "changes": changes,
        "events": events,
        "trees": trees,
        "functions": Value::from_iter(lists.functions.iter().map(function)),
        "words": Value::from_iter(lists.words),
    });
    DIFF.write(data, out)
}

/// After the tree, each node has its old and its new total before they are divided, its shade, and
/// the words for the changes of its total and of its own amount.
fn pack_tree(graphs: &Graphs, lists: &mut Lists) -> PackedNumbers {
    let (tree, mut packed) = (&graphs.merged.tree, PackedNumbers::default());
    let number = |name: &FrameName| lists.functions.insert_full(name.clone()).0 as u64 + 1;
    let numbers = Vec::from_iter(tree.labels().map(number));
    let nodes = Vec::from_iter(tree.preorder());
    let label = |node| tree.label_index(node).map_or(0, |index| numbers[index]);
    packed.push_tree(nodes.iter().map(|node| (tree.depth(*node), label(*node))));
    for node in nodes {
        packed.push(&graphs.merged.sums[node].total.0.map(|amount| amount.value.round() as u64));
        let changes = graphs.changes(node);
        let (position, strength) = shade(changes[0]);
        packed.push(&[position as u64, (strength * 100.0) as u64]);
        packed.push(&changes.map(|change| lists.words.insert_full(graphs.words(change)).0 as u64));
    }
    packed
}
