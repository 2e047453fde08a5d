//! Estimates how many context switches our breakpoints slow down. A probe on every switch would cost
//! more than that, so the scheduler's count is taken with each tick.

use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{Cpu, Pid, Time};
use sgxprof_core::sampler::CaptureHeader;

use crate::bpf::Breakpoints;

/// The process and the time of each CPU's latest tick.
#[derive(Default)]
pub struct LatestTicks(FxHashMap<Cpu, (Pid, Time)>);

impl LatestTicks {
    /// Returns whether the tick's process seems to have its CPU to itself. The ticks of all
    /// processes must come in order.
    pub fn add(&mut self, tick: &CaptureHeader) -> bool {
        self.0.insert(tick.cpu, (tick.task.pid, tick.time)).is_some_and(|(pid, time)| {
            pid == tick.task.pid && tick.time.since(time) < tick.interval * 3 / 2
        })
    }
}

#[derive(Default)]
pub struct SlowedSwitches {
    counted: u64,
    /// The CPU time of the threads that have breakpoints, and the part for which switches are known.
    all_time: Duration,
    counted_time: Duration,
}

impl SlowedSwitches {
    /// Adds a tick of a thread that has `breakpoints`.
    pub fn add(&mut self, tick: &CaptureHeader, breakpoints: Breakpoints, has_cpu_to_itself: bool) {
        self.all_time += tick.period;
        let Some(switches) = tick.switches else { return };
        self.counted_time += tick.period;
        // Between two threads that have inherited the same breakpoints, the kernel leaves them in
        // place. Such switches are the usual ones on a CPU that the process has to itself.
        if breakpoints == Breakpoints::Own || !has_cpu_to_itself {
            self.counted += switches;
        }
    }

    pub fn estimate(&self) -> u64 {
        let time = self.counted_time.max(Duration::from_nanos(1));
        (self.counted as f64 * self.all_time.div_duration_f64(time)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate for 100 ticks of one thread, of which every second knows of 10 switches.
    fn estimate(breakpoints: Breakpoints, intervals_apart: u32) -> u64 {
        let (mut all, mut latest) = (SlowedSwitches::default(), LatestTicks::default());
        let interval = Duration::from_millis(2);
        for number in 0..100 {
            let time = Time(0).plus(interval * intervals_apart * number);
            let switches = (number % 2 == 1).then_some(10);
            let tick =
                CaptureHeader { time, interval, period: interval, switches, ..Default::default() };
            all.add(&tick, breakpoints, latest.add(&tick));
        }
        all.estimate()
    }

    #[test]
    fn only_switches_that_move_breakpoints_count_and_unknown_ones_are_estimated() {
        let cases =
            [(Breakpoints::Own, 1), (Breakpoints::Inherited, 1), (Breakpoints::Inherited, 3)];
        assert_eq!(cases.map(|(how, apart)| estimate(how, apart)), [1000, 0, 1000]);
        assert_eq!(SlowedSwitches::default().estimate(), 0);
    }
}
