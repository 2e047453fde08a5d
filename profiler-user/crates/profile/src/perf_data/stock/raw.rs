//! Splits a file into records, without decoding them.

use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::Result;
use sgxprof_core::sampler::record::Fields;

use crate::perf_data::WalkEnd;

/// The kinds of records that perf adds to the kernel's.
pub const ATTR: u32 = 64;
pub const EVENT_TYPE: u32 = 65;
pub const TRACING_DATA: u32 = 66;
pub const BUILD_ID: u32 = 67;
pub const FINISHED_ROUND: u32 = 68;
pub const AUXTRACE: u32 = 71;
pub const EVENT_UPDATE: u32 = 78;
pub const FEATURE: u32 = 80;
pub const COMPRESSED: u32 = 81;
pub const COMPRESSED_WITH_LENGTH: u32 = 83;

pub const HEAD_LEN: usize = 8;

/// The limit for any part of a file but its records.
const MAX_SECTION_BYTES: u64 = 64 << 20;

/// A file, and where its records are.
pub struct Section<F> {
    file: BufReader<F>,
    pub len: u64,
    /// It may reach past the file's end.
    pub records: Range<u64>,
    at: u64,
}

/// The length that a record states, with its head.
pub fn stated_len(record: &[u8]) -> Option<usize> {
    Some(u16::from_le_bytes(*record.get(6..)?.first_chunk()?).into())
}

impl<F: Read + Seek> Section<F> {
    pub fn whole(mut file: F) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0))?;
        Ok(Self { file: BufReader::with_capacity(1 << 16, file), len, records: 0..len, at: 0 })
    }

    pub fn bytes(&mut self, at: u64, len: u64) -> Option<Vec<u8>> {
        at.checked_add(len).filter(|end| *end <= self.len && len <= MAX_SECTION_BYTES)?;
        let mut bytes = vec![0; len as usize];
        self.file.seek(SeekFrom::Start(at)).and_then(|_| self.file.read_exact(&mut bytes)).ok()?;
        Some(bytes)
    }

    /// Reads the part whose offset and length come next in `fields`.
    pub fn part(&mut self, fields: &mut Fields) -> Option<Vec<u8>> {
        self.bytes(fields.u64()?, fields.u64()?)
    }

    pub fn rewind(&mut self) -> io::Result<()> {
        self.at = self.records.start;
        self.file.seek(SeekFrom::Start(self.at.min(self.len))).map(drop)
    }

    pub fn position(&self) -> u64 {
        self.at
    }

    /// Reads the next record into `record`, or tells why there is none.
    pub fn next(&mut self, record: &mut Vec<u8>) -> io::Result<Option<WalkEnd>> {
        let at = self.at;
        if at >= self.records.end {
            return Ok(Some(WalkEnd::Complete));
        }
        match self.read(record) {
            Ok(true) if self.at > self.len => Ok(Some(WalkEnd::Cut(at))),
            Ok(is_valid) => Ok((!is_valid).then_some(WalkEnd::Damaged(at))),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(Some(WalkEnd::Cut(at))),
            Err(error) => Err(error),
        }
    }

    fn read(&mut self, record: &mut Vec<u8>) -> io::Result<bool> {
        record.resize(HEAD_LEN, 0);
        self.file.read_exact(record)?;
        let Some(len) = stated_len(record).filter(|len| *len >= HEAD_LEN) else { return Ok(false) };
        record.resize(len, 0);
        self.file.read_exact(&mut record[HEAD_LEN..])?;
        // These two are followed by more than a record could hold.
        let attached = match Fields::of(record) {
            Some((TRACING_DATA, _, mut fields)) => fields.u32().map(u64::from),
            Some((AUXTRACE, _, mut fields)) => fields.u64(),
            _ => None,
        };
        let attached = attached.unwrap_or(0).min(self.len);
        self.file.seek_relative(attached as i64)?;
        self.at += len as u64 + attached;
        Ok(self.at <= self.records.end || self.at > self.len)
    }
}
