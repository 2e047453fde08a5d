//! What the readers know of the profiled processes: snapshots that the workers replace whole.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use sgxprof_core::ids::Pid;

use crate::enclave_memory::ProcessMemory;
use crate::snapshot::Snapshot;

pub type View = sgxprof_core::sampler::View<Arc<ProcessMemory>>;

#[derive(Default)]
pub struct Views {
    pub(super) current: Snapshot<FxHashMap<Pid, Arc<View>>>,
    /// A writer holds this while it changes a copy of the current ones.
    writing: Mutex<()>,
}

impl Views {
    /// Replaces the view of a process, or removes it.
    pub(crate) fn publish(&self, pid: Pid, view: Option<View>) {
        let _writing = self.writing.lock();
        let mut views = FxHashMap::clone(&self.current.load());
        match view {
            Some(view) => views.insert(pid, Arc::new(view)),
            None => views.remove(&pid),
        };
        self.current.publish(views);
    }

    /// Frees the replaced views that no reader holds any more.
    pub(crate) fn free_unused(&self) {
        self.current.free_unused();
    }

    pub fn get(&self, pid: Pid) -> Option<Arc<View>> {
        self.current.load().get(&pid).cloned()
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.current.load().keys().copied().collect()
    }
}
