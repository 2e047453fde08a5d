//! A differential flame graph. A graph of the new recording alone has no room for what has
//! vanished, so the old recording is drawn too.

use std::io::{self, Write};

use sgxprof_core::event::Event;

use super::Diff;
use super::graphs::{Graphs, LEGEND, shade};
use crate::export::call_tree::NodeId;
use crate::export::flame::{FlameGraphSvg, Graph};
use crate::export::palette::Colour;

pub fn write(diff: &Diff, event: Event, out: &mut dyn Write) -> io::Result<()> {
    let (basis, both) = (&diff.basis, &Graphs::new(diff, event));
    let tree = &both.merged.tree;
    let describe = |node: NodeId| {
        let ([total, own], place) = (both.changes(node), tree.label(node).place_prefix());
        let (position, strength) = shade(total);
        let colour = Colour::WHITE.towards(LEGEND[position].0.light, strength);
        (colour, format!("{place}total {}, self {}", both.words(total), both.words(own)))
    };
    let mut notes = diff.headlines();
    notes.push(format!(
        "Widths are {}, on one scale in both graphs. Colour shows how a frame's total changed.",
        basis.words
    ));
    notes.extend(basis.reason.split_inclusive(". ").map(|sentence| sentence.trim_end().to_owned()));
    notes.extend(diff.profiles[1].filter.iter().map(|filter| format!("Filter: {filter}")));
    notes.extend(both.gaps());
    let [old, new] = [0, 1].map(|side| move |node| both.size(side, node));
    let graphs = [
        Graph { caption: format!("Old: {}", both.caption(0)), size: &old },
        Graph { caption: format!("New: {}", both.caption(1)), size: &new },
    ];
    let title = format!("What changed in {}", diff.event_name(event));
    let legend = &LEGEND.map(|(paint, meaning)| (paint.light, meaning));
    FlameGraphSvg { title, notes, legend, tree, graphs: &graphs, describe: &describe }.write(out)
}
