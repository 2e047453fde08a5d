//! The file whose code was running, as with `perf report --sort dso`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sgxprof_core::place::Place;

use super::{Breakdown, BreakdownRow};
use crate::model::{Profile, StackId, Stacks, UNKNOWN, Weight, Weighting};

/// Code that lies in no image goes by its marker, such as `[enclave]` or `[jit]`.
pub fn image_of(stacks: &Stacks, stack: StackId) -> (&str, Place) {
    stacks.code(stack).next().map_or((UNKNOWN, Place::Host), |leaf| {
        (if leaf.image.is_empty() { &leaf.identity.name } else { &leaf.image }, leaf.place)
    })
}

pub(super) fn fill(breakdown: &mut Breakdown, profile: &Profile, weighting: Weighting) {
    let mut sums = BTreeMap::<_, Weight>::new();
    for cell in &profile.events[&breakdown.event].cells {
        *sums.entry(image_of(&profile.stacks, cell.stack)).or_default() += weighting.of(cell);
    }
    let row = |((name, place), total): ((&str, Place), Weight)| BreakdownRow {
        place: Some(place),
        ..BreakdownRow::new(name, total)
    };
    breakdown.rows.extend(sums.into_iter().map(row));
    breakdown.rows.sort_by_key(|row| Reverse(row.total.value));
}
