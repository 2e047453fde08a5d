//! Adds up the totals of many files.
//!
//! The files of one run have the same processes, and what was under way at the end of one has gone on
//! in the next. The processes of different runs stay apart, whatever their ids.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use sgxprof_core::event::{self, Durations, Event, Group, Row};
use sgxprof_core::process_history::{ProcessHistories, ProcessHistory};
use sgxprof_core::usage;

use crate::schema::{
    ByCause, COUNTED_EARLIER, Cost, Enclave, Estimate, EventTotals, NO_ENCLAVE, PagedEnclave,
    Paging, TOTALS_VERSION, Totals,
};

/// The limits on enclaves and on an event's rows or functions are the recorder's own.
const MAX_ENTRIES: usize = usage::MAX_ENCLAVES;
const MAX_NOTICES: usize = 20;
const LISTED_FUNCTIONS: usize = 20;

const ROUGH_PERCENTILES: &str = "Some files are of a release that stored no histograms, so p50 and \
    p99 are estimates from those of the single files.";

#[derive(Default)]
pub struct TotalsSum {
    files: usize,
    earlier_runs: Option<Totals>,
    run: Option<Totals>,
    /// By the names of the event and of the row.
    durations: BTreeMap<(String, Group, String), Durations>,
    has_rough_percentiles: bool,
}

impl TotalsSum {
    pub fn add(&mut self, mut next: Totals, is_same_run: bool) {
        self.files += 1;
        self.add_durations(&mut next);
        match &mut self.run {
            Some(run) if is_same_run => add(run, next, true),
            _ => {
                self.end_run();
                self.run = Some(next);
            }
        }
    }

    fn end_run(&mut self) {
        match (&mut self.earlier_runs, self.run.take()) {
            (Some(sum), Some(run)) => add(sum, run, false),
            (none, run) => *none = none.take().or(run),
        }
    }

    fn add_durations(&mut self, totals: &mut Totals) {
        let stored = std::mem::take(&mut totals.histograms).into_iter();
        let stored =
            BTreeMap::from_iter(stored.map(|it| ((it.event, it.kind, it.name), it.buckets)));
        for (event, own) in &totals.events {
            for row in &own.rows {
                let (Some(p50), Some(p99)) = (row.p50_nanos, row.p99_nanos) else { continue };
                let key = (event::name(*event).into(), row.kind, row.name.clone());
                if self.durations.len() >= MAX_ENTRIES * Event::ALL.len()
                    && !self.durations.contains_key(&key)
                {
                    continue;
                }
                let buckets = stored.get(&key);
                let sum = self.durations.entry(key).or_default();
                sum.longest = sum.longest.max(row.max_nanos.unwrap_or(0));
                if let Some(buckets) = buckets {
                    sum.add_buckets(buckets);
                    continue;
                }
                // These give a single file its own percentiles.
                let count = u32::try_from(row.count).unwrap_or(u32::MAX);
                let slow = (count / 50 + 1).min(count / 2);
                sum.add_each(count - slow, p50, 0);
                sum.add_each(slow, p99, 0);
                self.has_rough_percentiles = true;
            }
        }
    }

    pub fn finish(mut self) -> Option<Totals> {
        self.end_run();
        let mut sum = self.earlier_runs?;
        if self.files == 1 {
            return Some(sum);
        }
        for (event, own) in &mut sum.events {
            for row in &mut own.rows {
                let all =
                    self.durations.get(&(event::name(*event).into(), row.kind, row.name.clone()));
                [row.p50_nanos, row.p99_nanos] = [50, 99].map(|percent| all?.percentile(percent));
            }
            own.rows.sort_by_key(Row::rank);
            own.functions.sort_by_key(|it| Reverse((it.estimate.nanos, it.estimate.count)));
            own.functions.truncate(LISTED_FUNCTIONS);
            // Where no enclave ran, nothing is missing.
            let has_enclave = own.count.is_some() || own.not_measured.len() > 1;
            own.not_measured.retain(|why| !(has_enclave && why == NO_ENCLAVE));
        }
        sum.notices.extend(self.has_rough_percentiles.then(|| ROUGH_PERCENTILES.into()));
        Some(sum)
    }
}

fn plus(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

/// The sum is known only if both parts are.
fn plus_known(sum: &mut Option<u64>, more: Option<u64>) {
    *sum = sum.zip(more).map(|(sum, more)| sum.saturating_add(more));
}

fn add_causes(sum: &mut ByCause, more: ByCause) {
    more.into_iter().for_each(|(cause, count)| plus(sum.entry(cause).or_default(), count));
}

fn add_estimate(sum: &mut Estimate, more: Estimate) {
    plus(&mut sum.count, more.count);
    plus_known(&mut sum.nanos, more.nanos);
}

/// Adds each of `more` to the entry with its key, or else appends it.
fn add_by_key<T, K: Ord>(
    sum: &mut Vec<T>,
    more: Vec<T>,
    key: impl Fn(&T) -> K,
    add: impl Fn(&mut T, T),
) {
    let places = BTreeMap::from_iter(sum.iter().map(&key).zip(0..));
    for entry in more {
        match places.get(&key(&entry)) {
            Some(index) => add(&mut sum[*index], entry),
            None => append(sum, [entry]),
        }
    }
}

fn append<T>(sum: &mut Vec<T>, more: impl IntoIterator<Item = T>) {
    sum.extend(more.into_iter().take((MAX_ENTRIES + 1).saturating_sub(sum.len())));
}

fn add_texts(sum: &mut Vec<String>, more: Vec<String>) {
    *sum = sum.drain(..).chain(more).unique().take(MAX_NOTICES).collect();
}

/// `next` is taken apart, so that a new field cannot be forgotten.
fn add(sum: &mut Totals, next: Totals, is_same_run: bool) {
    let Totals {
        version: _,
        started_nanos: _,
        whole_run: _,
        histograms: _,
        duration_nanos,
        degraded,
        lost,
        lost_nanos,
        cost,
        causes,
        enclaves,
        processes,
        memory,
        events,
        notices,
    } = next;
    (sum.version, sum.whole_run) = (TOTALS_VERSION, Some(false));
    plus(&mut sum.duration_nanos, duration_nanos);
    add_causes(&mut sum.degraded, degraded);
    add_causes(&mut sum.lost, lost);
    plus_known(&mut sum.lost_nanos, lost_nanos);
    sum.cost = sum.cost.take().zip(cost).map(|(sum, more)| both_costs(&sum, &more));
    sum.causes.extend(causes);
    add_texts(&mut sum.notices, notices);
    if is_same_run {
        add_by_key(&mut sum.enclaves, enclaves, |it| (it.pid, it.base), add_images);
        add_histories(&mut sum.processes, processes);
        usage::update(&mut sum.memory, &memory);
    } else {
        append(&mut sum.enclaves, enclaves);
        append(&mut sum.processes, processes);
        append(&mut sum.memory, memory);
    }
    for (event, mut more) in events {
        let Some(own) = sum.events.get_mut(&event) else {
            sum.events.insert(event, more);
            continue;
        };
        more.not_measured.retain(|why| !(is_same_run && why == COUNTED_EARLIER));
        // A run's reasons last, but for those that only say that its enclave is still to come.
        let has_news = more.count.is_some() || !more.not_measured.is_empty();
        if is_same_run && own.count.is_none() && has_news {
            own.not_measured.clear();
        }
        add_event(own, more, is_same_run);
    }
}

pub fn add_histories(sum: &mut Vec<ProcessHistory>, later: Vec<ProcessHistory>) {
    if !later.is_empty() {
        let mut all = ProcessHistories::default();
        sum.drain(..).chain(later).for_each(|news| all.add(news));
        *sum = all.families(|_| true);
    }
}

fn add_images(sum: &mut Enclave, more: Enclave) {
    sum.runtime = sum.runtime.take().or(more.runtime);
    let images = sum.images.drain(..).chain(more.images).unique().take(MAX_ENTRIES);
    sum.images = images.collect();
}

/// It has only what a report shows.
fn both_costs(first: &Cost, second: &Cost) -> Cost {
    let both = |part: fn(&Cost) -> u64| part(first).saturating_add(part(second));
    let nanos = both(|it| it.nanos);
    let target_nanos =
        first.target_nanos.into_iter().chain(second.target_nanos).reduce(u64::saturating_add);
    // Where the targets were mostly idle, a percentage is of more than their own time.
    let base = |cost: &Cost| match cost.percent > 0.0 {
        true => cost.nanos as f64 / cost.percent,
        false => cost.target_nanos.unwrap_or(0) as f64 / 100.0,
    };
    let percent = nanos as f64 / (base(first) + base(second)).max(f64::EPSILON);
    Cost { nanos, target_nanos, percent, samples: both(|it| it.samples), ..Cost::default() }
}

fn add_event(sum: &mut EventTotals, more: EventTotals, is_same_run: bool) {
    let EventTotals {
        count,
        nanos,
        not_measured,
        rows,
        idle,
        probe_nanos,
        unfinished,
        begun_earlier,
        samples,
        degraded,
        slow_missed,
        functions,
        details,
        longest: _,
        paging,
    } = more;
    add_texts(&mut sum.not_measured, not_measured);
    if count.is_none() {
        return;
    }
    for (sum, more) in
        [(&mut sum.count, count), (&mut sum.nanos, nanos), (&mut sum.begun_earlier, begun_earlier)]
    {
        *sum = sum.iter().copied().chain(more).reduce(u64::saturating_add);
    }
    add_by_key(&mut sum.rows, rows, |row| (row.kind, row.name.clone()), add_row);
    add_by_key(
        &mut sum.idle,
        idle,
        |part| (part.kind, part.name.clone()),
        |sum, more| {
            plus(&mut sum.count, more.count);
            plus(&mut sum.nanos, more.nanos);
            sum.exact &= more.exact;
        },
    );
    sum.probe_nanos = probe_nanos.or(sum.probe_nanos);
    match (&mut sum.unfinished, unfinished) {
        (Some(sum), Some(more)) if !is_same_run => add_estimate(sum, more),
        (Some(_), None) if !is_same_run => {}
        (sum, more) => *sum = more,
    }
    plus(&mut sum.samples, samples);
    add_causes(&mut sum.degraded, degraded);
    plus(&mut sum.slow_missed, slow_missed);
    add_by_key(
        &mut sum.functions,
        functions,
        |it| (it.name.clone(), it.file.clone()),
        |sum, more| {
            add_estimate(&mut sum.estimate, more.estimate);
        },
    );
    for (name, more) in details {
        sum.details.entry(name).and_modify(|sum| add_estimate(sum, more)).or_insert(more);
    }
    match (&mut sum.paging, paging) {
        (Some(sum), Some(more)) => add_paging(sum, more, is_same_run),
        (sum, more) => *sum = sum.take().or(more),
    }
}

fn add_row(sum: &mut Row, more: Row) {
    plus(&mut sum.count, more.count);
    plus_known(&mut sum.nanos, more.nanos);
    plus_known(&mut sum.own_nanos, more.own_nanos);
    sum.max_nanos = sum.max_nanos.max(more.max_nanos);
}

fn add_paging(sum: &mut Paging, more: Paging, is_same_run: bool) {
    let Paging { epc_bytes, ksgxd_nanos, enclaves, other_evictions } = more;
    sum.epc_bytes = sum.epc_bytes.filter(|_| sum.epc_bytes == epc_bytes);
    plus_known(&mut sum.ksgxd_nanos, ksgxd_nanos);
    plus_known(&mut sum.other_evictions, other_evictions);
    match is_same_run {
        true => add_by_key(&mut sum.enclaves, enclaves, |it| (it.pid, it.base), add_pages),
        false => append(&mut sum.enclaves, enclaves),
    }
}

/// Each file counts the pages that had their first or second fault of the whole run in it.
fn add_pages(sum: &mut PagedEnclave, more: PagedEnclave) {
    plus(&mut sum.pages_built, more.pages_built);
    plus(&mut sum.distinct_pages, more.distinct_pages);
    plus(&mut sum.repeated_pages, more.repeated_pages);
    plus(&mut sum.untracked_faults, more.untracked_faults);
    plus(&mut sum.page_ins.running, more.page_ins.running);
    plus(&mut sum.page_ins.building, more.page_ins.building);
    plus(&mut sum.page_ins.profiler, more.page_ins.profiler);
    sum.evictions = sum.evictions.zip(more.evictions).map(|(mut sum, more)| {
        plus(&mut sum.running, more.running);
        plus(&mut sum.building, more.building);
        sum
    });
}
