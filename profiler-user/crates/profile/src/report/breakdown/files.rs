//! The rows of `--by file`. They cover only the work on files, and so are a part of the whole.

use sgxprof_core::file::MissingFile;

use super::{Breakdown, BreakdownRow};
use crate::model::{Profile, Weighting};
use crate::report::files::{FileKind, FileSamples, FileTime, Files, file_times, row_name};

const PARTS: [&str; 3] = ["hashing", "encrypting", "moving"];

pub(super) fn fill(breakdown: &mut Breakdown, profile: &Profile, weighting: Weighting) {
    let (files, event) = (Files::new(profile), breakdown.event);
    let weighed = |cell| Some(FileSamples { weight: weighting.of(cell), ..files.of(event, cell)? });
    let times = file_times(profile.events[&event].cells.iter().filter_map(weighed));
    breakdown.notes.extend(notes(&times));
    let row = |FileTime { file, kind, total, hashing, encrypting, moving }| BreakdownRow {
        kind: kind.map(|kind| match kind {
            FileKind::Plain => "plain",
            FileKind::Trusted => "trusted",
            FileKind::Encrypted => "encrypted",
        }),
        parts: PARTS.into_iter().zip([hashing, encrypting, moving]).collect(),
        ..BreakdownRow::new(row_name(&file), total)
    };
    breakdown.parts = PARTS.into();
    breakdown.rows.extend(times.into_iter().map(row));
}

/// What the table covers, and what would give its rows without names one.
fn notes(times: &[FileTime]) -> impl Iterator<Item = String> {
    let scope = match times {
        [] => "No sample shows work on a file. Only Gramine's files are known to sgxprof.",
        _ => {
            "Only the work on files is listed. Encrypting includes decrypting, and moving includes the host's part."
        }
    };
    let remedy = |time: &FileTime| match time.file.as_ref().err()? {
        MissingFile::UnknownVersion => {
            Some("Names are read from Gramine 1.8 and 1.9, and this is another build.")
        }
        MissingFile::NotRecorded => Some(
            "Names need a recording by this version of sgxprof, with the default --call-graph.",
        ),
        MissingFile::NoSymbols => Some("Names need a libsysdb.so that is not stripped."),
        MissingFile::EnclaveNotRead => Some(
            "Time in an enclave that was not read may or may not be about files. A production enclave is never read, and `sgxprof report` lists any other cause under Losses.",
        ),
        _ => None,
    };
    [scope].into_iter().chain(times.iter().filter_map(remedy)).map(String::from)
}
