//! The scheduler's own account of CPU time, which the periods of the samples are made to follow.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::RingBuf;
use aya_ebpf::programs::RawTracePointContext;
use sgxprof_ebpf::kernel::Field;
use sgxprof_ebpf::{Reaped, ThreadUsage};

use crate::namespace;
use crate::task::{Current, THREADS, existing, field, now};

/// This has room for 8,000 processes between two rounds of the collector.
#[map]
static REAPED: RingBuf = RingBuf::with_byte_size(256 << 10, 0);

/// Returns `None` where the kernel's memory may not be read.
#[inline(always)]
pub fn of_thread(task: u64) -> Option<ThreadUsage> {
    let cpu_nanos = field(task, Field::TaskCpuTime)?;
    let (voluntary, forced): (u64, u64) =
        (field(task, Field::TaskVoluntarySwitches)?, field(task, Field::TaskForcedSwitches)?);
    Some(ThreadUsage { cpu_nanos, switches: voluntary.wrapping_add(forced) })
}

/// A task that is freed has lost its ids in all PID namespaces but the initial one, so its
/// process's id is noted as it exits. This is attached only if sgxprof runs in another namespace.
#[raw_tracepoint]
fn on_exit(_: RawTracePointContext) -> u32 {
    let current = Current::get();
    let pid = current.pid();
    if pid != 0
        && let Some(thread) = current.thread()
    {
        thread.pid_at_exit = pid;
    }
    0
}

/// A process's first thread is freed last, once its parent has waited for it. All its threads' time
/// has been added up by then.
#[raw_tracepoint]
fn on_free(ctx: RawTracePointContext) -> u32 {
    report_reaped(ctx.arg(0));
    0
}

#[inline(always)]
fn report_reaped(task: u64) -> Option<()> {
    let kernel_pid: u32 = field(task, Field::TaskProcess)?;
    field::<u32>(task, Field::TaskThread).filter(|tid| *tid == kernel_pid)?;
    let pid = match namespace::is_nested() {
        true => {
            existing(&THREADS, &task)
                .filter(|thread| thread.kernel_pid() == kernel_pid)?
                .pid_at_exit
        }
        false => kernel_pid,
    };
    let cpu_nanos = field(field(task, Field::TaskSignals)?, Field::SignalsCpuTime)?;
    let reaped = Reaped { time: now(), cpu_nanos, pid: pid.into() };
    REAPED.output::<Reaped>(&reaped, BPF_RB_NO_WAKEUP.into()).ok()
}
