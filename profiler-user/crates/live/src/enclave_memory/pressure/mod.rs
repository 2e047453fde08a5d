//! Whether the EPC runs short, which shows in ksgxd, the thread that evicts pages.
//!
//! The driver spins in a read of a page that is being evicted, or for which no EPC is free. ksgxd
//! sleeps only while neither can happen.

mod preemption;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use sgxprof_core::ids::{Pid, Time, nanos};
use sgxprof_os::procfs::{Stat, Status, device};
use sgxprof_os::{clock, procfs};

use self::preemption::Preemption;

/// ksgxd is woken with 31 pages left, and paging those in takes longer than this.
const LOOK_INTERVAL: Duration = Duration::from_micros(200);

/// Paging is over once ksgxd has slept for this long.
const CALM: Duration = Duration::from_millis(250);

/// It sleeps when it is made, and again when it has cleared the EPC.
const SLEEPS_AT_BOOT: u64 = 2;

static HAS_PAGED_SINCE_BOOT: AtomicBool = AtomicBool::new(false);
static HAS_PAGED_SINCE_START: AtomicBool = AtomicBool::new(false);
static PREEMPTION: OnceLock<Preemption> = OnceLock::new();

static RECLAIMER: LazyLock<Option<Reclaimer>> = LazyLock::new(|| {
    device::has_driver().then_some(())?;
    // The first is that of Intel's out-of-tree drivers. Beside them, ksgxd may run for KVM alone.
    let pid = ["ksgxswapd", "ksgxd"].into_iter().find_map(procfs::kernel_thread);
    let found = pid.and_then(Reclaimer::new);
    // From another PID namespace there is no telling.
    if found.is_none() {
        note_shortage();
    }
    HAS_PAGED_SINCE_BOOT.fetch_or(!pid.is_some_and(has_never_worked), Relaxed);
    found
});

struct Reclaimer {
    clock: ClockId,
    stat: File,
    cpu_time: AtomicU64,
    /// When its state was last read, and when it was last seen at work.
    looked: AtomicU64,
    worked: AtomicU64,
}

impl Reclaimer {
    fn new(pid: Pid) -> Option<Self> {
        let clock = clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.0 as i32)).ok()?;
        Some(Self {
            clock,
            stat: File::open(procfs::entry(pid, "stat")).ok()?,
            cpu_time: nanos(clock.now().ok()?.into()).into(),
            looked: 0.into(),
            worked: clock::now().0.into(),
        })
    }

    fn note_work(&self) {
        self.worked.fetch_max(clock::now().0, Relaxed);
        note_shortage();
    }

    fn check_clock(&self) {
        if let Ok(now) = self.clock.now().map(|it| nanos(it.into()))
            && now != self.cpu_time.load(Relaxed)
        {
            self.note_work();
            self.cpu_time.store(now, Relaxed);
        }
    }

    /// It may also be waiting for a CPU. A thread that lost its own meanwhile has to look again.
    fn check_state(&self) {
        let mut patience = LOOK_INTERVAL;
        loop {
            let now = clock::now();
            if now.since(Time(self.looked.load(Relaxed))) <= patience {
                return;
            }
            let mut stat = [0; 32];
            let _ = self.stat.read_at(&mut stat, 0);
            if memchr::memmem::find(&stat, b") S").is_none() {
                self.note_work();
            }
            self.check_clock();
            self.looked.fetch_max(now.0, Relaxed);
            patience *= 2;
        }
    }

    fn is_calm(&self) -> bool {
        let seems_calm = || clock::now().since(Time(self.worked.load(Relaxed))) >= CALM;
        self.check_clock();
        seems_calm() && {
            self.check_state();
            seems_calm()
        }
    }
}

/// Whether ksgxd has done nothing since it cleared the EPC at boot.
fn has_never_worked(pid: Pid) -> bool {
    let sleeps = || Status::of(pid)?.number::<u64>("voluntary_ctxt_switches");
    Stat::of(pid).is_some_and(|stat| stat.is_asleep)
        && sleeps().is_some_and(|sleeps| sleeps <= SLEEPS_AT_BOOT)
}

fn note_shortage() {
    HAS_PAGED_SINCE_START.store(true, Relaxed);
    HAS_PAGED_SINCE_BOOT.store(true, Relaxed);
}

/// Since the machine started, as far as anybody has noticed. Until then, no page has been evicted.
#[inline]
pub fn has_paged_since_boot() -> bool {
    HAS_PAGED_SINCE_BOOT.load(Relaxed)
}

/// The same since we started.
#[inline]
pub fn has_paged_since_start() -> bool {
    HAS_PAGED_SINCE_START.load(Relaxed)
}

/// Notices if ksgxd has run. It takes one system call, and no reader may be the first to ask.
#[inline]
pub fn check_for_paging() {
    if !has_paged_since_start() {
        RECLAIMER.iter().for_each(Reclaimer::check_clock);
    }
}

/// Also notices if it is waiting to run, as it may be behind a thread that reads many pages.
pub fn check_for_imminent_paging() {
    check_for_paging();
    if !has_paged_since_start() {
        RECLAIMER.iter().for_each(Reclaimer::check_state);
    }
}

/// Whether we would notice a shortage.
pub fn is_visible() -> bool {
    RECLAIMER.is_some() || !device::has_driver()
}

/// Whether a thread that spins in the driver can lose its CPU to ksgxd. The first call takes a while.
pub fn find_out_preemption() -> bool {
    let find_out = || {
        let preemption = Preemption::find_out();
        if !preemption.is_on() {
            await_first_verdict();
        }
        preemption
    };
    PREEMPTION.get_or_init(find_out).is_on()
}

/// Of the time before we started, nothing tells whether it was calm.
fn await_first_verdict() {
    check_for_imminent_paging();
    if !has_paged_since_start() {
        std::thread::sleep(CALM);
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
    RECLAIMER.as_ref().is_some_and(Reclaimer::is_calm)
}

/// Whether reads have been barred, or would have been.
pub fn has_barred_reads() -> bool {
    has_paged_since_start() && PREEMPTION.get().is_some_and(Preemption::has_been_off)
}
