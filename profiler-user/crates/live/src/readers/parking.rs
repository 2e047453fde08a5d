//! Proof that a thread stood still while its memory was read.
//!
//! A reader is pinned to the CPU of the tick, so the thread cannot run there while the reader
//! does. That leaves two ways out: the reader is switched out, or the thread changes CPU.

use std::time::Duration;

use sgxprof_core::ids::Cpu;
use sgxprof_core::sampler::{Parking, WhyUnconfirmed};
use sgxprof_ebpf::Tick;

use crate::bpf::TickArrays;

/// The calling thread's account with the scheduler.
#[derive(Clone, Copy, Debug, Default)]
pub struct SchedulerUsage {
    pub switches: i64,
    pub cpu_time: Duration,
}

impl SchedulerUsage {
    fn switched_since(self, earlier: Self) -> bool {
        self.switches != earlier.switches
    }

    pub fn now() -> Self {
        // SAFETY: all zeros are a valid `rusage`.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: the call writes only to that. With these arguments it cannot fail.
        unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) };
        let [user, system] =
            [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec * 1_000_000 + time.tv_usec);
        Self {
            switches: usage.ru_nvcsw + usage.ru_nivcsw,
            cpu_time: Duration::from_micros((user + system) as u64),
        }
    }
}

pub struct ParkCheck<'a> {
    pub shared: &'a TickArrays,
    pub cpu: Cpu,
    /// The tick of the sample, unless a later one has replaced it.
    pub tick: Option<Tick>,
    /// Taken before `tick` was read.
    pub began: SchedulerUsage,
    pub since_the_tick: bool,
    pub is_realtime: bool,
}

/// The negative control of the tests believes whatever it reads.
const CREDULOUS: bool = cfg!(feature = "unparked-control");

impl Parking for ParkCheck<'_> {
    fn since_the_tick(&self) -> bool {
        CREDULOUS || (self.since_the_tick && self.tick.is_some())
    }

    fn lost(&self) -> Option<WhyUnconfirmed> {
        if CREDULOUS {
            return None;
        }
        // A cpuset or CPU hotplug can take the reader's pin away.
        let on_its_cpu = nix::sched::sched_getcpu() == Ok(self.cpu.0 as usize);
        match self.tick {
            _ if self.is_realtime => Some(WhyUnconfirmed::Realtime),
            _ if !on_its_cpu => Some(WhyUnconfirmed::Elsewhere),
            None => Some(WhyUnconfirmed::Late),
            Some(tick) => self.shared.migrated_since(&tick).then_some(WhyUnconfirmed::Migrated),
        }
    }

    fn confirm(&mut self) -> Result<(), WhyUnconfirmed> {
        if let Some(escape) = self.lost() {
            return Err(escape);
        }
        let now = SchedulerUsage::now();
        if CREDULOUS || !now.switched_since(self.began) {
            return Ok(());
        }
        self.began = now;
        self.since_the_tick = false;
        Err(WhyUnconfirmed::SwitchedOut)
    }
}
