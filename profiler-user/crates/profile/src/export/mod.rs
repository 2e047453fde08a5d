//! A profile as folded stacks, a flame graph, a pprof file or an HTML page.
//! docs/formats.md describes them.

pub(crate) mod flame;
mod folded;
pub(crate) mod html;
mod pprof;
mod svg;
pub(crate) mod tree;

use std::io::{self, Write};

pub use folded::folded;
pub use pprof::pprof;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
pub use svg::svg;

use crate::model::{Cell, Profile, Unit};
use crate::report::Overview;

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
    profile.events.get(&event).map_or((&[], Unit::default()), |it| (&it.cells, it.unit))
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
