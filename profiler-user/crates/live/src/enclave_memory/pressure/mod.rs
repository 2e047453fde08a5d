//! Tells whether the machine pages, by watching ksgxd, the kernel thread that evicts enclave pages.
//!
//! The driver spins in a read of a page that is being evicted, or for which no EPC is free. ksgxd
//! sleeps only while neither can happen.

mod preemption;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, OnceLock};

use nix::time::{ClockId, clock_getcpuclockid};
use sgxprof_core::ids::{Pid, Time, nanos};
use sgxprof_os::procfs::{Stat, Status, device};
use sgxprof_os::{clock, procfs};

use self::preemption::Preemption;
use crate::tuning::{KSGXD_STATE_LIFE, QUIET_AFTER_PAGING};

/// ksgxd sleeps when it is made, and again when it has cleared the EPC.
const SLEEPS_AT_BOOT: u64 = 2;

static HAS_PAGED_SINCE_BOOT: AtomicBool = AtomicBool::new(false);
static HAS_PAGED_SINCE_START: AtomicBool = AtomicBool::new(false);
static PREEMPTION: OnceLock<Preemption> = OnceLock::new();

static RECLAIMER: LazyLock<Option<Reclaimer>> = LazyLock::new(|| {
    device::has_driver().then_some(())?;
    // The first name belongs to Intel's out-of-tree drivers. Beside them, ksgxd may run for KVM alone.
    let pid = ["ksgxswapd", "ksgxd"].into_iter().find_map(procfs::kernel_thread);
    let found = pid.and_then(Reclaimer::new);
    // From another PID namespace ksgxd cannot be seen, so we assume that it works.
    if found.is_none() {
        note_paging();
    }
    HAS_PAGED_SINCE_BOOT.fetch_or(!pid.is_some_and(has_never_worked), Relaxed);
    found
});

struct Reclaimer {
    clock: ClockId,
    stat: File,
    cpu_time: AtomicU64,
    state_read_at: AtomicU64,
    worked_at: AtomicU64,
}

impl Reclaimer {
    fn new(pid: Pid) -> Option<Self> {
        let clock = clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.0 as i32)).ok()?;
        Some(Self {
            clock,
            stat: File::open(procfs::entry(pid, "stat")).ok()?,
            cpu_time: nanos(clock.now().ok()?.into()).into(),
            state_read_at: 0.into(),
            worked_at: clock::now().0.into(),
        })
    }

    fn note_work(&self) {
        self.worked_at.fetch_max(clock::now().0, Relaxed);
        note_paging();
    }

    fn check_clock(&self) {
        if let Ok(now) = self.clock.now().map(|time| nanos(time.into()))
            && now != self.cpu_time.load(Relaxed)
        {
            self.note_work();
            self.cpu_time.store(now, Relaxed);
        }
    }

    /// Notices if ksgxd is waiting for a CPU. A caller that lost its own CPU meanwhile checks again.
    fn check_state(&self) {
        let mut patience = KSGXD_STATE_LIFE;
        loop {
            let now = clock::now();
            if now.since(Time(self.state_read_at.load(Relaxed))) <= patience {
                return;
            }
            let mut stat = [0; 32];
            let _ = self.stat.read_at(&mut stat, 0);
            if memchr::memmem::find(&stat, b") S").is_none() {
                self.note_work();
            }
            self.check_clock();
            self.state_read_at.fetch_max(now.0, Relaxed);
            patience *= 2;
        }
    }

    fn is_quiet(&self) -> bool {
        let seems_quiet =
            || clock::now().since(Time(self.worked_at.load(Relaxed))) >= QUIET_AFTER_PAGING;
        self.check_clock();
        seems_quiet() && {
            self.check_state();
            seems_quiet()
        }
    }
}

/// Whether ksgxd has done nothing since it cleared the EPC at boot.
fn has_never_worked(pid: Pid) -> bool {
    let sleeps = || Status::of(pid)?.number::<u64>("voluntary_ctxt_switches");
    Stat::of(pid).is_some_and(|stat| stat.is_asleep)
        && sleeps().is_some_and(|sleeps| sleeps <= SLEEPS_AT_BOOT)
}

fn note_paging() {
    HAS_PAGED_SINCE_START.store(true, Relaxed);
    HAS_PAGED_SINCE_BOOT.store(true, Relaxed);
}

/// Whether a page may have been evicted since the machine started, as of the latest check.
#[inline]
pub fn has_paged_since_boot() -> bool {
    HAS_PAGED_SINCE_BOOT.load(Relaxed)
}

/// Whether a page may have been evicted since sgxprof started, as of the latest check.
#[inline]
pub fn has_paged_since_start() -> bool {
    HAS_PAGED_SINCE_START.load(Relaxed)
}

/// Notices if ksgxd has run. It takes one system call, and no reader may be the first to ask.
#[inline]
pub fn check_for_paging() {
    if !has_paged_since_start()
        && let Some(reclaimer) = &*RECLAIMER
    {
        reclaimer.check_clock();
    }
}

/// Also notices if ksgxd is waiting to run, as it may be behind a thread that reads many pages.
pub fn check_for_imminent_paging() {
    check_for_paging();
    if !has_paged_since_start()
        && let Some(reclaimer) = &*RECLAIMER
    {
        reclaimer.check_state();
    }
}

/// Whether we would notice that the machine pages.
pub fn can_see_paging() -> bool {
    RECLAIMER.is_some() || !device::has_driver()
}

/// Whether a thread that spins in the driver can lose its CPU to ksgxd. The first call takes a while.
pub fn find_out_preemption() -> bool {
    let find_out = || {
        let preemption = Preemption::find_out();
        if !preemption.is_on() {
            wait_until_paging_can_be_judged();
        }
        preemption
    };
    PREEMPTION.get_or_init(find_out).is_on()
}

/// Nothing tells whether ksgxd worked just before we started, so it has to be watched for a while.
fn wait_until_paging_can_be_judged() {
    check_for_imminent_paging();
    if !has_paged_since_start() {
        std::thread::sleep(QUIET_AFTER_PAGING);
    }
}

/// Whether the kernel preempts now. It is false until [`find_out_preemption`] has returned.
#[inline]
pub fn is_known_to_preempt() -> bool {
    PREEMPTION.get().is_some_and(Preemption::is_on)
}

/// Whether ksgxd has slept for long enough. It is never true where ksgxd cannot be seen.
#[inline]
pub fn is_paging_over() -> bool {
    RECLAIMER.as_ref().is_some_and(Reclaimer::is_quiet)
}

/// Whether reads have been skipped for lack of preemption, or would have been.
pub fn has_paged_without_preemption() -> bool {
    has_paged_since_start() && PREEMPTION.get().is_some_and(Preemption::has_been_off)
}
