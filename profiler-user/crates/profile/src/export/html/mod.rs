//! The report as one page. docs/share.md describes it.

mod data;
pub mod document;
mod groups;
pub mod packed;
mod page_tree;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use sgxprof_core::event::Event;

use self::data::page_data;
use crate::model::{Profile, Weighting};
use crate::report::breakdown::By;
use crate::report::{Order, Overview};

/// The view of a page whose address asks for no other.
#[derive(Clone, Copy, Debug)]
pub struct Opening {
    pub event: Event,
    pub by: Option<By>,
    pub weighting: Weighting,
    pub order: Order,
    /// How many rows the report's tables show until they are unfolded.
    pub rows: Option<usize>,
}

impl Opening {
    pub fn with_event(event: Event) -> Self {
        Self { event, by: None, weighting: Weighting::Own, order: Order::Own, rows: None }
    }
}

/// `profile` must be split by time and by thread, and `overview` should have all rows.
pub fn html(
    profile: &Profile,
    overview: &Overview,
    opening: Opening,
    out: &mut dyn Write,
) -> io::Result<()> {
    let findings = Vec::from_iter(overview.findings.iter().map(|finding| finding.sentences()));
    document::REPORT.write(page_data(profile, opening, &findings, &overview.tables(false))?, out)
}
