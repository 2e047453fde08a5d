//! Ids of processes, threads and CPUs, and points in time.

use std::sync::Arc;
use std::time::Duration;

macro_rules! id {
    ($(#[$doc:meta] $name:ident)+) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(derive_more::Display, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);
    )+};
}

id! {
    /// A process, as our own PID namespace numbers it.
    Pid
    /// A thread, as our own PID namespace numbers it.
    Tid
    /// A process, as the initial PID namespace and hence eBPF numbers it.
    KernelPid
    /// A logical CPU.
    Cpu
}

impl Pid {
    /// This is false for the ids that perf events give to a process outside our namespace (0) and
    /// to one that is already reaped (-1).
    pub fn is_real(self) -> bool {
        self.0 != 0 && self.0 != u32::MAX
    }

    pub fn main_thread(self) -> Tid {
        Tid(self.0)
    }
}

/// A thread and its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
}

/// Nanoseconds of `CLOCK_MONOTONIC`, which the perf events and the eBPF programs use too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    pub const FOREVER: Self = Self(u64::MAX);

    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }

    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

pub fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// A thread's `comm`, which the target chooses freely.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ThreadName(Arc<[u8]>);

impl ThreadName {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes[..bytes.len().min(15)].into())
    }

    /// A name that we give to a thread in the file. perf takes any length.
    pub fn unbounded(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The name of a program that a library OS runs, cut as Linux cuts a `comm`. It needs no allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProgramName([u8; 15]);

impl ProgramName {
    pub fn new(name: &[u8]) -> Self {
        Self(std::array::from_fn(|index| name.get(index).copied().unwrap_or(0)))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }
}
