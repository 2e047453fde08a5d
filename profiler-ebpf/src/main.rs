//! The kernel programs. Those that record use no kernel struct and read no kernel memory, so they
//! load on Linux 5.10 and later, with or without BTF.

#![no_std]
#![no_main]

mod enclaves;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, bpf_perf_event_data};
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_smp_processor_id, bpf_ktime_get_ns,
};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, LruHashMap};
use aya_ebpf::programs::{PerfEventContext, RawTracePointContext};
use aya_ebpf::{EbpfContext, Global};
use aya_log_ebpf::{debug, info};
use sgxprof_ebpf::{ExitRegisters, MAX_IGNORED, MIGRATION_BUCKETS, Tick, migration_bucket};

/// User space sets the length to the number of possible CPUs.
#[map]
static TICKS: Array<Tick> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static MIGRATIONS: Array<u64> = Array::with_max_entries(MIGRATION_BUCKETS, BPF_F_MMAPABLE);

/// User space sees a new process's first tick, and lists the process here if it is no target.
/// So no target's first tick is missed, in whichever PID namespace it runs.
#[map]
static IGNORED: LruHashMap<u32, u64> = LruHashMap::with_max_entries(MAX_IGNORED, 0);

/// Non-zero if an ignored process becomes of interest by running an enclave.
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
    let pid = ctx.tgid();
    if pid == 0 {
        return None;
    }
    if is_ignored(pid) {
        if ANY_ENCLAVE.load() == 0 || !exit_registers(ctx).after_aex() {
            return None;
        }
        debug!(ctx, "process {} has begun to run an enclave", pid);
    }

    // SAFETY: these helpers take no argument, and every program may call them.
    let (cpu, task) = unsafe { (bpf_get_smp_processor_id(), bpf_get_current_task()) };
    let bucket = migration_bucket(task);
    let migrated_at = *MIGRATIONS.get(bucket)?;
    // SAFETY: the pointer is to a live map value that only this CPU writes, with interrupts off.
    let tick = unsafe { &mut *TICKS.get_ptr_mut(cpu)? };
    tick.count += 1;
    if (tick.migrated_at, tick.bucket, tick.kernel_pid) != (migrated_at, bucket, pid) {
        (tick.migrated_at, tick.bucket, tick.kernel_pid) = (migrated_at, bucket, pid);
        tick.same_since = tick.count;
    }
    if tick.count == 1 {
        info!(ctx, "first tick on CPU {}, in process {}", cpu, pid);
    }
    Some(())
}

#[inline(always)]
fn is_ignored(pid: u32) -> bool {
    // SAFETY: a map value stays allocated while the program runs, and the helper takes no argument.
    IGNORED.get_ptr(pid).is_some_and(|until| unsafe { bpf_ktime_get_ns() < *until })
}

#[inline(always)]
fn exit_registers(ctx: &PerfEventContext) -> ExitRegisters {
    macro_rules! or {
        ($($register:ident)+) => {
            // SAFETY: the context is valid while the program runs. The reads are volatile because
            // the verifier accepts only whole loads at constant offsets from it.
            $(unsafe { (&raw const (*ctx.ctx).regs.$register).read_volatile() })|+
        };
    }
    ExitRegisters {
        rax: or!(rax),
        rbx: or!(rbx),
        rcx: or!(rcx),
        rip: or!(rip),
        scrubbed: or!(rdx rsi rdi r8 r9 r10 r11 r12 r13 r14 r15),
    }
}

/// Runs before a thread gets to run on another CPU, which is how a parked thread escapes.
#[raw_tracepoint(tracepoint = "sched_migrate_task")]
fn on_migrate(ctx: RawTracePointContext) -> u32 {
    if let Some(migrated_at) = MIGRATIONS.get_ptr_mut(migration_bucket(ctx.arg(0))) {
        // SAFETY: the pointer is to a live map value, and the aligned store is atomic.
        unsafe { migrated_at.write_volatile(bpf_ktime_get_ns()) };
    }
    0
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic does not load.
    loop {}
}

/// The kernel offers `bpf_get_current_task` only to GPL-compatible programs, which MIT ones are.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
