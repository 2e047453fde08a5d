//! Recordings: the perf.data file, the names of its frames, and the reports, comparisons and
//! exports that are made from it.

pub mod aggregate;
pub mod annotate;
mod debug_info;
pub mod diff;
pub mod export;
pub mod model;
pub mod pack;
pub mod perf_data;
pub mod report;
pub mod schema;
#[cfg(test)]
mod sink_tests;
#[cfg(test)]
mod tests;
pub mod text_width;
