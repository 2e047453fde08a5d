//! What the probes have counted in one interval, and what they could not count.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;
use sgxprof_ebpf::counters::Key;

use super::EventTotals;

/// The most reasons that are kept for what an event lacks.
const MAX_GAPS: usize = 10;

/// What has and has not been measured of one event.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    pub is_measured: bool,
    /// What was left out, or why nothing was measured.
    pub gaps: BTreeSet<String>,
}

impl Coverage {
    pub(super) fn none(why: String) -> Self {
        Self { is_measured: false, gaps: [why].into() }
    }

    pub(super) fn without(gaps: impl IntoIterator<Item = String>) -> Self {
        Self { is_measured: true, gaps: gaps.into_iter().collect() }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.is_measured |= other.is_measured;
        for gap in other.gaps {
            if self.gaps.len() < MAX_GAPS {
                self.gaps.insert(gap);
            }
        }
    }
}

/// The calls or waits that had begun, but not ended.
#[derive(Clone, Copy, Debug)]
pub struct Unfinished {
    pub count: u64,
    /// How long they had lasted, if that is known.
    pub time: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct EventCounts {
    /// The interval's own counts.
    pub totals: EventTotals,
    /// The same by the kernel's keys, of the processes that are still there at its end. Events
    /// for which the kernel had no row have the number `Counters::NO_NUMBER`.
    pub by_key: HashMap<Key, u64>,
    /// The interval's CPU time of ksgxd, if that is known.
    pub ksgxd_time: Option<Duration>,

    // The rest is the state at the interval's end.
    /// It takes in all processes since the start of the recording.
    pub coverage: BTreeMap<Event, Coverage>,
    /// What is being counted for each process, of every event that was asked for.
    pub process_coverage: HashMap<Pid, BTreeMap<Event, Coverage>>,
    pub unfinished: BTreeMap<Event, Unfinished>,
    pub has_simulation: bool,
    pub has_real_enclave: bool,
    pub counts_evictions: bool,
    /// The median duration of a call that does nothing.
    pub empty_call_nanos: Option<u64>,
}

impl EventCounts {
    /// Makes it cover the next interval too.
    pub fn extend(&mut self, next: &Self) {
        let earlier = std::mem::replace(self, next.clone());
        self.totals = earlier.totals;
        self.totals.merge(&next.totals);
        for (key, count) in earlier.by_key {
            if key.pid == 0 || next.process_coverage.contains_key(&Pid(key.pid)) {
                *self.by_key.entry(key).or_default() += count;
            }
        }
        self.ksgxd_time = next.ksgxd_time.map(|time| time + earlier.ksgxd_time.unwrap_or_default());
    }
}
