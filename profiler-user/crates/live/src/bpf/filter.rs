//! Tells the timer program which processes to leave alone.

use std::collections::HashMap;
use std::time::Duration;

use aya::maps::MapData;
use sgxprof_core::ids::{KernelPid, Pid, Time};
use sgxprof_os::clock;

/// How long a process is ignored if we would not learn that it has ended, or has become a target.
const IGNORE_BRIEFLY: Duration = Duration::from_secs(1);

/// A failed update is not reported: the map then lets through a tick that is dropped later.
pub struct Filter {
    ignored: aya::maps::HashMap<MapData, u32, u64>,
    keys: HashMap<Pid, KernelPid>,
}

impl Filter {
    pub(super) fn new(ignored: aya::maps::HashMap<MapData, u32, u64>) -> Self {
        Self { ignored, keys: HashMap::new() }
    }

    /// Drops the process's ticks: `permanently` until [`Self::forget`] is called, and else briefly.
    pub fn ignore(&mut self, pid: Pid, key: KernelPid, permanently: bool) {
        if pid.is_real() {
            self.keys.insert(pid, key);
        }
        let until = if permanently && pid.is_real() {
            Time::FOREVER
        } else {
            clock::now().plus(IGNORE_BRIEFLY)
        };
        let _ = self.ignored.insert(key.0, until.0, 0);
    }

    pub fn forget(&mut self, pid: Pid) {
        if let Some(key) = self.keys.remove(&pid) {
            let _ = self.ignored.remove(&key.0);
        }
    }

    pub fn forget_all(&mut self) {
        for (_, key) in self.keys.drain() {
            let _ = self.ignored.remove(&key.0);
        }
    }
}
