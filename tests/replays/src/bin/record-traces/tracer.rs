//! Takes one run's ticks, and a snapshot of its processes after each.
//!
//! The machine has one CPU and the recorder has real-time priority, so the sampled thread stands
//! still from its tick until the recorder sleeps again.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{UsageWho, getrusage};
use replays::trace::{Blob, INTERVAL, Step, Trace};
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{Cpu, Pid};
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::record::TimerRecord;
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_live::bpf::{
    Change, EbpfPrograms, LoadOptions, LoadedPrograms, PerfEvent, Ring, TimerOptions, online_cpus,
    parse_change,
};
use sgxprof_live::readers::Priority;
use sgxprof_os::{clock, procfs};

use crate::launch::launch;
use crate::runs::Run;
use crate::snapshot::{Pages, snapshot};

const CPU: Cpu = Cpu(0);

/// How long the recorder waits for a tick before it looks whether the program has ended.
const PATIENCE_MILLIS: u16 = 100;

pub struct Tracer {
    loaded: LoadedPrograms,
}

/// The program and its descendants.
type Family = BTreeMap<Pid, Pages>;

impl Tracer {
    pub fn new() -> Result<Self> {
        ensure!(online_cpus()? == [CPU], "a thread stands still only on a machine with one CPU");
        let loaded = EbpfPrograms::load(&LoadOptions {
            any_enclave: false,
            events: EventSet::CPU,
            slow: Duration::ZERO,
            interval: INTERVAL,
            cpus: &[CPU],
        })?;
        // Otherwise the kernel would take the CPU from the recorder in the midst of a snapshot.
        fs::write("/proc/sys/kernel/sched_rt_runtime_us", "-1")?;
        Ok(Self { loaded })
    }

    pub fn trace(&mut self, run: &Run) -> Result<Trace> {
        let stack_bytes = CallGraph::Unwind(UnwindMethod::Auto).host_window_bytes();
        let options = TimerOptions { period: INTERVAL, stack_bytes, spare: 0 };
        let (timer, mut ticks) = self.loaded.programs.open_timer(CPU, options)?;
        let (_change_event, mut changes) = PerfEvent::process_changes(CPU, false)?;
        // The program inherits our priority.
        Priority::Ordinary.take()?;
        let (mut child, files) = launch(&run.program)?;
        Priority::Reader.take()?;

        let mut trace = Trace::default();
        trace.recorder = procfs::own_pid();
        let mut family = Family::from([(Pid(child.id()), Pages::default())]);
        let (mut unstored_changes, mut tick_count) = (Vec::new(), 0);
        while tick_count < run.ticks && child.try_wait()?.is_none() {
            let switches_before = context_switches()?;
            timer.enable()?;
            poll(&mut [PollFd::new(timer.as_fd(), PollFlags::POLLIN)], PATIENCE_MILLIS)?;
            timer.disable()?;
            let time = clock::now().0;
            unstored_changes.extend(take_changes(&mut changes, &mut family, &mut trace)?);
            let mut ticks = take_ticks(&mut ticks, &family, &mut trace)?;
            if ticks.is_empty() {
                continue;
            }
            let snapshots = family.iter_mut().map(|(pid, pages)| snapshot(*pid, pages, &mut trace));
            let processes = snapshots.flatten().collect();
            // The one switch is the wait for the tick. After another, the thread may have run.
            if context_switches()? > switches_before + 1 {
                ticks.clear();
            }
            tick_count += ticks.len();
            let changes = std::mem::take(&mut unstored_changes);
            trace.steps.push(Step { time, changes, ticks, processes });
        }
        match child.try_wait()? {
            Some(status) => ensure!(status.success(), "its program has failed ({status})"),
            None => child.kill()?,
        }
        child.wait()?;
        for path in files {
            let content = trace.store(&fs::read(&path)?);
            trace.files.insert(path, content);
        }
        Ok(trace)
    }
}

fn context_switches() -> Result<i64> {
    let usage = getrusage(UsageWho::RUSAGE_THREAD)?;
    Ok(usage.voluntary_context_switches() + usage.involuntary_context_switches())
}

/// Keeps the records that are about the family, and adds its new members.
fn take_changes(ring: &mut Ring, family: &mut Family, trace: &mut Trace) -> Result<Vec<Blob>> {
    let mut kept = Vec::new();
    while let Some(record) = ring.oldest() {
        let pid = match parse_change(record.bytes) {
            Some((_, Change::Started { task, parent })) => {
                if family.contains_key(&parent.pid) {
                    family.entry(task.pid).or_default();
                }
                task.pid
            }
            Some((_, Change::Named { task, .. } | Change::Ended { task })) => task.pid,
            Some((_, Change::Mapped { pid, .. })) => pid,
            other => bail!("the ring of changes has the record {other:?}"),
        };
        if family.contains_key(&pid) {
            kept.push(trace.store(record.bytes));
        }
    }
    Ok(kept)
}

/// Keeps the family's ticks.
fn take_ticks(ring: &mut Ring, family: &Family, trace: &mut Trace) -> Result<Vec<Blob>> {
    let mut kept = Vec::new();
    while let Some(record) = ring.oldest() {
        let Some(TimerRecord::Sample(sample)) = TimerRecord::parse(record.bytes) else {
            bail!("the timer has lost ticks")
        };
        if !family.contains_key(&sample.task.pid) {
            continue;
        }
        let mut bytes = record.bytes.to_vec();
        // A record ends with the room for the stack and the length that was filled. The rest of
        // that room holds what was in the ring before, which may be any process's.
        if let Some(user) = sample.user {
            let start = user.stack.bytes.as_ptr().addr() - record.bytes.as_ptr().addr();
            let end = bytes.len() - size_of::<u64>();
            bytes[start + user.stack.bytes.len()..end].fill(0);
        }
        kept.push(trace.store(&bytes));
    }
    Ok(kept)
}
