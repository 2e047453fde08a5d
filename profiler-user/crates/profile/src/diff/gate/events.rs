//! Judges the counts and the times of the events other than `cpu`.
//!
//! What the machine's load decides is left out: interrupts, retried faults, the number of waits and
//! the time spent waiting for a CPU. So are the times of ECALLs and faults, which are CPU time or
//! waits again.

use std::collections::BTreeMap;

use sgxprof_core::event::{Event, Group};

use super::figure::{Figure, exact_scales};
use super::{Check, Judge, Subject};
use crate::diff::amounts::{count_of, scale};
use crate::diff::basis::BasisKind;
use crate::diff::noise::{Amount, NoiseTest};
use crate::model::{Row, Unit};

/// The relative standard deviation of a count that depends on how threads or processes interleave.
const TIMING_SPREAD: f64 = 0.15;
/// A call whose name has one of these waits for another thread or process, or wakes one.
const WAITING_CALLS: [&str; 7] =
    ["accept", "futex", "poll", "select", "untrusted_event", "wait", "wake"];
const BY_LOAD: [&str; 4] = ["timer", "other interrupt", "unknown", "retry"];
const BY_TIMING: [&str; 2] = ["page fault", "page-in"];

/// A call or a wait can take so many times as long because a disk, a peer or a CPU is busy.
const BUSY_FACTOR: f64 = 4.0;
/// A program that asks for a sleep gets it, and little more.
const SLEEP_FACTOR: f64 = 1.1;
/// Waits may also grow by this share of the old run's length, and by this much besides.
const LENGTH_SHARE: f64 = 0.1;
const HICCUP_NANOS: f64 = 50e6;

pub fn checks(judge: Judge) -> Result<Vec<Check>, String> {
    let mut checks = if judge.event == Event::OffCpu { Vec::new() } else { counts(judge) };
    match judge.event {
        Event::OffCpu => checks.push(waiting_time(judge)?),
        Event::Ocall => checks.extend(waiting_time(judge).ok()),
        _ => {}
    }
    Ok(checks)
}

fn rows<'a>(judge: Judge<'a>, side: usize) -> impl Iterator<Item = &'a Row> + Clone {
    let all = judge.diff.profiles[side].events[&judge.event].rows.iter();
    all.filter(|row| !row.kind.is_apart())
}

fn is_call(row: &Row) -> bool {
    matches!(row.kind, Group::Call | Group::Switchless)
}

fn is_waiting_call(row: &Row) -> bool {
    is_call(row) && WAITING_CALLS.iter().any(|word| row.name.contains(word))
}

/// A count, and how much of it depends on timing.
#[derive(Clone, Copy, Default)]
struct Count {
    amount: Amount,
    by_timing: f64,
}

/// Returns the check of the total, and those of the rows that failed.
fn counts(judge: Judge) -> Vec<Check> {
    // A call is the same whether it was switchless or not.
    let (mut by_name, mut totals) = (BTreeMap::<&str, [Count; 2]>::new(), [Count::default(); 2]);
    for side in [0, 1] {
        for row in rows(judge, side).filter(|row| is_call(row) || !BY_LOAD.contains(&&*row.name)) {
            let is_by_timing = is_waiting_call(row) || BY_TIMING.contains(&&*row.name);
            for count in [&mut by_name.entry(&row.name).or_default()[side], &mut totals[side]] {
                count.amount += count_of(row).unwrap_or_default();
                count.by_timing += if is_by_timing { row.count as f64 } else { 0.0 };
            }
        }
    }
    let scales = [0, 1].map(|side| {
        let is_exact = judge.diff.profiles[side].events[&judge.event].is_exact;
        let own = scale(judge.diff, side, judge.event, totals[side].amount.value, is_exact);
        own.unwrap_or(exact_scales(judge.exposures)[side])
    });
    let figure = |counts: [Count; 2]| {
        let spread = |it: Count| TIMING_SPREAD * it.by_timing / it.amount.value.max(1.0);
        let variance = counts.map(|count| spread(count).powi(2)).iter().sum();
        Figure { variance, ..Figure::new(counts.map(|count| count.amount), scales) }
    };
    let (whole, test) = (figure(totals), NoiseTest::among(by_name.len()));
    let failed = by_name.into_iter().filter_map(|(name, counts)| {
        let figure = figure(counts);
        // Calls that have taken the place of others, or have a new name, leave the total as it was.
        let failed = counts[1].by_timing == 0.0
            && whole.growth() >= figure.growth() / 2.0
            && judge.limit.is_exceeded_by_part(figure.rates(), whole.rates()[0])
            && figure.grew_beyond_noise(test);
        let check = || judge.check(Subject::Row, Unit::Count, &figure, test);
        failed.then(|| Check { name: Some(name.into()), failed, ..check() })
    });
    [judge.total(Unit::Count, &whole)].into_iter().chain(failed).collect()
}

/// A faster program waits more in each second, and an idle thread waits for as long as the others
/// work. So waiting is a regression only if the same work took longer for it.
fn waiting_time(judge: Judge) -> Result<Check, String> {
    let profiles = judge.diff.profiles;
    let lengths = profiles[0].seconds().zip(profiles[1].seconds());
    let (old_length, new_length) = lengths
        .filter(|_| judge.diff.basis.kind != BasisKind::PerSecond)
        .ok_or("waits count only per run or per unit of work, as a faster program waits more")?;
    if profiles.iter().any(|profile| !profile.events[&judge.event].is_exact) {
        return Err("its times are estimates, which a single long wait can decide".into());
    }
    let waits =
        |side| rows(judge, side).filter(|row| row.kind != Group::Runnable && !is_waiting_call(row));
    let nanos = |row: &Row| row.nanos.unwrap_or(0) as f64;
    let is_sleep = |row: &Row| row.name.contains("sleep");
    let amounts = [0, 1].map(|side| {
        let value = waits(side).map(nanos).sum();
        Amount { value, squares: value }
    });
    let mut figure = Figure::new(amounts, exact_scales(judge.exposures));

    let factor = |row: &Row| if is_sleep(row) { SLEEP_FACTOR } else { BUSY_FACTOR };
    let by_others: f64 = waits(0).map(|row| nanos(row) * (factor(row) - 1.0)).sum();
    // A few slow ones are no evidence, so a row counts only as far as its median bears out.
    let by_outliers = waits(1).filter(|row| !is_sleep(row)).map(|row| {
        let usual = row.count.saturating_sub(1) as f64 * row.p50_nanos.unwrap_or(0) as f64;
        (nanos(row) - usual).max(0.0)
    });
    figure.discount = figure.carried_over(by_others + LENGTH_SHARE * old_length * 1e9)
        + by_outliers.sum::<f64>()
        + by_load(judge)
        + HICCUP_NANOS;

    let check = judge.total(Unit::Nanoseconds, &figure);
    let took_longer =
        judge.limit.is_exceeded_by_total([figure.carried_over(old_length), new_length]);
    Ok(Check { failed: check.failed && took_longer, ..check })
}

/// While one thread of the new run waited for a CPU, each of the others may have waited for it.
fn by_load(judge: Judge) -> f64 {
    let Some(waits) = judge.diff.profiles[1].measured(Event::OffCpu) else { return 0.0 };
    let runnable = waits.rows.iter().filter(|row| row.kind == Group::Runnable);
    let others = waits.by_thread.len().saturating_sub(usize::from(judge.event == Event::OffCpu));
    runnable.filter_map(|row| row.nanos).map(|nanos| nanos as f64).sum::<f64>() * others as f64
}
