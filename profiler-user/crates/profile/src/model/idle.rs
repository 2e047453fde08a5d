//! The part of an event that is set aside, because a runtime's helper threads were waiting for work.

use itertools::Itertools;
use sgxprof_core::event::{Durations, Event, noun};
use sgxprof_core::text::{counted, time};

use super::{EventProfile, Row, Samples};
use crate::schema::IdlePart;

/// With fewer idle events than one in so many, a row's median is that of the rest.
const NEGLIGIBLE: u64 = 100;

#[derive(Debug, Default)]
pub struct Idle {
    pub samples: Samples,
    pub parts: Vec<IdlePart>,
    /// The event's rows with those parts in them.
    pub whole_rows: Vec<Row>,
}

impl Idle {
    pub fn count(&self) -> u64 {
        self.parts.iter().map(|part| part.count).fold(0, u64::saturating_add)
    }

    pub fn nanos(&self) -> u64 {
        self.parts.iter().map(|part| part.nanos).fold(0, u64::saturating_add)
    }

    pub fn is_exact(&self) -> bool {
        self.parts.iter().all(|part| part.exact)
    }
}

impl EventProfile {
    /// Takes `parts` out of the rows. `rest` gives the durations of a row's other samples, which stand
    /// in for percentiles that were counted with the idle events among them.
    pub(crate) fn set_idle_aside<'a>(
        &mut self,
        samples: Samples,
        parts: Vec<IdlePart>,
        rest: impl Fn(&Row) -> Option<&'a Durations>,
    ) {
        if parts.is_empty() && samples.cells.is_empty() {
            return;
        }
        let whole_rows = self.rows.clone();
        self.rows.retain_mut(|row| {
            let is_its = |part: &&IdlePart| (part.kind, &part.name) == (row.kind, &row.name);
            let Some(part) = parts.iter().find(is_its) else { return true };
            let rest = rest(row).filter(|rest| rest.count > 0);
            let median = row.p50_nanos.filter(|_| part.count < row.count / NEGLIGIBLE);
            row.count = row.count.saturating_sub(part.count);
            row.nanos = row.nanos.map(|nanos| nanos.saturating_sub(part.nanos));
            row.p50_nanos = median.or(rest.and_then(|rest| rest.percentile(50)));
            row.p99_nanos = rest.and_then(|rest| rest.percentile(99));
            row.max_nanos = rest.map(|rest| rest.longest);
            row.count > 0
        });
        self.rows.sort_by_key(Row::rank);
        self.idle = Some(Box::new(Idle { samples, parts, whole_rows }));
    }

    /// Counts the idle helpers like any other thread.
    pub fn include_idle(&mut self) {
        let Some(idle) = self.idle.take() else { return };
        let Idle { samples, whole_rows, .. } = *idle;
        self.total += samples.total;
        self.rows = whole_rows;
        self.cells.extend(samples.cells);
        self.cells.sort_by_key(|cell| cell.stack);
        for (thread, weight) in samples.by_thread {
            *self.by_thread.entry(thread).or_default() += weight;
        }
        for (thread, count) in samples.count_by_thread {
            let sum = self.count_by_thread.entry(thread).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    pub fn samples_with_idle(&self) -> u64 {
        self.total.samples + self.idle.as_ref().map_or(0, |idle| idle.samples.total.samples)
    }

    /// The sentence that says what has been set aside, if anything has.
    pub fn idle_note(&self, event: Event) -> Option<String> {
        let idle = self.idle.as_ref().filter(|idle| !idle.parts.is_empty())?;
        Some(format!(
            "Set aside: {}{} of {} in all ({}), in which the runtime's helper threads waited for \
             work. `sgxprof report --idle` includes them.",
            if self.is_exact && idle.is_exact() { "" } else { "about " },
            counted(idle.count(), noun(event)),
            time(idle.nanos()),
            idle.parts.iter().map(|part| &part.name).unique().join(", "),
        ))
    }
}
