//! Tells the timer program which processes to leave alone.

use std::collections::HashMap;
use std::time::Duration;

use aya::maps::MapData;

use crate::ids::{KernelPid, Pid, Time};

/// How long a process is ignored if we cannot learn of its end, and so of its id's reuse.
const UNSEEN_LIFETIME: Duration = Duration::from_secs(1);

/// A failed update is not reported: the map then lets through a tick that is dropped later.
pub struct Filter {
    ignored: aya::maps::HashMap<MapData, u32, u64>,
    keys: HashMap<Pid, KernelPid>,
}

impl Filter {
    pub(super) fn new(ignored: aya::maps::HashMap<MapData, u32, u64>) -> Self {
        Self { ignored, keys: HashMap::new() }
    }

    /// Drops the process's ticks until [`Self::forget`].
    pub fn ignore(&mut self, pid: Pid, key: KernelPid) {
        let until = if pid.is_real() {
            self.keys.insert(pid, key);
            Time::FOREVER
        } else {
            Time::now().plus(UNSEEN_LIFETIME)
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
