//! The timer's filter, and what a reader needs to know that a thread is parked.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_F_MMAPABLE, bpf_perf_event_data};
use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, LruHashMap};
use aya_ebpf::programs::{PerfEventContext, RawTracePointContext};
use aya_log_ebpf::{debug, info};
use sgxprof_ebpf::kernel::Field;
use sgxprof_ebpf::thread::{Cause, ThreadState};
use sgxprof_ebpf::{MAX_IGNORED, MIGRATION_BUCKETS, Tick, migration_bucket};

use crate::task::{Current, Registers, existing, field, now, register};
use crate::usage;

/// User space sets the length to the number of possible CPUs.
#[map]
static TICKS: Array<Tick> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static MIGRATIONS: Array<u64> = Array::with_max_entries(MIGRATION_BUCKETS, BPF_F_MMAPABLE);

/// User space sees a new process's first tick, and lists the process here if it is no target.
/// So no target's first tick is missed, in whichever PID namespace it runs.
#[map]
static IGNORED: LruHashMap<u32, u64> = LruHashMap::with_max_entries(MAX_IGNORED, 0);

/// This is non-zero if an ignored process becomes of interest by running an enclave.
#[unsafe(no_mangle)]
static ANY_ENCLAVE: Global<u8> = Global::new(0);

/// The filter on each CPU's timer. On a non-zero result the kernel writes the sample to the
/// event's ring and wakes the reader. aya's `#[perf_event]` always returns 0, so it is not used.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn on_tick(data: *mut bpf_perf_event_data) -> u32 {
    u32::from(accept(&PerfEventContext::new(data)).is_some())
}

#[inline(always)]
fn accept(ctx: &PerfEventContext) -> Option<()> {
    let (current, registers) = (Current::get(), Registers(ctx.ctx.cast()));
    let (pid, in_enclave) = (current.kernel_pid(), registers.after_aex());
    if pid == 0 {
        return None;
    }
    if is_ignored(pid) {
        if ANY_ENCLAVE.load() == 0 || !in_enclave {
            return None;
        }
        debug!(ctx, "process {} has begun to run an enclave", pid);
    }

    let mut at = ThreadState::default();
    if let Some(thread) = if in_enclave { current.thread() } else { current.known_thread() } {
        if registers.after_uncounted_aex() {
            thread.boundary.at.tcs = register!(registers, rbx);
            thread.boundary.cause = Cause::OurTimer as u32;
        }
        at = thread.boundary.at;
    }
    let tick = update_tick(current.task, pid, &at)?;
    tick.timer_count += 1;
    if let Some(usage) = usage::of_thread(current.task) {
        (tick.usage, tick.usage_of) = (usage, tick.count);
    }
    if tick.count == 1 {
        info!(ctx, "first tick on CPU {}, in process {}", cpu(), pid);
    }
    Some(())
}

/// Updates and returns this CPU's entry of `TICKS`. This must come before each record for the ring.
#[inline(always)]
pub fn update_tick(task: u64, pid: u32, at: &ThreadState) -> Option<&'static mut Tick> {
    let bucket = migration_bucket(task);
    let migrated_at = *MIGRATIONS.get(bucket)?;
    // SAFETY: the pointer is to a live map value that only this CPU writes. A tick can come in
    // between, but is then of the same thread.
    let tick = unsafe { &mut *TICKS.get_ptr_mut(cpu())? };
    add(&mut tick.count, 1);
    if (tick.migrated_at, tick.bucket, tick.kernel_pid) != (migrated_at, bucket, pid) {
        (tick.migrated_at, tick.bucket, tick.kernel_pid) = (migrated_at, bucket, pid);
        tick.same_since = tick.count;
    }
    if field::<u64>(task, Field::TaskDeadlineServer).is_some_and(|server| server != 0) {
        tick.same_since = tick.count + 1;
    }
    tick.at = *at;
    Some(tick)
}

#[inline(always)]
pub fn add<T: Copy>(to: &mut T, amount: T) {
    // SAFETY: the place is live, and every caller's is an aligned integer.
    unsafe { atomic_xadd::<T, T, { AtomicOrdering::Relaxed }>(to, amount) };
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn is_ignored(pid: u32) -> bool {
    existing(&IGNORED, &pid).is_some_and(|until| now() < *until)
}

/// Runs before a thread gets to run on another CPU, which is how a parked thread escapes.
#[raw_tracepoint(tracepoint = "sched_migrate_task")]
fn on_migrate(ctx: RawTracePointContext) -> u32 {
    if let Some(migrated_at) = MIGRATIONS.get_ptr_mut(migration_bucket(ctx.arg(0))) {
        // SAFETY: the pointer is to a live map value, and the aligned store is atomic.
        unsafe { migrated_at.write_volatile(now()) };
    }
    0
}
