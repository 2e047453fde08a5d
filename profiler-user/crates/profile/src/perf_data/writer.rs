//! Writes a perf.data that can be read at every moment.
//!
//! Records are appended first, and only then counted in the header, so the header never covers
//! half a record. The feature sections follow the data and so come last; until then the header
//! claims none.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use perf_event_open_sys::bindings as sys;
use sgxprof_core::event;
use sgxprof_core::event::Event;
use sgxprof_core::ids::ThreadName;
use sgxprof_core::image::BuildId;
use sgxprof_os::kernel::Kernel;

use super::read::{MappingRecord, RawRecord};
use super::records::{ATTR_LEN, Bytes, Format, Map, NewSample, Stamp, event_id};
use super::{Machine, records};

/// Ends the name of a file of a series that is still being written.
pub const UNFINISHED: &str = "part";

pub(super) const MAGIC: &[u8] = b"PERFILE2";
/// The last bytes of a file with totals. Their length comes before.
pub(super) const TOTALS_MAGIC: &[u8] = b"SGXTOTAL";
pub(super) const HEADER_LEN: u64 = 104;
pub(super) const DATA_LEN_AT: u64 = 48;
pub(super) const FEATURE_BITS_AT: u64 = 72;
const IDS_AT: u64 = HEADER_LEN;
/// An attribute, and the place of its ids.
pub(super) const ATTR_ENTRY_LEN: u64 = ATTR_LEN as u64 + 16;

/// Disk space that is held beyond the records: for the largest sample, the features and the totals.
const SPARE_BYTES: u64 = 256 << 10;
const RESERVED_AT_ONCE: u64 = 256 << 10;

/// The feature sections, by their bits.
#[derive(Clone, Copy)]
pub(super) enum Feature {
    BuildId = 2,
    Hostname = 3,
    OsRelease = 4,
    Version = 5,
    Arch = 6,
    CpuCount = 7,
    CommandLine = 11,
    EventNames = 12,
}

pub struct Writer {
    file: File,
    format: Format,
    data_at: u64,
    data_len: u64,
    /// The file can grow to this length.
    reserved: u64,
    samples: u64,
    pending: Bytes,
    pending_samples: u64,
    /// The length of all records up to the latest end of a round.
    round_end: u64,
    /// The path and id of each image, and whether it is the kernel or a module.
    build_ids: BTreeSet<(PathBuf, BuildId, bool)>,
}

#[derive(Debug)]
pub struct Finished {
    file: File,
    pub len: u64,
}

impl Finished {
    /// Puts JSON at the very end, where no other reader looks.
    pub fn add_totals(&mut self, json: &[u8]) -> io::Result<()> {
        let mut out = Bytes::default();
        out.raw(json).u64(json.len() as u64).raw(TOTALS_MAGIC);
        self.file.write_all_at(&out.0, self.len)?;
        self.len += out.0.len() as u64;
        Ok(())
    }

    /// From now on `copy` stands for the file.
    pub fn move_to(&mut self, copy: File) {
        self.file = copy;
    }

    /// Gives back the space that is still reserved, and drops what a failed write has left.
    pub fn trim(&self) {
        trim(&self.file, self.len);
    }
}

fn trim(file: &File, len: u64) {
    // The file is valid in any case, and /dev/null has no length.
    let _ = file.set_len(len);
}

impl Writer {
    /// Begins a file that tells of `machine` from the start.
    pub fn new(file: File, format: Format, machine: &Machine) -> io::Result<Self> {
        // The lock only informs, so the recording is worth having without it.
        let _ = file.try_lock();
        let preface = machine.preface();
        let events = format.events.iter();
        let count = events.clone().count() as u64;
        let attrs_at = IDS_AT + 8 * count;
        let attrs_len = ATTR_ENTRY_LEN * count;
        let data_at = attrs_at + attrs_len + preface.len() as u64;
        // Readers take an empty data section for a damaged file.
        let mut data = Bytes::default();
        records::finished_round(&mut data);
        let data_len = data.0.len() as u64;

        let mut out = Bytes::default();
        out.raw(MAGIC).u64(HEADER_LEN).u64(ATTR_ENTRY_LEN);
        out.u64(attrs_at).u64(attrs_len).u64(data_at).u64(data_len);
        out.0.resize(HEADER_LEN as usize, 0);
        events.clone().fold(&mut out, |out, event| out.u64(event_id(event)));
        for (event, id_at) in events.zip((IDS_AT..).step_by(8)) {
            out.raw(&records::attribute(format, event)).u64(id_at).u64(8);
        }
        file.write_all_at(&out.raw(&preface).raw(&data.0).0, 0)?;
        let (reserved, samples, pending, pending_samples, build_ids) = Default::default();
        Ok(Self {
            file,
            format,
            data_at,
            data_len,
            reserved,
            samples,
            pending,
            pending_samples,
            round_end: data_len,
            build_ids,
        })
    }

    pub(super) fn format(&self) -> Format {
        self.format
    }

    pub fn comm(&mut self, stamp: Stamp, name: &ThreadName) {
        records::comm(&mut self.pending, stamp, name);
    }

    pub fn map(&mut self, stamp: Stamp, map: &Map) {
        records::map(&mut self.pending, stamp, map);
        self.list(map.path, map.build_id, stamp.task == Stamp::KERNEL.task);
    }

    fn list(&mut self, path: &Path, id: Option<&BuildId>, in_kernel: bool) {
        let path = if in_kernel && Kernel::is_named(path) { Kernel::NAME.as_ref() } else { path };
        self.build_ids.extend(id.map(|id| (path.to_owned(), id.clone(), in_kernel)));
    }

    /// Adds a record from another file of the same format.
    pub(super) fn copy(&mut self, raw: RawRecord) {
        self.pending.record(raw.kind, raw.misc, |out| _ = out.raw(raw.fields));
        self.pending_samples += u64::from(raw.kind == sys::PERF_RECORD_SAMPLE);
        if raw.kind == sys::PERF_RECORD_MMAP2
            && let Some(MappingRecord { pid, path, build_id, .. }) = MappingRecord::parse(raw)
        {
            self.list(path, build_id.as_ref(), pid == Stamp::KERNEL.task.pid);
        }
    }

    pub fn sample(&mut self, sample: &NewSample) {
        records::sample(&mut self.pending, self.format, sample);
        self.pending_samples += 1;
    }

    pub fn samples(&self) -> u64 {
        self.samples + self.pending_samples
    }

    /// The length of all records so far.
    pub fn bytes(&self) -> u64 {
        self.data_len + self.pending_bytes() as u64
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending.0.len()
    }

    /// The file's length, if it gets nothing more.
    pub fn written_bytes(&self) -> u64 {
        self.data_at + self.data_len
    }

    /// Takes disk space ahead, so that a full disk shows while the file can still be finished.
    pub fn reserve(&mut self) -> io::Result<()> {
        let needed = self.data_at + self.bytes() + SPARE_BYTES;
        if needed > self.reserved {
            let (from, to) = (self.reserved, needed + RESERVED_AT_ONCE);
            let flags = FallocateFlags::FALLOC_FL_KEEP_SIZE;
            self.reserved = match fallocate(&self.file, flags, from as i64, (to - from) as i64) {
                Ok(()) => to,
                Err(Errno::EINTR) => from,
                Err(full @ (Errno::ENOSPC | Errno::EDQUOT | Errno::EFBIG)) => {
                    return Err(full.into());
                }
                // Not every file system can.
                Err(_) => u64::MAX,
            };
        }
        Ok(())
    }

    /// Gives up what could not be flushed, and returns the number of its samples.
    pub fn discard(&mut self) -> u64 {
        self.pending.0.clear();
        self.round_end = self.round_end.min(self.data_len);
        std::mem::take(&mut self.pending_samples)
    }

    /// Lets perf sort and release the records of the round before this one.
    pub(super) fn end_round(&mut self) {
        if self.bytes() > self.round_end {
            records::finished_round(&mut self.pending);
            self.round_end = self.bytes();
        }
    }

    /// Makes all records so far part of the file. After a failure the file is as valid as before, and
    /// this can be tried again.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.pending.0.is_empty() {
            return Ok(());
        }
        self.ensure_intact()?;
        let data_len = self.bytes();
        self.file.write_all_at(&self.pending.0, self.written_bytes())?;
        self.file.write_all_at(&data_len.to_le_bytes(), DATA_LEN_AT)?;
        self.data_len = data_len;
        self.samples += self.discard();
        Ok(())
    }

    /// No lock keeps `cp` or a shell from writing over the file.
    fn ensure_intact(&self) -> io::Result<()> {
        let mut stated = [0; 8];
        let is_intact = match self.file.read_exact_at(&mut stated, DATA_LEN_AT) {
            Ok(()) => stated == self.data_len.to_le_bytes(),
            // /dev/null is always empty.
            Err(error) => {
                error.kind() != io::ErrorKind::UnexpectedEof || !self.file.metadata()?.is_file()
            }
        };
        if is_intact { Ok(()) } else { Err(io::Error::other("another program has overwritten it")) }
    }

    pub fn finish(mut self, machine: &Machine) -> io::Result<Finished> {
        self.ensure_intact()?;
        self.end_round();
        self.flush()?;
        let features = self.features(machine);
        let table_at = self.written_bytes();
        let mut out = Bytes::default();
        let mut section_at = table_at + 16 * features.len() as u64;
        for (_, section) in &features {
            out.u64(section_at).u64(section.0.len() as u64);
            section_at += section.0.len() as u64;
        }
        features.iter().fold(&mut out, |out, (_, section)| out.raw(&section.0));
        self.file.write_all_at(&out.0, table_at).inspect_err(|_| trim(&self.file, table_at))?;
        let bits = features.iter().fold(0u64, |bits, (feature, _)| bits | 1 << *feature as u32);
        self.file.write_all_at(&bits.to_le_bytes(), FEATURE_BITS_AT)?;
        Ok(Finished { file: self.file, len: section_at })
    }

    /// Returns the feature sections in the order of their bits.
    fn features(&self, machine: &Machine) -> Vec<(Feature, Bytes)> {
        let mut features = Vec::new();
        let mut add = |feature, write: &dyn Fn(&mut Bytes) -> &mut Bytes| {
            let mut section = Bytes::default();
            if !write(&mut section).0.is_empty() {
                features.push((feature, section));
            }
        };
        add(Feature::BuildId, &|out| {
            for (path, id, in_kernel) in &self.build_ids {
                records::build_id(out, path, id, *in_kernel);
            }
            out
        });
        add(Feature::Hostname, &|out| out.string(machine.hostname.as_bytes()));
        add(Feature::OsRelease, &|out| out.string(machine.kernel_release.as_bytes()));
        add(Feature::Version, &|out| {
            out.string(concat!("sgxprof ", env!("CARGO_PKG_VERSION")).as_bytes())
        });
        add(Feature::Arch, &|out| out.string(b"x86_64"));
        add(Feature::CpuCount, &|out| out.u32(machine.cpus_available).u32(machine.cpus_online));
        add(Feature::CommandLine, &|out| out.strings(&machine.command_line));
        add(Feature::EventNames, &|out| out.raw(&event_names(self.format).0));
        features
    }
}

/// The feature section that names the events.
pub(super) fn event_names(format: Format) -> Bytes {
    let mut out = Bytes::default();
    out.u32(format.events.iter().count() as u32).u32(ATTR_LEN as u32);
    for event in format.events.iter() {
        let name = if event == Event::Cpu { "cpu-clock" } else { event::name(event) };
        out.raw(&records::attribute(format, event)).u32(1);
        out.string(name.as_bytes()).u64(event_id(event));
    }
    out
}
