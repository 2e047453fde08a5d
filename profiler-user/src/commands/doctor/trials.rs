//! Tries what a recording does, with the code that does it. No timer is started.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::eventfd::EventFd;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::Cpu;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::SamplingLimits;
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_live::bpf;
use sgxprof_live::bpf::{EbpfPrograms, EventPrograms, LoadOptions, LoadedPrograms, Refusal};
use sgxprof_live::enclave_memory::read_problem::ReadProblem;
use sgxprof_live::enclave_memory::{ProcessMemory, read_problem};
use sgxprof_live::events::EventProbes;
use sgxprof_live::readers::Readers;
use sgxprof_os::procfs;

use super::child::{Child, Role};
use super::machine::Machine;
use super::self_test::BuiltIn;

/// These are the values of a recording with no options. The interval decides the size of the rings.
const INTERVAL: Duration = Duration::from_millis(2);
const SLOW: Duration = Duration::from_millis(10);

/// An error, with its causes.
pub type ErrorText = String;

#[derive(Clone, Debug)]
pub struct Trials {
    /// The result of loading, entering and reading the built-in enclave, if the device opens.
    pub enclave: Option<Result<(), ErrorText>>,
    /// The result of opening a child's memory.
    pub memory: Result<(), ErrorText>,
    /// Whether `/proc` is that of our PID namespace.
    pub view: Result<(), ErrorText>,
    /// What would keep an enclave that pages from being read.
    pub preemption: Option<ReadProblem>,
    pub mirrors: Option<ReadProblem>,
    pub programs: Result<Programs, ErrorText>,
    /// Why the programs or the timers failed, if that is known.
    pub refusal: Option<Refusal>,
}

/// What could be tried once the eBPF programs had loaded.
#[derive(Clone, Debug)]
pub struct Programs {
    pub may_read_kernel: bool,
    pub timers: Result<Timers, ErrorText>,
    /// What cannot be measured of the events other than `cpu`.
    pub gaps: BTreeMap<Event, Gap>,
}

#[derive(Clone, Debug, Default)]
pub struct Timers {
    pub unpinned: Vec<Cpu>,
    pub realtime_refused: bool,
}

#[derive(Clone, Debug)]
pub enum Gap {
    All(ErrorText),
    /// The part that is missing, and why.
    Part(&'static str, ErrorText),
}

impl Trials {
    pub fn make(machine: &Machine) -> Self {
        let enclave = || BuiltIn::load().and_then(|enclave| enclave.try_out()).map_err(why);
        let mut refusal = None;
        let mut noted = |error: anyhow::Error| {
            refusal = error.downcast_ref().cloned();
            why(error)
        };
        Self {
            enclave: machine.driver.refusal.is_none().then(enclave),
            memory: open_a_child().map_err(why),
            view: procfs::check_proc_mount().map_err(why),
            preemption: read_problem::of_preemption(),
            mirrors: read_problem::of_mirrors(),
            programs: programs(&mut noted).map_err(noted),
            refusal,
        }
    }
}

fn why(error: anyhow::Error) -> ErrorText {
    // The verifier's log follows the first line.
    format!("{error:#}").lines().next().unwrap_or_default().to_owned()
}

fn open_a_child() -> Result<()> {
    let child = Child::start(Role::Idle)?;
    ProcessMemory::open(child.pid()).map(drop).context("cannot open a child's memory")
}

fn programs(noted: impl FnOnce(anyhow::Error) -> ErrorText) -> Result<Programs> {
    let cpus = bpf::online_cpus()?;
    let load = |events| {
        EbpfPrograms::load(&LoadOptions {
            any_enclave: false,
            events,
            slow: SLOW,
            interval: INTERVAL,
            cpus: &cpus,
        })
    };
    // The timers are tried apart from the other events, which ask more of the kernel.
    let timers = timers(load(EventSet::CPU)?, &cpus).map_err(noted);
    let others = Event::ALL.iter().copied().filter(|event| *event != Event::Cpu);
    let traced = load(others.clone().collect())
        .and_then(|loaded| Ok(gaps(loaded.tracers.context("no probes")??)));
    let gaps = traced
        .map_err(why)
        .unwrap_or_else(|why| others.map(|event| (event, Gap::All(why.clone()))).collect());
    Ok(Programs { may_read_kernel: aya::features().bpf_probe_read_kernel(), timers, gaps })
}

fn timers(LoadedPrograms { mut programs, .. }: LoadedPrograms, cpus: &[Cpu]) -> Result<Timers> {
    let sideband = cpus.iter().map(|cpu| bpf::PerfEvent::process_changes(*cpu, false));
    let _sideband: Vec<_> = sideband.collect::<Result<_>>()?;
    let (views, wakeup) = (Arc::default(), Arc::new(EventFd::new()?));
    let stacks = CallGraph::Unwind(UnwindMethod::Auto);
    let limits = Arc::new(SamplingLimits::new(INTERVAL));
    let (readers, _queues) =
        Readers::start(&mut programs, cpus, &limits, EventSet::CPU, stacks, &views, &wakeup)?;
    let timers =
        Timers { unpinned: readers.unpinned.clone(), realtime_refused: readers.realtime_refused };
    readers.stop()?;
    Ok(timers)
}

fn gaps(programs: EventPrograms) -> BTreeMap<Event, Gap> {
    let tracers = &programs.tracers;
    fn refusal<T>(result: &Result<T>) -> Option<ErrorText> {
        result.as_ref().err().map(|error| format!("{error:#}"))
    }
    let part = |name, why: Option<ErrorText>| why.map(|why| Gap::Part(name, why));
    let (causes, polls) = (refusal(&tracers.causes), refusal(&tracers.polls));
    let (paging, waits) = (refusal(&tracers.paging), refusal(&tracers.waits));
    let evictions = tracers.paging.as_ref().ok().and_then(|paging| refusal(&paging.evictions));
    // Making the probes also finds out whether hardware breakpoints fire.
    let transitions =
        EventProbes::new(EventSet::from_iter([Event::Ocall]), programs).refusal(Event::Ocall);
    let calls = transitions.clone().map(Gap::All);
    let in_waits = part("enclave frames", transitions).or(part("the arguments of polls", polls));
    let gaps = [
        (Event::Ocall, calls.clone()),
        (Event::Ecall, calls.clone()),
        (Event::Aex, calls.or(part("causes", causes))),
        (Event::Memory, paging.clone().map(Gap::All)),
        (Event::Epc, paging.map(Gap::All).or(part("evictions", evictions))),
        (Event::OffCpu, waits.map(Gap::All).or(in_waits)),
    ];
    gaps.into_iter().filter_map(|(event, gap)| Some((event, gap?))).collect()
}
