//! The durations behind a row's percentiles.

use serde::{Deserialize, Serialize};
use sgxprof_core::event::{self, Durations, Event, Group};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Histogram {
    /// This and the next two name the row.
    pub event: String,
    pub kind: Group,
    pub name: String,
    /// A duration in nanoseconds, and how many events lasted about that long.
    pub buckets: Vec<(u64, u64)>,
}

impl Histogram {
    /// Returns `None` if the row has no times.
    pub fn of(event: Event, kind: Group, name: &str, durations: &Durations) -> Option<Self> {
        let (event, name, buckets) = (event::name(event).into(), name.into(), durations.buckets());
        (durations.nanos > 0).then_some(Self { event, kind, name, buckets })
    }
}
