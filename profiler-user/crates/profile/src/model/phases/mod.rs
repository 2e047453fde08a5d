//! What it takes to start an enclave, and to fork one.
//!
//! Gramine's loader reads the manifest and has the driver build the enclave. Inside, the PAL parses
//! the manifest again and loads the library OS, which loads the dynamic linker, which loads the
//! program's libraries. Each of these files is hashed on the way.
//!
//! Enclaves share no memory, so a fork starts another loader. The parent collects its state, agrees
//! on a key with the child's new enclave, and sends its memory there. The child maps and hashes the
//! files again.
//!
//! Of other runtimes, and of production enclaves, the stacks show only how the enclave is built.

mod steps;
#[cfg(test)]
mod tests;
mod tracker;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use sgxprof_core::ids::Pid;

pub(crate) use self::steps::gramine_function;
pub use self::steps::starting_stacks;
pub(super) use self::tracker::PhaseTracker;
use super::Weight;

/// They are in the order in which they begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A forking parent gathers its state.
    Collecting,
    /// The host's program runs, before it builds the enclave.
    Launching,
    Manifest,
    Building,
    /// Parent and child find each other, and under SGX attest each other and agree on a key.
    Connecting,
    Sending,
    Receiving,
    /// The runtime sets itself up in the enclave.
    Runtime,
    Hashing,
    /// The program and its libraries are mapped, linked and constructed.
    Loading,
    /// Samples in between, whose stacks show no phase.
    Other,
    /// A forked child ends, and its enclave is taken apart.
    Ending,
}

/// CPU time. A phase without a sample is absent.
pub type PhaseWeights = BTreeMap<Phase, Weight>;

/// How far a start could be followed. The least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Until {
    /// No sample shows what came after it, so it may have been cut short.
    LastSample,
    /// The stacks say nothing of the start-up within the enclave.
    Built,
    /// The program's own code ran: `main`, or in a child the caller of `fork`.
    Main,
}

/// The start of one process that was recorded from its beginning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Start {
    pub pid: Pid,
    pub phases: PhaseWeights,
    /// From its `exec`, or a child's fork, to the start's last sample.
    pub elapsed: Duration,
    pub until: Until,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Phases {
    /// Those of the processes that Gramine has not forked.
    pub starts: Vec<Start>,
    /// A child that was too quick to be sampled has no start.
    pub children: Vec<Start>,
    pub in_parents: PhaseWeights,
    /// It is absent if the samples may lack a part of some fork.
    pub forks: Option<u64>,
}

impl Phases {
    /// Adds those of another recording.
    pub fn extend(&mut self, other: Self) {
        self.starts.extend(other.starts);
        self.children.extend(other.children);
        for (phase, weight) in other.in_parents {
            *self.in_parents.entry(phase).or_default() += weight;
        }
        self.forks = self.forks.zip(other.forks).map(|(own, others)| own + others);
    }

    /// The sum over some starts.
    pub fn sum(starts: &[Start]) -> PhaseWeights {
        let mut sums = PhaseWeights::new();
        for (phase, weight) in starts.iter().flat_map(|start| &start.phases) {
            *sums.entry(*phase).or_default() += *weight;
        }
        sums
    }

    /// The CPU time of all forks, in parents and children.
    pub fn of_forks(&self) -> Weight {
        self.in_parents.values().copied().chain(Self::sum(&self.children).into_values()).sum()
    }
}
