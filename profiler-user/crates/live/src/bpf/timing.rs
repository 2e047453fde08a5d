//! How long the kernel works for us, where that is charged to no thread of ours.

use std::time::{Duration, Instant};

use super::{Event, Probes};

/// Those that run for `cpu` alone, and those that a breakpoint or a uprobe sets off.
const OF_TIMER: [&str; 2] = ["on_tick", "on_migrate"];
const OF_TRAPS: [&str; 2] = ["on_gate", "on_switchless"];

const TRIAL_INTERVAL: Duration = Duration::from_micros(250);
const TRIAL_TICKS: u32 = 12;

/// Totals since the programs were loaded.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProgramTimes {
    pub timer: Duration,
    /// Without the programs of the traps, each of which takes far longer than its program.
    pub events: Duration,
    pub traps: u64,
}

impl Probes {
    /// `None` if the kernel does not time them.
    pub fn program_times(&self) -> Option<ProgramTimes> {
        self.timing.as_ref()?;
        let mut times = ProgramTimes::default();
        for (name, info) in
            self.ebpf.programs().filter_map(|(name, it)| Some((name, it.info().ok()?)))
        {
            match (OF_TIMER.contains(&name), OF_TRAPS.contains(&name)) {
                (true, _) => times.timer += info.run_time(),
                (_, true) => times.traps += info.run_count(),
                _ => times.events += info.run_time(),
            }
        }
        Some(times)
    }
}

/// What a tick that nobody takes costs a thread: the usual gap that it leaves in a loop.
pub fn interrupt_time() -> anyhow::Result<Duration> {
    let _timer = Event::own_timer(TRIAL_INTERVAL)?;
    let (start, mut gaps) = (Instant::now(), Vec::with_capacity(TRIAL_TICKS as usize));
    let mut last = start;
    for tick in 1..=TRIAL_TICKS {
        let mut longest = Duration::ZERO;
        while last < start + TRIAL_INTERVAL * tick {
            let earlier = std::mem::replace(&mut last, Instant::now());
            longest = longest.max(last - earlier);
        }
        gaps.extend((!longest.is_zero()).then_some(longest));
    }
    gaps.sort_unstable();
    Ok(gaps
        .get(gaps.len().saturating_sub(1) / 2)
        .copied()
        .filter(|it| *it < TRIAL_INTERVAL)
        .unwrap_or_default())
}
