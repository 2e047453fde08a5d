//! The clock that the perf events and the eBPF programs use too.

use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};
use sgxprof_core::ids::{Time, nanos};

pub fn now() -> Time {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Time(nanos(now.into()))
}

/// What the time of day is ahead of [`now`].
pub fn wall_clock_lead() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(now().since(Time(0)))
}
