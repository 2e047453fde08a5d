//! Turns each tick into a capture, on the CPU where it happened and before its thread goes on.
//!
//! A reader runs at real-time priority. It does no disk I/O, allocates nothing, and shares no lock
//! with an ordinary thread.

mod all_cpus;
mod cpu_reader;
mod hotplug;
mod huge_pages;
mod jitter;
mod meter;
mod parking;
mod period;
mod priority;
mod queue;
mod reader;
mod readiness;
mod view;
mod watchdog;

pub use all_cpus::{LossCounters, ReaderLosses, Readers};
pub use cpu_reader::CaptureQueue;
pub use hotplug::{CpuChange, Hotplug};
pub use huge_pages::disable_huge_pages;
pub use meter::{Meter, Reading};
pub use priority::{Priority, cpus_of, is_realtime};
pub use view::{View, Views};
