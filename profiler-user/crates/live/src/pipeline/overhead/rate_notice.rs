//! The notice that says why the sampling rate was lowered.

use std::collections::BTreeSet;

use sgxprof_core::cost::RateLimit;
use sgxprof_core::sampler::MAX_WORDS_PER_SECOND;
use sgxprof_core::text::grouped;

pub fn text(reasons: &BTreeSet<RateLimit>, lowest_frequency: f64) -> Option<String> {
    let words = reasons.iter().map(|reason| match reason {
        RateLimit::MaxOverhead => "to stay below --max-overhead".into(),
        RateLimit::Probes => {
            "but the probes alone cost more than --max-overhead; record fewer events".into()
        }
        RateLimit::Starvation => "because sampling took over half of a CPU".into(),
        RateLimit::Words => format!(
            "to read under {} words a second from one enclave",
            grouped(MAX_WORDS_PER_SECOND)
        ),
    });
    (!reasons.is_empty()).then(|| {
        let (hertz, words) =
            (grouped(lowest_frequency.round() as u64), Vec::from_iter(words).join(", "));
        format!(
            "The rate was lowered, at times to {hertz} Hz, {words}. Each sample then stands for more time, so times and shares are still right."
        )
    })
}
