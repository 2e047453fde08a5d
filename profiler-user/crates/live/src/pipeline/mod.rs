//! Sets up, starts and stops the stages that every live command shares: probes, readers, collector.

pub mod chain;
pub mod collector;
pub mod haste;
pub mod interpreter;
pub mod labels;
pub mod notices;
pub mod overhead;
pub mod probe_time;
mod signals;
pub mod supervisor;

use std::collections::BTreeMap;
use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use chain::{Chain, MachineCode};
pub use collector::Sink;
pub use interpreter::{Interpreter, image_at};
pub use labels::Labelling;
use nix::sys::eventfd::{EfdFlags, EventFd};
pub use notices::Notices;
pub use overhead::RateNotice;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Cpu, Time};
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::{Generation, SamplingLimits};
use sgxprof_os::clock;
pub use signals::{Signals, watch};
use tokio::io::unix::AsyncFd;

use self::collector::{Collecting, Collector, Sideband};
use self::overhead::{Instruments, Overhead, SharedUsage};
use self::supervisor::Supervisor;
use crate::bpf;
use crate::bpf::{Counters, LoadedPrograms, Logger, Probes, ReapedProcesses};
use crate::events::Watcher;
use crate::images::Discovery;
use crate::processes::{Process, Selection, Table};
use crate::readers::{CaptureQueue, Hotplug, Losses, Publisher, Readers};

/// The timer's interval without `cpu`, when it only finds processes and their images.
const LOOKOUT: Duration = Duration::from_millis(53);

/// How long images are loaded before the first sample. The others load when a sample meets them.
const PRELOAD_TIME: Duration = Duration::from_millis(300);

const WAKEUP_FLAGS: EfdFlags = EfdFlags::EFD_CLOEXEC.union(EfdFlags::EFD_NONBLOCK);

/// What is to be measured.
pub struct Settings {
    pub selection: Selection,
    pub events: EventSet,
    pub call_graph: CallGraph,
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
pub struct Pipeline {
    pub cpus: Vec<Cpu>,
    /// Why no event but `cpu` is measured, although others are wanted.
    pub refusal: Option<String>,
    pub rate_notice: RateNotice,
    pub all_notices: Notices,
    probes: Probes,
    logger: Option<Logger>,
    instruments: Instruments,
    stack_interval: Duration,
    max_overhead: Option<f64>,
    supervisor: Supervisor,
    sideband: BTreeMap<Cpu, Sideband>,
    reaped: Option<ReapedProcesses>,
    queues: Vec<CaptureQueue>,
    table: Table,
    publisher: Publisher,
    wakeup: Arc<EventFd>,
}

pub struct Running<S> {
    probes: Probes,
    logger: Option<(Logger, AsyncFd<OwnedFd>)>,
    counters: Option<Arc<Counters>>,
    overhead: Overhead,
    supervisor: Supervisor,
    collector: Collecting<S>,
}

/// A pipeline that measures no more, but may still have captures in its queues.
pub struct Stopped<S> {
    pub at: Time,
    pub probes: Probes,
    pub overhead: Overhead,
    pub losses: Result<Losses>,
    pub collector: Collecting<S>,
}

impl Pipeline {
    /// `prepare` sees each process that is a target already, before the readers do. The interpreter
    /// is for the sink.
    pub fn new(
        settings: Settings,
        mut discovery: Discovery,
        prepare: impl FnMut(&mut Process, &mut Generation),
    ) -> Result<(Self, Interpreter)> {
        let Settings {
            selection,
            events,
            call_graph,
            tick_interval,
            stack_interval,
            slow,
            max_overhead,
        } = settings;
        let hotplug = Hotplug::watch()?;
        let cpus = hotplug.online();
        let LoadedPrograms { mut probes, filter, reaped, logger, tracers } =
            Probes::load(&bpf::Request {
                any_enclave: selection == Selection::AnyEnclave,
                events,
                slow,
                interval: stack_interval,
                cpus: &cpus,
            })?;
        let refusal =
            tracers.as_ref().and_then(|it| it.as_ref().err()).map(|error| format!("{error:#}"));
        let watcher = tracers.and_then(Result::ok).map(|tracers| Watcher::new(events, tracers));
        let counters = watcher.as_ref().map(Watcher::counters);
        // Calls count only once a new enclave has its probes.
        let is_prompt = watcher.is_some();
        let sideband = cpus.iter().map(|cpu| Ok((*cpu, Sideband::open(*cpu, is_prompt)?)));
        let sideband = sideband.collect::<Result<_>>()?;
        let mut table = Table::new(selection, filter);
        table.await_mirrors();
        let deadline = Instant::now() + PRELOAD_TIME;
        table.for_each(|process, generation| discovery.preload(process, deadline, generation));
        table.for_each(prepare);
        let (publisher, wakeup) =
            (Publisher::default(), Arc::new(EventFd::from_flags(WAKEUP_FLAGS)?));
        let limits = Arc::new(SamplingLimits::new(if events.has(Event::Cpu) {
            tick_interval
        } else {
            LOOKOUT
        }));
        let (readers, queues) =
            Readers::start(&mut probes, &cpus, &limits, events, call_graph, &publisher, &wakeup)?;
        let [trap, switch] = watcher.as_ref().map(Watcher::breakpoint_times).unwrap_or_default();
        let (meters, interrupt) = (readers.meters.clone(), bpf::interrupt_time()?);
        let mut targets = Vec::new();
        table.for_each(|process, _| targets.push(process.pid));
        table.tend_memory();
        let supervisor = Supervisor::new(readers, hotplug, is_prompt, &targets);
        let pipeline = Self {
            all_notices: supervisor.notices.clone(),
            cpus,
            refusal,
            rate_notice: RateNotice::default(),
            probes,
            logger,
            instruments: Instruments {
                meters,
                limits,
                counters,
                interrupt,
                trap,
                switch,
                usage: SharedUsage::default(),
            },
            stack_interval,
            max_overhead,
            supervisor,
            sideband,
            reaped,
            queues,
            table,
            publisher,
            wakeup,
        };
        Ok((pipeline, Interpreter::new(call_graph, discovery, watcher)))
    }

    /// The number of targets that have been found so far.
    pub fn processes(&self) -> usize {
        self.table.len()
    }

    pub fn start<S: Sink>(self, sink: S) -> Result<Running<S>> {
        let Self {
            probes,
            logger,
            instruments,
            supervisor,
            sideband,
            reaped,
            queues,
            table,
            publisher,
            ..
        } = self;
        let with_watch =
            |it: Logger| it.as_fd().try_clone_to_owned().and_then(watch).map(|fd| (it, fd));
        let logger = logger.map(with_watch).transpose()?;
        let usage = instruments.usage.clone();
        let collector = Collector { sideband, reaped, queues, table, publisher, usage, sink }
            .start(self.wakeup)?;
        let counters = instruments.counters.clone();
        let overhead = Overhead::begin(
            instruments,
            &probes,
            self.stack_interval,
            self.max_overhead,
            self.rate_notice,
        );
        supervisor.enable()?;
        counters.iter().for_each(|it| it.set_counting(true));
        Ok(Running { probes, logger, counters, overhead, supervisor, collector })
    }
}

impl<S> Running<S> {
    /// Shows the eBPF log, and keeps the cost and the readers in check. It returns only if the collector has ended, which then says why.
    pub async fn attend(&mut self) -> Result<()> {
        loop {
            tokio::select! {
                biased;
                () = self.collector.failed() => return Ok(()),
                () = tokio::time::sleep_until(self.overhead.next_review.into()) => self.overhead.review(&self.probes),
                () = self.supervisor.due() => self.supervisor.review(&mut self.probes, &self.collector),
                result = show_log(&mut self.logger) => result?,
            }
        }
    }

    pub fn stop(mut self) -> Stopped<S> {
        self.counters.iter().for_each(|it| it.set_counting(false));
        let at = clock::now();
        self.logger.iter_mut().for_each(|(logger, _)| logger.flush());
        let Self { supervisor, probes, overhead, collector, .. } = self;
        Stopped { at, losses: supervisor.stop(), probes, overhead, collector }
    }
}

async fn show_log(logger: &mut Option<(Logger, AsyncFd<OwnedFd>)>) -> Result<()> {
    let Some((logger, fd)) = logger else { return pending().await };
    fd.readable().await?.clear_ready();
    logger.flush();
    Ok(())
}
