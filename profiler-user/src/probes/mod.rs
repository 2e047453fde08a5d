//! The kernel side: our eBPF programs, and the perf events that they filter.

mod driver;
mod event;
mod filter;
pub mod record;
mod ring;
mod shared;

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use aya::programs::{PerfEvent, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
pub use driver::{DriverEnclave, for_each_mapped_enclave};
pub use event::{Event, TimerOptions};
pub use filter::Filter;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use ring::{Ring, RingGauge};
pub use shared::Shared;

use crate::ids::Cpu;

/// Built from `profiler-ebpf` by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../ebpf/sgxprof.bpf.o");

pub type Logger = EbpfLogger<&'static dyn log::Log>;

/// The loaded programs. Dropping this, or dying, detaches them.
pub struct Probes {
    ebpf: Ebpf,
    pub shared: Arc<Shared>,
}

impl Probes {
    /// With `any_enclave`, a process that the [`Filter`] ignores is reported again when it is
    /// caught in an enclave. The logger exists only if the log level asks for one.
    pub fn load(any_enclave: bool) -> Result<(Self, Filter, Option<Logger>)> {
        Self::try_load(any_enclave).map_err(explain_refusal)
    }

    fn try_load(any_enclave: bool) -> Result<(Self, Filter, Option<Logger>)> {
        let cpus = aya::util::nr_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
        let verbose = log::log_enabled!(log::Level::Info);
        let log_level = if verbose { aya_log::Level::Debug as u8 } else { 0 };
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .map_max_entries("TICKS", cpus as u32)
            .override_global("ANY_ENCLAVE", &u8::from(any_enclave), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .load(OBJECT)?;

        let timer: &mut PerfEvent = ebpf.program_mut("on_tick").context("on_tick")?.try_into()?;
        timer.load()?;
        let migrate: &mut RawTracePoint =
            ebpf.program_mut("on_migrate").context("on_migrate")?.try_into()?;
        migrate.load()?;
        migrate.attach("sched_migrate_task")?;

        let logger = verbose.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;
        let mut map = |name| ebpf.take_map(name).context(name);
        let shared = Arc::new(Shared::map(map("TICKS")?, cpus, map("MIGRATIONS")?)?);
        let filter = Filter::new(map("IGNORED")?.try_into()?);
        Ok((Self { ebpf, shared }, filter, logger))
    }

    /// Opens a CPU's timer, not yet running, with our program as its filter.
    pub fn open_timer(&self, cpu: Cpu, options: TimerOptions) -> Result<(Event, Ring)> {
        let program = self.ebpf.program("on_tick").context("on_tick")?.fd()?;
        let opened = Event::timer(cpu, options, program.as_fd());
        opened.with_context(|| format!("cannot open the timer of CPU {cpu}"))
    }
}

pub fn online_cpus() -> Result<Vec<Cpu>> {
    let cpus = aya::util::online_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
    Ok(cpus.into_iter().map(Cpu).collect())
}

/// Our resource limits as we got them, which a command that we start must get too.
#[derive(Clone, Copy)]
pub struct Limits([(Resource, Option<(u64, u64)>); 2]);

impl Limits {
    /// Raises the limits as far as we may. Before Linux 5.11, eBPF maps count as locked memory;
    /// and we hold descriptors for each CPU, process and image.
    pub fn raise() -> Self {
        Self([Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE].map(|resource| {
            let before = getrlimit(resource).ok();
            if let Some((_, hard)) = before
                && setrlimit(resource, libc::RLIM_INFINITY, libc::RLIM_INFINITY).is_err()
            {
                // If the limit stays too low, the call that meets it says so.
                let _ = setrlimit(resource, hard, hard);
            }
            (resource, before)
        }))
    }

    pub fn restore(self) -> nix::Result<()> {
        self.0.into_iter().try_for_each(|(resource, before)| {
            before.map_or(Ok(()), |(soft, hard)| setrlimit(resource, soft, hard))
        })
    }
}

fn explain_refusal(error: anyhow::Error) -> anyhow::Error {
    let denied = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|cause| cause.raw_os_error() == Some(libc::EPERM));
    match (denied, nix::unistd::geteuid().is_root()) {
        (true, false) => anyhow!("recording needs root, to load eBPF programs: run it with sudo"),
        (true, true) => error.context(
            "the kernel does not let us load eBPF programs, although we are root. A container \
             must be privileged; elsewhere, look for a seccomp filter or a security module",
        ),
        (false, _) => {
            error.context("cannot load the eBPF programs, which need Linux 5.10 or later")
        }
    }
}
