//! The kernel side: our eBPF programs, and the perf events that they filter.

mod btf;
mod change;
mod commands;
mod counters;
mod driver;
mod filter;
mod kernel_memory;
mod offsets;
mod perf_event;
mod privileges;
mod reaped;
mod refusal;
mod ring;
mod switch_time;
mod symbols;
mod tick_arrays;
mod timing;
mod touches;
mod tracers;
mod transitions;
mod uprobes;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{Array, Map, MapData};
use aya::programs::RawTracePoint;
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
pub use change::{Change, parse_change};
pub use counters::{Counters, RowIndex};
pub use driver::{Driver, DriverEnclave};
pub use filter::ProcessFilter;
pub use kernel_memory::KernelMemory;
use offsets::KernelLayout;
pub use perf_event::{PerfEvent, TimerOptions};
pub use privileges::{Capability, Privileges};
pub use reaped::ReapedProcesses;
pub use refusal::{Refusal, SystemCall};
pub use ring::{Ring, RingGauge};
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{Cpu, nanos};
use sgxprof_ebpf::MAX_IGNORED;
use sgxprof_ebpf::events::{MAX_THREADS, Settings};
use sgxprof_ebpf::kernel::{Field, MISSING};
use sgxprof_ebpf::stack_selector::BATCH;
use sgxprof_os::procfs;
use sgxprof_os::procfs::Namespace;
pub use symbols::kernel_addresses;
pub use tick_arrays::TickArrays;
pub use timing::{ProgramTimes, interrupt_time};
pub use touches::{TouchMaps, TouchProbe};
pub use tracers::{EventPrograms, Tracers};
pub use transitions::{Attachment, Breakpoints, Probe, TransitionProbes};
pub use uprobes::Uprobes;

/// `cargo xtask ebpf` builds this from `profiler-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../ebpf/sgxprof.bpf.o");

pub type Logger = EbpfLogger<&'static dyn log::Log>;

/// The loaded programs. Dropping this, or dying, detaches them.
pub struct EbpfPrograms {
    ebpf: Ebpf,
    pub tick_arrays: Arc<TickArrays>,
    /// Where the programs of other events find each CPU's ring, if there are any.
    outputs: Option<(Array<MapData, RawFd>, BTreeMap<Cpu, PerfEvent>)>,
    /// While this is open, the kernel times all eBPF programs.
    timing: Option<OwnedFd>,
    /// It is loaded, and waits here until it is attached.
    touches: Option<Result<TouchProbe>>,
}

pub struct LoadOptions<'a> {
    /// Whether a process that the [`ProcessFilter`] ignores is reported again when it is caught in an enclave.
    pub any_enclave: bool,
    pub events: EventSet,
    pub slow: Duration,
    /// The time between two stacks of one event on one CPU.
    pub interval: Duration,
    pub cpus: &'a [Cpu],
}

pub struct LoadedPrograms {
    pub programs: EbpfPrograms,
    pub filter: ProcessFilter,
    /// This is `None` where the programs cannot read the scheduler's account of CPU time.
    pub reaped: Option<ReapedProcesses>,
    /// It exists only if the log level asks for one.
    pub logger: Option<Logger>,
    /// This is `None` if `cpu` is the only event.
    pub tracers: Option<Result<EventPrograms>>,
}

impl EbpfPrograms {
    pub fn load(options: &LoadOptions) -> Result<LoadedPrograms> {
        procfs::check_proc_mount()?;
        Self::try_load(options).map_err(explain_refusal)
    }

    fn try_load(options: &LoadOptions) -> Result<LoadedPrograms> {
        let cpus = aya::util::nr_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
        let verbose = log::log_enabled!(log::Level::Info);
        let log_level = if verbose { aya_log::Level::Debug as u8 } else { 0 };
        let events = options.events;
        let settings = Settings {
            events: events.bits(),
            own_pid: procfs::own_pid().0,
            slow_nanos: nanos(options.slow),
            window_nanos: nanos(options.interval * BATCH),
            may_read: offsets::check_lockdown().is_ok().into(),
            sgx_device: touches::sgx_device().unwrap_or(0),
        };
        let namespace = Namespace::Pid.inode_unless_initial();
        // In a PID namespace, every event but `cpu` needs the fields that lead to a task's ids there.
        let layout = KernelLayout::read().and_then(|layout| match namespace {
            Some(_) => layout.check(Field::OF_NAMESPACES).map(|()| layout),
            None => Ok(layout),
        });
        let offsets = layout.as_ref().map_or([MISSING; _], |layout| layout.offsets);
        let (any_enclave, inode) = (u8::from(options.any_enclave), namespace.unwrap_or(0));
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .map_max_entries("TICKS", cpus as u32)
            .map_max_entries("THREADS", lru_length(MAX_THREADS, cpus as u32))
            .map_max_entries("IGNORED", lru_length(MAX_IGNORED, cpus as u32))
            .override_global("ANY_ENCLAVE", &any_enclave, true)
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .override_global("OFFSETS", &offsets, true)
            .override_global("PID_NAMESPACE", &inode, true)
            .override_global(aya_log::LEVEL, &log_level, true);
        let is_traced = events != EventSet::CPU;
        if is_traced {
            for (name, length) in tracers::map_lengths(events, cpus as u32) {
                loader.map_max_entries(name, length);
            }
        }
        for (name, length) in touches::MAP_LENGTHS.into_iter().filter(|_| settings.sgx_device != 0)
        {
            loader.map_max_entries(name, length);
        }
        let mut ebpf = loader.load(OBJECT)?;

        let timer: &mut aya::programs::PerfEvent =
            ebpf.program_mut("on_tick").context("on_tick")?.try_into()?;
        timer.load()?;
        let migrate: &mut RawTracePoint =
            ebpf.program_mut("on_migrate").context("on_migrate")?.try_into()?;
        migrate.load()?;
        migrate.attach("sched_migrate_task")?;
        let has_usage = layout.as_ref().is_ok_and(|layout| layout.check(Field::OF_USAGE).is_ok());
        let reaped = has_usage.then(|| ReapedProcesses::attach(&mut ebpf, namespace.is_some()));
        let reaped = reaped.transpose()?;
        let touches = Some(touches::load_programs(&mut ebpf, &layout));
        let tracers = is_traced.then(|| {
            if let (Some(_), Err(why)) = (namespace, &layout) {
                bail!("{why:#}, so sgxprof must run in the host's PID namespace (--pid=host)");
            }
            EventPrograms::attach(&mut ebpf, events, layout, (cpus, options.cpus))
        });

        let logger = verbose.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;
        let mut map = |name| ebpf.take_map(name).context(name);
        let tick_arrays = Arc::new(TickArrays::map(map("TICKS")?, cpus, map("MIGRATIONS")?)?);
        let filter = ProcessFilter::new(map("IGNORED")?.try_into()?);
        // aya would open these events itself, with another sample type.
        let outputs = match map("OUTPUT")? {
            Map::PerfEventArray(array) if is_traced => {
                Some((Map::Array(array).try_into()?, BTreeMap::new()))
            }
            _ => None,
        };
        let timing = aya::sys::enable_stats(aya::sys::Stats::RunTime).ok();
        let programs = Self { ebpf, tick_arrays, outputs, timing, touches };
        Ok(LoadedPrograms { programs, filter, reaped, logger, tracers })
    }

    /// Opens a CPU's timer, not yet running, with our program as its filter.
    pub fn open_timer(&mut self, cpu: Cpu, options: TimerOptions) -> Result<(PerfEvent, Ring)> {
        let program = self.ebpf.program("on_tick").context("on_tick")?.fd()?;
        let opened = PerfEvent::timer(cpu, options, program.as_fd());
        let (timer, ring) =
            opened.with_context(|| format!("cannot open the timer of CPU {cpu}"))?;
        if let Some((array, events)) = &mut self.outputs {
            let output = timer.output(cpu, options).context(
                "cannot open the perf event that carries the stacks of calls, faults and waits",
            )?;
            array.set(cpu.0, output.as_fd().as_raw_fd(), 0)?;
            events.insert(cpu, output);
        }
        Ok((timer, ring))
    }
}

pub fn online_cpus() -> Result<Vec<Cpu>> {
    let cpus = aya::util::online_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
    Ok(cpus.into_iter().map(Cpu).collect())
}

/// The length that an LRU map needs in order to keep `entries`. Each CPU sets a batch of free entries
/// aside for itself, and when no whole batch is left, the kernel evicts entries that are in use.
fn lru_length(entries: u32, possible_cpus: u32) -> u32 {
    /// Linux's LOCAL_FREE_TARGET.
    const BATCH: u32 = 128;
    entries + BATCH * (possible_cpus + 1)
}

fn explain_refusal(error: anyhow::Error) -> anyhow::Error {
    let Some(refusal) = Refusal::of_programs(&error) else {
        return error.context("cannot load the eBPF programs, which need Linux 5.10 or later");
    };
    log::info!("{error:#}");
    refusal.into()
}
