//! Decides which processes are profiled, and keeps them up to date.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{KernelPid, Pid, Task, ThreadName, Time};
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::runtime::suggests_simulation;
use sgxprof_core::sampler::{CaptureHeader, Generation};
use sgxprof_os::cgroup::Cgroup;
use sgxprof_os::target_fs::Rights;
use sgxprof_os::{clock, procfs};

use super::cpu_time::{CpuAccounts, Tick};
use super::{Change, Process, Space, Thread};
use crate::bpf::Filter;
use crate::enclave_memory::{Mirror, ProcessMemory};
use crate::images::{Allowance, is_simulation};
use crate::readers::View;

/// How long a thread is remembered after its end. Freeing a large enclave takes it seconds.
const AFTERLIFE: Duration = Duration::from_secs(5);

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

pub struct Table {
    selection: Selection,
    filter: Filter,
    followed: FxHashMap<Pid, Process>,
    /// Other processes that have just ended. Ignoring one now would hide the next holder of its id.
    departed: HashMap<Pid, Time>,
    /// For the other processes whose mappings have made us look for a simulation.
    allowances: HashMap<Pid, Allowance>,
    /// Our own child, while it still runs our code.
    launching: Option<Pid>,
    /// Those whose views are out of date.
    changed: HashSet<Pid>,
    /// Whether one of those has had no view yet.
    has_new_process: bool,
    /// When `/proc` was last read. Changes that were lost before then have been made up for.
    scanned: Time,
    pub accounts: CpuAccounts,
    pub generation: Generation,
}

impl Table {
    /// The changes must be reported from before this call on.
    pub fn new(selection: Selection, filter: Filter) -> Self {
        let mut table = Self {
            selection,
            filter,
            followed: FxHashMap::default(),
            departed: HashMap::new(),
            allowances: HashMap::new(),
            launching: None,
            changed: HashSet::new(),
            has_new_process: false,
            scanned: Time::default(),
            accounts: CpuAccounts::default(),
            generation: Generation::default(),
        };
        let roots = if let Selection::Trees(it) = &table.selection { it.clone() } else { vec![] };
        table.scan(&roots);
        table
    }

    pub fn len(&self) -> usize {
        self.followed.len()
    }

    /// Follows the targets in `/proc` that are not followed yet. `known` are targets whatever their
    /// ancestors are now.
    fn scan(&mut self, known: &[Pid]) {
        self.scanned = clock::now();
        let all: Vec<_> = procfs::all_processes().collect();
        let mut wanted: HashSet<_> = match &self.selection {
            Selection::AnyEnclave => all.iter().copied().filter(|pid| has_enclave(*pid)).collect(),
            Selection::Cgroup(cgroup) => {
                all.iter().copied().filter(|pid| cgroup.holds(*pid)).collect()
            }
            Selection::Trees(_) => with_descendants(known, &all),
            Selection::OwnChildren => {
                with_descendants(&[&[procfs::own_pid()], known].concat(), &all)
            }
        };
        wanted.retain(|pid| *pid != procfs::own_pid() && !Mirror::is(*pid));
        let ids_are_the_kernels = procfs::in_initial_pid_namespace();
        for pid in all {
            if self.followed.get(&pid).is_some_and(Process::has_its_id) {
                continue;
            } else if wanted.contains(&pid) {
                self.follow(Process::running(pid));
            } else if ids_are_the_kernels {
                self.filter.ignore(pid, KernelPid(pid.0), self.selection.is_final());
            }
        }
    }

    fn follow(&mut self, process: Process) {
        self.filter.forget(process.pid);
        self.accounts.open(process.pid);
        self.changed.insert(process.pid);
        self.has_new_process = true;
        self.followed.insert(process.pid, process);
    }

    fn unfollow(&mut self, pid: Pid) {
        self.accounts.close(pid, None);
        if self.followed.remove(&pid).is_some() {
            self.changed.insert(pid);
        }
    }

    pub fn apply(&mut self, time: Time, change: Change) {
        match change {
            Change::Started { task, parent } => self.started(time, task, parent),
            Change::Named { task, name, by_exec: true } => self.executed(task.pid, name),
            Change::Named { task, name, by_exec: false } => {
                if let Some(process) = self.followed.get_mut(&task.pid) {
                    process.threads.insert(task.tid, Thread::named(name));
                }
            }
            Change::Mapped { pid, mapping } => {
                self.consider(pid, |table| table.shows_enclave(pid, &mapping));
                if let Some(process) = self.followed.get_mut(&pid) {
                    process.map(mapping);
                    self.changed.insert(pid);
                }
            }
            Change::Ended { task } => match self.followed.get_mut(&task.pid) {
                Some(process) => process.threads.entry(task.tid).or_default().ended = Some(time),
                None if task.tid == task.pid.main_thread() => {
                    self.filter.forget(task.pid);
                    self.departed.insert(task.pid, time);
                }
                None => {}
            },
            Change::Reaped { pid, cpu_time } => {
                if self.followed.get(&pid).is_some_and(Process::has_ended) {
                    self.accounts.close(pid, Some(cpu_time));
                }
            }
            Change::Lost if time > self.scanned => self.reconcile(time),
            Change::Lost => {}
        }
    }

    /// Brings the table up to date after changes were lost. A process that goes on keeps its images
    /// and its probes, so that its counts have no gap.
    fn reconcile(&mut self, time: Time) {
        let (mut known, mut stale) = (Vec::new(), Vec::new());
        for (&pid, process) in &mut self.followed {
            self.changed.insert(pid);
            if process.has_its_id() {
                known.push(pid);
                if process.has_ended() || !process.has_executed() {
                    process.refresh(time);
                } else {
                    stale.push(pid);
                }
            } else if procfs::entry(pid, "").exists() {
                // It has passed its id on.
                stale.push(pid);
            } else {
                // Its last samples may still be on their way.
                process.end_threads(time, |_| true);
            }
        }
        stale.into_iter().for_each(|pid| self.unfollow(pid));
        self.filter.forget_all();
        self.scan(&known);
    }

    fn started(&mut self, time: Time, task: Task, parent: Task) {
        if task.pid == parent.pid {
            if let Some(process) = self.followed.get_mut(&task.pid) {
                process.threads.insert(task.tid, Thread::named(process.name_of(parent.tid)));
            }
            return;
        }
        // Our other threads start only mirrors.
        let starter = Task { pid: procfs::own_pid(), tid: procfs::own_pid().main_thread() };
        self.departed.remove(&task.pid);
        self.unfollow(task.pid);
        if let Some(of) = self.followed.get(&parent.pid) {
            let (space, name) =
                (of.space.inherited(self.generation.advance()), of.name_of(parent.tid));
            let child = Process::with_one_thread(task.pid, space, name, of.rights_here.clone());
            let enclaves = of.space.regions().filter(|it| it.backing.is_enclave());
            let new_enclave_code = enclaves.map(|it| it.range.start).take(1).collect();
            let (may_simulate, findings) = (of.may_simulate, of.findings.inherited());
            for region in of.space.regions().filter(|it| it.backing == Backing::Enclave) {
                child.memory.iter().for_each(|it| it.note_enclave_code(&region.range));
            }
            self.accounts.open_at_birth(task.pid, time);
            self.follow(Process { may_simulate, findings, new_enclave_code, ..child });
        } else if parent == starter && self.selection == Selection::OwnChildren {
            self.accounts.open_at_birth(task.pid, time);
            self.launching = Some(task.pid);
        }
    }

    fn executed(&mut self, pid: Pid, name: ThreadName) {
        if self.selection == Selection::AnyEnclave {
            self.unfollow(pid);
        } else if self.launching.take_if(|it| *it == pid).is_some()
            || self.followed.contains_key(&pid)
        {
            let rights = self
                .followed
                .get(&pid)
                .map_or_else(|| Rights::of(procfs::own_pid()), |it| it.rights_here.clone());
            let process = Process::with_one_thread(pid, Space::default(), name, rights);
            self.follow(Process { in_exec: true, ..process });
        }
    }

    /// Follows a process that has become a target. A container's first process moves into its
    /// cgroup before it maps its program.
    fn consider(&mut self, pid: Pid, has_enclave: impl FnOnce(&mut Self) -> bool) {
        if self.followed.contains_key(&pid) || !pid.is_real() || pid == procfs::own_pid() {
            return;
        }
        let is_target = match &self.selection {
            Selection::AnyEnclave => has_enclave(self),
            Selection::Cgroup(cgroup) => cgroup.holds(pid),
            Selection::Trees(_) | Selection::OwnChildren => false,
        };
        if is_target && !Mirror::is(pid) {
            self.follow(Process::running(pid));
        }
    }

    fn shows_enclave(&mut self, pid: Pid, mapping: &Mapping) -> bool {
        let mut simulates = || {
            let allowance = self.allowances.entry(pid).or_default();
            let began = allowance.begin()?;
            let answer = is_simulation(pid);
            allowance.end(began);
            Some(answer)
        };
        mapping.backing == Backing::Enclave
            || (suggests_simulation(mapping) && simulates() == Some(true))
    }

    /// Follows the process of a sample, if the sample shows it to be a new target.
    pub fn note_sample(&mut self, header: &CaptureHeader) {
        let pid = header.task.pid;
        // If the report of a start was dropped, the kernel says so only with its next one.
        if self.followed.get(&pid).is_some_and(|it| it.had_successor(header.time)) {
            self.unfollow(pid);
        }
        self.consider(pid, |_| header.aep.is_some());
    }

    /// Whether the readers have yet to hear of a process, and so cannot read its enclaves.
    pub fn has_new_process(&self) -> bool {
        self.has_new_process
    }

    /// The process of a sample that has been noted, if it is profiled. A tick then gets its true
    /// period. If not, the kernel is told to spare us its ticks.
    pub fn of_sample(
        &mut self,
        header: &mut CaptureHeader,
    ) -> Option<(&mut Process, &mut Generation)> {
        let pid = header.task.pid;
        let process = self.followed.get_mut(&pid);
        if let (None, Some(key)) = (&process, header.kernel_pid)
            && !self.departed.contains_key(&pid)
            && self.launching != Some(pid)
        {
            self.filter.ignore(pid, key, self.selection.is_final());
        }
        let process = process?;
        if header.event.is_none() {
            let CaptureHeader { task, time, period: estimate, usage, .. } = *header;
            (header.period, header.switches) =
                self.accounts.charge(Tick { task, time, estimate, usage });
        }
        Some((process, &mut self.generation))
    }

    pub fn for_each(&mut self, mut visit: impl FnMut(&mut Process, &mut Generation)) {
        self.changed.extend(self.followed.keys());
        self.followed.values_mut().for_each(|process| visit(process, &mut self.generation));
    }

    fn memories(&self) -> impl Iterator<Item = &Arc<ProcessMemory>> {
        self.followed.values().flat_map(|it| &it.memory)
    }

    /// Keeps up the readers' ways into each enclave.
    pub fn tend_memory(&self) {
        self.memories().for_each(|it| it.maintain());
    }

    /// Starts the mirrors that are needed, and waits for them together.
    pub fn await_mirrors(&self) {
        self.tend_memory();
        self.memories().for_each(|it| it.await_mirror());
    }

    pub fn mark_changed(&mut self, pid: Pid) {
        self.changed.insert(pid);
    }

    /// Forgets the threads and processes that ended some time before `now`.
    pub fn sweep(&mut self, now: Time) {
        let is_recent = |ended: Time| now.since(ended) < AFTERLIFE;
        self.departed.retain(|_, ended| is_recent(*ended));
        self.allowances.retain(|_, it| !it.is_whole(now));
        self.followed.retain(|pid, process| {
            // The main thread's name is the process's.
            let main = pid.main_thread();
            let goes_on = !process.has_ended();
            process
                .threads
                .retain(|tid, it| it.ended.is_none_or(is_recent) || (*tid == main && goes_on));
            if process.threads.is_empty() {
                self.changed.insert(*pid);
                self.accounts.close(*pid, None);
            }
            !process.threads.is_empty()
        });
        let threads_of = |pid| self.followed.get(&pid).map(|it| &it.threads);
        let exists = |it: Task| threads_of(it.pid).is_some_and(|all| all.contains_key(&it.tid));
        self.accounts.sweep(now, exists);
    }

    /// The CPU time of each process whose account wants it, as the kernel has it now.
    pub fn read_clocks(&self) -> Vec<(Pid, Duration)> {
        let is_running = |pid: &Pid| self.followed.get(pid).is_some_and(|it| !it.has_ended());
        let read = |pid| Some((pid, procfs::cpu_time(pid)?));
        self.accounts.unsettled().filter(is_running).filter_map(read).collect()
    }

    /// The views that have changed since the last call. Each process is shown to `visit` first.
    pub fn take_views(
        &mut self,
        mut visit: impl FnMut(Pid, Option<&mut Process>),
    ) -> Vec<(Pid, Option<View>)> {
        self.has_new_process = false;
        self.changed.iter().for_each(|pid| visit(*pid, self.followed.get_mut(pid)));
        let view = |pid| self.followed.get(&pid)?.view(self.generation);
        self.changed.drain().map(|pid| (pid, view(pid))).collect()
    }
}

/// Whether it has one now, real or simulated.
pub fn has_enclave(pid: Pid) -> bool {
    let mut suggested = false;
    let real = procfs::mappings(pid).into_iter().any(|(mapping, permissions)| {
        suggested |= permissions.executable && suggests_simulation(&mapping);
        mapping.backing == Backing::Enclave
    });
    (real && !Mirror::is(pid)) || (suggested && is_simulation(pid))
}

fn with_descendants(roots: &[Pid], all: &[Pid]) -> HashSet<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for &pid in all {
        children.entry(procfs::parent(pid).unwrap_or_default()).or_default().push(pid);
    }
    let (mut found, mut todo) = (HashSet::new(), roots.to_vec());
    while let Some(pid) = todo.pop() {
        found.insert(pid);
        todo.extend(children.remove(&pid).unwrap_or_default());
    }
    found
}
