//! The peaks of each enclave's heap, stack and threads.
//!
//! A process's worker reads them now and then, and once more at the end of the enclave or of the
//! recording. Only that last read gives exact figures. No read pages anything in.

mod peaks;
mod process;

use std::collections::HashMap;

use parking_lot::Mutex;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::usage::{self, EnclaveUsage, MAX_ENCLAVES};

pub use self::process::ProcessUsage;
use crate::tuning::ENDED_PEAKS_LIFE;

const NOT_FOUND: &str = "peaks are read under Gramine, the Intel SGX SDK and Open Enclave, from an \
    enclave that lives for some tenths of a second";

/// The latest figures of all processes. Its lock is never held while a target is read.
#[derive(Default)]
pub struct AllUsage(Mutex<Figures>);

#[derive(Default)]
struct Figures {
    living: HashMap<Pid, Vec<EnclaveUsage>>,
    /// Each has the time of the first interval that has had it.
    ended: Vec<(EnclaveUsage, Option<Time>)>,
}

impl AllUsage {
    fn publish(&self, pid: Pid, living: Vec<EnclaveUsage>, ended: Vec<EnclaveUsage>) {
        let all = &mut *self.0.lock();
        let room = MAX_ENCLAVES - all.ended.len();
        all.ended.extend(ended.into_iter().take(room).map(|usage| (usage, None)));
        match living.is_empty() {
            true => all.living.remove(&pid),
            false => all.living.insert(pid, living),
        };
    }

    /// Adds the peaks to what the kernel has told of the enclaves of an interval.
    pub fn add_to(&self, memory: &mut Vec<EnclaveUsage>, end: Time) {
        let all = &mut *self.0.lock();
        for (ended, reported) in &mut all.ended {
            let place = |usage: &EnclaveUsage| (usage.pid, usage.base);
            if reported.is_none() || memory.binary_search_by_key(&place(ended), place).is_ok() {
                usage::update(memory, std::slice::from_ref(ended));
            }
            reported.get_or_insert(end);
        }
        all.ended
            .retain(|(_, reported)| reported.is_some_and(|at| end.since(at) < ENDED_PEAKS_LIFE));
        for living in all.living.values() {
            usage::update(memory, living);
        }
        for usage in memory {
            usage.explain_missing_peaks(NOT_FOUND);
        }
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::usage::Figure;

    use super::*;

    #[test]
    fn an_ended_enclave_is_in_one_interval_and_in_those_that_the_kernel_lists_it_in() {
        let listed = |pid| EnclaveUsage { pid: Pid(pid), ..EnclaveUsage::default() };
        let mut read = listed(1);
        read.heap.peak = Figure::exact(5);
        let all = AllUsage::default();
        let interval = |mut memory: Vec<EnclaveUsage>| {
            all.add_to(&mut memory, Time(1));
            Vec::from_iter(memory.into_iter().map(|usage| usage.heap.peak))
        };
        all.publish(Pid(1), Vec::new(), vec![read]);
        assert_eq!(interval(Vec::new()), [Figure::exact(5)]);
        assert_eq!(interval(Vec::new()), []);
        let both = interval(vec![listed(1), listed(2)]);
        assert_eq!(both, [Figure::exact(5), Figure::unknown(NOT_FOUND)]);
    }
}
