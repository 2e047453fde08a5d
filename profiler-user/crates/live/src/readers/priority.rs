//! The priorities and CPUs of threads. Only our own are ever changed.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use sgxprof_core::ids::{Cpu, Tid, Time, nanos};
use sgxprof_os::procfs;
use syscalls::Sysno;

use crate::tuning::{POLICY_LIFE, SHORT_SLICE};

const CALLER: Tid = Tid(0);

/// The nice value of our main thread, which keeps what we were started with.
static OWN_NICE: LazyLock<i32> = LazyLock::new(|| {
    // SAFETY: the call takes no pointer.
    unsafe { libc::getpriority(libc::PRIO_PROCESS, procfs::own_pid().0) }
});

#[derive(Clone, Copy, Debug)]
pub enum Priority {
    Ordinary,
    /// The collector and the workers have this.
    Collector,
    /// A worker has this while it is behind.
    CatchingUp,
    /// The most that an ordinary thread can have.
    HighestNice,
    /// The lowest real-time priority, so that a real-time target is never held up.
    Reader,
    Watchdog,
}

impl Priority {
    pub fn take(self) -> io::Result<()> {
        self.give(CALLER)
    }

    /// A nice value that is refused is left out.
    pub(super) fn give(self, thread: Tid) -> io::Result<()> {
        let (nice, slice) = match self {
            Self::Reader => return set_policy(thread, libc::SCHED_FIFO, 1),
            Self::Watchdog => return set_policy(thread, libc::SCHED_FIFO, 2),
            // At a better nice value, it could keep the CPU from ksgxd.
            Self::Ordinary => (OWN_NICE.max(0), Duration::ZERO),
            Self::Collector => (-10, Duration::ZERO),
            Self::CatchingUp => (-20, Duration::ZERO),
            Self::HighestNice => (-20, SHORT_SLICE),
        };
        (set_share(thread, nice, slice))
            .or_else(|_| set_share(thread, *OWN_NICE, slice))
            .or_else(|_| set_policy(thread, libc::SCHED_OTHER, 0))
    }
}

fn set_policy(thread: Tid, policy: libc::c_int, priority: libc::c_int) -> io::Result<()> {
    // SAFETY: the kernel's `sched_param` is this one integer, which it only reads. musl's wrapper
    // refuses the call.
    match unsafe {
        libc::syscall(libc::SYS_sched_setscheduler, thread.0, policy, &raw const priority)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A `slice` of zero is the usual one.
fn set_share(thread: Tid, nice: i32, slice: Duration) -> io::Result<()> {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: nanos(slice),
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call only reads the structure, which has the size that it states.
    match unsafe { libc::syscall(libc::SYS_sched_setattr, thread.0, &raw const attributes, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Lets a thread run on those of the wanted CPUs that its cpuset has. It fails if there is none.
pub(super) fn confine(thread: Tid, is_wanted: impl Fn(Cpu) -> bool) -> nix::Result<()> {
    let mut set = CpuSet::new();
    (0..CpuSet::count())
        .filter(|cpu| is_wanted(Cpu(*cpu as u32)))
        .try_for_each(|cpu| set.set(cpu))?;
    sched_setaffinity(nix::unistd::Pid::from_raw(thread.0 as i32), &set)
}

pub(super) fn is_pinned_to(thread: Tid, cpu: Cpu) -> bool {
    let mut only = CpuSet::new();
    only.set(cpu.0 as usize).is_ok()
        && sched_getaffinity(nix::unistd::Pid::from_raw(thread.0 as i32)) == Ok(only)
}

/// The CPUs that are online, and on which a thread may run.
pub fn cpus_of(thread: Tid) -> Vec<Cpu> {
    let set = sched_getaffinity(nix::unistd::Pid::from_raw(thread.0 as i32)).unwrap_or_default();
    (0..CpuSet::count())
        .filter(|cpu| set.is_set(*cpu) == Ok(true))
        .map(|cpu| Cpu(cpu as u32))
        .collect()
}

/// It is false of a thread that has ended, or that is outside our PID namespace.
pub fn is_realtime(thread: Tid) -> bool {
    // SAFETY: the call takes no pointer.
    let ask = || unsafe { syscalls::syscall1(Sysno::sched_getscheduler, thread.0 as usize) };
    thread != CALLER
        && ask().is_ok_and(|policy| {
            let policy = policy as libc::c_int & !libc::SCHED_RESET_ON_FORK;
            matches!(policy, libc::SCHED_FIFO | libc::SCHED_RR | libc::SCHED_DEADLINE)
        })
}

/// Spares a reader that question while it meets the same few threads.
#[derive(Default)]
pub(super) struct Policies([(Tid, Time, bool); 16]);

impl Policies {
    #[inline]
    pub fn is_realtime(&mut self, thread: Tid, now: Time) -> bool {
        let (known, good_until, answer) = &mut self.0[thread.0 as usize % 16];
        if *known != thread || *good_until < now {
            (*known, *good_until, *answer) = (thread, now.plus(POLICY_LIFE), is_realtime(thread));
        }
        *answer
    }
}
