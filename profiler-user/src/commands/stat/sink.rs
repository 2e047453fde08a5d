//! The sink of `stat`: it adds the CPU time up by place, and keeps the kernel's counts.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::Event;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::place::Place;
use sgxprof_core::sample::{ProgramId, Sample, Trigger};
use sgxprof_live::pipeline::{Interval, Round, Sink};
use sgxprof_os::kernel::Kernel;
use sgxprof_profile::aggregate::TickCounts;
use sgxprof_profile::report::{FAULT_HANDLER, Times};
use sgxprof_profile::schema::Totals;

use crate::totals::{Counts, RecordedEvents};

pub struct StatSink {
    events: RecordedEvents,
    counts: Counts,
    /// The code of the driver's fault handler. It is absent if the kernel hides its addresses.
    fault_handler: Option<Vec<Range<Addr>>>,
    paging_nanos: u64,
    /// All intervals so far, as one.
    interval: Interval,
    /// The time so far, for another thread to show.
    pub cpu_nanos: Arc<AtomicU64>,
}

pub struct Counted {
    pub totals: Totals,
    pub ticks: TickCounts,
    pub times: Times,
}

impl StatSink {
    pub fn new(events: RecordedEvents) -> Self {
        let handler = |_| Kernel::symbols_with_modules().ranges(|name| name == FAULT_HANDLER);
        Self::with_handler(events, Kernel::running().map(handler))
    }

    fn with_handler(events: RecordedEvents, fault_handler: Option<Vec<Range<Addr>>>) -> Self {
        let (counts, interval, cpu_nanos) = Default::default();
        Self { events, counts, fault_handler, paging_nanos: 0, interval, cpu_nanos }
    }

    pub fn finish(self, span: Range<Time>) -> Counted {
        let totals = self.counts.totals(&self.events, Some(&self.interval), span);
        let ticks = self.counts.samples.ticks;
        let [enclave, host, kernel, profiler] =
            [Place::Enclave, Place::Host, Place::Kernel, Place::Profiler]
                .map(|place| ticks.of(place).value);
        let times = Times {
            cpu_nanos: Some(enclave + host + kernel),
            enclave_nanos: Some(enclave),
            host_nanos: Some(host),
            kernel_nanos: Some(kernel - self.paging_nanos),
            paging_nanos: self.fault_handler.map(|_| self.paging_nanos),
            profiler_nanos: Some(profiler),
            blocked_nanos: totals.events.get(&Event::OffCpu).and_then(|waits| waits.nanos),
            // Only a stack tells an idle helper thread from the program's own.
            idle_nanos: None,
            ..Times::default()
        };
        Counted { totals, ticks, times }
    }
}

impl Sink for StatSink {
    fn add(&mut self, sample: &Sample) -> Result<()> {
        let Trigger::Tick { period, .. } = sample.trigger else { return Ok(()) };
        // No stack was wanted, so none has a flaw.
        self.counts.samples.add(&Sample { flaw: None, enclave: None, ..*sample }, &[]);
        let mut handler = self.fault_handler.iter().flatten();
        if sample.place == Place::Kernel
            && handler.any(|code| sample.kernel_frames.iter().any(|at| code.contains(at)))
        {
            self.paging_nanos += nanos(period);
        }
        Ok(())
    }

    fn forget(&mut self, _: ProgramId) {}

    fn end_round(&mut self, _: Round) -> Result<bool> {
        self.cpu_nanos.store(self.counts.samples.ticks.total().value, Ordering::Relaxed);
        Ok(false)
    }

    fn end_interval(&mut self, interval: Interval) -> Result<()> {
        self.interval.extend(&interval);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sgxprof_core::cause::Cause;
    use sgxprof_core::event::EventSet;
    use sgxprof_core::ids::Pid;
    use sgxprof_core::sample::Program;
    use sgxprof_profile::perf_data::example::tick;

    use super::*;

    fn counted(fault_handler: Option<Range<Addr>>) -> Counted {
        let events =
            RecordedEvents { wanted: EventSet::ALL, refusal: Some("there is no BTF".into()) };
        let mut sink = StatSink::with_handler(events, fault_handler.map(|code| vec![code]));
        let program = Program { id: ProgramId(0), pid: Pid(7), container: None, runtime: None };
        let in_handler = [Addr(0x900), Addr(0x110)];
        for (place, kernel_frames, nanos) in [
            (Place::Enclave, &[][..], 1),
            (Place::Host, &[], 20),
            (Place::Kernel, &[Addr(0x200)], 300),
            (Place::Kernel, &in_handler, 4000),
            (Place::Profiler, &in_handler, 50_000),
        ] {
            let trigger =
                Trigger::Tick { period: Duration::from_nanos(nanos), is_transition: false };
            let flaw = Some(Cause::PRODUCTION);
            sink.add(&Sample { place, kernel_frames, trigger, flaw, ..tick(&program, &[]) })
                .unwrap();
        }
        sink.finish(Time(0)..Time(1))
    }

    #[test]
    fn each_tick_counts_in_one_place_and_what_is_not_measured_is_not_zero() {
        let places = |times: Times| {
            [
                times.enclave_nanos,
                times.host_nanos,
                times.kernel_nanos,
                times.paging_nanos,
                times.cpu_nanos,
            ]
        };
        let Counted { totals, times, .. } = counted(Some(Addr(0x100)..Addr(0x200)));
        assert_eq!(places(times), [1, 20, 300, 4000, 4321].map(Some));
        assert_eq!((times.profiler_nanos, times.blocked_nanos), (Some(50_000), None));
        assert!(totals.degraded.is_empty() && totals.notices.is_empty());
        assert_eq!(totals.events[&Event::Ocall].not_measured, ["there is no BTF"]);
        assert_eq!(places(counted(None).times)[2..4], [Some(4300), None]);
    }
}
