//! Writes the name of each thread before its first sample, and again when it changes.
//!
//! A thread with a label is called `SYMBOL=VALUE`, which is how stock perf can group by labels.

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{Task, ThreadName, Tid, Time};
use sgxprof_core::label::LabelValue;
use sgxprof_core::sample::ProgramId;

use super::{Stamp, Writer};

/// With more threads than this, all are forgotten, and each gets its name again with its next sample.
const MAX_THREADS: usize = 1 << 16;

struct NamedThread {
    /// A thread id that comes back in another program belongs to another thread.
    program: ProgramId,
    task: Task,
    own_name: ThreadName,
    label: Option<LabelValue>,
    has_had_label: bool,
}

/// The names that one file has been given.
#[derive(Default)]
pub(super) struct ThreadNames {
    threads: FxHashMap<Tid, NamedThread>,
    longest_label: usize,
}

impl ThreadNames {
    /// Writes what is new about the thread of `stamp`. `label` is the variable's name and its value.
    #[inline]
    pub fn update(
        &mut self,
        writer: &mut Writer,
        stamp: Stamp,
        program: ProgramId,
        own_name: &ThreadName,
        label: Option<(&str, LabelValue)>,
    ) {
        let value = label.map(|(_, value)| value);
        let known = self.threads.get(&stamp.task.tid);
        let known =
            known.filter(|thread| thread.program == program && thread.own_name == *own_name);
        if known.is_some_and(|thread| thread.label == value) {
            return;
        }
        let has_had_label = label.is_some() || known.is_some_and(|thread| thread.has_had_label);
        // Our own reader takes a thread's own name from the record before its first label.
        if known.is_none() || label.is_none() {
            writer.comm(stamp, own_name);
        }
        if let Some((symbol, value)) = label {
            let name = format!("{symbol}={value}");
            self.longest_label = self.longest_label.max(name.len());
            writer.comm(stamp, &ThreadName::unbounded(name.into_bytes()));
        }
        if self.threads.len() >= MAX_THREADS {
            self.threads.clear();
        }
        let (task, own_name) = (stamp.task, own_name.clone());
        let thread = NamedThread { program, task, own_name, label: value, has_had_label };
        self.threads.insert(task.tid, thread);
    }

    /// `perf report` cuts its column to the length of the threads' last names, and would show
    /// `id=1234` as `id=12`. So each labelled thread ends with its own name, padded to the longest label.
    pub fn end_file(self, writer: &mut Writer, time: Time) {
        let mut threads =
            Vec::from_iter(self.threads.values().filter(|thread| thread.has_had_label));
        threads.sort_unstable_by_key(|thread| thread.task.tid);
        for NamedThread { task, own_name, .. } in threads {
            let mut name = own_name.bytes().to_vec();
            name.resize(self.longest_label.max(name.len()), b' ');
            let stamp = Stamp { task: *task, time, ..Stamp::default() };
            writer.comm(stamp, &ThreadName::unbounded(name));
        }
    }
}
