//! Estimates how many context switches our breakpoints slow down. A probe on every switch would cost
//! more than that, so the scheduler's count is taken with each tick.

use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{Cpu, Pid, Time};
use sgxprof_core::sampler::CaptureHeader;

use crate::bpf::Breakpoints;

#[derive(Default)]
pub struct SlowedSwitches {
    /// The process and the time of each CPU's latest tick.
    latest: FxHashMap<Cpu, (Pid, Time)>,
    counted: u64,
    /// The CPU time of the threads that have breakpoints, and the part for which switches are known.
    all_time: Duration,
    counted_time: Duration,
}

impl SlowedSwitches {
    /// `breakpoints` are those of the capture's thread.
    pub fn add(&mut self, header: &CaptureHeader, breakpoints: Option<Breakpoints>) {
        if header.event.is_some() {
            return;
        }
        let previous = self.latest.insert(header.cpu, (header.task.pid, header.time));
        let Some(breakpoints) = breakpoints else { return };
        self.all_time += header.period;
        let Some(switches) = header.switches else { return };
        self.counted_time += header.period;
        // Between two threads that have inherited the same breakpoints, the kernel leaves them in
        // place. Such switches are the usual ones on a CPU that the process has to itself.
        let has_cpu_to_itself = previous.is_some_and(|(pid, time)| {
            pid == header.task.pid && header.time.since(time) < header.interval * 3 / 2
        });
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
    fn estimate(breakpoints: Option<Breakpoints>, intervals_apart: u32) -> u64 {
        let (mut all, interval) = (SlowedSwitches::default(), Duration::from_millis(2));
        for tick in 0..100 {
            let time = Time(0).plus(interval * intervals_apart * tick);
            let switches = (tick % 2 == 1).then_some(10);
            all.add(
                &CaptureHeader {
                    time,
                    interval,
                    period: interval,
                    switches,
                    ..CaptureHeader::default()
                },
                breakpoints,
            );
        }
        all.estimate()
    }

    #[test]
    fn only_switches_that_move_breakpoints_count_and_unknown_ones_are_estimated() {
        let [own, inherited] = [Breakpoints::Own, Breakpoints::Inherited].map(Some);
        let cases = [(None, 1), (own, 1), (inherited, 1), (inherited, 3)];
        assert_eq!(cases.map(|(how, apart)| estimate(how, apart)), [0, 1000, 0, 1000]);
    }
}
