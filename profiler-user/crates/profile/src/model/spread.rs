//! Where in time a sample lies.
//!
//! A call, a fault or a wait is sampled when it ends, but it took its time before that. So a part of
//! a recording has every such event that was under way in it, with as much of its time as lies within.
//! The parts of a recording then add up to the whole in time, though not in number.

use std::time::Duration;

use sgxprof_core::ids::nanos;

use super::{Span, Timeline};

/// A sample's time, in nanoseconds since the recording's start. It has no length for a tick or an exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    end: u64,
    pub length: u64,
}

impl Extent {
    pub fn ending_at(end: Duration, length: Option<u64>) -> Self {
        Self { end: nanos(end), length: length.unwrap_or(0) }
    }

    /// The part within `span`. A span from 0 also has what lies before the recording's start.
    pub fn within(self, span: Span) -> Option<Self> {
        let from = nanos(span.from);
        let end = span.to.map_or(self.end, |to| self.end.min(nanos(to)));
        let length = self.length.checked_sub(self.end - end)?;
        let length = if from == 0 { length } else { length.min(end.checked_sub(from)?) };
        let ends_within = span.contains(Duration::from_nanos(self.end));
        (ends_within || length > 0).then_some(Self { end, length })
    }

    /// How much of a figure of the `whole` falls to this part of it.
    pub fn share_of(self, whole: Self, figure: u64) -> u64 {
        if self.length == whole.length {
            return figure;
        }
        (u128::from(figure) * u128::from(self.length) / u128::from(whole.length)) as u64
    }

    /// The slot in which it ends, and how many of its nanoseconds lie in earlier slots.
    pub fn on(self, timeline: Timeline) -> (u16, u64) {
        let (end, width) = (self.end.saturating_sub(nanos(timeline.start)), nanos(timeline.slot));
        match (end / width).min(u64::from(timeline.slots) - 1) {
            0 => (0, 0),
            slot => (slot as u16, self.length.saturating_sub(end - slot * width)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(from: u64, to: Option<u64>) -> Span {
        Span { from: Duration::from_nanos(from), to: to.map(Duration::from_nanos) }
    }

    #[test]
    fn a_span_has_the_part_of_a_wait_that_lies_within_it() {
        let wait = Extent { end: 100, length: 60 };
        for (from, to, expected) in [
            (0, None, Some(60)),
            (50, Some(70), Some(20)),
            (0, Some(50), Some(10)),
            (90, Some(200), Some(10)),
            (100, None, Some(0)),
            (0, Some(40), None),
            (10, Some(20), None),
            (101, None, None),
        ] {
            let part = wait.within(span(from, to));
            assert_eq!(part.map(|part| part.length), expected, "{from} to {to:?}");
        }
        let tick = Extent { end: 100, length: 0 };
        assert_eq!(tick.within(span(100, Some(101))), Some(tick));
        assert_eq!(tick.within(span(0, Some(100))), None);
    }

    #[test]
    fn the_slots_of_a_timeline_add_up_to_the_whole_and_agree_with_spans() {
        let timeline = Timeline { start: Duration::ZERO, slot: Duration::from_nanos(10), slots: 9 };
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let whole = Extent { end: random.u64(..110), length: random.u64(..120) };
            let in_slot = |slot: u64| {
                let part = whole.within(span(slot * 10, (slot < 8).then_some(slot * 10 + 10)));
                part.map_or(0, |part| part.share_of(whole, 3 * whole.length))
            };
            assert_eq!((0..9).map(in_slot).sum::<u64>(), 3 * whole.length, "{whole:?}");
            let (slot, earlier) = whole.on(timeline);
            assert_eq!((0..slot.into()).map(in_slot).sum::<u64>(), 3 * earlier, "{whole:?}");
        }
    }
}
