//! Reads from a perf.data which images it names. The file may be damaged, or still growing.

use std::collections::BTreeMap;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use perf_event_open_sys::bindings as sys;
use sgxprof_core::image::BuildId;
use sgxprof_os::kernel::Kernel;

use super::Descriptions;
use super::names::{StoredNames, is_names_id};
use super::read::{Header, MappingRecord, WalkEnd};
use super::writer::HEADER_LEN;

/// A large machine runs some thousands of different images.
pub const MAX_IMAGES: usize = 100_000;

/// A recording as it was at one moment.
#[derive(Debug)]
pub struct Contents {
    /// The header says how many records count, so it is kept as it was at that moment.
    header: Header,
    pub len: u64,
    pub samples: u64,
    /// Each image has the first path that was recorded for it. The kernel counts if a sample is in it.
    /// Those that are made from `names` are not listed.
    pub images: BTreeMap<BuildId, PathBuf>,
    pub descriptions: Descriptions,
    pub names: StoredNames,
}

impl Contents {
    pub fn read(file: &mut (impl Read + Seek)) -> Result<Self> {
        let header = Header::read(file)?;
        let (mut samples, mut images, mut has_kernel_time) = (0, BTreeMap::new(), false);
        let (mut descriptions, mut names) = (Descriptions::default(), StoredNames::default());
        let end = header.walk(file, |raw| {
            if raw.kind == sys::PERF_RECORD_SAMPLE {
                samples += 1;
                has_kernel_time |=
                    raw.misc & sys::PERF_RECORD_MISC_CPUMODE_MASK == sys::PERF_RECORD_MISC_KERNEL;
            } else if raw.kind == sys::PERF_RECORD_MMAP2 {
                let Some(mapping) = MappingRecord::parse(raw) else { return Ok(false) };
                descriptions.add(&mapping)?;
                names.add(&mapping)?;
                if let Some(id) = mapping.build_id.filter(|id| !is_names_id(id)) {
                    images.entry(id).or_insert_with(|| mapping.path.to_owned());
                }
                ensure!(images.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
            }
            Ok(true)
        })?;
        match end {
            WalkEnd::Damaged(at) => bail!("the record at byte {at} is damaged"),
            WalkEnd::Complete if header.data.end <= header.file_len => {}
            WalkEnd::Complete | WalkEnd::Cut(_) => bail!("it is cut short; copy it again"),
        }
        images.retain(|_, path| has_kernel_time || !Kernel::is_named(path));
        let len = if header.is_finished() { header.file_len } else { header.data.end };
        Ok(Self { header, len, samples, images, descriptions, names })
    }

    /// Returns the bytes of the recording at that moment.
    pub fn bytes<'a>(&self, file: &'a mut (impl Read + Seek)) -> Result<impl Read + 'a> {
        file.seek(SeekFrom::Start(HEADER_LEN))?;
        Ok(Cursor::new(self.header.bytes).chain(file).take(self.len))
    }
}
