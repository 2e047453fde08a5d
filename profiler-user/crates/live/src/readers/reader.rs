//! A reader thread's work: each record of one CPU's ring becomes a capture.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;
use sgxprof_core::addr::Addr;
use sgxprof_core::enclave::StateError;
use sgxprof_core::ids::{Cpu, KernelPid, Time};
use sgxprof_core::memory::Memory;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::record::{RawSample, TimerRecord};
use sgxprof_core::sampler::{
    Boundary, CaptureHeader, Parking, Process, Sampler, SamplingLimits, WhyUnread,
};
use sgxprof_ebpf::counters::Kind;
use sgxprof_ebpf::thread::{State, ThreadState};
use sgxprof_os::clock;

use super::jitter::Jitter;
use super::meter::{Charge, Meter};
use super::parking::{ParkCheck, SchedulerUsage};
use super::period::Periods;
use super::priority::Policies;
use super::queue::Sender;
use super::readiness::Readiness;
use super::view::Views;
use super::watchdog::ReaderScheduling;
use crate::bpf::{PerfEvent, Ring, TickArrays};
use crate::tuning::MAX_HANDOVER;

/// Tells the request to stop from the timer.
pub const STOP: u64 = 1;

/// What all readers are given.
#[derive(Clone)]
pub struct ReaderContext {
    pub shared: Arc<TickArrays>,
    pub views: Arc<Views>,
    pub wakeup: Arc<EventFd>,
    pub limits: Arc<SamplingLimits>,
    pub call_graph: CallGraph,
}

/// What one CPU's readers have done so far.
#[derive(Default)]
pub struct Progress {
    /// The time of the last sample that has been dealt with.
    pub done_until: AtomicU64,
    pub seen: AtomicU64,
    /// How many of the timer's samples have been queued.
    pub ticks_queued: AtomicU64,
    /// This rises when samples are lost for any cause, before a later one is queued.
    pub gaps: AtomicU64,
    /// The records that the kernel has reported as lost. It does so only with its next one.
    pub ring_full: AtomicU64,
    pub queue_full: AtomicU64,
    pub throttled: AtomicU64,
    /// The latest target that had a real-time thread here, and when that was noticed.
    pub realtime_pid: AtomicU32,
    pub realtime_at: AtomicU64,
    /// The latest target that ran here while the reader had no pin.
    pub missed_pid: AtomicU32,
}

pub struct Reader {
    cpu: Cpu,
    shared: Arc<TickArrays>,
    views: Arc<Views>,
    progress: Arc<Progress>,
    wakeup: Arc<EventFd>,
    sender: Sender,
    sampler: Sampler,
    limits: Arc<SamplingLimits>,
    meter: Arc<Meter>,
    /// Its CPU time when it took the previous sample up, unless that had to wait for rules.
    metered: Option<Duration>,
    periods: Periods,
    jitter: Jitter,
    policies: Policies,
    /// Takes the top of a host stack that the kernel has not copied.
    window: Box<[u8]>,
    /// The number of the last tick that it has dealt with.
    ticks_passed: u64,
    readiness: Readiness,
}

impl Reader {
    /// The CPU's timer must have this `interval`, and must not be running yet.
    pub fn new(
        cpu: Cpu,
        ReaderContext { shared, views, wakeup, limits, call_graph }: ReaderContext,
        interval: Duration,
        sender: Sender,
        progress: Arc<Progress>,
        meter: Arc<Meter>,
    ) -> Self {
        Self {
            cpu,
            ticks_passed: shared.latest_tick(cpu).count,
            shared,
            views,
            progress,
            wakeup,
            sender,
            sampler: Sampler::new(call_graph, Arc::clone(&limits)),
            limits,
            meter,
            metered: None,
            periods: Periods::new(interval),
            jitter: Jitter::new(interval),
            policies: Policies::default(),
            window: vec![0; call_graph.host_window_bytes().into()].into(),
            readiness: Readiness::default(),
        }
    }

    /// A thread's first load allocates.
    pub fn warm_up(&self) {
        drop(self.views.current.load());
    }

    pub fn run(
        mut self,
        mut ring: Ring,
        timer: &PerfEvent,
        scheduling: &ReaderScheduling,
        wakers: &Epoll,
    ) {
        let mut woken = [EpollEvent::empty(); 2];
        loop {
            self.readiness.sleeps(|| SchedulerUsage::now().switches, clock::now());
            let count = wakers.wait(&mut woken, EpollTimeout::NONE).unwrap_or_else(|_| {
                // We have been stopped or frozen, and the threads of the ticks so far have run on.
                self.readiness.since = clock::now();
                0
            });
            loop {
                let ticks = self.shared.latest_tick(self.cpu).count;
                let Some(oldest) = ring.oldest() else {
                    // Those that we have not seen by now were dropped.
                    if std::mem::replace(&mut self.ticks_passed, ticks) < ticks
                        && scheduling.is_pinned()
                    {
                        self.progress.gaps.fetch_add(1, Ordering::Release);
                    }
                    break;
                };
                scheduling.run_watched(|now| self.handle(oldest.bytes, scheduling, now));
            }
            if let Some(interval) = self.jitter.change(self.limits.interval())
                && timer.set_period(interval).is_ok()
            {
                self.periods.interval = interval;
            }
            let is_end =
                |woken: &EpollEvent| woken.data() == STOP || woken.events() != EpollFlags::EPOLLIN;
            if woken[..count].iter().any(is_end) {
                return;
            }
        }
    }

    fn handle(&mut self, record: &[u8], scheduling: &ReaderScheduling, taken_up: Time) {
        let progress = &self.progress;
        let mut sample = match TimerRecord::parse(record) {
            Some(TimerRecord::Sample(sample)) => sample,
            Some(TimerRecord::Throttled) => {
                progress.throttled.fetch_add(1, Ordering::Relaxed);
                progress.gaps.fetch_add(1, Ordering::Release);
                return;
            }
            Some(TimerRecord::Lost(count)) => {
                progress.ring_full.fetch_add(count, Ordering::Relaxed);
                progress.gaps.fetch_add(1, Ordering::Release);
                return;
            }
            None => return,
        };
        let began = SchedulerUsage::now();
        self.readiness.count(began.switches, clock::now);
        let is_realtime = self.policies.is_realtime(sample.task.tid, taken_up);
        // A real-time reader that was waiting when the tick came runs before an ordinary thread can.
        let since_the_tick =
            !is_realtime && sample.time > self.readiness.since.max(scheduling.parks_since());
        // After a drop this number is too low, which only makes the sample seem older.
        self.ticks_passed += 1;
        let tick = self.shared.latest_tick(self.cpu);
        let usage = (tick.usage_of == self.ticks_passed).then_some(tick.usage);
        // Ticks that one thread took in a row can share the state in which it is now.
        let is_recent = taken_up < sample.time.plus(MAX_HANDOVER);
        let since_the_tick = since_the_tick && is_recent;
        let oldest_usable = tick.same_since.max(if is_recent { 0 } else { tick.count });
        let tick = (self.ticks_passed >= oldest_usable).then_some(tick);
        let mut parking = ParkCheck {
            shared: &self.shared,
            cpu: self.cpu,
            tick,
            began,
            since_the_tick,
            is_realtime,
        };

        let views = self.views.current.load();
        let view = views.get(&sample.task.pid).map(|view| &**view);
        let is_pinned = scheduling.is_pinned();
        if view.is_some() && is_realtime {
            progress.realtime_pid.store(sample.task.pid.0, Ordering::Relaxed);
            progress.realtime_at.store(taken_up.0, Ordering::Relaxed);
        } else if view.is_some() && !is_pinned {
            progress.missed_pid.store(sample.task.pid.0, Ordering::Relaxed);
        }
        self.sampler.capture.header = CaptureHeader {
            time: sample.time,
            cpu: self.cpu,
            task: sample.task,
            kernel_pid: tick.map(|tick| KernelPid(tick.kernel_pid)),
            interval: self.periods.interval,
            period: match sample.event {
                None if is_pinned && !is_realtime => {
                    self.jitter.count(sample.time, taken_up);
                    self.periods.next(sample.time, began.cpu_time)
                }
                None => self.periods.interval,
                Some(_) => Duration::ZERO,
            },
            // Seen from another CPU, the entry may be half written.
            usage: usage.filter(|_| is_pinned),
            trapped_at: sample.trapped_at(),
            event: sample.event,
            generation: view.map(|view| view.generation).unwrap_or_default(),
            ..CaptureHeader::default()
        };
        self.sampler.may_copy = self.sender.has_room_for_copies();
        let is_latest = tick.is_some_and(|tick| self.ticks_passed >= tick.count);
        let own_tick = tick.filter(|_| since_the_tick || is_latest);
        let at = sample
            .event
            .map(|source| source.at)
            .or(own_tick.map(|source| source.at))
            .unwrap_or_default();
        let memory = view.map(|view| view.memory.for_sample(sample.task.tid, tcs_of(&sample, at)));
        let has_skipped_read = || memory.as_ref().is_some_and(|memory| memory.has_skipped_read());
        self.sampler.may_read_enclaves = self.limits.reads_enclaves && !has_skipped_read();
        self.sampler.capture.polls.clear();
        self.sampler.capture.polls.extend(sample.poll());
        if let (Some(user), Some(memory), Some(_)) = (&mut sample.user, &memory, sample.event)
            && user.stack.bytes.is_empty()
            && parking.since_the_tick()
        {
            let len = memory.read_until_unreadable(user.stack.start, &mut self.window);
            user.stack.bytes = &self.window[..parking.confirm().map_or(0, |()| len)];
        }
        let process = Process::new(view, memory.as_ref());
        loop {
            self.sampler.sample(&sample, at, &process, &mut parking);
            if !(self.sampler.may_read_enclaves && has_skipped_read()) {
                break;
            }
            self.sampler.stop_reading_enclaves();
        }
        self.readiness.count(parking.began.switches, clock::now);

        if !self.sender.send(&self.sampler.capture) {
            progress.queue_full.fetch_add(1, Ordering::Relaxed);
            progress.gaps.fetch_add(1, Ordering::Release);
        } else {
            progress.ticks_queued.fetch_add(sample.event.is_none().into(), Ordering::Relaxed);
            if let Some(interpreter) = view.and_then(|view| view.interpreter.as_ref()) {
                interpreter.reader.note_sent(&self.sampler.capture.interpreted);
            }
        }
        // A thread in the kernel goes on for a while, and so does one that a reader has to wait for,
        // or that takes a later tick.
        let is_prompt = since_the_tick && is_latest && !sample.in_kernel;
        let handover = if is_prompt { taken_up.since(sample.time) } else { Duration::ZERO };
        let earlier = std::mem::replace(
            &mut self.metered,
            (!self.sampler.awaits_rules()).then_some(began.cpu_time),
        );
        self.meter.add(Charge {
            period: sample.event.is_none().then_some(self.sampler.capture.header.period),
            reading: earlier
                .map_or(Duration::ZERO, |earlier| began.cpu_time.saturating_sub(earlier)),
            handover,
            parked: handover + clock::now().since(taken_up),
        });
        progress.seen.fetch_add(1, Ordering::Relaxed);
        progress.done_until.store(sample.time.0, Ordering::Release);
        // After an exec, or with a reused id, the view is that of the process before.
        let is_stale = self.sampler.capture.header.boundary
            == Boundary::Unread(WhyUnread::State(StateError::Gone));
        if memory.as_ref().is_none_or(|memory| memory.awaits_maintenance())
            || is_stale
            || self.sampler.awaits_rules()
            || self.sender.is_filling()
        {
            // The counter cannot overflow, and the collector comes by itself in any case.
            let _ = self.wakeup.write(1);
        }
    }
}

/// The TCS of the enclave that the thread is in, or whose OCALL it serves.
fn tcs_of(sample: &RawSample, at: ThreadState) -> Option<Addr> {
    let is_traced = sample.is(Kind::Aex) || sample.is(Kind::Ocall) || at.is(State::InOcall);
    let shown = sample.user.as_ref().and_then(|user| user.aex).map(|aex| aex.tcs);
    shown.or((is_traced && at.tcs != 0).then_some(Addr(at.tcs)))
}
