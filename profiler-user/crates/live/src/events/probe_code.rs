//! The kernel's code for our own probes. The time of a tick in it is not the program's.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_os::kernel::Kernel;

/// The kernel's ways into a probe: breakpoints, uprobes, kprobes, tracepoints with an eBPF program,
/// and the end of a page fault. The last is the interrupt by which a probe wakes a reader.
const ENTRIES: [&str; 9] = [
    "asm_exc_debug",
    "asm_exc_int3",
    "uprobe_notify_resume",
    "kprobe_ftrace_handler",
    "optimized_callback",
    "__bpf_trace_",
    "bpf_trace_run",
    "perf_swevent_event",
    "asm_sysvec_irq_work",
];

pub fn probe_code() -> Vec<Range<Addr>> {
    Kernel::symbols().ranges(|name| ENTRIES.iter().any(|start| name.starts_with(start)))
}
