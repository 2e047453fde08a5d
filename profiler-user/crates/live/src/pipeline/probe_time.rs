//! Recognises the ticks that fall into our own probes. Their time is not the program's.

use std::ops::Range;

use sgxprof_core::addr::{Addr, find_in_ranges};
use sgxprof_core::sampler::CaptureHeader;
use sgxprof_os::kernel::KernelSymbols;

use crate::events::Watcher;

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

/// The kernel's code that runs only for probes.
#[derive(Default)]
pub struct ProbeCode(Vec<Range<Addr>>);

impl ProbeCode {
    pub fn new(symbols: &KernelSymbols) -> Self {
        Self(symbols.ranges(|name| ENTRIES.iter().any(|start| name.starts_with(start))))
    }

    /// Whether the capture is a tick in a probe. `kernel` are its kernel frames.
    pub fn has(&self, header: &CaptureHeader, kernel: &[Addr], watcher: &Watcher) -> bool {
        header.trapped_at.is_some_and(|at| watcher.has_breakpoint(header.task.pid, at))
            || kernel.iter().any(|at| find_in_ranges(&self.0, *at, Range::clone).is_some())
    }
}
