//! What a recording has cost. docs/measurements.md describes how that is measured.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::text::time;

/// How much more CPU time the targets and sgxprof took than the targets would have alone.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Cost {
    pub nanos: u64,
    pub percent: f64,
    /// It is absent if the targets ended before their CPU time was measured.
    pub target_nanos: Option<u64>,
    pub samples: u64,
    pub readers_nanos: u64,
    pub other_threads_nanos: u64,
    /// The timer's interrupts, the kernel's records and the switches to the readers.
    pub kernel_nanos: u64,
    /// It is absent if the kernel does not time the programs.
    pub ebpf_nanos: Option<u64>,
    pub probes_nanos: Option<u64>,
    pub parked: Option<Parked>,
    pub lowest_frequency: f64,
    /// It is not read back, since a later release may know other reasons.
    #[serde(skip_deserializing)]
    pub lowered_for: BTreeSet<RateLimit>,
    pub resident_bytes: Option<u64>,
    pub peak_resident_bytes: Option<u64>,
}

/// How long a sample paused its thread.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Parked {
    pub p50_nanos: u64,
    pub p99_nanos: u64,
    pub max_nanos: u64,
}

/// Why the sampling rate was lowered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RateLimit {
    MaxOverhead,
    /// The probes alone cost more than `--max-overhead`.
    Probes,
    Starvation,
    Words,
}

impl Cost {
    /// It gives no percentage if the targets ran for less than a tenth of the time, since the
    /// percentage is then not of their own time.
    pub fn sentence(&self, duration_nanos: u64) -> String {
        let (percent, cost) = (self.percent, time(self.nanos));
        match self.target_nanos.map(|nanos| (nanos, time(nanos))) {
            None | Some((0, _)) => format!(
                "Recording cost {cost} of CPU time. The targets ran too little for their own time \
                 to be measured."
            ),
            Some((nanos, own)) if nanos < duration_nanos / 10 => format!(
                "Recording cost {cost} of CPU time. The targets were mostly idle: they used {own}."
            ),
            Some((_, own)) => format!(
                "Recording cost {percent:.1}% extra CPU time: {cost} on top of the {own} that the \
                 targets used themselves."
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentage_is_given_only_if_it_is_of_the_targets_own_time() {
        let cost = Cost {
            percent: 50.0,
            nanos: 1_000_000,
            target_nanos: Some(2_000_000),
            ..Cost::default()
        };
        assert!(cost.sentence(2_000_000).contains("50.0%"));
        assert!(!cost.sentence(1_000_000_000).contains('%'));
    }

    #[test]
    fn targets_that_no_tick_has_found_are_not_said_to_have_been_idle() {
        let sentence = Cost { nanos: 1_000_000, ..Cost::default() }.sentence(50_000_000);
        assert!(sentence.ends_with("too little for their own time to be measured."), "{sentence}");
    }
}
