//! Ends the sink's rounds and intervals. That can wait for the disk, so a worker does it.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use sgxprof_core::ids::Time;

use super::backlog::Backlog;
use super::context::Context;
use super::{Interval, Losses, Round, Sink};
use crate::tuning::{PROCESS_PATIENCE, SWEEP_INTERVAL};

/// What the merging thread has done.
pub(super) struct Merged {
    pub until: Time,
    /// Those of the whole recording so far.
    pub losses: Losses,
    /// The backlogs that may still hold captures from before `until`.
    pub busy: Vec<Arc<Backlog>>,
}

#[derive(Default)]
pub(super) struct Rounds {
    /// It is present while a job waits to end a round. A later round replaces it.
    next: Mutex<Option<Merged>>,
    ended: Mutex<Ended>,
}

#[derive(Default)]
struct Ended {
    round: Time,
    swept: Time,
    interval: Time,
    /// Those that the intervals so far add up to.
    losses: Losses,
}

impl Rounds {
    pub fn begin(&self, start: Time) {
        *self.ended.lock() = Ended { swept: start, interval: start, ..Ended::default() };
    }

    /// Returns whether a job is needed to end the round.
    pub fn propose(&self, merged: Merged) -> bool {
        self.next.lock().replace(merged).is_none()
    }

    pub fn end_round<S: Sink>(&self, context: &Context<S>) {
        // While a slow disk holds one job up, only one other waits here.
        let ended = &mut *self.ended.lock();
        let Some(Merged { until, losses, busy }) = self.next.lock().take() else { return };
        let machine = &*context.finder.machine;
        let oldest = busy.iter().filter_map(|backlog| backlog.oldest()).min();
        let complete = oldest.map_or(until, |oldest| oldest.minus(ONE_NANOSECOND).min(until));
        ended.round = complete.max(until.minus(PROCESS_PATIENCE)).max(ended.round);
        let round = Round { until: ended.round, is_complete: complete >= ended.round };
        context.with_sink(|sink| match sink.end_round(round)? {
            true => ended.end_interval(sink, (machine.now(), false), losses, context),
            false => Ok(()),
        });
        if until.since(ended.swept) > SWEEP_INTERVAL {
            ended.swept = until;
            context.views.free_unused();
            if let Some(footprints) = context.footprints() {
                footprints.sweep(machine.now(), until);
            }
            if let Some(probes) = &context.probes {
                probes.sweep(machine, &HashSet::from_iter(busy.iter().map(|backlog| backlog.pid)));
            }
        }
    }

    /// Returns `None` if a worker that is stuck has the round in hand.
    pub fn end_last_interval<S: Sink>(
        &self,
        sink: &mut S,
        end: Time,
        losses: Losses,
        context: &Context<S>,
    ) -> Option<Result<()>> {
        let mut ended = self.ended.try_lock_for(PROCESS_PATIENCE)?;
        Some(ended.end_interval(sink, (end, true), losses, context))
    }
}

const ONE_NANOSECOND: std::time::Duration = std::time::Duration::from_nanos(1);

impl Ended {
    fn end_interval<S: Sink>(
        &mut self,
        sink: &mut S,
        (end, is_last): (Time, bool),
        all_losses: Losses,
        context: &Context<S>,
    ) -> Result<()> {
        let end = end.max(self.interval);
        let losses = all_losses.combine(self.losses, u64::saturating_sub);
        self.losses = self.losses.combine(losses, u64::saturating_add);
        let probes = context.probes.as_ref();
        let events =
            probes.map(|probes| probes.take_counts(&*context.finder.machine, end, is_last));
        let start = std::mem::replace(&mut self.interval, end);
        let processes = context.histories.take();
        let mut memory = context.footprints().map(|all| all.take_figures()).unwrap_or_default();
        context.peaks.add_to(&mut memory, end);
        if let Some(Err(why)) = context.memory.get().map(|measuring| &measuring.footprints) {
            memory.iter_mut().for_each(|usage| usage.explain_missing_pages(&format!("{why:#}")));
        }
        sink.end_interval(Interval { start, end, is_last, losses, events, processes, memory })
    }
}
