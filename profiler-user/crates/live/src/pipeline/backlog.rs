//! The work that waits for one process id. One worker at a time does it, in order.
//!
//! So a process that waits for a huge or a stuck file holds up only its own samples.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError};
use std::time::Duration;

use parking_lot::Mutex;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::mapping::Mapping;
use sgxprof_os::target_fs::FileRights;

use super::Sink;
use super::backlog_boost::BacklogBoost;
use super::context::Context;
use super::perf_maps::{KnownCode, PerfMaps};
use super::program::{MergedCapture, ProgramState, Tools};
use crate::enclave_memory::ProcessMemory;
use crate::images::{CpuBudget, ProcessCode};
use crate::tuning::WORKER_REVIEW_INTERVAL;

/// While one process's captures hold this much, or those of all, further ones lose their copied
/// stacks. At twice as much they are lost whole.
const MAX_BYTES: usize = 64 << 20;
const MAX_BYTES_OF_ALL: usize = 256 << 20;
/// No more reports of mappings are kept than this. A process can have some 65,000 at a time.
const MAX_UPDATES: usize = 1 << 17;
/// An empty backlog keeps room for this many items.
const USUAL_ITEMS: usize = 256;

/// What a forked child begins with.
type Inherited = Box<(ProcessCode, KnownCode)>;

pub(super) enum Item {
    Capture(Box<MergedCapture>),
    BeginRunning,
    BeginExec,
    /// It begins with what its parent's worker sends, or at the deadline with what it has mapped then.
    BeginChild {
        from_parent: Receiver<Inherited>,
        deadline: Time,
    },
    Fork {
        child: Pid,
        to_child: SyncSender<Inherited>,
    },
    Mapped(Mapping),
    Refresh,
    End,
    LookForEnclave,
    AwaitMirror,
    ReadPerfMaps,
    Preload {
        deadline: Time,
    },
}

impl Item {
    fn begins(&self) -> bool {
        matches!(self, Self::BeginRunning | Self::BeginExec | Self::BeginChild { .. })
    }
}

/// Some captures, and the CPU time that they stand for.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub captures: u64,
    pub time: Duration,
}

impl Amount {
    fn of(item: &Item) -> Self {
        match item {
            Item::Capture(merged) => Self { captures: 1, time: merged.capture.header.period },
            _ => Self::default(),
        }
    }

    pub fn add(&mut self, other: Self) {
        (self.captures, self.time) = (self.captures + other.captures, self.time + other.time);
    }
}

#[derive(Default)]
struct Queue {
    items: VecDeque<(Time, Item)>,
    bytes: usize,
    updates: usize,
    /// Whether an update has found no room. Captures are then lost until the worker has caught up,
    /// since they would be read by the wrong mappings.
    has_gap: bool,
    /// Whether a worker has it, or has been asked to take it.
    is_scheduled: bool,
    /// The time and the amount of the item that is being worked on.
    current: Option<(Time, Amount)>,
    /// The memory of the present program, and how many programs wait to begin after it.
    memory: Option<Arc<ProcessMemory>>,
    pending_begins: usize,
    /// When its enclaves' peaks are to be read next.
    peaks_due: Option<Time>,
    /// It limits the time for [`Item::LookForEnclave`], which a process can cause at will.
    budget: CpuBudget,
}

/// What the merging thread sees of a backlog at the end of a round.
pub(super) struct Status {
    pub needs_worker: bool,
    pub is_busy: bool,
    /// Whether nothing would be lost with it.
    pub is_unused: bool,
}

pub(super) struct Backlog {
    pub pid: Pid,
    /// It is held only for a moment, and never while a target is read.
    queue: Mutex<Queue>,
    /// Only the worker that has the backlog takes this.
    program: Mutex<Option<ProgramState>>,
}

impl Backlog {
    pub fn new(pid: Pid) -> Self {
        Self { pid, queue: Mutex::default(), program: Mutex::new(None) }
    }

    /// Returns the captures that are lost for lack of room.
    pub fn push<S>(&self, time: Time, mut item: Item, context: &Context<S>) -> Amount {
        let (queue, mut lost) = (&mut *self.queue.lock(), Amount::default());
        // A process that keeps up does not suffer for the others.
        let of_all =
            if queue.bytes > MAX_BYTES / 64 { context.backlog_bytes.load(Relaxed) } else { 0 };
        let fill = (queue.bytes / MAX_BYTES).max(of_all / MAX_BYTES_OF_ALL);
        let is_full = queue.has_gap || queue.updates >= MAX_UPDATES;
        match &mut item {
            Item::Capture(_) if queue.has_gap || fill >= 2 => return Amount::of(&item),
            Item::Capture(merged) => {
                let capture = &mut merged.capture;
                if fill >= 1 {
                    capture.drop_copies();
                }
                queue.bytes += capture.size();
                context.backlog_bytes.fetch_add(capture.size(), Relaxed);
            }
            Item::LookForEnclave
                if matches!(queue.items.back(), Some((_, Item::LookForEnclave))) =>
            {
                return lost;
            }
            _ if !is_full => queue.updates += 1,
            // All that is queued is of an earlier program.
            item if item.begins() || matches!(item, Item::End) => {
                while let Some((_, dropped)) = queue.pop(context) {
                    queue.pending_begins -= usize::from(dropped.begins());
                    lost.add(Amount::of(&dropped));
                }
                (queue.updates, queue.has_gap) = (1, false);
            }
            _ => {
                queue.has_gap = true;
                return lost;
            }
        }
        queue.pending_begins += usize::from(item.begins());
        queue.items.push_back((time, item));
        lost
    }

    /// If it says that a worker is needed, the caller must have one call [`Self::work`].
    pub fn review(&self, now: Time, maintains_memory: bool) -> Status {
        let mut queue = self.queue.lock();
        let needs_worker = !queue.is_scheduled
            && (!queue.items.is_empty()
                || (maintains_memory && queue.peaks_due.is_some_and(|due| due <= now))
                || (queue.memory.as_ref().filter(|_| maintains_memory))
                    .is_some_and(|memory| memory.needs_maintenance(now)));
        queue.is_scheduled |= needs_worker;
        Status {
            needs_worker,
            is_busy: queue.is_scheduled,
            is_unused: !queue.is_scheduled
                && queue.budget.is_full(now)
                && self.program.try_lock().is_some_and(|program| program.is_none()),
        }
    }

    /// The time of the oldest item that is not done.
    pub fn oldest(&self) -> Option<Time> {
        let queue = self.queue.lock();
        queue.current.map(|(time, _)| time).or(queue.items.front().map(|(time, _)| *time))
    }

    /// Whether the process has left the program that its worker has open.
    pub fn has_executed(&self) -> bool {
        let queue = self.queue.lock();
        queue.pending_begins == 0 && queue.memory.as_ref().is_none_or(|memory| memory.is_gone())
    }

    /// Gives up the captures that have not been finished.
    pub fn abandon<S>(&self, context: &Context<S>) -> Amount {
        let mut queue = self.queue.lock();
        let mut lost = queue.current.take().map(|(_, amount)| amount).unwrap_or_default();
        while let Some((_, item)) = queue.pop(context) {
            lost.add(Amount::of(&item));
        }
        lost
    }

    /// Does all that is queued, unless the process has to wait for its parent.
    pub fn work<S: Sink>(&self, tools: &mut Tools, boost: &mut BacklogBoost, context: &Context<S>) {
        let machine = &context.finder.machine;
        let program = &mut *self.program.lock();
        let (mut is_tidy, mut reviewed) = (false, Time::default());
        loop {
            let mut queue = self.queue.lock();
            let inherited = match queue.items.front() {
                Some((_, Item::BeginChild { from_parent, deadline })) => match from_parent
                    .try_recv()
                {
                    Err(TryRecvError::Empty) if machine.now() < *deadline => break queue.release(),
                    result => result.ok(),
                },
                _ => None,
            };
            let Some((time, item)) = queue.pop(context) else {
                if is_tidy {
                    break queue.release();
                }
                let had_gap = std::mem::take(&mut queue.has_gap);
                queue.current = None;
                drop(queue);
                tools.finished.hand_over(&context.spare_captures);
                self.tidy(program, had_gap, context);
                self.update_peaks(program, context);
                is_tidy = true;
                continue;
            };
            queue.current = Some((time, Amount::of(&item)));
            drop(queue);
            // A worker that stays behind never finds its queue empty, but the mirror cannot wait.
            if time.since(reviewed) > WORKER_REVIEW_INTERVAL {
                let now = machine.now();
                let memory = program.as_ref().and_then(|program| program.code.memory.as_ref());
                if let Some(memory) = memory.filter(|memory| memory.needs_maintenance(now)) {
                    memory.maintain();
                }
                boost
                    .adjust(now.since(time), memory.is_some_and(|own| own.has_paged_since_start()));
                self.update_peaks(program, context);
                reviewed = time;
            }
            self.work_on((time, item), inherited, program, tools, context);
            is_tidy = false;
        }
    }

    fn work_on<S: Sink>(
        &self,
        (time, item): (Time, Item),
        inherited: Option<Inherited>,
        program: &mut Option<ProgramState>,
        tools: &mut Tools,
        context: &Context<S>,
    ) {
        let machine = &context.finder.machine;
        let new = |rights| ProcessCode::new(machine, self.pid, rights);
        let no_maps = || PerfMaps::new(time, KnownCode::default());
        match (item, &mut *program) {
            (Item::Capture(mut merged), Some(program)) => {
                program.add(&mut merged, tools, context);
                tools.finished.keep(merged);
            }
            (Item::BeginRunning, _) => {
                self.begin(program, ProcessCode::running(machine, self.pid), no_maps(), context)
            }
            (Item::BeginExec, earlier) => {
                let rights = match earlier {
                    Some(earlier) => earlier.code.rights_here.clone(),
                    None => FileRights::of(machine.own_pid()),
                };
                self.begin(program, new(rights).open(), no_maps(), context);
                if let Some(program) = program {
                    program.in_exec = true;
                }
            }
            (Item::BeginChild { .. }, _) => {
                let (code, known) = inherited.map(|both| *both).unzip();
                let code = code.map(ProcessCode::open).unwrap_or_else(|| {
                    // It may have called `exec` since, so earlier samples get no frames.
                    let mut code = new(None).open();
                    code.refresh(machine.now());
                    code
                });
                self.begin(program, code, PerfMaps::new(time, known.unwrap_or_default()), context);
            }
            (Item::Fork { child, to_child }, Some(program)) => {
                // It fails if the child has gone on without us.
                let _ = to_child.send(Box::new(program.for_child(child, context)));
            }
            (Item::Mapped(mapping), Some(program)) => program.code.map(mapping, Time::default()),
            (Item::Refresh, Some(program)) => program.code.refresh(Time::default()),
            (Item::End, _) => {
                if let Some(program) = program.take() {
                    context.views.publish(self.pid, None);
                    let memory = self.queue.lock().memory.take();
                    drop(memory);
                    program.end_samples(time, context);
                    program.end(context);
                }
            }
            (Item::LookForEnclave, _) => self.look_for_enclave(context),
            (Item::AwaitMirror, Some(program)) => {
                if let Some(memory) = &program.code.memory {
                    memory.await_mirror();
                }
            }
            (Item::Preload { deadline }, Some(program)) => program.preload(deadline, context),
            (Item::ReadPerfMaps, Some(program)) => {
                program.end_samples(time, context);
                program.read_perf_maps(false, context);
                program.finish_peaks(context);
            }
            (_, None) => {}
        }
    }

    fn begin<S: Sink>(
        &self,
        program: &mut Option<ProgramState>,
        code: ProcessCode,
        perf_maps: PerfMaps,
        context: &Context<S>,
    ) {
        let mut queue = self.queue.lock();
        queue.pending_begins -= 1;
        let earlier_memory = std::mem::replace(&mut queue.memory, code.memory.clone());
        drop((queue, earlier_memory));
        let uprobes = program.take().map(|earlier| earlier.end(context)).unwrap_or_default();
        *program = Some(ProgramState::new(code, perf_maps, uprobes, context));
    }

    fn look_for_enclave<S>(&self, context: &Context<S>) {
        let machine = &context.finder.machine;
        let Some(began) = self.queue.lock().budget.begin(machine.now()) else { return };
        let has_enclave = context.finder.has_enclave(self.pid);
        self.queue.lock().budget.end(began, machine.now());
        if has_enclave {
            context.with_new_enclave.lock().push(self.pid);
            (context.wake_merger)();
        }
    }

    fn update_peaks<S>(&self, program: &mut Option<ProgramState>, context: &Context<S>) {
        let due = program.as_mut().and_then(|program| program.update_peaks(context));
        self.queue.lock().peaks_due = due;
    }

    /// What is done once after a run of items.
    fn tidy<S: Sink>(
        &self,
        program: &mut Option<ProgramState>,
        had_gap: bool,
        context: &Context<S>,
    ) {
        let Some(program) = program else { return };
        if had_gap {
            program.code.refresh(Time::default());
        }
        if let Some(memory) = &program.code.memory {
            memory.maintain();
        }
        program.publish(context);
    }
}

impl Queue {
    fn pop<S>(&mut self, context: &Context<S>) -> Option<(Time, Item)> {
        let popped = self.items.pop_front()?;
        if let (_, Item::Capture(merged)) = &popped {
            self.bytes -= merged.capture.size();
            context.backlog_bytes.fetch_sub(merged.capture.size(), Relaxed);
        } else {
            self.updates -= 1;
        }
        Some(popped)
    }

    fn release(&mut self) {
        (self.is_scheduled, self.current) = (false, None);
        if self.items.is_empty() {
            self.items.shrink_to(USUAL_ITEMS);
        }
    }
}
