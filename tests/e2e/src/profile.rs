//! The samples of a file, and claims about them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::Location;

use crate::Sample;

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub samples: Vec<Sample>,
}

impl Profile {
    /// Parses the output of `perf script`. A line that is not understood fails the test.
    #[track_caller]
    pub(crate) fn parse(script: &str) -> Self {
        let mut samples: Vec<Sample> = Vec::new();
        for line in script.lines().filter(|line| !line.trim().is_empty()) {
            let understood = match line.strip_prefix('\t') {
                Some(frame) => samples.last_mut().and_then(|sample| sample.parse_caller(frame)),
                None => Sample::parse_header(line).map(|sample| samples.push(sample)),
            };
            assert!(understood.is_some(), "perf script printed {line:?}");
        }
        Self { samples }
    }

    pub fn only(&self, wanted: impl Fn(&Sample) -> bool) -> Self {
        Self { samples: self.samples.iter().filter(|sample| wanted(sample)).cloned().collect() }
    }

    pub fn event(&self, name: &str) -> Self {
        self.only(|sample| sample.event == name)
    }

    /// All but the main threads. In `enclave-host` these do nothing but run the workload, so they
    /// tell which samples should show it, whatever the profiler made of them.
    pub fn workers(&self) -> Self {
        self.only(|sample| sample.tid != sample.pid)
    }

    /// The samples of one thread from the first to the last that has `function`, whatever the
    /// profiler made of the others. So many must have it.
    #[track_caller]
    pub fn during(&self, function: &str, at_least: usize) -> Self {
        let own = self.only(|sample| sample.has(function)).at_least(at_least).samples;
        let (tid, span) = (own[0].tid, own[0].seconds..=own[own.len() - 1].seconds);
        self.only(|sample| sample.tid == tid && span.contains(&sample.seconds))
    }

    pub fn count(&self, wanted: impl Fn(&Sample) -> bool) -> usize {
        self.samples.iter().filter(|sample| wanted(sample)).count()
    }

    /// The sum of the periods.
    pub fn nanos(&self) -> u64 {
        self.samples.iter().map(|sample| sample.period_ns).sum()
    }

    pub fn seconds(&self) -> f64 {
        self.nanos() as f64 / 1e9
    }

    /// The share of the time, as `perf report` weighs it.
    pub fn percent(&self, wanted: impl Fn(&Sample) -> bool) -> f64 {
        100.0 * self.only(wanted).seconds() / self.seconds()
    }

    /// Fails with fewer samples than this, which would make other claims empty.
    #[track_caller]
    pub fn at_least(self, samples: usize) -> Self {
        let found = self.samples.len();
        println!("{}: {found} samples, where {samples} are needed", Location::caller());
        assert!(
            found >= samples,
            "{found} samples, and not {samples} or more:\n{}",
            self.commonest()
        );
        self
    }

    /// Fails unless `claim` holds for `percent` of the samples.
    #[track_caller]
    pub fn expect(&self, percent: f64, what: &str, claim: impl Fn(&Sample) -> bool) {
        let (others, total) = (self.only(|sample| !claim(sample)), self.samples.len());
        let found = 100.0 * (total - others.samples.len()) as f64 / total as f64;
        let place = Location::caller();
        println!("{place}: {found:.2}% of {total} samples, where {percent}% are needed: {what}");
        if percent >= 90.0 {
            print!("{}", others.commonest());
        }
        assert!(
            found >= percent,
            "{what}: {found:.2}% of {total} samples, and not {percent}%. The others:\n{}",
            others.commonest()
        );
    }

    /// The commonest chains, for a failure's message.
    pub fn commonest(&self) -> String {
        let mut counts = BTreeMap::new();
        for sample in &self.samples {
            let runs = sample.frames.chunk_by(|a, b| a.name == b.name).map(|run| match run.len() {
                1 => run[0].name.clone(),
                times => format!("{} x{times}", run[0].name),
            });
            *counts.entry(runs.collect::<Vec<_>>().join(" > ")).or_insert(0) += 1;
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        counts.iter().take(6).fold(String::new(), |mut text, (chain, count)| {
            writeln!(text, "{count:7}  {chain}").unwrap();
            text
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CpuMode;

    #[test]
    fn it_reads_samples_with_and_without_chains() {
        let profile = Profile::parse(
            "my app  7/8  [001] K     1.500000000:    2000 cpu-clock: \n\
             \tffffffff81000000 handle_mm_fault ([kernel.kallsyms])\n\
             \t            1100 <T as core::Fn(u8)>::call (/a b/enclave.elf)\n\
             \t            1000 main (/a b/enclave.elf)\n\
             \n\
             \x20  app  7/7  [000] U     1.600000000:    6000   off-cpu:   1234 leaf (/app)\n",
        );
        let [first, second] = &profile.samples[..] else { panic!("{profile:?}") };
        assert_eq!((first.command.as_str(), first.pid, first.tid, first.cpu), ("my app", 7, 8, 1));
        assert_eq!((first.mode, first.seconds), (CpuMode::Kernel, 1.5));
        assert_eq!(first.user_chain(), ["main", "<T as core::Fn(u8)>::call"]);
        assert_eq!(second.user_chain(), ["leaf"]);
        assert_eq!(profile.percent(|sample| sample.has("leaf")).round(), 75.0);
    }
}
