//! Keeps the births, `exec`s and numbers of threads of the targets until an interval ends.

use parking_lot::Mutex;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::process_history::{ProcessHistories, ProcessHistory};

use crate::machine::Machine;
use crate::processes::{Start, Update};

#[derive(Default)]
pub(super) struct Histories(Mutex<ProcessHistories>);

impl Histories {
    pub fn note(&self, pid: Pid, update: &Update, time: Time, machine: &dyn Machine) {
        let mut news = ProcessHistory::of(pid);
        match *update {
            Update::Begin(Start::Fork { parent }) => {
                (news.parent, news.born_nanos) = (Some(parent), Some(time.0));
            }
            Update::Begin(Start::Exec) => news.executed_nanos = Some(time.0),
            Update::Begin(Start::Running) => {
                news.born_nanos = machine.origin(pid).map(|origin| origin.born.0);
            }
            Update::MostThreads(count) => news.most_threads = Some(count),
            _ => return,
        }
        self.0.lock().add(news);
    }

    pub fn take(&self) -> ProcessHistories {
        std::mem::take(&mut self.0.lock())
    }
}
