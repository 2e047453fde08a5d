//! A profile as folded stacks, a flame graph, a pprof file or an HTML page.
//! docs/formats.md describes them. The event that an export shows must have been recorded.

pub(crate) mod call_tree;
pub(crate) mod flame;
mod folded;
pub(crate) mod html;
pub(crate) mod palette;
mod pprof;
mod svg;

pub use folded::folded;
pub use html::{Opening, html};
pub use pprof::pprof;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
pub use svg::svg;

use self::call_tree::{CallTree, FrameName, NodeSums};
use crate::model::{Frame, Function, Profile, Weight};
use crate::report::time::FAULT_HANDLER;

/// Keeps each value once, and numbers the values in the order of their arrival.
pub(crate) type Interner<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;

/// Merges the stacks of an event by the names that `name_of` gives to their functions.
fn merged_stacks(
    profile: &Profile,
    event: Event,
    name_of: impl Fn(&Function) -> FrameName,
) -> (CallTree<FrameName>, NodeSums<Weight>) {
    let (cells, stacks) = (&profile.events[&event].cells, &profile.stacks);
    let mut tree = CallTree::new(FrameName::root());
    let label_of = |frame: &Frame| name_of(&stacks[frame.function]);
    let ends = tree.add(stacks, cells.iter().map(|cell| cell.stack), label_of);
    let sums = tree.sums(ends.into_iter().zip(cells.iter().map(|cell| cell.weight)));
    (tree, sums)
}

/// Whether a function and the kernel's code that it calls have the colour of paging.
pub(crate) fn starts_paging(name: &str, place: Place) -> bool {
    (name, place) == (FAULT_HANDLER, Place::Kernel)
}

/// Sentences on what recording cost, and on what the export leaves out.
fn caveats(profile: &Profile, event: Event) -> Vec<String> {
    let mut notes = profile.reliability();
    notes.extend(profile.filter.iter().map(|filter| format!("Filter: {filter}")));
    notes.extend(profile.gaps(event).iter().map(|why| format!("Not measured: {why}.")));
    notes.extend(profile.events[&event].idle_note(event));
    notes
}

/// Writes the report and every export to nowhere, and panics if one of them fails.
#[cfg(any(test, feature = "testing"))]
pub fn write_every_format(profile: &Profile) {
    use std::io;

    use crate::report::section::Section;
    use crate::report::{Order, Overview, TableOptions};

    for &event in profile.events.keys() {
        let overview =
            Overview::new(profile, event, &[], TableOptions::new(Order::Own, None)).unwrap();
        Section::text(&overview.all_sections(), sgxprof_os::terminal::Screen::PLAIN);
        serde_json::to_writer(io::sink(), &overview).unwrap();
        html(profile, &overview, Opening::with_event(event), &mut io::sink()).unwrap();
        for export in [folded, svg, pprof] {
            export(profile, event, &mut io::sink()).unwrap();
        }
    }
}
