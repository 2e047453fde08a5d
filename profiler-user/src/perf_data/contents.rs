//! Reads from a perf.data which images it names. The file may be damaged, or still growing.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufReader, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use perf_event_open_sys::bindings as sys;

use super::Kernel;
use super::writer::{DATA_LEN_AT, FEATURE_BITS_AT, HEADER_LEN, MAGIC};
use crate::image::BuildId;

/// A large machine runs some thousands of different images.
const MAX_IMAGES: usize = 100_000;

/// Places in the fields of an MMAP2 record.
const MMAP2_BUILD_ID_AT: usize = 32;
const MMAP2_PATH_AT: usize = 64;

/// A recording as it was at one moment.
#[derive(Debug)]
pub struct Contents {
    /// It says how many records count, and so must go with the rest as it was then.
    header: [u8; HEADER_LEN as usize],
    pub len: u64,
    pub samples: u64,
    /// Each with the first path that was recorded for it. The kernel counts if a sample is in it.
    pub images: BTreeMap<BuildId, PathBuf>,
}

impl Contents {
    pub fn read(file: &mut (impl Read + Seek)) -> Result<Self> {
        let mut header = [0; HEADER_LEN as usize];
        file.rewind()?;
        match file.read_exact(&mut header) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("it is too short for a perf.data")
            }
            other => other?,
        }
        ensure!(
            !header.starts_with(b"\x1f\x8b"),
            "it is compressed, as a pack is; unpack it with tar"
        );
        ensure!(header.starts_with(MAGIC), "it is not a perf.data; `sgxprof record` writes one");
        let field = |at: u64| u64::from_le_bytes(header.as_chunks().0[at as usize / 8]);
        ensure!(
            field(8) == HEADER_LEN,
            "it is in perf's pipe format, which sgxprof does not write"
        );
        let (data_at, data_len) = (field(DATA_LEN_AT - 8), field(DATA_LEN_AT));
        let file_len = file.seek(SeekFrom::End(0))?;
        let data_end = data_at.checked_add(data_len).filter(|end| *end <= file_len);
        let data_end = data_end.context("it is cut short; copy it again")?;
        ensure!(data_at >= HEADER_LEN, "its header is damaged");

        let is_finished = header[FEATURE_BITS_AT as usize..].iter().any(|byte| *byte != 0);
        let len = if is_finished { file_len } else { data_end };
        let mut contents = Self { header, len, samples: 0, images: BTreeMap::new() };
        file.seek(SeekFrom::Start(data_at))?;
        contents.scan(BufReader::with_capacity(1 << 20, file.take(data_len)), data_len)?;
        Ok(contents)
    }

    fn scan(&mut self, mut data: impl Read, mut left: u64) -> Result<()> {
        let (mut buffer, mut has_kernel_time) = (vec![0; u16::MAX.into()], false);
        while left > 0 {
            let damaged = || format!("the record {left} bytes before its data's end is damaged");
            let mut head = [0; 8];
            data.read_exact(&mut head).with_context(damaged)?;
            let head = u64::from_le_bytes(head);
            let (kind, misc, len) = (head as u32, u32::from((head >> 32) as u16), head >> 48);
            let fields = &mut buffer[..len.checked_sub(8).with_context(damaged)? as usize];
            data.read_exact(fields).with_context(damaged)?;
            if kind == sys::PERF_RECORD_SAMPLE {
                self.samples += 1;
                has_kernel_time |=
                    misc & sys::PERF_RECORD_MISC_CPUMODE_MASK == sys::PERF_RECORD_MISC_KERNEL;
            } else if kind == sys::PERF_RECORD_MMAP2
                && misc & sys::PERF_RECORD_MISC_MMAP_BUILD_ID != 0
            {
                let (id, path) = mapped_image(fields).with_context(damaged)?;
                self.images.entry(id).or_insert(path);
                ensure!(self.images.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
            }
            left -= len;
        }
        self.images.retain(|_, path| has_kernel_time || !Kernel::is_named(path));
        Ok(())
    }

    /// The bytes of the recording at that moment.
    pub fn bytes<'a>(&self, file: &'a mut (impl Read + Seek)) -> Result<impl Read + 'a> {
        file.seek(SeekFrom::Start(HEADER_LEN))?;
        Ok(Cursor::new(self.header).chain(file).take(self.len))
    }
}

fn mapped_image(fields: &[u8]) -> Option<(BuildId, PathBuf)> {
    let len = usize::from(*fields.get(MMAP2_BUILD_ID_AT)?);
    let id = fields.get(MMAP2_BUILD_ID_AT + 4..)?.get(..len).filter(|id| id.len() >= 2)?;
    let path = fields.get(MMAP2_PATH_AT..)?.split(|byte| *byte == 0).next()?;
    Some((BuildId::new(id), OsStr::from_bytes(path).into()))
}
