//! What readers know of the profiled processes: snapshots that the collector replaces whole.

use std::sync::Arc;

use arc_swap::ArcSwap;
use rustc_hash::FxHashMap;
use sgxprof_core::ids::Pid;

use crate::enclave_memory::ProcessMemory;

pub(super) type Views = FxHashMap<Pid, Arc<View>>;

#[derive(Default)]
pub struct Publisher {
    pub(super) current: Arc<ArcSwap<Views>>,
    /// Snapshots that a reader may still hold. Were it the last holder, it would have to free them.
    retired: Vec<Arc<Views>>,
}

impl Publisher {
    /// Replaces the views of some processes; `None` removes one.
    pub fn publish(&mut self, changes: Vec<(Pid, Option<View>)>) {
        if !changes.is_empty() {
            let mut views = Views::clone(&self.current.load());
            for (pid, view) in changes {
                match view {
                    Some(view) => views.insert(pid, Arc::new(view)),
                    None => views.remove(&pid),
                };
            }
            self.retired.push(self.current.swap(Arc::new(views)));
        }
        self.retired.retain(|views| Arc::strong_count(views) > 1);
    }
}

pub type View = sgxprof_core::sampler::View<Arc<ProcessMemory>>;
