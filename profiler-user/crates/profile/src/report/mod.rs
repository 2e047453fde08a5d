//! What `sgxprof report` says about a profile: its time, findings, functions, events and losses.

mod attribution;
pub mod breakdown;
mod diagnosis;
mod event_remarks;
#[cfg(test)]
mod event_tests;
mod events;
pub mod files;
mod findings;
mod focus;
mod functions;
mod library_code;
mod losses;
mod memory;
mod of_totals;
mod overview;
mod phases;
mod places;
pub mod section;
#[cfg(test)]
mod tests;
pub(crate) mod time;

pub use self::diagnosis::Diagnosis;
pub use self::focus::FocusView;
pub(crate) use self::focus::find_function;
pub use self::memory::memory_sections;
pub use self::of_totals::{sections_of_counts, sections_of_totals};
pub use self::overview::Overview;
pub use self::time::{FAULT_HANDLER, Times};

/// What the tables of functions are sorted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Own,
    Total,
}

#[derive(Clone, Copy, Debug)]
pub struct TableOptions {
    order: Order,
    /// The most rows in a table of functions.
    pub rows: usize,
    /// The most rows in any other table.
    short_rows: usize,
}

impl TableOptions {
    /// Without `rows`, each table has its usual length.
    pub fn new(order: Order, rows: Option<usize>) -> Self {
        Self { order, rows: rows.unwrap_or(20), short_rows: rows.unwrap_or(8) }
    }
}
