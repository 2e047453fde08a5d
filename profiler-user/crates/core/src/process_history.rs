//! When a process began, who started it, and how many threads it had. Samples show none of this.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ids::Pid;

const MAX_PROCESSES: usize = 100_000;

/// What the kernel has reported of one process. The times are those of the samples' clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct ProcessHistory {
    pub pid: Pid,
    /// It is known only if the parent was being recorded when it forked.
    pub parent: Option<Pid>,
    pub born_nanos: Option<u64>,
    /// Its latest `exec`, if that was recorded.
    pub executed_nanos: Option<u64>,
    /// The most threads that it had at once since then. It is known once it has started a thread.
    pub most_threads: Option<u32>,
}

impl ProcessHistory {
    pub fn of(pid: Pid) -> Self {
        Self { pid, ..Self::default() }
    }

    /// Whether the program that `parent` runs last has started this process, and not an earlier one.
    pub fn is_child_of(&self, parent: &Self) -> bool {
        self.parent == Some(parent.pid)
            && self.born_nanos >= parent.executed_nanos.max(parent.born_nanos)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessHistories(BTreeMap<Pid, ProcessHistory>);

impl ProcessHistories {
    /// Takes in later news of a process. One with a parent is of a new process.
    pub fn add(&mut self, news: ProcessHistory) {
        if self.0.len() >= MAX_PROCESSES && !self.0.contains_key(&news.pid) {
            return;
        }
        let known = self.0.entry(news.pid).or_insert(news);
        if news.parent.is_some() {
            *known = news;
        } else if news.executed_nanos.is_some() {
            (known.executed_nanos, known.most_threads) = (news.executed_nanos, news.most_threads);
        } else {
            known.born_nanos = known.born_nanos.or(news.born_nanos);
            known.most_threads = known.most_threads.max(news.most_threads);
        }
    }

    pub fn extend(&mut self, later: &Self) {
        later.0.values().for_each(|news| self.add(*news));
    }

    /// The processes that `is_wanted` accepts, and their children.
    pub fn families(&self, is_wanted: impl Fn(Pid) -> bool) -> Vec<ProcessHistory> {
        let belongs = |it: &ProcessHistory| is_wanted(it.pid) || it.parent.is_some_and(&is_wanted);
        self.0.values().copied().filter(belongs).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forked(pid: u32, parent: u32, at: u64) -> ProcessHistory {
        let (parent, born_nanos) = (Some(Pid(parent)), Some(at));
        ProcessHistory { parent, born_nanos, ..ProcessHistory::of(Pid(pid)) }
    }

    #[test]
    fn an_exec_resets_the_threads_and_disowns_earlier_children() {
        let launcher = ProcessHistory::of(Pid(7));
        let mut all = ProcessHistories::default();
        for news in [
            forked(7, 1, 10),
            ProcessHistory { most_threads: Some(9), ..launcher },
            forked(8, 7, 20),
            ProcessHistory { executed_nanos: Some(30), ..launcher },
            ProcessHistory { most_threads: Some(3), ..launcher },
            forked(9, 2, 35),
            forked(9, 7, 40),
            forked(10, 9, 50),
        ] {
            all.add(news);
        }
        let [parent, early, late] = all.families(|pid| pid == Pid(7))[..] else {
            panic!("{all:?}")
        };
        let (executed_nanos, most_threads) = (Some(30), Some(3));
        assert_eq!(parent, ProcessHistory { executed_nanos, most_threads, ..forked(7, 1, 10) });
        assert!(!early.is_child_of(&parent) && late.is_child_of(&parent));
    }
}
