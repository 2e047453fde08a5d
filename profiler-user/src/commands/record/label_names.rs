//! Calls a thread `SYMBOL=VALUE` in the file, which is how stock perf can group by a label.

use std::collections::BTreeMap;

use sgxprof_core::ids::{Task, ThreadName, Tid, Time};
use sgxprof_core::label::Value;
use sgxprof_live::processes::Process;
use sgxprof_profile::perf_data::{Stamp, Writer};

/// The most threads of one file that get their own names back at its end.
const MAX_THREADS: usize = 1 << 16;

pub struct Names {
    symbol: String,
    /// Those that this file has called by a label, with their own names.
    renamed: BTreeMap<Tid, (Task, ThreadName)>,
    longest: usize,
}

impl Names {
    pub fn new(symbol: &str) -> Self {
        Self { symbol: symbol.into(), renamed: BTreeMap::new(), longest: 0 }
    }

    /// Makes perf call the thread by its label, or else by its own name. This must come after the
    /// sample's other announcements, and before every sample of any event.
    pub fn announce(
        &mut self,
        writer: &mut Writer,
        stamp: Stamp,
        process: &mut Process,
        value: Option<Value>,
    ) {
        let Some(own) = process.relabel(stamp.task.tid, value) else { return };
        let Some(value) = value else { return writer.comm(stamp, &own) };
        let name = format!("{}={value}", self.symbol);
        self.longest = self.longest.max(name.len());
        writer.comm(stamp, &ThreadName::unbounded(name.into_bytes()));
        if self.renamed.len() < MAX_THREADS {
            self.renamed.insert(stamp.task.tid, (stamp.task, own));
        }
    }

    /// `perf report` cuts its column to the length of the threads' last names, and would show
    /// `id=1234` as `id=12`. So each ends with its own name, padded to the longest label.
    pub fn end_file(&mut self, writer: &mut Writer, time: Time) {
        let longest = std::mem::take(&mut self.longest);
        for (task, own) in std::mem::take(&mut self.renamed).into_values() {
            let mut name = own.bytes().to_vec();
            name.resize(longest.max(name.len()), b' ');
            writer.comm(Stamp { task, time, ..Stamp::default() }, &ThreadName::unbounded(name));
        }
    }
}
