//! Gives the collector more of a CPU while it is behind.
//!
//! Beside a hundred busy threads it gets too little to load their images. Their samples then stay
//! costly, which leaves it less still, until the queues overflow.

use std::time::Duration;

use crate::readers::Priority;

/// How old a capture is when haste begins, and when it ends.
const BEHIND: Duration = Duration::from_millis(200);
const CAUGHT_UP: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Haste(bool);

impl Haste {
    /// The priority to take now, if another. While the EPC is short a read may spin until ksgxd has
    /// run, so that must get its turn.
    pub fn change(&mut self, lag: Duration, is_epc_short: bool) -> Option<Priority> {
        let is_needed = !is_epc_short && lag > if self.0 { CAUGHT_UP } else { BEHIND };
        let was_needed = std::mem::replace(&mut self.0, is_needed);
        let priority = if is_needed { Priority::Hurried } else { Priority::Collector };
        (is_needed != was_needed).then_some(priority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each (lag in ms, whether the EPC is short): whether a change was to haste.
    fn changes<const N: usize>(steps: [(u64, bool); N]) -> [Option<bool>; N] {
        let mut haste = Haste::default();
        steps.map(|(lag, is_short)| {
            let change = haste.change(Duration::from_millis(lag), is_short);
            change.map(|it| matches!(it, Priority::Hurried))
        })
    }

    #[test]
    fn it_begins_well_after_a_round_and_lasts_until_the_queue_is_fresh() {
        let lags = [100, 250, 100, 10, 100].map(|it| (it, false));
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
