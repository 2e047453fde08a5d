//! The clock that the perf events and the eBPF programs use too.

use nix::time::{ClockId, clock_gettime};
use sgxprof_core::ids::{Time, nanos};

pub fn now() -> Time {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Time(nanos(now.into()))
}
