//! The names and labels of a recording's threads.

use std::hash::RandomState;

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use sgxprof_core::ids::{Task, Tid};

use super::options::Filter;
use super::{Thread, ThreadId};

/// Threads times labels. A label that differs for each request reaches it after a day.
const MAX_THREADS: usize = 50_000_000;

#[derive(Default)]
struct KnownThread {
    name: String,
    /// What the filter made of its latest sample.
    latest: Option<(Task, Option<String>, Option<ThreadId>)>,
}

#[derive(Default)]
pub struct Threads {
    pub all: IndexSet<Thread, RandomState>,
    known: FxHashMap<Tid, KnownThread>,
    /// The threads that have got a name with `=` since their last sample. It may be a label.
    renamed: FxHashMap<Tid, String>,
    host: Option<String>,
}

impl Threads {
    /// `host` keeps its threads apart from those of other machines.
    pub fn begin_file(&mut self, host: Option<String>) {
        *self = Self { all: std::mem::take(&mut self.all), host, ..Self::default() };
    }

    /// This takes no name for a label.
    pub fn rename(&mut self, task: Task, name: &[u8]) {
        let name = String::from_utf8_lossy(name).trim_end().to_owned();
        self.known.insert(task.tid, KnownThread { name, latest: None });
    }

    pub fn inherit(&mut self, child: Task, parent: Task) {
        let name = self.known.get(&parent.tid).map(|known| known.name.clone()).unwrap_or_default();
        self.known.insert(child.tid, KnownThread { name, latest: None });
    }

    pub fn name(&mut self, task: Task, name: &[u8]) {
        let name = String::from_utf8_lossy(name).trim_end().to_owned();
        // For perf's sake, a thread with a label is called SYMBOL=VALUE just before its sample.
        if name.contains('=') && self.known.contains_key(&task.tid) {
            self.renamed.insert(task.tid, name);
        } else {
            self.renamed.remove(&task.tid);
            self.known.insert(task.tid, KnownThread { name, latest: None });
        }
    }

    /// Returns `None` if the filter leaves the sample out.
    pub fn of_sample(
        &mut self,
        task: Task,
        label: Option<String>,
        filter: &Filter,
    ) -> Result<Option<ThreadId>> {
        if let Some(name) = self.renamed.remove(&task.tid).filter(|_| label.is_none()) {
            self.known.insert(task.tid, KnownThread { name, latest: None });
        }
        let known = self.known.entry(task.tid).or_default();
        let is_same = |latest: &&(Task, _, _)| latest.0 == task && latest.1 == label;
        if let Some((.., id)) = known.latest.as_ref().filter(is_same) {
            return Ok(*id);
        }
        let (Task { pid, tid }, name) = (task, known.name.clone());
        let thread = Thread { pid, tid, name, label: label.clone(), host: self.host.clone() };
        let process = self.known.get(&task.pid.main_thread()).map(|known| &*known.name);
        let is_taken = filter.takes(&thread, process);
        let id = is_taken.then(|| ThreadId(self.all.insert_full(thread).0 as u32));
        ensure!(self.all.len() <= MAX_THREADS, "it has over {MAX_THREADS} threads and labels");
        self.known.entry(task.tid).or_default().latest = Some((task, label, id));
        Ok(id)
    }
}
