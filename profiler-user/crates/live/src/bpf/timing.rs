//! How long the kernel works for us, where that is charged to no thread of ours.

use std::time::{Duration, Instant};

use super::{EbpfPrograms, PerfEvent};
use crate::tuning::TRIAL_TICK_INTERVAL;

/// These programs run even if `cpu` is the only event.
const TIMER_PROGRAMS: [&str; 2] = ["on_tick", "on_migrate"];
/// A breakpoint or a uprobe sets these programs off.
const TRAP_PROGRAMS: [&str; 2] = ["on_breakpoint", "on_switchless"];

const TRIAL_TICKS: u32 = 12;

/// Totals since the programs were loaded.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProgramTimes {
    pub timer: Duration,
    /// This leaves out breakpoints and uprobes, whose traps take far longer than their programs.
    pub events: Duration,
    pub traps: u64,
}

impl EbpfPrograms {
    /// Returns `None` if the kernel does not time the programs.
    pub fn program_times(&self) -> Option<ProgramTimes> {
        self.timing.as_ref()?;
        let mut times = ProgramTimes::default();
        for (name, program) in self.ebpf.programs() {
            let Ok(info) = program.info() else { continue };
            match (TIMER_PROGRAMS.contains(&name), TRAP_PROGRAMS.contains(&name)) {
                (true, _) => times.timer += info.run_time(),
                (_, true) => times.traps += info.run_count(),
                _ => times.events += info.run_time(),
            }
        }
        Some(times)
    }
}

/// Measures what a tick that takes no sample costs a thread, as the usual gap that it leaves in a loop.
pub fn interrupt_time() -> anyhow::Result<Duration> {
    let _timer = PerfEvent::own_timer(TRIAL_TICK_INTERVAL)?;
    let (start, mut gaps) = (Instant::now(), Vec::with_capacity(TRIAL_TICKS as usize));
    let mut last = start;
    for tick in 1..=TRIAL_TICKS {
        let mut longest = Duration::ZERO;
        while last < start + TRIAL_TICK_INTERVAL * tick {
            let earlier = std::mem::replace(&mut last, Instant::now());
            longest = longest.max(last - earlier);
        }
        gaps.extend((!longest.is_zero()).then_some(longest));
    }
    gaps.sort_unstable();
    let median = gaps.get(gaps.len().saturating_sub(1) / 2).copied();
    Ok(median.filter(|gap| *gap < TRIAL_TICK_INTERVAL).unwrap_or_default())
}
