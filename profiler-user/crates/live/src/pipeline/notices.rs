//! What keeps samples from being whole, with the fix. Each is said once, as soon as it is known.

use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// Each thing that we may not see has a number.
    Rights(usize),
    Cpuset,
    Priority,
    RealtimeTarget,
    Paging,
    NewCpu,
    FailedCpu,
    StuckRead,
    PerfMapHidden,
    PerfMapRefused,
    PerfMapFailed,
    UnknownInterpreter,
}

#[derive(Clone, Default)]
pub struct Notices(Arc<Mutex<Vec<(Topic, String)>>>);

impl Notices {
    /// Only the first on each topic is kept.
    pub fn post(&self, topic: Topic, text: String) {
        let mut all = self.0.lock();
        if all.iter().all(|(known, _)| *known != topic) {
            all.push((topic, text));
        }
    }

    /// From the oldest.
    pub fn texts(&self) -> Vec<String> {
        self.0.lock().iter().map(|(_, text)| text.clone()).collect()
    }
}
