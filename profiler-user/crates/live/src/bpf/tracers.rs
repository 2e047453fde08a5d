//! Loads and attaches the programs of every event but `cpu`. Each that this kernel refuses costs
//! only its own event, or a part of it.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use aya::programs::{KProbe, ProgramFd, RawTracePoint, UProbe};
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{Cpu, Pid, Task, Tid, Time};
use sgxprof_ebpf::counters::{Event, ROWS};
use sgxprof_ebpf::events::{self as limits, Wait};
use sgxprof_ebpf::kernel::Field;
use sgxprof_os::procfs;

use super::counters::Counters;
use super::offsets::{KernelLayout, check_lockdown};
use super::transitions::TransitionProbes;
use super::{EbpfPrograms, PerfEvent, driver, lru_length, touches};

const TOO_OLD: &str =
    "the kernel refuses the eBPF program, which needs Linux 5.15 or later with BTF";

/// These tracepoints show an interrupt. Every kernel that has any of them has the first.
const INTERRUPTS: [&str; 8] = [
    "irq_handler_entry",
    "reschedule_entry",
    "call_function_entry",
    "call_function_single_entry",
    "irq_work_entry",
    "x86_platform_ipi_entry",
    "thermal_apic_entry",
    "nmi_handler",
];

/// Each pair is a program, and the kernel function that it is attached to.
const DRIVER_PROBES: [(&str, &str); 5] = [
    ("on_fault", "sgx_vma_fault"),
    ("on_load", "sgx_encl_eldu"),
    ("on_resident", "sgx_mark_page_reclaimable"),
    ("on_mapped", "vmf_insert_pfn"),
    ("on_request", "sgx_ioctl"),
];

/// These programs run within one fault, and the next ones within one wait.
const IN_A_FAULT: [&str; 5] = ["on_fault", "on_load", "on_resident", "on_mapped", "on_fault_end"];
const IN_A_WAIT: [&str; 3] = ["on_switch", "on_wakeup", "on_switch"];

/// What the programs other than `on_tick` can do on this kernel.
pub struct EventPrograms {
    pub transitions: Result<TransitionProbes>,
    pub tracers: Tracers,
}

/// The programs that are attached to the kernel itself, and the counters of all programs.
pub struct Tracers {
    pub counters: Arc<Counters>,
    /// Whether AEXs get their causes.
    pub causes: Result<()>,
    /// Whether a poll's arguments can be read.
    pub polls: Result<()>,
    pub paging: Result<PagingProbes>,
    pub waits: Result<WaitProbes>,
}

pub struct PagingProbes {
    on_fault_end: ProgramFd,
    fault_ends: BTreeMap<Cpu, PerfEvent>,
    pub evictions: Result<()>,
    reclaimer: Option<(Pid, Duration)>,
}

pub struct WaitProbes {
    pub targets: HashMap<MapData, u32, u8>,
    open: HashMap<MapData, u64, [u8; size_of::<Wait>()]>,
}

/// The maps that `events` need, and their lengths.
pub(super) fn map_lengths(events: EventSet, cpus: u32) -> Vec<(&'static str, u32)> {
    let lru = |entries| lru_length(entries, cpus);
    let mut lengths = vec![("ROWS", ROWS), ("CPUS", cpus)];
    if events.needs_transitions() {
        lengths.extend([("SITES", limits::MAX_SITES), ("CALLS", lru(limits::MAX_THREADS))]);
    }
    if events.needs_faults() {
        lengths.extend([
            ("OWNERS", lru(limits::MAX_ENCLAVES)),
            ("PAGES", lru(limits::MAX_PAGE_GROUPS)),
        ]);
    }
    if events.has(Event::OffCpu) {
        lengths.extend([("TARGETS", limits::MAX_PROCESSES), ("WAITS", lru(limits::MAX_THREADS))]);
    }
    lengths
}

impl EventPrograms {
    pub(super) fn attach(
        ebpf: &mut Ebpf,
        events: EventSet,
        layout: Result<KernelLayout>,
        (possible_cpus, online): (usize, &[Cpu]),
    ) -> Result<Self> {
        let wanted = |is: bool| is.then_some(()).context("it is not recorded");
        let transitions = wanted(events.needs_transitions()).and_then(|()| transitions(ebpf));
        let causes = wanted(events.has(Event::Aex)).and_then(|()| causes(ebpf));
        let paging = wanted(events.needs_faults()).and_then(|()| paging(ebpf, layout, online));
        let waits = wanted(events.has(Event::OffCpu)).and_then(|()| waits(ebpf));
        // A program that is loaded later than this would not find them.
        let mut map = |name| ebpf.take_map(name).context(name);
        let counters = Arc::new(Counters::map(map("ROWS")?, map("CPUS")?, possible_cpus)?);
        let tracers = Tracers { counters, causes, polls: check_lockdown(), paging, waits };
        Ok(Self { transitions, tracers })
    }
}

impl EbpfPrograms {
    /// How long our programs have run in one fault or one wait, on average.
    pub fn program_time(&self, event: Event) -> Option<Duration> {
        let mean = |name: &&str| {
            let info = self.ebpf.program(name)?.info().ok()?;
            Some(info.run_time().div_f64(info.run_count().max(1) as f64))
        };
        let programs = if event == Event::Epc { &IN_A_FAULT[..] } else { &IN_A_WAIT };
        programs.iter().map(mean).sum::<Option<Duration>>().filter(|time| !time.is_zero())
    }
}

impl PagingProbes {
    /// Sets the probe on a CPU that has come online. An earlier one is removed first, since two
    /// would count each fault twice.
    pub fn follow(&mut self, cpu: Cpu) -> Result<()> {
        self.fault_ends.remove(&cpu);
        self.fault_ends.insert(cpu, PerfEvent::minor_faults(cpu, self.on_fault_end.as_fd())?);
        Ok(())
    }

    /// The CPU time that ksgxd has used since the probes were set.
    pub fn reclaimer_time(&self) -> Option<Duration> {
        let (pid, before) = self.reclaimer?;
        Some(procfs::cpu_time(pid)?.saturating_sub(before))
    }
}

impl WaitProbes {
    /// The threads that have no CPU now, and since when.
    pub fn unfinished(&self) -> impl Iterator<Item = (Task, Time)> {
        let waits =
            self.open.iter().flatten().map(|(_, bytes)| bytemuck::must_cast::<_, Wait>(bytes));
        waits.filter(|wait| wait.off_since != 0).map(|Wait { record, off_since, .. }| {
            let (pid, tid) = (Pid(record.event.key.pid), Tid(record.event.tid));
            (Task { pid, tid }, Time(off_since))
        })
    }
}

/// Logs the verifier's long answer, and returns a short one.
pub(super) fn refused(name: &str, error: impl std::fmt::Display) -> anyhow::Error {
    log::info!("{name}: {error}");
    anyhow!(TOO_OLD)
}

macro_rules! load {
    ($ebpf:expr, $kind:ty, $name:expr) => {{
        let program: &mut $kind = $ebpf.program_mut($name).context($name)?.try_into()?;
        program.load().map_err(|error| $crate::bpf::tracers::refused($name, error))?;
        program
    }};
}
pub(super) use load;

/// Attaches a program to tracepoints, of which only the first has to exist.
pub(super) fn trace(ebpf: &mut Ebpf, program: &'static str, tracepoints: &[&str]) -> Result<()> {
    let program = load!(ebpf, RawTracePoint, program);
    for (index, name) in tracepoints.iter().enumerate() {
        let attached = program.attach(name);
        ensure!(attached.is_ok() || index > 0, "the kernel has no tracepoint {name}");
    }
    Ok(())
}

fn attach_kprobe(ebpf: &mut Ebpf, program: &'static str, function: &str) -> Result<()> {
    load!(ebpf, KProbe, program);
    attach_loaded_kprobe(ebpf, program, function)
}

pub(super) fn attach_loaded_kprobe(
    ebpf: &mut Ebpf,
    program: &'static str,
    function: &str,
) -> Result<()> {
    let program: &mut KProbe = ebpf.program_mut(program).context(program)?.try_into()?;
    let attached =
        program.attach(function, 0).inspect_err(|error| log::info!("{function}: {error:?}"));
    ensure!(attached.is_ok(), "the kernel allows no kprobe on {function}");
    Ok(())
}

fn transitions(ebpf: &mut Ebpf) -> Result<TransitionProbes> {
    Ok(TransitionProbes {
        on_breakpoint: load!(ebpf, aya::programs::PerfEvent, "on_breakpoint").fd()?.try_clone()?,
        on_switchless: load!(ebpf, UProbe, "on_switchless").fd()?.try_clone()?.into(),
        sites: ebpf.take_map("SITES").context("SITES")?.try_into()?,
        calls: ebpf.take_map("CALLS").context("CALLS")?.try_into()?,
        attachments: 0,
    })
}

fn causes(ebpf: &mut Ebpf) -> Result<()> {
    trace(ebpf, "on_page_fault", &["page_fault_user"])?;
    trace(ebpf, "on_timer", &["local_timer_entry"])?;
    trace(ebpf, "on_interrupt", &INTERRUPTS)
}

fn paging(ebpf: &mut Ebpf, layout: Result<KernelLayout>, cpus: &[Cpu]) -> Result<PagingProbes> {
    touches::sgx_device().context(touches::NO_DRIVER)?;
    let layout = layout?;
    layout.check(Field::OF_DRIVER)?;
    trace(ebpf, "on_request_end", &["sys_exit"])?;
    for (program, function) in DRIVER_PROBES {
        attach_kprobe(ebpf, program, function)?;
    }
    let on_fault_end = load!(ebpf, aya::programs::PerfEvent, "on_fault_end").fd()?.try_clone()?;
    let evictions = attach_kprobe(ebpf, "on_evict", "sgx_encl_alloc_backing");
    driver::register_owners(ebpf, layout.btf)?;
    let reclaimer =
        procfs::kernel_thread("ksgxd").and_then(|pid| Some((pid, procfs::cpu_time(pid)?)));
    let mut paging =
        PagingProbes { on_fault_end, fault_ends: BTreeMap::new(), evictions, reclaimer };
    for cpu in cpus {
        paging.follow(*cpu)?;
    }
    Ok(paging)
}

/// `on_switch` is attached last, since only it adds entries to a map, which the others must clear.
fn waits(ebpf: &mut Ebpf) -> Result<WaitProbes> {
    trace(ebpf, "on_poll_end", &["sys_exit"])?;
    trace(ebpf, "on_new_task", &["task_newtask"])?;
    trace(ebpf, "on_wakeup", &["sched_wakeup"])?;
    trace(ebpf, "on_switch", &["sched_switch"])?;
    Ok(WaitProbes {
        targets: ebpf.take_map("TARGETS").context("TARGETS")?.try_into()?,
        open: ebpf.take_map("WAITS").context("WAITS")?.try_into()?,
    })
}
