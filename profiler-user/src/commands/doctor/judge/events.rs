//! Whether each event of `record -e` can be measured.

use sgxprof_core::event::Event;

use super::{Facts, Verdict};
use crate::commands::doctor::trials::Gap;

/// A part of a reason that the probes give, and its fix. The first that matches counts.
const FIXES: [(&str, &str); 9] = [
    ("PID namespace", "Run sgxprof in the host's PID namespace."),
    ("SGX driver", "Fix the driver first."),
    ("lockdown", "Boot without confidentiality lockdown, on Linux 5.15 or later."),
    ("Linux 5.15", NEWER_KERNEL),
    ("breakpoints are taken", "End the debugger or profiler that has them."),
    ("breakpoints do not fire", "Use a hypervisor that gives its guests the debug registers."),
    ("sgx_encl_alloc_backing", "Use Linux 6.0 or later."),
    ("kprobe", "Use a kernel with CONFIG_KPROBE_EVENTS, in which that function is not inlined."),
    ("tracepoint", "Use a kernel with that tracepoint; sys_exit needs CONFIG_FTRACE_SYSCALLS."),
];
const NEWER_KERNEL: &str = "Use Linux 5.15 or later, with BTF. `-v` shows the kernel's error.";

fn fix(why: &str) -> &'static str {
    FIXES.iter().find(|(sign, _)| why.contains(sign)).map_or(NEWER_KERNEL, |(_, fix)| fix)
}

pub fn event(facts: Facts, event: Event) -> Verdict {
    match (facts.refusal(), facts.programs().and_then(|programs| programs.gaps.get(&event))) {
        (Some(why), _) if event == Event::Cpu && !facts.is_ordinary_user() => {
            let cause = why.split_once(". ").map_or(why, |(cause, _)| cause);
            Verdict::failed(cause, "Fix what has failed above.")
        }
        (Some(_), _) => facts.untried("attaching this event's probes"),
        (None, Some(Gap::All(why))) => Verdict::failed(why, fix(why)),
        (None, Some(Gap::Part(part, why))) => {
            Verdict::warning(format!("works without {part}: {why}"), fix(why))
        }
        (None, None) => Verdict::ok(match event {
            Event::Cpu => "the eBPF program attaches to the sampling timer",
            Event::Ocall | Event::Ecall => "hardware breakpoints fire",
            Event::Aex => "hardware breakpoints fire, and the tracepoints attach",
            Event::Epc | Event::Memory => "the kprobes on the driver attach",
            Event::OffCpu => "the scheduler's tracepoints attach",
        }),
    }
}
