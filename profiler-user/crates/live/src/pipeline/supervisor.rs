//! Keeps a reader on each CPU as CPUs, cpusets and real-time threads come and go, and tells the user
//! what it cannot mend.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use sgxprof_core::ids::{Cpu, Pid};
use sgxprof_os::procfs;
use tokio::io::unix::AsyncFd;

use super::collector::{Arrival, ChangeRing, CollectorThread};
use super::notices::{Notices, Topic};
use super::{Sink, watch};
use crate::bpf::{EbpfPrograms, Privileges};
use crate::enclave_memory::read_problem;
use crate::readers::{CpuChange, Hotplug, ReaderLosses, Readers, cpus_of, is_realtime};
use crate::tuning::{HOTPLUG_PAUSE, SUPERVISOR_PAUSE, SUPERVISOR_SHORT_PAUSE};

pub struct Supervisor {
    notices: Notices,
    readers: Readers,
    hotplug: Hotplug,
    uevents: Option<AsyncFd<OwnedFd>>,
    /// It is passed to [`ChangeRing::open`].
    is_prompt: bool,
    pause: Duration,
    rebalanced: Instant,
    cpus_due: Instant,
}

impl Supervisor {
    /// `targets` are those that exist already.
    pub fn new(
        readers: Readers,
        mut hotplug: Hotplug,
        is_prompt: bool,
        targets: &[Pid],
        notices: Notices,
    ) -> Self {
        let (uevents, now) = (hotplug.uevents.take().and_then(|fd| watch(fd).ok()), Instant::now());
        let (pause, cpus_due) = (SUPERVISOR_PAUSE, now + HOTPLUG_PAUSE);
        let mut supervisor = Self {
            notices,
            readers,
            hotplug,
            uevents,
            is_prompt,
            pause,
            rebalanced: now,
            cpus_due,
        };
        for (number, text) in Privileges::read().blind_spots().enumerate() {
            supervisor.notices.post(Topic::Rights(number), text);
        }
        let find = |has: &dyn Fn(_) -> bool| {
            targets.iter().copied().find(|pid| procfs::threads(*pid).any(has))
        };
        let lacking = &supervisor.readers.unpinned;
        let is_out_of_reach =
            |tid| !lacking.is_empty() && cpus_of(tid).iter().any(|cpu| lacking.contains(cpu));
        let (realtime, unreachable) = (find(&is_realtime), find(&is_out_of_reach));
        supervisor.post_notices(realtime, unreachable);
        supervisor
    }

    pub fn enable(&self) -> Result<()> {
        self.readers.enable()
    }

    /// Waits until there is a reason for [`Self::review`].
    pub async fn due(&mut self) {
        tokio::select! {
            () = tokio::time::sleep_until((self.rebalanced + self.pause).into()) => {}
            () = next_uevent(&self.uevents) => self.cpus_due = Instant::now(),
        }
    }

    pub fn review<S: Sink>(&mut self, programs: &mut EbpfPrograms, collector: &CollectorThread<S>) {
        if self.cpus_due <= Instant::now() {
            self.cpus_due = Instant::now() + HOTPLUG_PAUSE;
            for change in self.hotplug.changes().unwrap_or_default() {
                self.follow(change, programs, collector);
            }
        }
        if self.rebalanced.elapsed() >= self.pause {
            self.readers.rebalance();
            self.rebalanced = Instant::now();
            self.post_notices(self.readers.realtime_target(), self.readers.unreachable_target());
        }
    }

    fn follow<S: Sink>(
        &mut self,
        change: CpuChange,
        programs: &mut EbpfPrograms,
        collector: &CollectorThread<S>,
    ) {
        let (CpuChange::Offline(cpu) | CpuChange::Online(cpu)) = change;
        let result = self.readers.remove(cpu).and_then(|()| {
            if change == CpuChange::Online(cpu) {
                let change_ring = ChangeRing::open(cpu, self.is_prompt)?;
                self.readers.add(programs, cpu, |queue| {
                    collector.add(Arrival { cpu, change_ring, queue })
                })?;
                self.notices.post(Topic::NewCpu, new_cpu(cpu));
            }
            Ok(())
        });
        // One that has gone again is no failure.
        if let Err(error) = result {
            self.hotplug.forget(cpu);
            if crate::bpf::online_cpus().is_ok_and(|online| online.contains(&cpu)) {
                let text = format!("CPU {cpu} has come online, but is not sampled yet: {error:#}.");
                self.notices.post(Topic::FailedCpu, text);
            }
        }
    }

    fn post_notices(&mut self, realtime: Option<Pid>, unreachable: Option<Pid>) {
        if let Some(pid) = unreachable {
            self.notices.post(Topic::Cpuset, cpuset(pid, &self.readers.unpinned));
        }
        if self.readers.realtime_refused {
            self.notices.post(Topic::Priority, NO_PRIORITY.into());
        }
        if let Some(pid) = realtime {
            self.notices.post(Topic::RealtimeTarget, realtime_target(pid));
            self.pause = SUPERVISOR_SHORT_PAUSE;
        }
        if let Some(text) = read_problem::notice() {
            self.notices.post(Topic::Paging, text);
        }
    }

    pub fn stop(mut self) -> Result<ReaderLosses> {
        self.post_notices(self.readers.realtime_target(), self.readers.unreachable_target());
        let losses = self.readers.stop()?;
        if losses.stuck_readers > 0 {
            self.notices.post(Topic::StuckRead, STUCK_READ.into());
        }
        Ok(losses)
    }
}

async fn next_uevent(uevents: &Option<AsyncFd<OwnedFd>>) {
    let Some(uevents) = uevents else { return pending().await };
    let Ok(mut ready) = uevents.readable().await else { return pending().await };
    // Which device it was does not matter, and neither do reports that found no room.
    while matches!(nix::unistd::read(uevents, &mut [0]), Ok(_) | Err(Errno::ENOBUFS)) {}
    ready.clear_ready();
}

const STUCK_READ: &str = "A read of a target's memory never returned, so that CPU's later samples are \
    lost. The target may map a file whose server has stopped answering.";

const NO_PRIORITY: &str = "Real-time priority was refused, so more samples stay [unconfirmed] or are \
    cut. It needs CAP_SYS_NICE, and a cgroup with real-time budget.";

fn cpuset(target: Pid, lacking: &[Cpu]) -> String {
    let cpus: Vec<_> = lacking.iter().map(ToString::to_string).collect();
    format!(
        "sgxprof may not run on CPU {}, which process {target} uses, so enclave samples there stay \
         [unconfirmed]. Run it in a cpuset that has the target's CPUs.",
        cpus.join(", ")
    )
}

fn realtime_target(pid: Pid) -> String {
    format!(
        "Process {pid} has real-time threads, which sgxprof never holds up, so their enclave samples \
         stay [unconfirmed]. For their stacks, make them ordinary while you record: \
         chrt --all-tasks --other --pid 0 {pid}"
    )
}

fn new_cpu(cpu: Cpu) -> String {
    format!(
        "CPU {cpu} has come online. Each such CPU is sampled from when sgxprof hears of it, and what \
         it ran until then is not counted."
    )
}
