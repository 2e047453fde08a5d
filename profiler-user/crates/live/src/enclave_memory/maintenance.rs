//! The work of ordinary threads that keeps a process's spans and mirror up to date.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;

use super::access::*;
use super::mirror::MirrorManager;
use super::read_problem::NoMirror;
use super::spans::Spans;
use super::{EnclaveLayout, ProcessMemory};
use crate::tuning::{SLOW_MIRROR_START, SPAN_REVIEW_INTERVAL, SPAN_REVIEW_PAUSE_FACTOR};

/// What ordinary threads keep of a process, under a lock.
#[derive(Debug, Default)]
pub(super) struct Maintenance {
    mirrors: MirrorManager,
    reviewed: Time,
    pause: Duration,
}

/// What other threads may know of the [`Maintenance`] without its lock. Only the holder of the lock
/// writes to it.
#[derive(Debug, Default)]
pub(super) struct MaintenanceSchedule {
    regular_review: AtomicU64,
    /// When the spans may be read again, if a read has failed.
    earliest_review: AtomicU64,
    /// When the mirror needs attention, if the machine has paged.
    mirror: AtomicU64,
    is_mirror_settled: AtomicBool,
    /// Whether a mirror was refused before any read had to be skipped for it.
    has_unreported_refusal: AtomicBool,
}

impl MaintenanceSchedule {
    /// Whether the present spans have a mirror, or are known to get none.
    #[inline]
    pub(super) fn is_mirror_settled(&self) -> bool {
        self.is_mirror_settled.load(Relaxed)
    }
}

impl ProcessMemory {
    /// Takes note that an enclave's code has been mapped here, possibly where another's was.
    pub fn note_enclave_code(&self, range: &Range<Addr>) {
        self.has_new_span.fetch_or(!self.layout.load().spans.cover(range), Relaxed);
        let mut state = self.maintenance.lock();
        state.mirrors.suspect_new_enclave();
        self.update_schedule(&state);
    }

    /// Whether [`maintain`](Self::maintain) has something to do. It takes no lock, and makes no
    /// system call.
    pub fn needs_maintenance(&self, now: Time) -> bool {
        let schedule = &self.schedule;
        let has_come = |time: &AtomicU64| Time(time.load(Relaxed)) <= now;
        self.has_new_span.load(Relaxed)
            || has_come(&schedule.regular_review)
            || (self.has_failed_read.load(Relaxed) && has_come(&schedule.earliest_review))
            || (has_come(&schedule.mirror) && self.access.has_paged_since_boot())
            || (schedule.has_unreported_refusal.load(Relaxed) && self.skipped_reads() > 0)
    }

    /// Reviews the spans, and starts or ends a mirror. It does not wait for a mirror, but reading
    /// the process's mappings can wait for a lock that the process holds.
    pub fn maintain(&self) {
        let mut state = self.maintenance.lock();
        if !self.has_new_span.load(Relaxed) && self.has_nothing_to_maintain(&state) {
            return;
        }
        self.access.check_for_paging();
        let wait =
            if self.has_failed_read.load(Relaxed) { Duration::ZERO } else { SPAN_REVIEW_INTERVAL };
        self.review_if_due(&mut state, wait);
        state.mirrors.end_if_charged(&*self.access);
        self.advance_mirror(&mut state, Duration::ZERO);
    }

    /// Waits until it is known whether the enclaves can be read, before a command begins.
    pub fn await_mirror(&self) {
        self.maintain();
        let mut state = self.maintenance.lock();
        self.advance_mirror(&mut state, SLOW_MIRROR_START);
        if state.mirrors.is_starting() {
            self.access.report_missing_mirror(NoMirror::Slow);
        }
    }

    fn has_nothing_to_maintain(&self, state: &Maintenance) -> bool {
        self.layout.load().spans.is_empty() && state.mirrors.is_empty()
    }

    /// Reads the spans again if `wait` has passed since the last time, and returns whether it did.
    pub(super) fn review_if_due(&self, state: &mut Maintenance, wait: Duration) -> bool {
        let began = self.access.now();
        let is_due = self.has_new_span.swap(false, Relaxed)
            || began.since(state.reviewed) >= wait.max(state.pause);
        if is_due {
            self.has_failed_read.store(false, Relaxed);
            let spans = if self.is_gone() { Spans::default() } else { self.access.spans() };
            state.mirrors.review(&*self.access, spans != self.layout.load().spans);
            self.layout.publish(EnclaveLayout { spans, mirror: state.mirrors.memory().cloned() });
            state.reviewed = self.access.now();
            state.pause = SPAN_REVIEW_PAUSE_FACTOR * state.reviewed.since(began);
            self.update_schedule(state);
        }
        is_due
    }

    /// Starts a mirror if one is needed, and waits for it until it is `patience` old.
    pub(super) fn advance_mirror(&self, state: &mut Maintenance, patience: Duration) {
        if !self.access.has_paged_since_boot() {
            return;
        }
        // Readers read nothing until somebody has asked this.
        self.access.find_out_preemption();
        let layout = self.layout.load();
        state.mirrors.advance(&*self.access, &layout.spans, patience);
        let mirror = state.mirrors.memory();
        let address = |memory: &Arc<AnyMirrorMemory>| Arc::as_ptr(memory).cast::<()>();
        if layout.mirror.as_ref().map(address) != mirror.map(address) {
            let spans = layout.spans.clone();
            self.layout.publish(EnclaveLayout { spans, mirror: mirror.cloned() });
        }
        drop(layout);
        self.layout.free_unused();

        let (refusal, has_skipped) = (state.mirrors.refusal, self.skipped_reads() > 0);
        if let Some(why) = refusal.filter(|_| has_skipped) {
            self.access.report_missing_mirror(why);
        }
        self.schedule.has_unreported_refusal.store(refusal.is_some() && !has_skipped, Relaxed);
        self.update_schedule(state);
    }

    pub(super) fn update_schedule(&self, state: &Maintenance) {
        let (schedule, is_idle) = (&self.schedule, self.has_nothing_to_maintain(state));
        for (slot, time) in [
            (&schedule.regular_review, state.reviewed.plus(SPAN_REVIEW_INTERVAL.max(state.pause))),
            (&schedule.earliest_review, state.reviewed.plus(state.pause)),
            (&schedule.mirror, state.mirrors.due()),
        ] {
            slot.store(if is_idle { Time::FOREVER } else { time }.0, Relaxed);
        }
        schedule.is_mirror_settled.store(state.mirrors.is_settled(), Relaxed);
    }
}
