//! How much of an enclave is used, beside what is configured. docs/formats.md describes the JSON.
//!
//! A peak counts from the enclave's start, and not from the recording's.

use serde::{Deserialize, Serialize};

use crate::addr::Addr;
use crate::ids::Pid;

/// The most enclaves that one list holds.
pub const MAX_ENCLAVES: usize = 10_000;

/// A number of bytes or threads, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Figure {
    pub value: Option<u64>,
    /// Whether the true figure may be larger.
    pub at_least: bool,
    /// Whether it may be smaller.
    pub at_most: bool,
    /// Why the value is absent or only a bound, as a clause without a full stop.
    pub reason: Option<String>,
}

impl Figure {
    pub fn exact(value: u64) -> Self {
        Self { value: Some(value), ..Self::default() }
    }

    pub fn lower_bound(value: u64, reason: impl Into<String>) -> Self {
        Self { at_least: true, reason: Some(reason.into()), ..Self::exact(value) }
    }

    pub fn upper_bound(value: u64, reason: impl Into<String>) -> Self {
        Self { at_most: true, reason: Some(reason.into()), ..Self::exact(value) }
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..Self::default() }
    }

    /// The value, unless it is only a bound.
    pub fn exact_value(&self) -> Option<u64> {
        self.value.filter(|_| !self.at_least && !self.at_most)
    }

    fn explain_if_missing(&mut self, reason: &str) {
        if *self == Self::default() {
            *self = Self::unknown(reason);
        }
    }

    /// Takes in a later measurement. A reason alone never replaces a value.
    fn update(&mut self, later: &Self) {
        if later.value.is_some() || (self.value.is_none() && later.reason.is_some()) {
            self.clone_from(later);
        }
    }
}

/// Something of which an enclave has a fixed amount. The peak and the amount have the same unit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Resource {
    pub peak: Figure,
    pub configured: Figure,
    /// The runtime's name for the amount, such as `HeapMaxSize`.
    pub setting: Option<String>,
}

impl Resource {
    fn update(&mut self, later: &Self) {
        self.peak.update(&later.peak);
        self.configured.update(&later.configured);
        self.setting = later.setting.clone().or(self.setting.take());
    }
}

/// The figures of one enclave. All are in bytes, but for the threads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct EnclaveUsage {
    pub pid: Pid,
    pub base: Option<Addr>,
    pub runtime: Option<String>,
    /// The enclave's file or manifest, without its folder.
    pub name: Option<String>,
    /// Its range of addresses.
    pub size: Figure,
    /// The pages that its code has read, written or run.
    pub touched: Figure,
    /// The pages that are in the EPC.
    pub resident: Figure,
    pub heap: Resource,
    /// That of one thread.
    pub stack: Resource,
    pub threads: Resource,
}

impl EnclaveUsage {
    /// Gives the reason to each peak that has neither a value nor a reason.
    pub fn explain_missing_peaks(&mut self, reason: &str) {
        for resource in [&mut self.heap, &mut self.stack, &mut self.threads] {
            resource.peak.explain_if_missing(reason);
        }
    }

    /// Does the same for the touched and the resident pages.
    pub fn explain_missing_pages(&mut self, reason: &str) {
        self.touched.explain_if_missing(reason);
        self.resident.explain_if_missing(reason);
    }

    /// A process can load another enclave in the place of one that it has ended.
    fn is_same_enclave(&self, other: &Self) -> bool {
        let names = self.name.as_ref().zip(other.name.as_ref());
        (self.pid, self.base) == (other.pid, other.base) && names.is_none_or(|(a, b)| a == b)
    }

    fn update(&mut self, later: &Self) {
        self.runtime = later.runtime.clone().or(self.runtime.take());
        self.name = later.name.clone().or(self.name.take());
        self.size.update(&later.size);
        self.touched.update(&later.touched);
        self.resident.update(&later.resident);
        self.heap.update(&later.heap);
        self.stack.update(&later.stack);
        self.threads.update(&later.threads);
    }
}

/// Adds later measurements, or those of another source, to a list that is sorted by process and
/// base. Each figure that has a value replaces the earlier one of the same enclave.
pub fn update(all: &mut Vec<EnclaveUsage>, later: &[EnclaveUsage]) {
    for new in later {
        let place = |usage: &EnclaveUsage| (usage.pid, usage.base);
        let first = all.partition_point(|old| place(old) < place(new));
        let end = all.partition_point(|old| place(old) <= place(new));
        match all[first..end].iter().rposition(|old| old.is_same_enclave(new)) {
            Some(index) => all[first + index].update(new),
            None if all.len() < MAX_ENCLAVES => all.insert(end, new.clone()),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enclave(pid: u32, name: Option<&str>, peak: Figure) -> EnclaveUsage {
        let heap = Resource { peak, ..Resource::default() };
        EnclaveUsage { pid: Pid(pid), name: name.map(String::from), heap, ..Default::default() }
    }

    #[test]
    fn figures_of_two_sources_and_of_later_times_meet_in_one_entry() {
        let mut all = vec![enclave(7, Some("a.so"), Figure::exact(10))];
        let pages =
            EnclaveUsage { touched: Figure::exact(3), ..enclave(7, None, Figure::default()) };
        update(&mut all, &[pages, enclave(5, None, Figure::unknown("it is unread"))]);
        update(&mut all, &[enclave(7, Some("a.so"), Figure::lower_bound(20, "it has ended"))]);
        update(&mut all, &[enclave(7, Some("a.so"), Figure::unknown("it is gone"))]);
        update(&mut all, &[enclave(7, Some("b.so"), Figure::exact(1))]);

        let short =
            |usage: &EnclaveUsage| (usage.pid.0, usage.heap.peak.value, usage.touched.value);
        let expected = [(5, None, None), (7, Some(20), Some(3)), (7, Some(1), None)];
        assert_eq!(Vec::from_iter(all.iter().map(short)), expected);
        assert_eq!(all[1].heap.peak.exact_value(), None);
    }
}
