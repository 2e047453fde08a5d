//! One module for each command: its options, and its text for the terminal.

pub mod annotate;
pub mod cache;
pub mod completions;
pub mod diff;
pub mod doctor;
pub mod list;
pub mod pack;
pub mod record;
pub mod repair;
pub mod report;
pub mod stat;
pub mod top;
