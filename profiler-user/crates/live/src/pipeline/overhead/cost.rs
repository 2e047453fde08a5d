//! The recorder's own cost, as the summary shows it. docs/measurements.md describes it.

use std::collections::BTreeSet;

use serde::Serialize;
use sgxprof_core::sampler::MAX_WORDS_PER_SECOND;
use sgxprof_core::text::{grouped, time};

use super::governor::Reason;

/// The times are nanoseconds.
#[derive(Debug, Serialize)]
pub struct Cost {
    pub nanos: u64,
    pub percent: f64,
    pub target_nanos: u64,
    pub samples: u64,
    pub readers_nanos: u64,
    pub other_threads_nanos: u64,
    /// The timer's interrupts, the kernel's records and the switches to the readers.
    pub kernel_nanos: u64,
    /// Absent if the kernel does not time the programs.
    pub ebpf_nanos: Option<u64>,
    pub probes_nanos: Option<u64>,
    pub parked: Option<Parked>,
    pub lowest_frequency: f64,
    pub lowered_for: BTreeSet<Reason>,
    pub resident_bytes: Option<u64>,
    pub peak_resident_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Parked {
    pub p50_nanos: u64,
    pub p99_nanos: u64,
    pub max_nanos: u64,
}

impl Cost {
    pub fn line(&self) -> Option<String> {
        let Parked { p50_nanos, p99_nanos, max_nanos } = self.parked?;
        let [p50, p99, max] = [p50_nanos, p99_nanos, max_nanos].map(time);
        let lacks =
            if self.ebpf_nanos.is_none() { ", without eBPF, which is not measured" } else { "" };
        Some(format!(
            "  Recording cost {:.1}% ({}{lacks}). A thread was parked for {p50} (p50), {p99} (p99), {max} at most.",
            self.percent,
            time(self.nanos)
        ))
    }
}

pub fn notice(reasons: &BTreeSet<Reason>, lowest_frequency: f64) -> Option<String> {
    let words = reasons.iter().map(|reason| match reason {
        Reason::MaxOverhead => "to stay below --max-overhead".into(),
        Reason::Probes => {
            "but the probes alone cost more than --max-overhead; record fewer events".into()
        }
        Reason::Starvation => "because sampling took over half of a CPU".into(),
        Reason::Words => format!(
            "to read under {} words a second from one enclave",
            grouped(MAX_WORDS_PER_SECOND)
        ),
    });
    (!reasons.is_empty()).then(|| {
        let (hertz, words) =
            (grouped(lowest_frequency.round() as u64), Vec::from_iter(words).join(", "));
        format!(
            "The rate was lowered, at times to {hertz} Hz, {words}. The periods are still true."
        )
    })
}
