//! The stages that every live command shares, from the kernel's rings to a [`Sink`].
//!
//! ```text
//! readers, one for each CPU -> collector and merger -> a backlog for each process -> workers -> sink
//!    ^------------------------------- views of the processes ---------------------------'
//! ```
//!
//! This file sets them up, starts them and stops them.

mod backlog;
mod backlog_boost;
mod collector;
mod context;
mod histories;
mod merger;
mod notices;
mod overhead;
mod perf_maps;
mod program;
mod rounds;
mod signals;
mod sink;
mod spare_captures;
mod supervisor;
#[cfg(test)]
mod tests;
mod unsampled;
mod workers;

use std::collections::BTreeMap;
use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};
use sgxprof_core::cost::Cost;
use sgxprof_core::event::Event;
use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::ids::Time;
use sgxprof_core::sampler::SamplingLimits;
use sgxprof_os::clock;
use sgxprof_os::stuck::{self, Progress};
use tokio::io::unix::AsyncFd;

use self::collector::{ChangeRing, Collector, CollectorThread, Wait};
use self::context::MemoryMeasuring;
pub use self::context::SampleSettings;
pub use self::merger::{CaptureSource, Merger, MergerParts, Stuck};
pub use self::notices::Notices;
pub use self::overhead::RateNotice;
use self::overhead::{Instruments, Overhead, SharedUsage};
pub use self::signals::{Signals, watch};
pub use self::sink::{Interval, Losses, Round, Sink};
use self::supervisor::Supervisor;
use crate::bpf::{self, Counters, EbpfPrograms, LoadedPrograms, Logger};
use crate::events::{EventProbes, ProbeCode};
use crate::footprint::Footprints;
use crate::images::ImageFinder;
use crate::inventory::Inventory;
use crate::processes::Selection;
use crate::readers::{Hotplug, ReaderLosses, Readers};
use crate::tuning::{IDLE_TICK_INTERVAL, STUCK_PATIENCE};

/// What a pipeline is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Samples, counts, and the figures of each enclave's memory.
    Record,
    /// The same without any sample from within an enclave. Nothing is paged in.
    Count,
    /// Samples and counts.
    Watch,
}

/// What is to be measured.
pub struct Settings {
    pub selection: Selection,
    pub purpose: Purpose,
    pub samples: SampleSettings,
    /// The time between two ticks on one CPU.
    pub tick_interval: Duration,
    /// The same for the stacks of each other event.
    pub stack_interval: Duration,
    /// An event that lasts this long gets a stack in any case.
    pub slow: Duration,
    /// A percentage of the targets' CPU time.
    pub max_overhead: Option<f64>,
}

/// All stages, with nothing sampled or counted yet.
pub struct Pipeline<S> {
    pub cpus_online: usize,
    /// Why no event but `cpu` is measured, although others are wanted.
    pub refusal: Option<String>,
    /// What the other events are known to leave out.
    pub gaps: Vec<(Event, String)>,
    /// Why touched and resident pages are not measured, although they are wanted.
    pub no_footprints: Option<String>,
    pub rate_notice: RateNotice,
    pub notices: Notices,
    finder: Arc<ImageFinder>,
    programs: EbpfPrograms,
    logger: Option<Logger>,
    instruments: Instruments,
    stack_interval: Duration,
    max_overhead: Option<f64>,
    supervisor: Supervisor,
    collector: Collector<S>,
}

pub struct Running<S> {
    programs: EbpfPrograms,
    logger: Option<(Logger, AsyncFd<OwnedFd>)>,
    counters: Option<Arc<Counters>>,
    overhead: Overhead,
    supervisor: Supervisor,
    collector: CollectorThread<S>,
}

/// A pipeline that measures no more, but may still have captures in its queues.
pub struct Stopped<S> {
    pub at: Time,
    programs: EbpfPrograms,
    overhead: Overhead,
    losses: Result<ReaderLosses>,
    collector: CollectorThread<S>,
}

/// A pipeline whose sink has had all.
pub struct Finished<S> {
    pub sink: S,
    pub cost: Cost,
    /// How long our programs run within one event, for those of which that is known.
    pub program_times: BTreeMap<Event, Duration>,
}

impl<S: Sink> Pipeline<S> {
    pub fn new(settings: Settings, finder: ImageFinder) -> Result<Self> {
        let Settings {
            selection,
            purpose,
            samples,
            tick_interval,
            stack_interval,
            slow,
            max_overhead,
        } = settings;
        let (events, call_graph, finder) = (samples.events, samples.call_graph, Arc::new(finder));
        let hotplug = Hotplug::watch()?;
        let cpus = hotplug.online();
        let LoadedPrograms { mut programs, filter, reaped, logger, tracers } =
            EbpfPrograms::load(&bpf::LoadOptions {
                any_enclave: selection == Selection::AnyEnclave,
                events,
                slow,
                interval: stack_interval,
                cpus: &cpus,
            })?;
        let (event_probes, refusal) = match tracers.transpose() {
            Ok(tracers) => {
                (tracers.map(|tracers| Arc::new(EventProbes::new(events, tracers))), None)
            }
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        // Calls count only once a new enclave has its probes.
        let is_prompt = event_probes.is_some();
        let change_rings = cpus.iter().map(|cpu| Ok((*cpu, ChangeRing::open(*cpu, is_prompt)?)));
        let change_rings = change_rings.collect::<Result<_>>()?;

        let tick_interval = if events.has(Event::Cpu) { tick_interval } else { IDLE_TICK_INTERVAL };
        let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let footprints =
            (purpose != Purpose::Watch).then(|| Footprints::new(&mut programs).map(Arc::new));
        let no_footprints =
            footprints.as_ref().and_then(|all| Some(format!("{:#}", all.as_ref().err()?)));
        let probe_code = match (&event_probes, &footprints) {
            _ if !events.has(Event::Cpu) => ProbeCode::default(),
            (Some(_), _) => ProbeCode::of_events(),
            (None, Some(Ok(_))) => ProbeCode::of_touches(),
            (None, _) => ProbeCode::default(),
        };
        let has_all_targets = matches!(selection, Selection::Trees(_) | Selection::OwnChildren);
        let mut merger = Merger::new(MergerParts {
            selection,
            settings: samples,
            tick_interval,
            finder: Arc::clone(&finder),
            filter: Box::new(filter),
            probes: event_probes.clone(),
            probe_code,
            wake: Box::new({
                let wakeup = Arc::clone(&wakeup);
                move || _ = wakeup.write(1)
            }),
        });
        if let Some(Ok(footprints)) = &footprints {
            let (machine, targets) = (&*finder.machine, merger.targets());
            targets.iter().for_each(|pid| footprints.note_process(*pid, None));
            let candidates = if has_all_targets { targets } else { machine.processes() };
            footprints.add_earlier(&mut programs, machine, candidates);
        }
        let tracked = footprints.as_ref().and_then(|all| all.as_ref().ok().cloned());
        if let Some(footprints) = footprints {
            let spares_enclaves = purpose == Purpose::Count;
            merger.measure_memory(MemoryMeasuring { footprints, spares_enclaves });
        }
        merger.prepare();
        // The kernel's BTF has taken more than the rest of a small recording will.
        sgxprof_os::heap::release_free_pages();
        if let Some((probes, why)) =
            event_probes.as_ref().zip(tracked.and_then(|all| all.any_doubt()))
        {
            let gap = format!("earlier touches, so a page may count as new that is not: {why}");
            probes.note_gap(Event::Memory, gap);
        }

        let mut limits = SamplingLimits::new(tick_interval);
        limits.reads_enclaves = purpose != Purpose::Count;
        let limits = Arc::new(limits);
        let (readers, queues) = Readers::start(
            &mut programs,
            &cpus,
            &limits,
            events,
            call_graph,
            merger.views(),
            &wakeup,
        )?;
        let [trap, switch] =
            event_probes.as_ref().map(|all| all.breakpoint_times).unwrap_or_default();
        let instruments = Instruments {
            meters: readers.meters.clone(),
            limits,
            counters: event_probes.as_ref().map(|all| Arc::clone(&all.counters)),
            interrupt: bpf::interrupt_time()?,
            trap,
            switch,
            usage: SharedUsage::default(),
        };
        let (losses, usage) = (readers.loss_counters(), instruments.usage.clone());
        let notices = merger.notices().clone();
        let supervisor =
            Supervisor::new(readers, hotplug, is_prompt, &merger.targets(), notices.clone());
        Ok(Self {
            cpus_online: cpus.len(),
            refusal,
            gaps: event_probes.map(|all| all.gaps()).unwrap_or_default(),
            no_footprints,
            rate_notice: RateNotice::default(),
            notices,
            finder,
            programs,
            logger,
            instruments,
            stack_interval,
            max_overhead,
            supervisor,
            collector: Collector { merger, change_rings, reaped, queues, losses, usage, wakeup },
        })
    }

    /// Adds the files of `--perf-map` to those that are looked for.
    pub fn use_perf_maps(&self, given: &[GivenMap]) {
        self.collector.merger.use_perf_maps(given);
    }

    /// The number of targets that have been found so far.
    pub fn processes(&self) -> usize {
        self.collector.merger.targets().len()
    }

    /// Lists the enclaves of whichever processes are targets at the time.
    pub fn inventory(&self) -> Inventory {
        Inventory::new(Arc::clone(&self.finder), Arc::clone(self.collector.merger.views()))
    }

    pub fn start(self, sink: S) -> Result<Running<S>> {
        let Self { programs, logger, instruments, supervisor, mut collector, .. } = self;
        let with_watch = |logger: Logger| {
            logger.as_fd().try_clone_to_owned().and_then(watch).map(|fd| (logger, fd))
        };
        let logger = logger.map(with_watch).transpose()?;
        collector.merger.start(sink);
        let (collector, counters) = (collector.start()?, instruments.counters.clone());
        let overhead = Overhead::begin(
            instruments,
            &programs,
            self.stack_interval,
            self.max_overhead,
            self.rate_notice,
        );
        supervisor.enable()?;
        if let Some(counters) = &counters {
            counters.set_counting(true);
        }
        Ok(Running { programs, logger, counters, overhead, supervisor, collector })
    }
}

impl<S: Sink> Running<S> {
    /// Shows the eBPF log, and keeps the cost and the readers in check. It returns only if the
    /// pipeline has failed, and [`Stopped::finish`] then says why.
    pub async fn attend(&mut self) -> Result<()> {
        loop {
            let next_review = tokio::time::sleep_until(self.overhead.next_review.into());
            tokio::select! {
                biased;
                () = self.collector.failed() => return Ok(()),
                () = next_review => self.overhead.review(&self.programs),
                () = self.supervisor.due() => self.supervisor.review(&mut self.programs, &self.collector),
                result = show_log(&mut self.logger) => result?,
            }
        }
    }

    pub fn stop(self) -> Stopped<S> {
        let Self { programs, logger, counters, overhead, supervisor, collector } = self;
        if let Some(counters) = counters {
            counters.set_counting(false);
        }
        let at = clock::now();
        if let Some((mut logger, _)) = logger {
            logger.flush();
        }
        Stopped { at, losses: supervisor.stop(), programs, overhead, collector }
    }
}

impl<S: Sink> Stopped<S> {
    /// Gives the sink all that is queued, and its last interval. A thread that is stuck gets little
    /// time once the user is waiting, or sends a signal.
    pub async fn finish(self, is_user_waiting: bool, signals: &mut Signals) -> Result<Finished<S>> {
        let Self { at, programs, overhead, losses, collector } = self;
        let mut merger = collector.drain(Wait { signals, is_user_waiting }).await?;
        let sink = merger.finish(at, losses?)?;
        let program_time = |event| Some((event, programs.program_time(event)?));
        let program_times =
            [Event::Epc, Event::OffCpu].into_iter().filter_map(program_time).collect();
        let cost = overhead.cost(&programs);
        // This takes the probes off and closes the targets' files, which can wait for their server.
        stuck::join(
            thread::Builder::new().spawn(|| drop(merger))?,
            Progress::CpuTime,
            STUCK_PATIENCE,
        );
        Ok(Finished { sink, cost, program_times })
    }
}

async fn show_log(logger: &mut Option<(Logger, AsyncFd<OwnedFd>)>) -> Result<()> {
    let Some((logger, fd)) = logger else { return pending().await };
    fd.readable().await?.clear_ready();
    logger.flush();
    Ok(())
}
