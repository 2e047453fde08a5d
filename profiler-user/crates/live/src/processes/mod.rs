//! The profiled processes: which they are, their threads, and the code that they have mapped.

pub mod cpu_time;
mod space;
mod table;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use nix::time::ClockId;
use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Task, ThreadName, Tid, Time};
use sgxprof_core::label::Value;
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::runtime::Hints;
use sgxprof_core::sampler::Generation;
use sgxprof_os::target_fs::{Rights, Root};
use sgxprof_os::{clock, procfs};
pub use space::{Ready, Region, Space};
pub use table::{Selection, Table, has_enclave};

use crate::enclave_memory::ProcessMemory;
use crate::images::Findings;
use crate::pipeline::Labelling;
use crate::readers::View;

const MAX_NEW_CODE: usize = 256;

/// Something that the kernel reports of any process.
#[derive(Clone, Debug)]
pub enum Change {
    Started {
        task: Task,
        parent: Task,
    },
    Named {
        task: Task,
        name: ThreadName,
        by_exec: bool,
    },
    Mapped {
        pid: Pid,
        mapping: Mapping,
    },
    Ended {
        task: Task,
    },
    /// The process is gone, and has had this much CPU time in all.
    Reaped {
        pid: Pid,
        cpu_time: Duration,
    },
    /// Some changes did not fit into the ring.
    Lost,
}

#[derive(Debug, Default)]
struct Thread {
    name: ThreadName,
    /// Whether the output has its name.
    announced: bool,
    /// The label by which the output calls it instead.
    label: Option<Value>,
    /// A thread still runs some kernel code after this.
    ended: Option<Time>,
}

impl Thread {
    fn named(name: ThreadName) -> Self {
        Self { name, ..Self::default() }
    }
}

/// What the file that is being written has been told of a process. Each file starts from the default.
#[derive(Debug, Default)]
pub struct Told {
    /// Which file of the recording that is.
    file: u64,
    /// Whether it has the mapping of the marker frames.
    pub has_markers: bool,
    /// The frames of events' names that it has mappings for.
    pub named_markers: HashSet<Addr>,
}

#[derive(Debug)]
pub struct Process {
    pub pid: Pid,
    /// Absent if the process was gone before we could open it.
    pub memory: Option<Arc<ProcessMemory>>,
    /// Tells it from a later process with its id. Absent if it was gone.
    birth: Option<Birth>,
    /// Its rights, if it was last seen in our own root. Its files are then found after its end too.
    pub rights_here: Option<Rights>,
    pub space: Space,
    threads: FxHashMap<Tid, Thread>,
    pub told: Told,
    /// Whether it has called `exec` and may not have returned to user mode since.
    pub in_exec: bool,
    /// Whether one of its mappings suggests a simulated enclave.
    pub may_simulate: bool,
    /// Where code has been mapped that may be a new enclave's, since somebody last took this.
    pub new_enclave_code: Vec<Addr>,
    pub findings: Findings,
    pub labelling: Labelling,
}

/// When a process began, in the kernel's ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Birth(u64);

impl Birth {
    fn of(pid: Pid) -> Option<Self> {
        // It is the 20th field after the name, which may hold anything.
        let stat = std::fs::read(procfs::entry(pid, "stat")).ok()?;
        let rest = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        rest.split_whitespace().nth(19)?.parse().ok().map(Self)
    }

    /// It is up to a tick early. They count from boot, at 100 a second.
    fn time(self) -> Option<Time> {
        let uptime = Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?);
        Some(clock::now().minus(uptime.saturating_sub(Duration::from_millis(self.0 * 10))))
    }
}

fn code_mappings(pid: Pid) -> impl Iterator<Item = Mapping> {
    procfs::mappings(pid).into_iter().filter(|(_, it)| it.executable).map(|(it, _)| it)
}

impl Process {
    /// `rights_here` are those of its parent or of its earlier program, in case it is gone already.
    fn new(
        pid: Pid,
        space: Space,
        threads: FxHashMap<Tid, Thread>,
        rights_here: Option<Rights>,
    ) -> Self {
        let memory = ProcessMemory::open(pid).ok().map(Arc::new);
        Self {
            pid,
            memory,
            birth: Birth::of(pid),
            rights_here: Root::of(pid).map_or(rights_here, Root::rights_in_ours),
            space,
            threads,
            told: Told::default(),
            in_exec: false,
            may_simulate: false,
            new_enclave_code: Vec::new(),
            findings: Findings::default(),
            labelling: Labelling::default(),
        }
    }

    /// The process as `/proc` shows it now.
    pub fn running(pid: Pid) -> Self {
        let named = |tid| Some((tid, Thread::named(procfs::thread_name(Task { pid, tid })?)));
        let mut process = Self::new(
            pid,
            Space::default(),
            procfs::threads(pid).filter_map(named).collect(),
            None,
        );
        process.note_end_of_main_thread(clock::now());
        code_mappings(pid).for_each(|it| process.map(it));
        process
    }

    /// `/proc` lists a main thread for as long as any other lives.
    fn note_end_of_main_thread(&mut self, time: Time) {
        let tid = self.pid.main_thread();
        if procfs::live_thread(self.pid) != tid {
            self.end_threads(time, |it| it == tid);
        }
    }

    fn map(&mut self, mapping: Mapping) {
        let suggests = sgxprof_core::runtime::suggests_simulation(&mapping);
        self.may_simulate |= suggests;
        let is_anonymous = mapping.backing.is_anonymous();
        if (mapping.backing == Backing::Enclave || suggests || (self.may_simulate && is_anonymous))
            && self.new_enclave_code.len() < MAX_NEW_CODE
        {
            self.new_enclave_code.push(mapping.range.start);
        }
        self.note_enclave_code(&mapping);
        self.findings.forget_searches(&mapping.range);
        self.space.map(mapping);
    }

    fn note_enclave_code(&self, Mapping { range, backing }: &Mapping) {
        if *backing == Backing::Enclave {
            self.memory.iter().for_each(|it| it.note_enclave_code(range));
        }
    }

    fn with_one_thread(
        pid: Pid,
        space: Space,
        name: ThreadName,
        rights_here: Option<Rights>,
    ) -> Self {
        let threads = FxHashMap::from_iter([(pid.main_thread(), Thread::named(name))]);
        Self::new(pid, space, threads, rights_here)
    }

    /// Makes up for reports of changes that were lost before `time`, and keeps all that is still
    /// true. It must have its id, and run the same program.
    fn refresh(&mut self, time: Time) {
        let pid = self.pid;
        let running: HashSet<_> = procfs::threads(pid).collect();
        self.end_threads(time, |tid| !running.contains(&tid));
        for tid in running {
            if let Some(name) = procfs::thread_name(Task { pid, tid })
                && self.threads.get(&tid).is_none_or(|it| it.name != name)
            {
                self.threads.insert(tid, Thread::named(name));
            }
        }
        self.note_end_of_main_thread(time);
        for mapping in code_mappings(pid) {
            match self.has_mapped(&mapping) {
                // Another enclave may have come to an earlier one's address.
                true => self.note_enclave_code(&mapping),
                false => self.map(mapping),
            }
        }
    }

    /// Whether its regions cover the mapping, and stem from one like it.
    fn has_mapped(&self, mapping: &Mapping) -> bool {
        // Where a simulation has loaded an image, anonymous memory has become an enclave's.
        let is_alike = |backing: &Backing| {
            *backing == mapping.backing
                || (mapping.backing.is_anonymous() && *backing == Backing::Simulated)
        };
        let mut at = mapping.range.start;
        while let Some(region) = self.space.at(at).filter(|it| is_alike(&it.backing)) {
            at = region.range.end;
            if at >= mapping.range.end {
                return true;
            }
        }
        false
    }

    fn end_threads(&mut self, time: Time, has_ended: impl Fn(Tid) -> bool) {
        for (_, thread) in self.threads.iter_mut().filter(|(tid, _)| has_ended(**tid)) {
            thread.ended.get_or_insert(time);
        }
    }

    fn has_ended(&self) -> bool {
        self.threads.values().all(|it| it.ended.is_some())
    }

    /// Whether it has left the program whose memory we have open.
    fn has_executed(&self) -> bool {
        self.memory.as_ref().is_none_or(|it| it.is_gone())
    }

    /// Whether it has ended, and another process had its id at `time`.
    fn had_successor(&self, time: Time) -> bool {
        let successor =
            || Birth::of(self.pid).filter(|it| self.birth.is_some_and(|own| own != *it));
        self.has_ended() && successor().and_then(Birth::time).is_some_and(|born| born <= time)
    }

    /// Whether its id still means this process.
    fn has_its_id(&self) -> bool {
        self.birth.is_some() && self.birth == Birth::of(self.pid)
    }

    fn name_of(&self, tid: Tid) -> ThreadName {
        let thread = self.threads.get(&tid).or(self.threads.get(&self.pid.main_thread()));
        thread.map(|thread| thread.name.clone()).unwrap_or_default()
    }

    /// Forgets what earlier files than this one have been told.
    pub fn turn_to_file(&mut self, file: u64) {
        if self.told.file != file {
            self.told = Told { file, ..Told::default() };
            self.threads.values_mut().for_each(|it| (it.announced, it.label) = (false, None));
            self.space.forget_announcements();
        }
    }

    /// The thread's name, once after each change.
    pub fn unannounced_name(&mut self, tid: Tid) -> Option<ThreadName> {
        let thread = self.threads.get_mut(&tid)?;
        (!std::mem::replace(&mut thread.announced, true)).then(|| thread.name.clone())
    }

    /// The thread's own name, if the output has to be told that its label is now `label`.
    pub fn relabel(&mut self, tid: Tid, label: Option<Value>) -> Option<ThreadName> {
        let thread = self.threads.get_mut(&tid)?;
        (std::mem::replace(&mut thread.label, label) != label).then(|| thread.name.clone())
    }

    fn view(&self, generation: Generation) -> Option<View> {
        let runtime = self.findings.hints.as_ref().and_then(Hints::module);
        Some(View {
            generation,
            runtime,
            code: self.space.ready_code(),
            label: self.labelling.plan.clone(),
            memory: self.memory.clone()?,
        })
    }
}
