//! `--weight`: whether a sample counts for its time, or for the events that it stands for.

use std::cmp::Reverse;

use super::{Cell, EventProfile, Profile, Unit, Weight};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Weighting {
    /// The event's own unit, which for most is time.
    #[default]
    Own,
    Count,
}

impl Weighting {
    pub fn of(self, cell: &Cell) -> Weight {
        match self {
            Self::Own => cell.weight,
            Self::Count => Weight { value: cell.count, ..cell.weight },
        }
    }

    pub fn unit(self, sampled: &EventProfile) -> Unit {
        if self == Self::Count { Unit::Count } else { sampled.unit }
    }
}

impl Profile {
    /// Puts counts in the place of all other weights. Whatever needs time must be worked out before.
    pub fn weigh(&mut self, weighting: Weighting) {
        if weighting == Weighting::Own {
            return;
        }
        for sampled in self.events.values_mut() {
            sampled.unit = Unit::Count;
            for cell in &mut sampled.cells {
                cell.weight = weighting.of(cell);
            }
            for (thread, weight) in &mut sampled.by_thread {
                weight.value = sampled.count_by_thread.get(thread).copied().unwrap_or(0);
            }
            sampled.total = sampled.by_thread.values().copied().sum();
            sampled.rows.sort_by_key(|row| (row.kind.is_apart(), Reverse(row.count)));
        }
    }
}
