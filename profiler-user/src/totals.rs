//! Puts the totals of a file, a whole recording or `stat` together, from its samples and its interval.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sgxprof_core::cause::Cause;
use sgxprof_core::event::{Event, EventSet, Row};
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::text::counted;
use sgxprof_live::events::{Coverage, EventCounts};
use sgxprof_live::pipeline::{Interval, Losses};
use sgxprof_os::epc::epc_bytes;
use sgxprof_profile::aggregate::{SampleTotals, TickCounts, Weight};
use sgxprof_profile::schema::{
    COUNTED_EARLIER, Estimate, EventTotals, Histogram, NO_ENCLAVE, PagedEnclave, Paging,
    TOTALS_VERSION, Totals, by_key,
};

/// The events of `-e`.
#[derive(Clone)]
pub struct RecordedEvents {
    pub wanted: EventSet,
    /// Why none but `cpu` can be measured.
    pub refusal: Option<String>,
}

/// What the samples of a file or of a whole recording add up to.
#[derive(Default)]
pub struct Counts {
    pub samples: SampleTotals,
    /// Its value is the CPU time of those samples.
    pub lost_to_full_disk: Weight,
    /// The ticks that are known to be in the file.
    written_ticks: TickCounts,
}

impl Counts {
    /// Notes that every sample so far is in the file.
    pub fn confirm_written(&mut self) {
        self.written_ticks.clone_from(&self.samples.ticks);
    }

    /// Notes that the rest, which are `samples` of all events, will never get there.
    pub fn lose_unwritten(&mut self, samples: u64) {
        let value = self.samples.ticks.total().value - self.written_ticks.total().value;
        self.lost_to_full_disk += Weight { samples, value };
        self.samples.ticks.clone_from(&self.written_ticks);
    }

    /// `interval` is absent if an earlier file has had its counters and losses.
    pub fn totals(
        &self,
        events: &RecordedEvents,
        interval: Option<&Interval>,
        span: Range<Time>,
    ) -> Totals {
        let losses = interval.map(|interval| interval.losses).unwrap_or_default();
        let lost = [
            (Cause::RING_FULL, losses.ring_full),
            (Cause::QUEUE_FULL, losses.queue_full),
            (Cause::PROCESS_STUCK, losses.process_stuck),
            (Cause::DISK_FULL, self.lost_to_full_disk.samples),
        ];
        let lost = BTreeMap::from_iter(lost.into_iter().filter(|(_, count)| *count > 0));
        let causes = self.samples.causes().chain(lost.keys().copied());
        let counts = interval.and_then(|interval| interval.events.as_ref());
        let why_uncounted = events.refusal.as_deref().unwrap_or(COUNTED_EARLIER);
        let of_event = |event| match counts {
            Some(counts) => (event, self.event_totals(event, counts)),
            None => (event, not_measured(vec![why_uncounted.into()])),
        };
        let enclaves = self.samples.enclaves();
        let pids = BTreeSet::from_iter(enclaves.iter().map(|enclave| enclave.pid));
        let processes = interval.map(|it| it.processes.families(|pid| pids.contains(&pid)));
        let mut totals = Totals {
            version: TOTALS_VERSION,
            started_nanos: span.start.0,
            duration_nanos: nanos(span.end.since(span.start)),
            whole_run: Some(false),
            degraded: by_key(&self.samples.ticks.degraded),
            lost: by_key(&lost),
            lost_nanos: (events.wanted.has(Event::Cpu))
                .then(|| nanos(losses.time) + self.lost_to_full_disk.value),
            cost: None,
            causes: causes.map(|cause| (cause.key.into(), cause.text.into())).collect(),
            enclaves,
            processes: processes.unwrap_or_default(),
            memory: interval.map(|interval| interval.memory.clone()).unwrap_or_default(),
            events: events
                .wanted
                .iter()
                .filter(|event| *event != Event::Cpu)
                .map(of_event)
                .collect(),
            histograms: (counts.iter().flat_map(|counts| counts.totals.rows.iter()))
                .filter(|(row, _)| events.wanted.has(row.event))
                .filter_map(|(row, times)| Histogram::of(row.event, row.group, &row.name, times))
                .collect(),
            notices: Vec::new(),
        };
        totals.notices =
            notices(&totals, losses, counts.is_some_and(|counts| counts.has_simulation));
        totals
    }

    fn event_totals(&self, event: Event, counts: &EventCounts) -> EventTotals {
        let Coverage { is_measured, gaps } =
            counts.coverage.get(&event).cloned().unwrap_or_default();
        let mut gaps = Vec::from_iter(gaps);
        // A file of a series can end after an enclave is built, and before it is noticed.
        let has_pages = matches!(event, Event::Epc | Event::Memory)
            && counts.totals.rows.iter().any(|(name, _)| name.event == event);
        if !is_measured && !has_pages {
            let why = match (counts.has_real_enclave, counts.has_simulation) {
                (true, _) => "the enclave ended before its probes were set",
                (_, true) => "a simulation has no EPC",
                _ => NO_ENCLAVE,
            };
            gaps.extend(gaps.is_empty().then(|| why.into()));
            return not_measured(gaps);
        }
        let rows = counts.totals.rows.iter().filter(|(name, _)| name.event == event);
        let rows = rows.map(|(name, times)| Row::new(event, name.group, name.name.clone(), times));
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(Row::rank);
        let (count, total_nanos) = Row::total(event, &rows);
        let is_call = matches!(event, Event::Ocall | Event::Ecall);
        let of_event = |counts: &BTreeMap<Event, u64>| counts.get(&event).copied().unwrap_or(0);
        EventTotals {
            count: Some(count),
            nanos: total_nanos,
            not_measured: gaps,
            idle: self.samples.idle_parts(event, &rows),
            rows,
            probe_nanos: counts.empty_call_nanos.filter(|_| is_call),
            unfinished: (counts.unfinished.get(&event))
                .map(|open| Estimate { count: open.count, nanos: open.time.map(nanos) }),
            begun_earlier: is_call.then(|| of_event(&counts.totals.unmatched)),
            slow_missed: of_event(&counts.totals.slow_missed),
            paging: (event == Event::Epc).then(|| paging(counts)),
            ..self.samples.of_event(event)
        }
    }
}

fn not_measured(reasons: Vec<String>) -> EventTotals {
    EventTotals { not_measured: reasons, ..EventTotals::default() }
}

fn paging(counts: &EventCounts) -> Paging {
    let enclaves = counts.totals.enclaves.iter().map(|(&(pid, base), paging)| PagedEnclave {
        pid,
        base,
        pages_built: paging.pages_built,
        distinct_pages: paging.distinct_pages,
        repeated_pages: paging.repeated_pages,
        untracked_faults: paging.untracked_faults,
        page_ins: paging.page_ins,
        evictions: counts.counts_evictions.then_some(paging.evictions),
    });
    Paging {
        epc_bytes: epc_bytes(),
        ksgxd_nanos: counts.ksgxd_time.map(nanos),
        enclaves: enclaves.collect(),
        other_evictions: counts.counts_evictions.then_some(counts.totals.other_evictions),
    }
}

fn notices(totals: &Totals, losses: Losses, has_simulation: bool) -> Vec<String> {
    let mut notices = Vec::new();
    if totals.causes.contains_key(Cause::PRODUCTION.key) {
        notices.push(
            "The CPU lets nobody read a production enclave, so its time shows as [enclave]. To see \
             its functions, sign and start it as a debug enclave. That protects nothing, so give it \
             no real secrets."
                .into(),
        );
    }
    let is_counted = |event| totals.events.get(event).is_some_and(|totals| totals.count.is_some());
    if has_simulation && [Event::Ocall, Event::Ecall].iter().any(is_counted) {
        notices.push(
            "This is a simulation. On hardware, each call also has to leave and enter the enclave, \
             which costs thousands of cycles each way."
                .into(),
        );
    }
    let without_file = totals.enclaves.iter().find_map(|enclave| {
        Some((enclave.pid, enclave.images.iter().find(|image| image.lacks_file)?))
    });
    if let Some((pid, image)) = without_file {
        let id = image.build_id.as_ref().map_or(String::new(), |id| format!(" (build id {id})"));
        notices.push(format!(
            "No file matches the enclave image at {} in process {pid}{id}, so only its exported \
             functions have names. Name its ELF file with --image.",
            image.address
        ));
    }
    if losses.process_stuck > 0 {
        notices.push(format!(
            "A target's file system or memory did not answer, so {} of that process could not be \
             finished. Look for a hung mount, such as NFS or FUSE, among its files.",
            counted(losses.process_stuck, "sample")
        ));
    }
    if losses.timer_pauses > 0 {
        notices.push(format!(
            "The kernel throttled the sampling timer {}, and the samples lost in those pauses are \
             not counted. Lower -F, or raise kernel.perf_event_max_sample_rate.",
            counted(losses.timer_pauses, "time")
        ));
    }
    if losses.reports_dropped > 0 {
        notices.push(format!(
            "The kernel dropped reports of new processes and mappings {}, so short-lived \
             processes may be missing.",
            counted(losses.reports_dropped, "time")
        ));
    }
    notices
}
