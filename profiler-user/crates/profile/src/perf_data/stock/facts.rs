//! What a file says besides the kernel's records: its events, its machine and its build ids.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use linux_perf_data::Feature;
use linux_perf_data::linux_perf_event_reader::{CpuMode, SampleFormat};
use sgxprof_core::image::BuildId;
use sgxprof_core::sampler::record::Fields;

use super::raw::{self, HEAD_LEN, Section, stated_len};
use super::{PIPE_HEADER_LEN, PerfEvent};
use crate::perf_data::machine::{string, strings};
use crate::perf_data::writer::HEADER_LEN;
use crate::perf_data::{MAX_IMAGES, Machine};

/// Linux has some thousands of tracepoints, and each event has an id for each CPU or thread.
const MAX_EVENTS: usize = 10_000;
const MAX_IDS: usize = 8 << 20;

const STATES_ID_LENGTH: u32 = 1 << 15;
const UPDATES_NAME: u64 = 2;
/// An entry of the list of names that files had before 2013.
const EVENT_TYPE_LEN: usize = 72;

const DAMAGED: &str = "its header is damaged or cut short; copy it again";

#[derive(Debug, Default)]
pub struct Facts {
    pub events: Vec<PerfEvent>,
    pub machine: Machine,
    /// As `uname -m` has it.
    pub arch: Option<OsString>,
    /// By path, and whether that is in a virtual machine. A path with several ids has none here.
    build_ids: HashMap<(PathBuf, bool), Option<BuildId>>,
    /// Whether perf was killed, or is still running.
    pub is_unfinished: bool,
    /// Whether sections that the header promises are not there.
    pub lacks_sections: bool,
    pub(super) is_folder: bool,
    has_only_counts: bool,
    ids: usize,
}

impl Facts {
    /// perf reads these ids when the recording ends, from whatever file then has the path.
    pub fn build_id(&self, path: &Path, in_guest: bool) -> Option<&BuildId> {
        self.build_ids.get(&(path.into(), in_guest))?.as_ref()
    }

    /// The id of the machine's own kernel, which perf lists by the path of its vmlinux if it found one.
    pub fn kernel_build_id(&self) -> Option<&BuildId> {
        self.build_id(sgxprof_os::kernel::Kernel::NAME.as_ref(), false)
    }

    pub(super) fn of_header(file: &mut Section<impl Read + Seek>) -> Result<Self> {
        let mut facts = Self::default();
        facts.read_header(file).context(DAMAGED)?;
        facts.checked()
    }

    pub(super) fn of_pipe(file: &mut Section<impl Read + Seek>) -> Result<Self> {
        let (mut facts, mut record) = (Self::default(), Vec::new());
        file.records.start = PIPE_HEADER_LEN;
        file.rewind()?;
        while file.next(&mut record)?.is_none() {
            facts.add_record(&record);
        }
        ensure!(
            !facts.events.is_empty(),
            "it is in perf's pipe format, but damaged or cut short before its first event"
        );
        facts.checked()
    }

    fn checked(self) -> Result<Self> {
        ensure!(!self.has_only_counts, "`perf stat` wrote it, so it has no samples");
        ensure!(!self.events.is_empty(), DAMAGED);
        ensure!(self.events.len() <= MAX_EVENTS, "it has over {MAX_EVENTS} events");
        let has_id = |event: &PerfEvent| event.has(SampleFormat::ID | SampleFormat::IDENTIFIER);
        ensure!(
            self.events.len() == 1 || self.events.iter().all(has_id),
            "it has several events, and its samples do not say which is theirs"
        );
        Ok(self)
    }

    fn read_header(&mut self, file: &mut Section<impl Read + Seek>) -> Option<()> {
        let header = file.bytes(0, HEADER_LEN)?;
        let mut header = Fields(&header[16..]);
        let entry_len = usize::try_from(header.u64()?).ok().filter(|len| *len > 16)?;
        for entry in file.part(&mut header)?.chunks_exact(entry_len) {
            let (attr, ids) = entry.split_at(entry_len - 16);
            let event = PerfEvent::parse(&mut Fields(attr))?;
            self.add_event(event.with_ids(&file.part(&mut Fields(ids))?))?;
        }
        let (start, len) = (header.u64()?, header.u64()?);
        (HEADER_LEN..=file.len).contains(&start).then_some(())?;
        let names = file.part(&mut Fields(header.bytes(16)?)).unwrap_or_default();
        for entry in names.chunks_exact(EVENT_TYPE_LEN) {
            self.add_event_type(Fields(entry));
        }
        // perf writes the length of the records last.
        self.is_unfinished = len == 0;
        file.records = start..if len == 0 { file.len } else { start.saturating_add(len) };
        let bits = if len == 0 { 0 } else { header.u64()? };
        let features = (0..u64::BITS).filter(|bit| bits >> bit & 1 != 0);
        for (index, feature) in (0..).zip(features) {
            let entry = file.bytes(file.records.end.saturating_add(16 * index), 16);
            match entry.and_then(|entry| file.part(&mut Fields(&entry))) {
                Some(bytes) => drop(self.add_feature(Feature(feature), Fields(&bytes))),
                None => self.lacks_sections = true,
            }
        }
        Some(())
    }

    /// It fails beyond the limits.
    fn add_event(&mut self, event: PerfEvent) -> Option<()> {
        self.ids += event.ids.len();
        (self.ids <= MAX_IDS && self.events.len() <= MAX_EVENTS).then(|| self.events.push(event))
    }

    fn add_record(&mut self, record: &[u8]) -> Option<()> {
        let (kind, _, mut fields) = Fields::of(record)?;
        match kind {
            raw::ATTR => self.add_event(PerfEvent::parse(&mut fields)?.with_ids(fields.0)),
            raw::FEATURE => self.add_feature(Feature(fields.u64()?.try_into().ok()?), fields),
            raw::BUILD_ID => self.add_build_id(record),
            raw::EVENT_TYPE => self.add_event_type(fields),
            raw::EVENT_UPDATE if fields.u64()? == UPDATES_NAME => {
                let id = fields.u64()?;
                let event = self.events.iter_mut().find(|event| event.ids.contains(&id))?;
                event.stated_name = Some(text(fields.text()));
                Some(())
            }
            _ => None,
        }
    }

    /// The entry has the event's number, but not its type.
    fn add_event_type(&mut self, mut entry: Fields) -> Option<()> {
        let number = entry.u64()?;
        let is_it =
            |event: &&mut PerfEvent| event.code().1 == number && event.stated_name.is_none();
        self.events.iter_mut().find(is_it)?.stated_name = Some(text(entry.text()));
        Some(())
    }

    fn add_feature(&mut self, feature: Feature, mut fields: Fields) -> Option<()> {
        match feature {
            Feature::HOSTNAME => self.machine.hostname = string(&mut fields)?,
            Feature::OSRELEASE => self.machine.kernel_release = string(&mut fields)?,
            Feature::ARCH => self.arch = string(&mut fields),
            Feature::CMDLINE => self.machine.command_line = strings(&mut fields)?,
            Feature::STAT => self.has_only_counts = true,
            Feature::DIR_FORMAT => self.is_folder = true,
            Feature::BUILD_ID => loop {
                let len = stated_len(fields.0).filter(|len| *len > HEAD_LEN)?;
                self.add_build_id(fields.bytes(len as u64)?);
            },
            Feature::EVENT_DESC => {
                let (count, attr_len) = (fields.u32()?, fields.u32()?);
                (count as usize == self.events.len()).then_some(())?;
                for event in &mut self.events {
                    let ids = fields.bytes(attr_len.into()).and_then(|_| fields.u32())?;
                    event.stated_name = Some(text(string(&mut fields)?.as_bytes()));
                    fields.bytes(8 * u64::from(ids))?;
                }
            }
            _ => {}
        }
        Some(())
    }

    fn add_build_id(&mut self, record: &[u8]) -> Option<()> {
        let (_, misc, mut fields) = Fields::of(record)?;
        let (_machine, id) = (fields.u32()?, fields.bytes(24)?);
        // Before 5.11, a shorter id was padded with zeros.
        let is_all = |len: &usize| id[*len..BuildId::MAX_LEN].iter().all(|byte| *byte == 0);
        let len = match misc & STATES_ID_LENGTH {
            0 => [0, 8, 16].into_iter().find(is_all).unwrap_or(BuildId::MAX_LEN),
            _ => id[BuildId::MAX_LEN].into(),
        };
        let id = BuildId::new(id.get(..len).filter(|id| id.len() >= 2)?);
        let (mode, path) = (CpuMode::from_misc(misc as u16), fields.text());
        let path = match (mode, Path::new(OsStr::from_bytes(path))) {
            (CpuMode::Kernel, path) if is_vmlinux(path) => {
                sgxprof_os::kernel::Kernel::NAME.as_ref()
            }
            (_, path) => path,
        };
        let in_guest = matches!(mode, CpuMode::GuestKernel | CpuMode::GuestUser);
        (self.build_ids.len() < MAX_IMAGES).then_some(())?;
        let known = self.build_ids.entry((path.into(), in_guest)).or_insert(Some(id.clone()));
        known.take_if(|known| *known != id).map(drop)
    }
}

fn is_vmlinux(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"vmlinux"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
