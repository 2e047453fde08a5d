//! Names samples and adds them up, for the summary of `record`, for `top` and for `report`.
//!
//! [`Sums`] is the one bounded table, [`Function`] the one way to name code, and [`blame`] the one
//! rule for whose time a sample is. [`FunctionSums`] and [`SampleTotals`] apply them to live samples;
//! `model` applies them to a recording.

mod blame;
mod functions;
mod idle;
mod kernel_names;
mod labels;
mod libraries;
mod live_frame;
mod missing_names;
mod naming;
mod native_parts;
mod shown_frames;
mod sums;
#[cfg(test)]
mod tests;
mod totals;

pub(crate) use blame::{Blame, CalleeFacts, StackFrame, blame};
pub use functions::{FunctionSums, FunctionWeight};
pub(crate) use idle::{IdleSigns, IdleSums};
pub use kernel_names::{KernelIndex, KernelNames};
pub use labels::LabelSums;
pub(crate) use libraries::{CodeOrigin, is_runtime_image, lists};
pub use missing_names::MissingNames;
pub use naming::{Function, UNKNOWN, source_words};
pub(crate) use naming::{identity_at, shown_names};
pub use native_parts::NativePart;
pub(crate) use native_parts::{PART_SHARE, SHOWN_PARTS};
pub(crate) use shown_frames::FrameDisplay;
pub use shown_frames::ShownFrames;
pub(crate) use sums::Sums;
pub use sums::{SelfAndTotal, Weight};
pub use totals::{SampleTotals, TickCounts};
