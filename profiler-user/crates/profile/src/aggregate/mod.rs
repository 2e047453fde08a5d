//! Names samples and adds them up, for the summary of `record`, for `top` and for `report`.
//!
//! [`Sums`] is the one bounded table, and [`Function`] the one way to name code. [`FunctionSums`]
//! and [`SampleTotals`] apply them to live samples; `model` applies them to a recording.

mod functions;
mod labels;
mod naming;
mod sums;
#[cfg(test)]
mod tests;
mod totals;

pub use functions::{FunctionSums, FunctionWeight};
pub use labels::LabelSums;
pub(crate) use naming::identity_at;
pub use naming::{Function, UNKNOWN};
pub(crate) use sums::Sums;
pub use sums::{SelfAndTotal, Weight};
pub use totals::{SampleTotals, TickCounts};
