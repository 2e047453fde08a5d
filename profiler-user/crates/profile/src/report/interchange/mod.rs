//! The formats that other programs read. docs/formats.md describes them.

pub mod flame;
mod folded;
mod pprof;
mod svg;
pub mod tree;

pub use folded::folded;
pub use pprof::pprof;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
pub use svg::svg;

use crate::model::{Cell, Profile, Unit};

pub fn place_name(place: Place) -> &'static str {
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
