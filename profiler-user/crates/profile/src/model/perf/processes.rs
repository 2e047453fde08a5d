//! The code of each process and kernel in a file of perf, as it changes with time.
//!
//! perf lists a mapping once, in the process that made it. A child has those of its parent until it
//! runs another program.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Task, Tid};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use crate::model::naming::{MAX_MAPPINGS, StackNamer};
use crate::model::space::{AddressSpace, Region};
use crate::model::{StackId, UNKNOWN};
use crate::perf_data::markers::marker_at;
use crate::perf_data::stock::{CpuMode, PerfSample, UserStack};

/// A thread can be sampled after the report of its end, so the latest processes are kept.
const KEPT_ENDED: usize = 1024;

/// The machine that perf gives the mappings of `--guestvmlinux`, which stand for any guest.
const ANY_GUEST: Pid = Pid(0);

#[derive(Clone, Copy)]
pub enum Space {
    Process(Pid),
    Kernel,
    /// These go first, since an old perf has the kernel reach over them.
    Modules,
    /// A guest is known by the process that runs it.
    GuestKernel(Pid),
}

#[derive(Default)]
struct Process {
    space: Rc<AddressSpace>,
    /// While the kernel loads a program, the stack is still that of the one before.
    replaced: Option<Rc<AddressSpace>>,
    threads: FxHashSet<Tid>,
}

#[derive(Default)]
pub struct Processes {
    all: FxHashMap<Pid, Process>,
    ended: VecDeque<Pid>,
    kernel: AddressSpace,
    modules: AddressSpace,
    guests: FxHashMap<Pid, AddressSpace>,
    mappings: u64,
    /// The frames of the current sample, from the leaf on.
    frames: Vec<(CpuMode, Addr)>,
    unwound: Vec<Addr>,
}

impl Processes {
    pub fn map(&mut self, space: Space, range: Range<Addr>, region: Region) -> Result<()> {
        let space = match space {
            Space::Process(pid) => {
                let space = &mut self.all.entry(pid).or_default().space;
                if Rc::strong_count(space) > 1 {
                    self.mappings += space.regions.iter().count() as u64;
                }
                Rc::make_mut(space)
            }
            Space::Kernel => &mut self.kernel,
            Space::Modules => &mut self.modules,
            Space::GuestKernel(pid) => self.guests.entry(pid).or_default(),
        };
        self.mappings += 1;
        ensure!(self.mappings <= MAX_MAPPINGS, "it has over {MAX_MAPPINGS} mappings");
        if !range.is_empty() {
            space.map(range, region);
        }
        Ok(())
    }

    pub fn name(&mut self, task: Task, is_exec: bool) {
        let process = self.all.entry(task.pid).or_default();
        if is_exec {
            process.replaced = Some(std::mem::take(&mut process.space));
            process.threads.clear();
        }
        process.threads.insert(task.tid);
    }

    pub fn fork(&mut self, child: Task, parent: Task, is_earlier: bool) {
        if child.pid != parent.pid && child.tid == child.pid.main_thread() {
            let inherited = self.all.get(&parent.pid).filter(|_| !is_earlier);
            let space = inherited.map(|parent| Rc::clone(&parent.space)).unwrap_or_default();
            self.all.insert(child.pid, Process { space, ..Process::default() });
        }
        self.all.entry(child.pid).or_default().threads.insert(child.tid);
    }

    /// Returns whether that was the last thread of its process.
    pub fn exit(&mut self, task: Task) -> bool {
        let Some(Process { threads, .. }) = self.all.get_mut(&task.pid) else { return false };
        let has_ended = threads.remove(&task.tid) && threads.is_empty();
        self.ended.extend(has_ended.then_some(task.pid));
        if self.ended.len() > KEPT_ENDED
            && let Some(pid) = self.ended.pop_front()
            && self.all.get(&pid).is_some_and(|process| process.threads.is_empty())
        {
            self.all.remove(&pid);
        }
        has_ended
    }

    /// It also returns whether the stack is known to lack outer frames.
    pub fn stack(&mut self, sample: &PerfSample, namer: &mut StackNamer) -> (StackId, bool) {
        let (pid, (own_mode, _)) = (sample.task.pid, sample.frames[0]);
        let process = self.all.entry(pid).or_default();
        if own_mode == CpuMode::User {
            process.replaced = None;
        }
        let space_of = |at| match &process.replaced {
            Some(replaced) if process.space.at(at).is_none() => &**replaced,
            _ => &*process.space,
        };
        self.frames.clear();
        self.frames.extend(sample.frames);
        let mut is_cut = sample.is_cut || matches!(sample.user_stack, UserStack::Foreign);
        if let UserStack::Copied(frame, bytes) = sample.user_stack {
            self.unwound.clear();
            let (images, unwinder) = (&namer.images, &mut namer.unwinder);
            space_of(frame.pc.addr()).unwind((frame, bytes), images, unwinder, &mut self.unwound);
            is_cut |= self.unwound.pop_if(|last| marker_at(*last) == Some(Marker::Cut)).is_some();
            let callers = self.unwound.iter().skip((own_mode == CpuMode::User).into());
            self.frames.extend(callers.map(|at| (CpuMode::User, *at)));
        }
        let interrupted = self.frames.iter().find(|(mode, _)| *mode == CpuMode::User);
        let user = interrupted.map_or(&*process.space, |(_, at)| space_of(*at));
        let guest = self.guests.get(&pid).or(self.guests.get(&ANY_GUEST));
        let mut stack = StackId::default();
        if is_cut {
            stack = namer.frames.push_marker(stack, Marker::Cut.name(), Marker::Cut.place());
        }
        for &(mode, at) in self.frames.iter().rev() {
            let in_kernel = || self.modules.at(at).or(self.kernel.at(at));
            let (region, place) = match mode {
                CpuMode::User => (user.at(at), Place::Host),
                CpuMode::Kernel => (in_kernel(), Place::Kernel),
                CpuMode::Hypervisor => (None, Place::Kernel),
                CpuMode::GuestKernel => (guest.and_then(|guest| guest.at(at)), Place::GuestKernel),
                // The process's own mappings are those of the program that runs the guest.
                CpuMode::GuestUser => (None, Place::GuestUser),
                _ if (at.0 as i64) < 0 => (in_kernel(), Place::Kernel),
                _ => (user.at(at), Place::Host),
            };
            stack = match region {
                Some(region) => namer.push_in(stack, region, at, pid, sample.time),
                None => namer.frames.push_marker(stack, UNKNOWN, place),
            };
        }
        (stack, is_cut)
    }
}
