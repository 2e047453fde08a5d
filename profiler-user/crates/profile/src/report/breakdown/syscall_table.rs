//! The rows of `--by syscall`: the weight, the OCALLs and the waits below each system call.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::text::{grouped, percent, time};

use super::runtime_code::Runtimes;
use super::{Breakdown, BreakdownRow, Syscall, Syscalls};
use crate::model::{EventProfile, Profile, Row, Unit, Weight, Weighting};
use crate::report::attribution::by_leaf;

/// How many kinds of OCALLs a row of the table names.
const SHOWN_NAMES: usize = 3;

/// The OCALLs below one system call.
#[derive(Clone, Debug, Default, Serialize)]
pub struct OcallsBelow {
    pub count: u64,
    pub nanos: u64,
    /// Whether every OCALL of the recording has a sample. If not, the figures are estimates.
    pub exact: bool,
    /// The count of each kind.
    pub by_name: BTreeMap<String, u64>,
}

impl OcallsBelow {
    /// Their count, their time and their names.
    pub(super) fn cells(&self) -> [String; 3] {
        if self.count == 0 {
            return Default::default();
        }
        let about = if self.exact { "" } else { "~" };
        let ranked = self.by_name.iter().sorted_by_key(|(_, count)| Reverse(**count));
        let more = (self.by_name.len() > SHOWN_NAMES).then_some("...");
        let names = ranked.take(SHOWN_NAMES).map(|(name, _)| &**name).chain(more).join(", ");
        [format!("{about}{}", grouped(self.count)), format!("{about}{}", time(self.nanos)), names]
    }
}

/// The part of one row of an event that lies below one system call.
#[derive(Clone, Copy, Default)]
struct Part {
    samples: u64,
    count: u64,
    nanos: u64,
}

/// Divides the count and the time of each row of an event among the system calls, as its samples are
/// divided. So a kind of OCALL that only one system call makes keeps its exact count.
fn divided<'a>(
    profile: &'a Profile,
    event: Event,
    sampled: &'a EventProfile,
    syscalls: &Syscalls<'a>,
) -> Vec<(Syscall<'a>, &'a Row, Part)> {
    let cells = by_leaf(&profile.stacks, &sampled.cells);
    let mut all = Vec::new();
    for row in sampled.rows.iter().filter(|row| !row.kind.is_apart()) {
        let mut parts = BTreeMap::<Syscall, Part>::new();
        for cell in cells.get(&*format!("[{}]", row.title(event))).into_iter().flatten() {
            let part = parts.entry(syscalls.of(cell.stack)).or_default();
            part.samples += cell.weight.samples;
            part.count = part.count.saturating_add(cell.count);
            part.nanos = part.nanos.saturating_add(cell.weight.value);
        }
        if parts.is_empty() {
            parts.insert(Syscall::Unknown, Part::default());
        }
        scale(parts.values_mut().map(|part| &mut part.count).collect(), row.count);
        scale(parts.values_mut().map(|part| &mut part.nanos).collect(), row.nanos.unwrap_or(0));
        all.extend(parts.into_iter().map(|(call, part)| (call, row, part)));
    }
    all
}

/// Makes `values` add up to `total`, in the proportions that they have.
fn scale(mut values: Vec<&mut u64>, total: u64) {
    let sum: u128 = values.iter().map(|value| u128::from(**value)).sum();
    let (mut seen, mut given) = (0, 0);
    for value in &mut values {
        seen += u128::from(**value);
        let due = seen.saturating_mul(total.into()).checked_div(sum).unwrap_or(total.into()) as u64;
        (**value, given) = (due.saturating_sub(given), due.max(given));
    }
}

pub(super) fn fill(breakdown: &mut Breakdown, profile: &Profile, weighting: Weighting) {
    let syscalls = Syscalls::new(profile);
    let mut rows = BTreeMap::<Syscall, BreakdownRow>::new();
    let is_counted = breakdown.unit == Unit::Count;
    let weight = |part: Part| Weight {
        samples: part.samples,
        value: if is_counted { part.count } else { part.nanos },
    };
    // These two get their weights below, so that they agree with their columns in other views.
    if !matches!(breakdown.event, Event::Ocall | Event::OffCpu) {
        for cell in &profile.events[&breakdown.event].cells {
            rows.entry(syscalls.of(cell.stack)).or_default().total += weighting.of(cell);
        }
    }
    let waits = profile.measured(Event::OffCpu);
    for (call, _, part) in
        waits.iter().flat_map(|it| divided(profile, Event::OffCpu, it, &syscalls))
    {
        let row = rows.entry(call).or_default();
        row.blocked_nanos = Some(row.blocked_nanos.unwrap_or(0).saturating_add(part.nanos));
        if breakdown.event == Event::OffCpu {
            row.total += weight(part);
        }
    }
    let ocalls = profile.measured(Event::Ocall);
    let parts = ocalls.map_or(Vec::new(), |it| divided(profile, Event::Ocall, it, &syscalls));
    let is_exact = ocalls.is_some_and(|ocalls| {
        ocalls.is_exact && Row::total(Event::Ocall, &ocalls.rows).0 == ocalls.total.samples
    });
    for (call, kind, part @ Part { count, nanos, .. }) in parts {
        let row = rows.entry(call).or_default();
        let below = row.ocalls.get_or_insert_default();
        below.count = below.count.saturating_add(count);
        below.nanos = below.nanos.saturating_add(nanos);
        let of_kind = below.by_name.entry(kind.short_title(Event::Ocall)).or_default();
        *of_kind = of_kind.saturating_add(count);
        if breakdown.event == Event::Ocall {
            row.total += weight(part);
        }
    }
    for (call, row) in &mut rows {
        row.name = call.name().into();
        row.blocked_nanos = waits.map(|_| row.blocked_nanos.unwrap_or(0));
        row.ocalls = ocalls
            .map(|_| OcallsBelow { exact: is_exact, ..row.ocalls.take().unwrap_or_default() });
    }
    breakdown.total = rows.values().map(|row| row.total).sum();
    breakdown.notes.extend(notes(profile, &rows, breakdown.total));
    breakdown.notes.extend(note_on_ocalls(profile, is_exact));
    let count = |row: &BreakdownRow| row.ocalls.as_ref().map(|below| below.count);
    let rank = |row: &BreakdownRow| Reverse((row.total.value, count(row), row.blocked_nanos));
    breakdown.rows = rows.into_values().sorted_by_key(rank).collect();
}

fn notes(profile: &Profile, rows: &BTreeMap<Syscall, BreakdownRow>, whole: Weight) -> Vec<String> {
    let runtimes = Runtimes::of(profile);
    let mut enclaves = profile.totals.iter().flat_map(|totals| &totals.enclaves);
    let is_production = enclaves.any(|enclave| !enclave.debug);
    let is_hidden = is_production && rows.contains_key(&Syscall::Unknown);
    let why_unknown = if !profile.origin.has_stacks {
        "The recording has no stacks"
    } else if is_production {
        "Nobody can read a production enclave, so its system calls cannot be seen. `record -e ocall` \
         counts what it asks of the host"
    } else {
        "Its stacks are missing, cut or without names where they would tell"
    };
    let share = |call| {
        let row = rows.get(&call)?;
        Some(format!("{} ({})", Syscall::name(call), percent(row.total.value, whole.value)))
    };
    let is_shared = |call: &Syscall| call.name().contains(" or ");
    [
        share(Syscall::Unknown)
            .map(|row| format!("{row} may lie in any system call or in none. {why_unknown}.")),
        share(Syscall::Runtime).map(|row| {
            format!("{row} is the runtime's start-up, its helper threads and its exception handlers.")
        }),
        share(Syscall::Unnamed).map(|row| format!("{row} lies in calls that no frame names.")),
        rows.keys().any(is_shared).then(|| {
            "Calls joined by `or` share their code, and their caller's name does not tell them apart."
                .into()
        }),
        (runtimes.has_enclave && !runtimes.has_library_os && !is_hidden).then(|| {
            "Without a library OS, an enclave makes no system calls. These are the host's, and \
             OCALLs lie above them."
                .into()
        }),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn note_on_ocalls(profile: &Profile, is_exact: bool) -> Option<String> {
    let Some(ocalls) = profile.events.get(&Event::Ocall) else {
        let hint = "To see the OCALLs below each call, record with -e cpu,ocall.";
        let mut enclaves = profile.totals.iter().flat_map(|totals| &totals.enclaves);
        let has_ocalls =
            Runtimes::of(profile).has_library_os && enclaves.any(|it| it.debug && !it.simulated);
        return has_ocalls.then(|| hint.into());
    };
    if ocalls.is_unmeasured {
        let why = ocalls.not_measured.join("; ");
        return Runtimes::of(profile)
            .has_enclave
            .then(|| format!("OCALLs were not measured: {why}."));
    }
    let samples = grouped(ocalls.total.samples);
    (!is_exact).then(|| match ocalls.is_exact {
        true => format!(
            "The OCALLs of each system call are estimates (~): {samples} samples divide the exact \
             count of each kind."
        ),
        false => format!("The OCALLs are estimates (~) from {samples} samples."),
    })
}
