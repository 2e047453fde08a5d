//! The kernel's code for our own probes. The time of a tick in it is not the program's.

use std::ops::Range;

use sgxprof_core::addr::{Addr, find_in_ranges};
use sgxprof_core::sampler::CaptureHeader;
use sgxprof_os::kernel::Kernel;

/// The kernel's ways into a kprobe that allow interrupts. They come early in its list of symbols.
const KPROBE_ENTRIES: [&str; 2] = ["kprobe_ftrace_handler", "optimized_callback"];

/// Its other ways into a probe: breakpoints, uprobes, tracepoints with an eBPF program, and the end
/// of a page fault. The last is the interrupt by which a probe wakes a reader.
const OTHER_ENTRIES: [&str; 7] = [
    "asm_exc_debug",
    "asm_exc_int3",
    "uprobe_notify_resume",
    "__bpf_trace_",
    "bpf_trace_run",
    "perf_swevent_event",
    "asm_sysvec_irq_work",
];

#[derive(Default)]
pub struct ProbeCode {
    ranges: Vec<Range<Addr>>,
    /// Whether our probes run only in an enclave's faults. Any other hit is another tool's.
    is_only_in_faults: bool,
}

impl ProbeCode {
    /// It reads all of the kernel's symbols, which takes some 50 ms.
    pub fn of_events() -> Self {
        let entries = || KPROBE_ENTRIES.iter().chain(&OTHER_ENTRIES);
        let ranges =
            Kernel::symbols().ranges(|name| entries().any(|start| name.starts_with(start)));
        Self { ranges, is_only_in_faults: false }
    }

    /// That of the kprobe for touched pages, where it is the only probe.
    pub fn of_touches() -> Self {
        Self { ranges: Kernel::code_of(&KPROBE_ENTRIES), is_only_in_faults: true }
    }

    pub fn has(&self, header: &CaptureHeader, kernel_frames: &[Addr]) -> bool {
        let is_ours = |at: &Addr| find_in_ranges(&self.ranges, *at, Range::clone).is_some();
        (header.aep.is_some() || !self.is_only_in_faults) && kernel_frames.iter().any(is_ours)
    }
}
