//! Reads the header of any perf.data, and its records one by one without parsing them.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Result, ensure};

use crate::perf_data::writer::{DATA_LEN_AT, FEATURE_BITS_AT, HEADER_LEN, MAGIC};

#[derive(Clone, Debug)]
pub struct Header {
    pub bytes: [u8; HEADER_LEN as usize],
    /// The offsets of the records. They may reach past the file's end.
    pub data: Range<u64>,
    pub file_len: u64,
}

/// A record without its first eight bytes.
#[derive(Clone, Copy, Debug)]
pub struct RawRecord<'a> {
    pub kind: u32,
    pub misc: u32,
    pub fields: &'a [u8],
}

/// Where a walk through the records has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalkEnd {
    Complete,
    /// The file ends within the record at this offset.
    Cut(u64),
    /// The record at this offset is invalid.
    Damaged(u64),
}

impl Header {
    pub fn read(file: &mut (impl Read + Seek)) -> Result<Self> {
        let file_len = file.seek(SeekFrom::End(0))?;
        ensure!(file_len > 0, "it is empty");
        let mut bytes = [0; HEADER_LEN as usize];
        file.rewind()?;
        ensure!(!hit_end_of_file(file.read_exact(&mut bytes))?, "it is too short for a perf.data");
        ensure!(
            !bytes.starts_with(b"\x1f\x8b"),
            "it is compressed, as a pack is; unpack it with tar"
        );
        ensure!(
            bytes != [0; _],
            "its header is all zeros; Gramine writes that of its own files only when it exits cleanly"
        );
        ensure!(bytes.starts_with(MAGIC), "it is not a perf.data; `sgxprof record` writes one");
        let mut header = Self { bytes, data: 0..0, file_len };
        ensure!(
            header.field(8) == HEADER_LEN,
            "it is in perf's pipe format, which sgxprof does not write"
        );
        let start = header.field(DATA_LEN_AT - 8);
        ensure!(start >= HEADER_LEN, "its header is damaged");
        header.data = start..start.saturating_add(header.field(DATA_LEN_AT));
        Ok(header)
    }

    pub fn field(&self, at: u64) -> u64 {
        u64::from_le_bytes(self.bytes.as_chunks().0[at as usize / 8])
    }

    /// Whether its writer got to the end, and added the feature sections.
    pub fn is_finished(&self) -> bool {
        self.bytes[FEATURE_BITS_AT as usize..].iter().any(|byte| *byte != 0)
    }

    /// Visits the records in order. `visit` returns whether a record is valid.
    pub fn walk(
        &self,
        file: &mut (impl Read + Seek),
        mut visit: impl FnMut(RawRecord) -> Result<bool>,
    ) -> Result<WalkEnd> {
        let mut at = self.data.start;
        file.seek(SeekFrom::Start(at.min(self.file_len)))?;
        let mut data = BufReader::with_capacity(self.file_len.min(1 << 20) as usize, file);
        let mut spare = vec![0; u16::MAX.into()];
        while at < self.data.end {
            let mut head = [0; 8];
            if hit_end_of_file(data.read_exact(&mut head))? {
                return Ok(WalkEnd::Cut(at));
            }
            let head = u64::from_le_bytes(head);
            let (kind, misc, len) = (head as u32, u32::from((head >> 32) as u16), head >> 48);
            if !(8..=self.data.end - at).contains(&len) {
                return Ok(WalkEnd::Damaged(at));
            }
            let wanted = len as usize - 8;
            let is_valid = if let Some(fields) = data.buffer().get(..wanted) {
                let is_valid = visit(RawRecord { kind, misc, fields })?;
                data.consume(wanted);
                is_valid
            } else if hit_end_of_file(data.read_exact(&mut spare[..wanted]))? {
                return Ok(WalkEnd::Cut(at));
            } else {
                visit(RawRecord { kind, misc, fields: &spare[..wanted] })?
            };
            if !is_valid {
                return Ok(WalkEnd::Damaged(at));
            }
            at += len;
        }
        Ok(WalkEnd::Complete)
    }
}

fn hit_end_of_file(read: io::Result<()>) -> io::Result<bool> {
    match read {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(true),
        other => other.map(|()| false),
    }
}
