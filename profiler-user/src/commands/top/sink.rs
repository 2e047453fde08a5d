//! The sink of `top`: it keeps the recent samples, and ends an interval for each refresh.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::place::Place;
use sgxprof_core::sample::{CodeLocation, Frame, ProgramId, Sample, Trigger};
use sgxprof_live::pipeline::{Interval, Round, Sink};
use sgxprof_profile::aggregate::ShownFrames;

use super::rows::CpuTimes;
use super::window::{EnclaveAddr, Window};

/// How far back the functions' shares go, unless refreshes are further apart.
const WINDOW: Duration = Duration::from_secs(10);

/// The recent samples of each process. The sink adds to them, and the refresh thread reads them.
#[derive(Clone)]
pub struct Windows {
    pub length: Duration,
    frames: ShownFrames,
    pub by_process: Arc<Mutex<HashMap<Pid, (ProgramId, Window)>>>,
}

impl Windows {
    pub fn new(delay: Duration, frames: ShownFrames) -> Self {
        Self { length: WINDOW.max(delay), frames, by_process: Arc::default() }
    }
}

/// What was measured between two refreshes.
pub struct RefreshData {
    /// The samples cover this span. The counters are read a little later.
    pub sampled: Range<Time>,
    pub cpu_times: HashMap<Pid, CpuTimes>,
    pub interval: Interval,
}

struct Tick {
    time: Time,
    pid: Pid,
    enclave: EnclaveAddr,
    place: Place,
    period: Duration,
}

pub struct TopSink {
    windows: Windows,
    /// The ticks that no round has reached yet, because some process is behind.
    early_ticks: Vec<Tick>,
    cpu_times: HashMap<Pid, CpuTimes>,
    sampled: Range<Time>,
    delay: Duration,
    due: Time,
    refresh_data: SyncSender<RefreshData>,
    pub lost_samples: u64,
}

impl TopSink {
    /// The first refresh is due after `first_delay`, and then one after each `delay`.
    pub fn new(
        windows: Windows,
        now: Time,
        [first_delay, delay]: [Duration; 2],
        refresh_data: SyncSender<RefreshData>,
    ) -> Self {
        Self {
            windows,
            early_ticks: Vec::new(),
            cpu_times: HashMap::new(),
            sampled: now..now,
            delay,
            due: now.plus(first_delay),
            refresh_data,
            lost_samples: 0,
        }
    }
}

fn enclave_of(sample: &Sample) -> EnclaveAddr {
    let in_enclave = |frame: &Frame| match frame {
        Frame::Native { code: Some(code), .. } if code.location == CodeLocation::Enclave => {
            Some(code.range.start)
        }
        _ => None,
    };
    sample.enclave?.base.or_else(|| sample.frames.iter().find_map(in_enclave))
}

impl Sink for TopSink {
    fn add(&mut self, sample: &Sample) -> Result<()> {
        let Trigger::Tick { period, .. } = sample.trigger else { return Ok(()) };
        let Sample { time, place, .. } = *sample;
        let (pid, enclave) = (sample.program.pid, enclave_of(sample));
        self.early_ticks.push(Tick { time, pid, enclave, place, period });
        let mut windows = self.windows.by_process.lock();
        let new =
            || (sample.program.id, Window::new(self.windows.length).showing(self.windows.frames));
        let (program, window) = windows.entry(pid).or_insert_with(new);
        *program = sample.program.id;
        window.add(sample, enclave, period);
        Ok(())
    }

    fn forget(&mut self, ended: ProgramId) {
        self.windows.by_process.lock().retain(|_, (program, _)| *program != ended);
    }

    fn end_round(&mut self, Round { until, .. }: Round) -> Result<bool> {
        for tick in self.early_ticks.extract_if(.., |tick| tick.time <= until) {
            let times = self.cpu_times.entry(tick.pid).or_default();
            *times.entry((tick.enclave, tick.place)).or_default() += tick.period;
        }
        self.sampled.end = until;
        let is_due = until >= self.due;
        if is_due {
            // Rounds end late, which must not add up. But after a stall there is nothing to catch up.
            self.due = self.due.plus(self.delay).max(until.plus(self.delay / 2));
        }
        Ok(is_due)
    }

    fn end_interval(&mut self, interval: Interval) -> Result<()> {
        self.lost_samples += interval.losses.ring_full + interval.losses.queue_full;
        let end = self.sampled.end;
        let sampled = mem::replace(&mut self.sampled, end..end);
        let cpu_times = mem::take(&mut self.cpu_times);
        if !interval.is_last {
            // While the refresh thread waits for a target, refreshes are skipped.
            let _ = self.refresh_data.try_send(RefreshData { sampled, cpu_times, interval });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use sgxprof_core::sample::Program;
    use sgxprof_profile::perf_data::example::tick;

    use super::*;

    #[test]
    fn a_tick_counts_in_the_refresh_of_its_own_time_and_an_ended_program_is_forgotten() {
        let at = |millis| Time(0).plus(Duration::from_millis(millis));
        let (delay, (sender, receiver)) = (Duration::from_secs(1), mpsc::sync_channel(2));
        let windows = Windows::new(delay, ShownFrames::Mixed);
        let mut sink = TopSink::new(windows.clone(), at(0), [delay; 2], sender);
        let program = Program { id: ProgramId(3), pid: Pid(7), ..Program::default() };
        for millis in [400, 900, 1300] {
            sink.add(&Sample { time: at(millis), ..tick(&program, &[]) }).unwrap();
        }
        for (millis, is_due) in [(500, false), (1000, true), (1500, false), (2000, true)] {
            assert_eq!(
                sink.end_round(Round { until: at(millis), is_complete: true }).unwrap(),
                is_due
            );
            if is_due {
                sink.end_interval(Interval::default()).unwrap();
            }
        }
        let millis =
            |measured: RefreshData| measured.cpu_times[&Pid(7)][&(None, Place::Host)].as_millis();
        assert_eq!(Vec::from_iter(receiver.try_iter().map(millis)), [2, 1]);
        assert_eq!(windows.by_process.lock().len(), 1);
        sink.forget(program.id);
        assert!(windows.by_process.lock().is_empty());
    }
}
