//! Finds the valid records in a damaged file of sgxprof's, and writes them to a finished copy.
//!
//! The header's length is not trusted: the records count up to the first that we cannot have written.
//! Those after it are left out, since a mapping among the damaged ones may be what names them.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Result, ensure};
use perf_event_open_sys::bindings as sys;

use super::read::RawRecord;
use super::records::RECORD_FINISHED_ROUND;
use super::{Producer, Reader, Record, WalkEnd, Writer};

const MAX_PENDING_BYTES: usize = 1 << 20;

pub struct Recovery<F> {
    /// The length in its header has been corrected.
    reader: Reader<F>,
    /// Whether the file needs no repair.
    pub is_intact: bool,
    /// Whether the records go up to the feature sections, so that none is missing.
    is_complete: bool,
    pub samples: u64,
    /// The bytes of records that cannot be saved, as far as that is known.
    pub lost_bytes: u64,
}

fn is_ours(raw: RawRecord) -> bool {
    match raw.kind {
        RECORD_FINISHED_ROUND => raw.fields.is_empty(),
        sys::PERF_RECORD_COMM | sys::PERF_RECORD_MMAP2 | sys::PERF_RECORD_SAMPLE => {
            raw.fields.len().is_multiple_of(8)
        }
        _ => false,
    }
}

impl<F: Read + Seek> Recovery<F> {
    /// Reads the whole file. `visit` sees each record that is saved.
    pub fn scan(file: F, mut visit: impl FnMut(&Record) -> Result<()>) -> Result<Self> {
        let mut reader = Reader::new(file)?;
        ensure!(
            reader.producer == Producer::Sgxprof,
            "Gramine wrote it; `sgxprof report` reads it as far as it goes"
        );
        ensure!(reader.has_one_format(), "the events in its header are damaged");
        let (stated_end, file_len, mut samples) =
            (reader.header.data.end, reader.header.file_len, 0);
        reader.header.data.end = file_len;
        let end = reader.walk_raw(|raw, record| {
            if is_ours(raw) {
                samples += u64::from(matches!(record, Record::Sample(_)));
                visit(&record)?;
            }
            Ok(is_ours(raw))
        })?;
        let end = match end {
            WalkEnd::Complete => file_len,
            WalkEnd::Cut(at) | WalkEnd::Damaged(at) => at,
        };
        reader.header.data.end = end;
        let is_complete = reader.has_event_names();
        let lost_bytes = match reader.header.is_finished() {
            _ if is_complete => 0,
            true => stated_end.min(file_len).saturating_sub(end),
            false => file_len - end,
        };
        let is_intact = is_complete && end == stated_end;
        Ok(Self { reader, is_intact, is_complete, samples, lost_bytes })
    }

    /// The totals would hide that samples are missing, so only a complete file keeps them.
    pub fn totals(&mut self) -> Option<Vec<u8>> {
        self.reader.totals().filter(|_| self.is_complete)?.ok()
    }

    pub fn write(&mut self, file: File) -> Result<()> {
        let machine = self.reader.machine();
        let mut writer = Writer::new(file, self.reader.format(), &machine)?;
        let end = self.reader.walk_raw(|raw, _| {
            match raw.kind {
                RECORD_FINISHED_ROUND => writer.end_round(),
                _ => writer.copy(raw),
            }
            if writer.pending_bytes() > MAX_PENDING_BYTES {
                writer.flush()?;
            }
            Ok(is_ours(raw))
        })?;
        ensure!(end == WalkEnd::Complete, "it has changed while it was read");
        let mut finished = writer.finish(&machine)?;
        Ok(self.totals().map_or(Ok(()), |json| finished.add_totals(&json))?)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use sgxprof_core::place::CallGraph;

    use super::*;
    use crate::perf_data::example;
    use crate::perf_data::example::CALL_GRAPHS;
    use crate::perf_data::writer::{DATA_LEN_AT, FEATURE_BITS_AT};

    fn scan(bytes: &[u8]) -> Result<Recovery<Cursor<&[u8]>>> {
        Recovery::scan(Cursor::new(bytes), |_| Ok(()))
    }

    fn with_field(mut bytes: Vec<u8>, at: u64, value: u64) -> Vec<u8> {
        bytes[at as usize..][..8].copy_from_slice(&value.to_le_bytes());
        bytes
    }

    #[test]
    fn a_wrong_length_is_set_right_and_nothing_else_changes() {
        for whole in CALL_GRAPHS.map(example::recording) {
            assert!(scan(&whole).unwrap().is_intact);
            for len in [0, 8, 1001, 1 << 40, u64::MAX] {
                let bytes = with_field(whole.clone(), DATA_LEN_AT, len);
                let mut recovery = scan(&bytes).unwrap();
                assert_eq!((recovery.is_intact, recovery.lost_bytes), (false, 0));
                assert!(example::written(|file| recovery.write(file).unwrap()) == whole, "{len}");
            }
        }
    }

    #[test]
    fn a_file_that_ends_anywhere_keeps_each_whole_sample() {
        let whole = example::recording(CallGraph::None);
        let (data, mut before) = (scan(&whole).unwrap().reader.header.data, 0);
        let killed = with_field(with_field(whole.clone(), FEATURE_BITS_AT, 0), DATA_LEN_AT, 8);
        for len in (data.start as usize..whole.len()).step_by(7) {
            let [mut cut, mut killed] = [&whole, &killed].map(|bytes| scan(&bytes[..len]).unwrap());
            assert!(cut.samples == killed.samples && (before..=before + 1).contains(&cut.samples));
            before = cut.samples;
            let [first, second] = [&mut cut, &mut killed]
                .map(|recovery| example::written(|file| recovery.write(file).unwrap()));
            let mut repaired = scan(&first).unwrap();
            assert!(first == second && repaired.is_intact && repaired.samples == before);
            assert_eq!((repaired.totals(), repaired.reader.machine()), (None, example::machine()));
        }
        assert_eq!(before, 30);
    }

    #[test]
    fn damage_in_the_middle_is_measured_and_takes_the_totals() {
        let mut bytes = example::recording(CallGraph::None);
        let data = scan(&bytes).unwrap().reader.header.data;
        bytes[data.end as usize - 1000..][..200].fill(0);
        let mut recovery = scan(&bytes).unwrap();
        assert!((800..1200).contains(&recovery.lost_bytes) && (10..30).contains(&recovery.samples));
        assert_eq!((recovery.is_intact, recovery.totals()), (false, None));
    }
}
