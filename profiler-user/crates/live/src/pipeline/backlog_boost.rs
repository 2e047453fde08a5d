//! Gives a worker more of a CPU while it is behind.
//!
//! Beside a hundred busy threads it gets too little to load their images. Their samples then stay
//! costly, which leaves it less still, until its backlog overflows.

use std::time::Duration;

use crate::readers::Priority;
use crate::tuning::{WORKER_BEHIND, WORKER_CAUGHT_UP};

/// Whether the calling thread has the higher priority.
#[derive(Default)]
pub(super) struct BacklogBoost(bool);

impl BacklogBoost {
    /// `lag` is the age of the item that the calling thread works on.
    pub fn adjust(&mut self, lag: Duration, is_epc_short: bool) {
        if let Some(priority) = self.change(lag, is_epc_short) {
            // A refusal only makes the work last longer.
            let _ = priority.take();
        }
    }

    /// The priority to take now, if another. While the EPC is short a read may spin until ksgxd has
    /// run, so that must get its turn.
    fn change(&mut self, lag: Duration, is_epc_short: bool) -> Option<Priority> {
        let is_needed =
            !is_epc_short && lag > if self.0 { WORKER_CAUGHT_UP } else { WORKER_BEHIND };
        let was_needed = std::mem::replace(&mut self.0, is_needed);
        let priority = if is_needed { Priority::CatchingUp } else { Priority::Collector };
        (is_needed != was_needed).then_some(priority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each (lag in ms, whether the EPC is short): whether a change was to the higher priority.
    fn changes<const N: usize>(steps: [(u64, bool); N]) -> [Option<bool>; N] {
        let mut boost = BacklogBoost::default();
        steps.map(|(lag, is_short)| {
            let change = boost.change(Duration::from_millis(lag), is_short);
            change.map(|priority| matches!(priority, Priority::CatchingUp))
        })
    }

    #[test]
    fn it_begins_well_after_a_round_and_lasts_until_the_queue_is_fresh() {
        let lags = [100, 250, 100, 10, 100].map(|lag| (lag, false));
        assert_eq!(changes(lags), [None, Some(true), None, Some(false), None]);
    }

    #[test]
    fn a_short_epc_ends_it() {
        assert_eq!(
            changes([(900, false), (900, true), (900, true)]),
            [Some(true), Some(false), None]
        );
    }
}
