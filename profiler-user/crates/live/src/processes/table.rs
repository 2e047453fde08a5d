//! Decides which processes are profiled, and says what happens to each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{KernelPid, Pid, Task, ThreadName, Time};
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::runtime::suggests_simulation;
use sgxprof_core::sampler::CaptureHeader;
use sgxprof_os::cgroup::Cgroup;

use super::cpu_time::{CpuAccounts, Tick};
use super::process::Process;
use crate::bpf::{Change, ProcessFilter};
use crate::machine::Machine;
use crate::tuning::ENDED_THREAD_LIFE;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// Every process that has an enclave, now or later.
    AnyEnclave,
    /// These processes and their descendants.
    Trees(Vec<Pid>),
    /// The processes that we start, and their descendants.
    OwnChildren,
    /// The processes in a cgroup and its descendants, now or later.
    Cgroup(Cgroup),
}

impl Selection {
    /// Whether we would hear of it if another process became a target. Nothing reports a move to
    /// another cgroup.
    fn is_final(&self) -> bool {
        !matches!(self, Self::Cgroup(_))
    }
}

/// Keeps the kernel from sampling the processes that are no targets.
pub trait TickFilter: Send {
    /// Drops the process's ticks until [`Self::forget`], or if that is not `for_good`, for a while.
    fn ignore(&mut self, pid: Pid, key: KernelPid, for_good: bool);
    fn forget(&mut self, pid: Pid);
    fn forget_all(&mut self);
}

impl TickFilter for ProcessFilter {
    fn ignore(&mut self, pid: Pid, key: KernelPid, for_good: bool) {
        self.ignore(pid, key, for_good);
    }

    fn forget(&mut self, pid: Pid) {
        self.forget(pid);
    }

    fn forget_all(&mut self) {
        self.forget_all();
    }
}

/// What a process's worker has to know or to do.
#[derive(Debug)]
pub enum Update {
    /// A profiled program begins under this id, and ends any earlier one.
    Begin(Start),
    Mapped(Mapping),
    /// Reports of its mappings may have been lost.
    Refresh,
    /// It has more threads at once than it had before. No worker needs that.
    MostThreads(u32),
    End,
    /// It is no target, but becomes one if it has an enclave. [`ProcessTable::found_enclave`] takes
    /// the answer.
    LookForEnclave,
}

#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// It was running already.
    Running,
    Fork {
        parent: Pid,
    },
    Exec,
}

/// The names of a sample's process and thread at the time of the sample.
#[derive(Default)]
pub struct SampledThread {
    pub process_name: ThreadName,
    pub name: Option<ThreadName>,
}

pub struct ProcessTable {
    machine: Arc<dyn Machine>,
    selection: Selection,
    filter: Box<dyn TickFilter>,
    followed: FxHashMap<Pid, Process>,
    /// Other processes that have just ended. Ignoring one now would hide the next holder of its id.
    departed: HashMap<Pid, Time>,
    /// Other processes in which an enclave has been looked for since their last `exec`.
    suspects: HashSet<Pid>,
    /// Our own child, while it still runs our code.
    launching: Option<Pid>,
    /// When all processes were last listed. Changes that were lost before then are made up for.
    scanned: Time,
    pub accounts: CpuAccounts,
    /// What the workers have yet to be told, in order.
    pub updates: Vec<(Pid, Update)>,
}

impl ProcessTable {
    /// The changes must be reported from before this call on.
    pub fn new(
        machine: Arc<dyn Machine>,
        selection: Selection,
        filter: Box<dyn TickFilter>,
    ) -> Self {
        let roots = if let Selection::Trees(roots) = &selection { roots.clone() } else { vec![] };
        let mut table = Self {
            machine,
            selection,
            filter,
            followed: FxHashMap::default(),
            departed: HashMap::new(),
            suspects: HashSet::new(),
            launching: None,
            scanned: Time::default(),
            accounts: CpuAccounts::default(),
            updates: Vec::new(),
        };
        table.scan(&roots);
        table
    }

    pub fn targets(&self) -> Vec<Pid> {
        self.followed.keys().copied().collect()
    }

    /// Follows the machine's targets that are not followed yet. `known` are targets whatever their
    /// ancestors are now.
    fn scan(&mut self, known: &[Pid]) {
        let machine = Arc::clone(&self.machine);
        self.scanned = machine.now();
        self.suspects.clear();
        let (all, own) = (machine.processes(), machine.own_pid());
        let wanted: HashSet<_> = match &self.selection {
            Selection::AnyEnclave => HashSet::new(),
            Selection::Cgroup(cgroup) => {
                all.iter().copied().filter(|pid| machine.is_in_cgroup(*pid, cgroup)).collect()
            }
            Selection::Trees(_) => with_descendants(&*machine, known, &all),
            Selection::OwnChildren => with_descendants(&*machine, &[&[own], known].concat(), &all),
        };
        for pid in all {
            if self.followed.get(&pid).is_some_and(|process| process.has_its_id(&*machine)) {
                continue;
            }
            if wanted.contains(&pid) && pid != own && !machine.is_mirror(pid) {
                self.follow_running(pid);
            } else {
                if let Some(key) = machine.kernel_pid(pid) {
                    self.filter.ignore(pid, key, self.selection.is_final());
                }
                self.suspect(pid);
            }
        }
    }

    fn follow(&mut self, pid: Pid, start: Start) -> &mut Process {
        self.filter.forget(pid);
        self.suspects.remove(&pid);
        self.accounts.open(pid);
        self.updates.push((pid, Update::Begin(start)));
        self.followed.entry(pid).insert_entry(Process::new(&*self.machine, pid)).into_mut()
    }

    fn follow_running(&mut self, pid: Pid) {
        let machine = Arc::clone(&self.machine);
        self.follow(pid, Start::Running).refresh(&*machine, machine.now());
    }

    fn unfollow(&mut self, pid: Pid) {
        self.accounts.close(pid, None);
        self.suspects.remove(&pid);
        if self.followed.remove(&pid).is_some() {
            self.updates.push((pid, Update::End));
        }
    }

    fn may_become_target(&self, pid: Pid) -> bool {
        !self.followed.contains_key(&pid) && pid.is_real() && pid != self.machine.own_pid()
    }

    /// Has a worker look for an enclave in the process, if that would make it a target.
    fn suspect(&mut self, pid: Pid) {
        if self.selection == Selection::AnyEnclave && self.may_become_target(pid) {
            self.suspects.insert(pid);
            self.updates.push((pid, Update::LookForEnclave));
        }
    }

    /// Takes a worker's answer to [`Update::LookForEnclave`].
    pub fn found_enclave(&mut self, pid: Pid) {
        if self.suspects.contains(&pid) {
            self.consider(pid, true);
        }
    }

    /// Follows a process that has become a target. A container's first process moves into its
    /// cgroup before it maps its program.
    fn consider(&mut self, pid: Pid, has_enclave: bool) {
        let is_target = || match &self.selection {
            Selection::AnyEnclave => has_enclave,
            Selection::Cgroup(cgroup) => self.machine.is_in_cgroup(pid, cgroup),
            Selection::Trees(_) | Selection::OwnChildren => false,
        };
        if self.may_become_target(pid) && is_target() && !self.machine.is_mirror(pid) {
            self.follow_running(pid);
        }
    }

    /// `has_executed` says whether a process has left the program that its worker has open. It is
    /// asked only after reports have been lost.
    pub fn apply(&mut self, time: Time, change: Change, has_executed: impl Fn(Pid) -> bool) {
        match change {
            Change::Started { task, parent } => self.started(time, task, parent),
            Change::Named { task, name, by_exec: true } => self.executed(task.pid, name),
            Change::Named { task, name, by_exec: false } => {
                if let Some(process) = self.followed.get_mut(&task.pid) {
                    process.name_thread(task.tid, name);
                }
            }
            Change::Mapped { pid, mapping } => {
                self.consider(pid, mapping.backing == Backing::Enclave);
                if self.followed.contains_key(&pid) {
                    self.updates.push((pid, Update::Mapped(mapping)));
                } else if suggests_simulation(&mapping) {
                    self.suspect(pid);
                }
            }
            Change::Ended { task } => match self.followed.get_mut(&task.pid) {
                Some(process) => {
                    process.end_thread(task.tid, time);
                    self.accounts.note_end(task);
                }
                None if task.tid == task.pid.main_thread() => {
                    self.filter.forget(task.pid);
                    self.suspects.remove(&task.pid);
                    self.departed.insert(task.pid, time);
                }
                None => {}
            },
            Change::Reaped { pid, cpu_time } => {
                if self.followed.get(&pid).is_some_and(Process::has_ended) {
                    self.accounts.close(pid, Some(cpu_time));
                }
            }
            Change::Lost if time > self.scanned => self.reconcile(time, has_executed),
            Change::Lost => {}
        }
    }

    /// Brings the table up to date after reports were lost. A process that goes on keeps its images
    /// and its probes, so that its counts have no gap.
    fn reconcile(&mut self, time: Time, has_executed: impl Fn(Pid) -> bool) {
        let (mut known, mut stale) = (Vec::new(), Vec::new());
        for (&pid, process) in &mut self.followed {
            if process.has_its_id(&*self.machine) {
                known.push(pid);
                if process.has_ended() || !has_executed(pid) {
                    process.refresh(&*self.machine, time);
                    self.updates.push((pid, Update::Refresh));
                } else {
                    stale.push(pid);
                }
            } else if self.machine.origin(pid).is_some() {
                // It has passed its id on.
                stale.push(pid);
            } else {
                // Its last samples may still be on their way.
                process.end_threads(time, |_| true);
            }
        }
        for pid in stale {
            self.unfollow(pid);
        }
        self.filter.forget_all();
        self.scan(&known);
    }

    fn started(&mut self, time: Time, task: Task, parent: Task) {
        let name = self.followed.get(&parent.pid).map(|own| own.name_for_child(parent.tid));
        if task.pid == parent.pid {
            if let Some((process, name)) = self.followed.get_mut(&task.pid).zip(name) {
                process.name_thread(task.tid, name);
                self.accounts.note_birth(task, time);
                let most = process.new_most_threads();
                self.updates.extend(most.map(|count| (task.pid, Update::MostThreads(count))));
            }
            return;
        }
        // Our other threads start only mirrors.
        let own = self.machine.own_pid();
        let is_our_command = parent == Task { pid: own, tid: own.main_thread() };
        self.departed.remove(&task.pid);
        self.unfollow(task.pid);
        if let Some(name) = name {
            self.accounts.open_at_birth(task.pid, time);
            self.accounts.note_birth(task, time);
            let child = self.follow(task.pid, Start::Fork { parent: parent.pid });
            child.name_thread(task.pid.main_thread(), name);
        } else if is_our_command && self.selection == Selection::OwnChildren {
            self.accounts.open_at_birth(task.pid, time);
            self.launching = Some(task.pid);
        }
    }

    fn executed(&mut self, pid: Pid, name: ThreadName) {
        if self.selection == Selection::AnyEnclave {
            self.unfollow(pid);
        } else if self.launching.take_if(|child| *child == pid).is_some()
            || self.followed.contains_key(&pid)
        {
            self.follow(pid, Start::Exec).name_thread(pid.main_thread(), name);
        }
    }

    /// Returns the thread of a sample, if its process is profiled or the sample shows it to be a
    /// new target. A tick then gets its true period. If not, the kernel is told to spare us its ticks.
    pub fn sampled(&mut self, header: &mut CaptureHeader) -> Option<SampledThread> {
        let CaptureHeader { task: task @ Task { pid, tid }, time, .. } = *header;
        // If the report of a start was dropped, the kernel says so only with its next one.
        if self.followed.get(&pid).is_none_or(|own| own.had_successor(&*self.machine, time)) {
            if self.followed.contains_key(&pid) {
                self.unfollow(pid);
            }
            self.consider(pid, header.aep.is_some());
        }
        let Some(process) = self.followed.get(&pid) else {
            if let Some(key) = header.kernel_pid
                && !self.departed.contains_key(&pid)
                && self.launching != Some(pid)
            {
                self.filter.ignore(pid, key, self.selection.is_final());
            }
            return None;
        };
        if header.event.is_none() {
            let tick = Tick { task, time, estimate: header.period, usage: header.usage };
            (header.period, header.switches) = self.accounts.charge(tick);
        }
        let process_name = process.name_for_child(pid.main_thread());
        Some(SampledThread { process_name, name: process.name_of(tid).cloned() })
    }

    /// Forgets the threads and processes that ended some time before `now`.
    pub fn sweep(&mut self, now: Time) {
        self.departed.retain(|_, ended| now.since(*ended) < ENDED_THREAD_LIFE);
        for (pid, _) in self.followed.extract_if(|_, process| !process.sweep(now)) {
            self.accounts.close(pid, None);
            self.updates.push((pid, Update::End));
        }
        let name = |task: Task| self.followed.get(&task.pid)?.name_of(task.tid);
        self.accounts.sweep(now, |task| name(task).is_some());
    }

    /// The CPU time of each process whose account wants it, as the kernel has it now.
    pub fn read_clocks(&self) -> Vec<(Pid, Duration)> {
        self.accounts.unsettled().filter_map(|pid| Some((pid, self.read_clock(pid)?))).collect()
    }

    /// Call this after the last tick. Only its clock can tell the time of a process that has had none.
    pub fn close_unsampled_accounts(&mut self) {
        for pid in self.accounts.unsampled() {
            self.accounts.close(pid, self.read_clock(pid));
        }
    }

    /// The id of a process that has ended may be another's by now.
    fn read_clock(&self, pid: Pid) -> Option<Duration> {
        self.followed.get(&pid).filter(|own| !own.has_ended())?;
        self.machine.cpu_time(pid)
    }
}

fn with_descendants(machine: &dyn Machine, roots: &[Pid], all: &[Pid]) -> HashSet<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for (&pid, origin) in all.iter().filter_map(|pid| Some((pid, machine.origin(*pid)?))) {
        children.entry(origin.parent).or_default().push(pid);
    }
    let (mut found, mut todo) = (HashSet::new(), roots.to_vec());
    while let Some(pid) = todo.pop() {
        found.insert(pid);
        todo.extend(children.remove(&pid).unwrap_or_default());
    }
    found
}
