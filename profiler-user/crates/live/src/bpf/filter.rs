//! Tells the timer program which processes to leave alone.

use std::collections::HashMap;

use aya::maps::MapData;
use sgxprof_core::ids::{KernelPid, Pid, Time};
use sgxprof_os::clock;

use crate::tuning::BRIEF_IGNORE_TIME;

/// A failed update is not reported: the map then lets through a tick that is dropped later.
pub struct ProcessFilter {
    ignored: aya::maps::HashMap<MapData, u32, u64>,
    keys: HashMap<Pid, KernelPid>,
}

impl ProcessFilter {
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
            clock::now().plus(BRIEF_IGNORE_TIME)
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
