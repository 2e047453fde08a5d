//! The readers of all CPUs, and their watchdog.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow};
use nix::sys::eventfd::EventFd;
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{Cpu, Pid};
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::SamplingLimits;

use super::cpu_reader::{CaptureQueue, CpuReader, ReaderThread};
use super::meter::Meter;
use super::reader::{Progress, ReaderContext};
use super::view::Views;
use super::watchdog::start_watchdog;
use crate::bpf::EbpfPrograms;

/// Room in a ring for the other events. Each record parks its thread, so few wait at a time.
const SPARE_RECORDS: usize = 64;

/// Brings our program into the page cache. On the first run after a boot, a reader would otherwise
/// wait for the disk at each page of code that is new to it, while its thread ran on.
fn cache_own_code() -> io::Result<u64> {
    /// The code comes first in the file, and debug information last.
    const MAX_BYTES: u64 = 32 << 20;
    io::copy(&mut File::open("/proc/self/exe")?.take(MAX_BYTES), &mut io::sink())
}

/// Ticks that never became captures.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReaderLosses {
    pub ring_full: u64,
    pub queue_full: u64,
    /// How many of the lost samples were the timer's.
    pub ticks: u64,
    /// The number of pauses, in each of which an unknown number of ticks did not happen.
    pub throttled: u64,
    /// How many readers never came back from a read. Their ticks count as `ring_full`.
    pub stuck_readers: usize,
}

/// Tells what the readers are known to have lost while they run.
pub struct LossCounters(Vec<Arc<Progress>>);

impl LossCounters {
    /// It leaves `ticks` at zero, since only the end shows how many those are.
    pub fn read(&self) -> ReaderLosses {
        let mut losses = ReaderLosses::default();
        for progress in &self.0 {
            losses.ring_full += progress.ring_full.load(Relaxed);
            losses.queue_full += progress.queue_full.load(Relaxed);
            losses.throttled += progress.throttled.load(Relaxed);
        }
        losses
    }
}

pub struct Readers {
    context: ReaderContext,
    spare: usize,
    by_cpu: BTreeMap<Cpu, CpuReader>,
    watchdog: Option<ReaderThread>,
    /// Like the meters, it has one for each CPU that could ever be online.
    progress: Vec<Arc<Progress>>,
    pub meters: Vec<Arc<Meter>>,
    /// The CPUs that our cpuset lacks.
    pub unpinned: Vec<Cpu>,
    pub realtime_refused: bool,
}

impl Readers {
    /// Starts the readers, with their timers still off. They write to `wakeup` when the collector
    /// should not wait for its next round.
    pub fn start(
        programs: &mut EbpfPrograms,
        cpus: &[Cpu],
        limits: &Arc<SamplingLimits>,
        events: EventSet,
        call_graph: CallGraph,
        views: &Arc<Views>,
        wakeup: &Arc<EventFd>,
    ) -> Result<(Self, Vec<CaptureQueue>)> {
        // If it cannot be read, the samples that wait for it are counted as unconfirmed.
        let _ = cache_own_code();
        let possible =
            aya::util::nr_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
        let mut readers = Self {
            context: ReaderContext {
                shared: Arc::clone(&programs.tick_arrays),
                views: Arc::clone(views),
                wakeup: Arc::clone(wakeup),
                limits: Arc::clone(limits),
                call_graph,
            },
            spare: if events == EventSet::CPU { 0 } else { SPARE_RECORDS },
            by_cpu: BTreeMap::new(),
            watchdog: None,
            progress: (0..possible).map(|_| Arc::default()).collect(),
            meters: (0..possible).map(|_| Arc::default()).collect(),
            unpinned: Vec::new(),
            realtime_refused: false,
        };
        let queues = cpus.iter().map(|cpu| readers.open(programs, *cpu)).collect::<Result<_>>()?;
        readers.renew_watchdog()?;
        readers.rebalance();
        Ok((readers, queues))
    }

    fn open(&mut self, programs: &mut EbpfPrograms, cpu: Cpu) -> Result<CaptureQueue> {
        let own = self.progress.iter().zip(&self.meters).nth(cpu.0 as usize);
        let (progress, meter) = own.with_context(|| format!("the kernel has no CPU {cpu}"))?;
        let (cpu_reader, queue) =
            CpuReader::start(programs, cpu, &self.context, self.spare, progress, meter)?;
        self.by_cpu.insert(cpu, cpu_reader);
        Ok(queue)
    }

    /// The old one goes only when the new one is there.
    fn renew_watchdog(&mut self) -> Result<()> {
        let new = start_watchdog(
            self.by_cpu.values().map(|reader| Arc::clone(&reader.scheduling)).collect(),
        )?;
        ReaderThread::stop_all(self.watchdog.replace(new)).map(drop)
    }

    pub fn loss_counters(&self) -> LossCounters {
        LossCounters(self.progress.clone())
    }

    pub fn enable(&self) -> Result<()> {
        self.by_cpu
            .values()
            .try_for_each(|reader| reader.timer.enable())
            .context("cannot start the timer")
    }

    /// Starts the reader of a CPU that has come online, and once `deliver` has its queue, the timer.
    pub fn add(
        &mut self,
        programs: &mut EbpfPrograms,
        cpu: Cpu,
        deliver: impl FnOnce(CaptureQueue),
    ) -> Result<()> {
        deliver(self.open(programs, cpu)?);
        self.renew_watchdog()?;
        self.by_cpu[&cpu].timer.enable().context("cannot start the timer")
    }

    /// Ends the reader of a CPU that has gone offline, which is the end of its timer.
    pub fn remove(&mut self, cpu: Cpu) -> Result<()> {
        let Some(cpu_reader) = self.by_cpu.remove(&cpu) else { return Ok(()) };
        let _ = cpu_reader.timer.disable();
        ReaderThread::stop_all([cpu_reader.thread]).map(drop)
    }

    /// Keeps each reader where it does most good. Two calls must be far enough apart for a sample.
    pub fn rebalance(&mut self) {
        for reader in self.by_cpu.values_mut() {
            reader.rebalance();
        }
        let outside = self.by_cpu.iter().filter(|(_, reader)| reader.is_outside_cpuset());
        self.unpinned = outside.map(|(cpu, _)| *cpu).collect();
        self.realtime_refused = self
            .by_cpu
            .values()
            .any(|reader| reader.scheduling.is_pinned() && !reader.scheduling.is_realtime());
    }

    /// Returns a target that has been sampled with a real-time thread.
    pub fn realtime_target(&self) -> Option<Pid> {
        self.progress
            .iter()
            .map(|progress| Pid(progress.realtime_pid.load(Relaxed)))
            .find(|pid| pid.is_real())
    }

    /// Returns a target that has been sampled on a CPU that our cpuset lacks.
    pub fn unreachable_target(&self) -> Option<Pid> {
        let missed = |cpu: &Cpu| Pid(self.progress[cpu.0 as usize].missed_pid.swap(0, Relaxed));
        self.unpinned.iter().map(missed).find(|pid| pid.is_real())
    }

    /// Stops the timers, and waits until the readers have queued all that they got.
    pub fn stop(self) -> Result<ReaderLosses> {
        for cpu_reader in self.by_cpu.values() {
            cpu_reader.timer.disable().context("cannot stop the timer")?;
        }
        let known = self.loss_counters();
        let stuck_readers =
            ReaderThread::stop_all(self.by_cpu.into_values().map(|reader| reader.thread))?;
        ReaderThread::stop_all(self.watchdog)?;
        let mut losses = ReaderLosses { stuck_readers, ring_full: 0, ..known.read() };
        for (cpu, progress) in (0..).map(Cpu).zip(&self.progress) {
            let accepted = self.context.shared.latest_tick(cpu);
            losses.ring_full += accepted.count.saturating_sub(progress.seen.load(Relaxed));
            losses.ticks +=
                accepted.timer_count.saturating_sub(progress.ticks_queued.load(Relaxed));
        }
        Ok(losses)
    }
}
