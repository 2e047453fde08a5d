//! The rows of `--by file`. They cover only the work on files, and so are a part of the whole.

use super::{Breakdown, BreakdownRow};
use crate::model::{Profile, Weighting};
use crate::report::files::{FileKind, FileTime, file_samples, file_times};

const PARTS: [&str; 3] = ["hashing", "encrypting", "moving"];

pub(super) fn fill(breakdown: &mut Breakdown, profile: &Profile, weighting: Weighting) {
    if weighting == Weighting::Count {
        return breakdown.notes.push("Files are weighed only by time.".into());
    }
    let row = |FileTime { file, kind, total, hashing, encrypting, moving }| BreakdownRow {
        kind: kind.map(|kind| match kind {
            FileKind::Plain => "plain",
            FileKind::Trusted => "trusted",
            FileKind::Encrypted => "encrypted",
        }),
        parts: PARTS.into_iter().zip([hashing, encrypting, moving]).collect(),
        ..BreakdownRow::new(file.as_deref().unwrap_or_else(|why| why.row_name()), total)
    };
    breakdown.parts = PARTS.into();
    breakdown.rows.extend(file_times(file_samples(profile, breakdown.event)).into_iter().map(row));
}
