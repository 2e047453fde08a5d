//! Turns a file of any form into a pipe that has nothing but events, rounds and whole records.

use std::io::{self, Read, Seek};

use anyhow::Result;
use perf_event_open_sys::bindings as sys;
use sgxprof_core::sampler::record::Fields;

use super::compressed::{Decompressor, Next};
use super::raw::{self, HEAD_LEN, Section};
use super::record::KINDS;
use super::{PIPE_HEADER_LEN, PerfEvent, WalkResult};
use crate::perf_data::WalkEnd;
use crate::perf_data::records::Bytes;
use crate::perf_data::writer::MAGIC;

/// The records of a round are sorted in memory. Old files and folders have no rounds.
const MAX_ROUND_BYTES: usize = 512 << 20;
/// What the sorter needs for a record besides its bytes.
const BYTES_PER_RECORD: usize = 96;

/// An event with more ids than fit into a record is described several times.
const IDS_PER_RECORD: usize = 8000;

pub struct Pipe<'a, F> {
    /// Those that have not been read to their end.
    sections: &'a mut [Section<F>],
    has_begun: bool,
    /// How the first of them has ended, while the decompressor still has records of it.
    ending: Option<WalkEnd>,
    record: Vec<u8>,
    decompressor: Decompressor,
    out: Output,
    /// The index of the event that each description is of.
    pub events: Vec<usize>,
    error: Option<io::Error>,
}

struct Output {
    bytes: Bytes,
    used: usize,
    /// Without a time in every record, the order of the file is all that there is.
    is_sorted: bool,
    /// The rounds of one file of a folder say nothing of the others.
    has_rounds: bool,
    round_bytes: usize,
    result: WalkResult,
}

impl Output {
    fn end_round(&mut self) {
        self.bytes.record(raw::FINISHED_ROUND, 0, |_| {});
        self.round_bytes = 0;
    }

    fn add(&mut self, record: &[u8]) {
        match Fields(record).u32().unwrap_or(0) {
            raw::FINISHED_ROUND if self.has_rounds => self.end_round(),
            raw::AUXTRACE | sys::PERF_RECORD_AUX => self.result.has_trace = true,
            kind if KINDS.contains(&kind) => {
                self.bytes.raw(record);
                self.round_bytes += record.len() + BYTES_PER_RECORD;
                let is_full = self.round_bytes > MAX_ROUND_BYTES;
                self.result.is_partly_sorted |= is_full;
                if is_full || !self.is_sorted {
                    self.end_round();
                }
                // A record leaves the sorter at the end of the round after its own.
                if !self.is_sorted {
                    self.end_round();
                }
            }
            _ => {}
        }
    }
}

impl<'a, F: Read + Seek> Pipe<'a, F> {
    pub fn new(sections: &'a mut [Section<F>], events: &[PerfEvent]) -> Self {
        let (mut bytes, mut described) = (Bytes::default(), Vec::new());
        bytes.raw(MAGIC).u64(PIPE_HEADER_LEN);
        for (index, event) in events.iter().enumerate() {
            let none = event.ids.is_empty().then_some(&[][..]);
            for ids in event.ids.chunks(IDS_PER_RECORD).chain(none) {
                bytes.record(raw::ATTR, 0, |out| {
                    ids.iter().fold(out.raw(&event.plain_attr()), |out, id| out.u64(*id));
                });
                described.push(index);
            }
        }
        let end = WalkEnd::Complete;
        let out = Output {
            bytes,
            used: 0,
            is_sorted: events.iter().all(PerfEvent::times_every_record),
            has_rounds: sections.len() == 1,
            round_bytes: 0,
            result: WalkResult { end, damaged: 0, has_trace: false, is_partly_sorted: false },
        };
        let (has_begun, ending, record, decompressor, error) = Default::default();
        Self { sections, has_begun, ending, record, decompressor, out, events: described, error }
    }

    pub fn finish(self, damaged: u64) -> Result<WalkResult> {
        self.error.map_or(Ok(WalkResult { damaged, ..self.out.result }), |error| Err(error.into()))
    }

    /// Takes one record, which may add nothing to the output.
    fn step(&mut self) -> io::Result<()> {
        let section = &mut self.sections[0];
        if !std::mem::replace(&mut self.has_begun, true) {
            section.rewind()?;
        }
        let at = section.position();
        let end = match (self.decompressor.next(), self.ending) {
            (Next::Record(record), _) => {
                self.out.add(record);
                return Ok(());
            }
            (Next::Round, _) => {
                self.out.end_round();
                return Ok(());
            }
            (Next::Damaged, _) => WalkEnd::Damaged(at),
            (Next::NeedsInput, Some(end)) => end,
            (Next::NeedsInput, None) => {
                match section.next(&mut self.record)? {
                    Some(end) => {
                        let is_cut = !self.decompressor.end_input() && end == WalkEnd::Complete;
                        self.ending = Some(if is_cut { WalkEnd::Cut(at) } else { end });
                    }
                    None => self.take_record(),
                }
                return Ok(());
            }
        };
        if self.out.result.end == WalkEnd::Complete {
            let is_cut = end == WalkEnd::Complete && self.decompressor.has_rest();
            self.out.result.end = if is_cut { WalkEnd::Cut(at) } else { end };
        }
        (self.has_begun, self.ending, self.decompressor) = Default::default();
        self.sections.split_off_first_mut();
        Ok(())
    }

    fn take_record(&mut self) {
        let mut fields = Fields(&self.record[HEAD_LEN..]);
        match Fields(&self.record).u32() {
            Some(raw::COMPRESSED) => self.decompressor.feed(fields.0),
            Some(raw::COMPRESSED_WITH_LENGTH) => {
                let piece = fields.u64().and_then(|len| fields.bytes(len));
                self.decompressor.feed(piece.unwrap_or(fields.0));
            }
            Some(raw::FINISHED_ROUND) if self.decompressor.is_active() && self.out.has_rounds => {
                self.decompressor.end_round();
            }
            _ => self.out.add(&self.record),
        }
    }
}

/// It ends where the file cannot be read any further, so that the records up to there are not lost.
impl<F: Read + Seek> Read for Pipe<'_, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.out.used == self.out.bytes.0.len() {
            self.out.bytes.0.clear();
            self.out.used = 0;
        }
        while self.out.bytes.0.is_empty() && !self.sections.is_empty() && self.error.is_none() {
            self.error = self.step().err();
        }
        let len = (&self.out.bytes.0[self.out.used..]).read(into)?;
        self.out.used += len;
        Ok(len)
    }
}
