//! One profiled process and its threads.

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{Pid, ThreadName, Tid, Time};

use crate::machine::{Birth, Machine, Origin};
use crate::tuning::ENDED_THREAD_LIFE;

#[derive(Debug, Default)]
struct Thread {
    name: ThreadName,
    /// A thread still runs some kernel code after this.
    ended: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Process {
    pub pid: Pid,
    /// It is absent if the process was gone before we could ask.
    birth: Option<Birth>,
    threads: FxHashMap<Tid, Thread>,
    /// The number of threads that have not ended.
    living: u32,
    most_living: u32,
}

impl Process {
    /// It has no threads yet.
    pub fn new(machine: &dyn Machine, pid: Pid) -> Self {
        let birth = machine.origin(pid).map(|origin| origin.birth);
        Self { pid, birth, threads: FxHashMap::default(), living: 0, most_living: 0 }
    }

    /// Takes the threads from the machine. Those that it lacks have ended by `time`.
    pub fn refresh(&mut self, machine: &dyn Machine, time: Time) {
        let running = FxHashMap::from_iter(machine.threads(self.pid));
        self.end_threads(time, |tid| !running.contains_key(&tid));
        for (tid, name) in running {
            if self.name_of(tid) != Some(&name) {
                self.name_thread(tid, name);
            }
        }
        if machine.has_main_thread_ended(self.pid) {
            let main = self.pid.main_thread();
            self.end_threads(time, |tid| tid == main);
        }
    }

    pub fn name_thread(&mut self, tid: Tid, name: ThreadName) {
        let earlier = self.threads.insert(tid, Thread { name, ended: None });
        self.living += u32::from(earlier.is_none_or(|thread| thread.ended.is_some()));
    }

    /// The number of its threads, if that is higher than at any earlier call.
    pub fn new_most_threads(&mut self) -> Option<u32> {
        (self.living > self.most_living).then(|| {
            self.most_living = self.living;
            self.living
        })
    }

    pub fn end_thread(&mut self, tid: Tid, time: Time) {
        let was_living = self.threads.get(&tid).is_some_and(|thread| thread.ended.is_none());
        self.living -= u32::from(was_living);
        self.threads.entry(tid).or_default().ended = Some(time);
    }

    pub fn end_threads(&mut self, time: Time, has_ended: impl Fn(Tid) -> bool) {
        for (_, thread) in self.threads.iter_mut().filter(|(tid, _)| has_ended(**tid)) {
            self.living -= u32::from(thread.ended.is_none());
            thread.ended.get_or_insert(time);
        }
    }

    pub fn name_of(&self, tid: Tid) -> Option<&ThreadName> {
        self.threads.get(&tid).map(|thread| &thread.name)
    }

    /// The name that a thread or a process gets which this thread starts.
    pub fn name_for_child(&self, tid: Tid) -> ThreadName {
        self.name_of(tid).or(self.name_of(self.pid.main_thread())).cloned().unwrap_or_default()
    }

    pub fn has_ended(&self) -> bool {
        self.threads.values().all(|thread| thread.ended.is_some())
    }

    /// Whether it has ended, and another process had its id at `time`.
    pub fn had_successor(&self, machine: &dyn Machine, time: Time) -> bool {
        let is_successor = |holder: Origin| Some(holder.birth) != self.birth && holder.born <= time;
        self.has_ended() && machine.origin(self.pid).is_some_and(is_successor)
    }

    /// Whether its id still means this process.
    pub fn has_its_id(&self, machine: &dyn Machine) -> bool {
        self.birth.zip(machine.origin(self.pid)).is_some_and(|(own, holder)| holder.birth == own)
    }

    /// Forgets the threads that ended some time before `now`, and returns whether any is left.
    pub fn sweep(&mut self, now: Time) -> bool {
        // The main thread's name is the process's.
        let kept = (!self.has_ended()).then_some(self.pid.main_thread());
        self.threads.retain(|tid, thread| {
            thread.ended.is_none_or(|ended| now.since(ended) < ENDED_THREAD_LIFE)
                || Some(*tid) == kept
        });
        !self.threads.is_empty()
    }
}
