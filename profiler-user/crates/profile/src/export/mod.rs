//! A profile as folded stacks, a flame graph, a pprof file or an HTML page.
//! docs/formats.md describes them.

pub(crate) mod call_tree;
pub(crate) mod flame;
mod folded;
pub(crate) mod html;
mod pprof;
mod svg;

use std::io::{self, Write};

pub use folded::folded;
pub use pprof::pprof;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
pub use svg::svg;

use self::call_tree::{CallTree, FrameName, NodeSums};
use crate::model::{Cell, Frame, Function, Profile, Unit, Weight};
use crate::report::Overview;

/// Keeps each value once, and numbers the values in the order of their arrival.
type Interner<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;

pub(crate) fn place_name(place: Place) -> &'static str {
    match place {
        Place::Enclave => "enclave",
        Place::Host => "host",
        Place::Kernel => "kernel",
        Place::Profiler => "profiler",
    }
}

/// An event that was not recorded has no cells.
fn cells(profile: &Profile, event: Event) -> (&[Cell], Unit) {
    profile
        .events
        .get(&event)
        .map_or((&[], Unit::default()), |recorded| (&recorded.cells, recorded.unit))
}

/// Merges the stacks of an event by the names that `name_of` gives to their functions.
fn merged_stacks(
    profile: &Profile,
    event: Event,
    name_of: impl Fn(&Function) -> FrameName,
) -> (CallTree<FrameName>, NodeSums<Weight>) {
    let (cells, stacks) = (cells(profile, event).0, &profile.stacks);
    let mut tree = CallTree::new(FrameName::root());
    let label_of = |frame: &Frame| name_of(&stacks[frame.function]);
    let ends = tree.add(stacks, cells.iter().map(|cell| cell.stack), label_of);
    let sums = tree.sums(ends.into_iter().zip(cells.iter().map(|cell| cell.weight)));
    (tree, sums)
}

/// Sentences on what recording cost, and on what the export leaves out.
fn caveats(profile: &Profile, event: Event) -> Vec<String> {
    let gaps = profile.events.get(&event).into_iter().flat_map(|measured| &measured.not_measured);
    let mut notes = profile.reliability();
    notes.extend(profile.filter.iter().map(|filter| format!("Filter: {filter}")));
    notes.extend(gaps.map(|why| format!("Not measured: {why}.")));
    notes
}

/// `profile` must be split by time. `shown` is the event that the page opens with.
pub fn html(
    profile: &Profile,
    shown: Event,
    overview: &Overview,
    out: &mut dyn Write,
) -> io::Result<()> {
    let findings = Vec::from_iter(overview.findings.iter().map(|finding| finding.sentences()));
    html::write(profile, shown, &findings, &overview.tables(false), out)
}

/// Writes the report and every export to nowhere, and panics if one of them fails.
#[cfg(any(test, feature = "testing"))]
pub fn write_every_format(profile: &Profile) {
    use crate::report::section::Section;
    use crate::report::{Order, TableOptions};

    for &event in profile.events.keys() {
        let overview =
            Overview::new(profile, event, &[], TableOptions::new(Order::Own, None)).unwrap();
        Section::text(&overview.all_sections(), sgxprof_os::terminal::Screen::PLAIN);
        serde_json::to_writer(io::sink(), &overview).unwrap();
        html(profile, event, &overview, &mut io::sink()).unwrap();
        for export in [folded, svg, pprof] {
            export(profile, event, &mut io::sink()).unwrap();
        }
    }
}
