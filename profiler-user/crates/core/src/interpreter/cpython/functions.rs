//! A worker's store of the code objects that readers have met, and its check of the settled ones.
//!
//! Before 3.12, a code object is settled once readers have seen it unchanged for a while, unless
//! another function of its file has been replaced. Samples are named after they were taken, so one
//! look at memory confirms all that came before it. If that look finds other code, the samples
//! since the last one get no name.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Reader;
use super::code::{self, Code, LatestFile, SETTLED, UNREADABLE};
use super::detect::word_in_file;
use super::layout::{OBJECT_TYPE, TYPE_BASIC_SIZE};
use crate::addr::Addr;
use crate::ids::Time;
use crate::image::MappedImage;
use crate::interpreter::{MissingFrames, RawFrame, SampledStack};
use crate::memory::Memory;

/// How long a code object must have been seen unchanged before it is settled.
pub(super) const SETTLING_TIME: Duration = Duration::from_millis(100);

const MODULE_BODY: &str = "<module>";

/// Beyond this, all is forgotten and read again. It is room for some 100,000 functions.
const MAX_BYTES: usize = 64 << 20;

pub struct Functions {
    image: MappedImage,
    code: FxHashMap<(Addr, u64), Code>,
    bytes: usize,
    occupants: FxHashMap<Addr, Occupant>,
    /// The files of which a function has been replaced.
    changing_files: FxHashSet<Arc<str>>,
    /// The address that has proved to be that of `PyCode_Type`.
    code_type: Option<Addr>,
    /// `_Py_HashSecret`, its latest value, and when that was read.
    secret: Option<(Addr, u64, Time)>,
}

/// What has been seen at one address, before 3.12.
struct Occupant {
    version: u64,
    since: Time,
    /// It is known to have been there until this time.
    confirmed: Time,
    is_settled: bool,
    /// Whether other code has been there, before or since.
    has_changed: bool,
}

impl Functions {
    pub fn new(image: &MappedImage) -> Self {
        Self {
            image: image.clone(),
            code: FxHashMap::default(),
            bytes: 0,
            occupants: FxHashMap::default(),
            changing_files: FxHashSet::default(),
            code_type: None,
            secret: image.address_of("_Py_HashSecret").map(|at| (at, 0, Time::default())),
        }
    }

    /// A library OS runs `exec` within the same process, and the new program counts its versions
    /// from the start again. It shows by its new random secret.
    pub fn notice_exec(&mut self, reader: &Reader, sample: &SampledStack, memory: &dyn Memory) {
        let Some((at, known, read_at)) = &mut self.secret else { return };
        if *read_at < sample.time
            && let Ok(secret @ 1..) = memory.word(*at)
        {
            *read_at = sample.now;
            if ![0, secret].contains(&std::mem::replace(known, secret)) {
                self.forget(reader);
            }
        }
    }

    fn forget(&mut self, reader: &Reader) {
        reader.code.settled.clear();
        reader.code.copied.clear();
        (self.code, self.occupants, self.changing_files, self.bytes) = Default::default();
    }

    pub fn get(
        &mut self,
        reader: &Reader,
        frame: &RawFrame,
        sample: &SampledStack,
        memory: &dyn Memory,
    ) -> Result<&Code, MissingFrames> {
        let at = frame.function;
        let version = match frame.version {
            UNREADABLE => return Err(MissingFrames::Inconsistent),
            SETTLED => self.confirm(reader, at, sample, memory).ok_or(MissingFrames::Replaced)?,
            version => version,
        };
        if !self.code.contains_key(&(at, version)) {
            self.learn(reader, (at, version), sample, memory)?;
        }
        if frame.version != SETTLED && reader.layout.code.version.is_none() {
            self.note_occupant(reader, (at, version), sample, memory);
        }
        let code = &self.code[&(at, version)];
        code.has_position(frame.position).then_some(code).ok_or(MissingFrames::Inconsistent)
    }

    /// Reads a code object from the sample's copies. Those lack a long line table, and all of it if
    /// they had no room. The code may then still be in memory.
    fn learn(
        &mut self,
        reader: &Reader,
        (at, version): (Addr, u64),
        sample: &SampledStack,
        memory: &dyn Memory,
    ) -> Result<(), MissingFrames> {
        let layout = &reader.layout;
        let is_there =
            || code::version(at, layout, memory, &mut LatestFile::default()) == Ok(version);
        let code = match Code::read(at, layout, &sample.notes.copied).ok() {
            Some(code) if code.lines.is_some() => Some(code),
            copied => {
                // A freed code object keeps CPython's number, but not its names.
                let has_own_names = |live: &Code| match &copied {
                    Some(copied) => copied.function == live.function,
                    None => layout.code.version.is_none(),
                };
                let live = is_there().then(|| Code::read(at, layout, memory).ok()).flatten();
                live.filter(|live| has_own_names(live) && is_there()).or(copied)
            }
        };
        let Some(code) = code else {
            reader.code.copied.remove(code::key(at, version));
            return Err(MissingFrames::Replaced);
        };
        if !self.is_code_type(code.object_type, layout.code.size, memory) {
            return Err(MissingFrames::Inconsistent);
        }
        if self.bytes > MAX_BYTES {
            self.forget(reader);
        }
        self.bytes += code.heap_bytes();
        self.code.insert((at, version), code);
        Ok(())
    }

    /// The image's file still tells once the process has ended.
    fn is_code_type(&mut self, at: Addr, size: u64, memory: &dyn Memory) -> bool {
        if self.code_type.is_none() {
            let field = at.plus(TYPE_BASIC_SIZE);
            let in_file = word_in_file(&self.image.image, self.image.bias().remove(field));
            self.code_type = (in_file.or(memory.word(field).ok()) == Some(size)).then_some(at);
        }
        self.code_type == Some(at)
    }

    /// Takes note of code that a reader has checked, and settles it when its time has come.
    fn note_occupant(
        &mut self,
        reader: &Reader,
        (at, version): (Addr, u64),
        sample: &SampledStack,
        memory: &dyn Memory,
    ) {
        let (since, confirmed) = (sample.time, sample.time);
        let new = Occupant { version, since, confirmed, is_settled: false, has_changed: false };
        let occupant = self.occupants.entry(at).or_insert(new);
        if occupant.version != version {
            return self.note_change(reader, at);
        }
        if occupant.has_changed || sample.time < occupant.since.plus(SETTLING_TIME) {
            return;
        }
        let function = &self.code[&(at, version)].function;
        let file = function.file.as_deref().unwrap_or_default();
        // A module's body is freed as soon as it has run.
        let is_lasting = &*function.name != MODULE_BODY && !self.changing_files.contains(file);
        if is_lasting && !std::mem::replace(&mut occupant.is_settled, true) {
            occupant.confirmed = Time::default();
            if self.confirm(reader, at, sample, memory).is_some() {
                reader.code.settled.insert(at.0);
            }
        }
    }

    /// The version of the settled code at an address, if it was still there for the sample.
    fn confirm(
        &mut self,
        reader: &Reader,
        at: Addr,
        sample: &SampledStack,
        memory: &dyn Memory,
    ) -> Option<u64> {
        let occupant = self.occupants.get_mut(&at)?;
        if occupant.confirmed < sample.time {
            // Memory that is unreadable or zero has been given up, and so holds no other code. An
            // interpreter that is shutting down frees all its code, and makes no more.
            let is_given_up = || {
                !matches!(memory.word(at.plus(OBJECT_TYPE)), Ok(1..))
                    || reader.threads.is_finalizing(&reader.layout, memory)
            };
            let version = || code::version(at, &reader.layout, memory, &mut LatestFile::default());
            if occupant.has_changed || !(version() == Ok(occupant.version) || is_given_up()) {
                self.note_change(reader, at);
                return None;
            }
            occupant.confirmed = sample.now;
        }
        Some(occupant.version)
    }

    fn note_change(&mut self, reader: &Reader, at: Addr) {
        reader.code.settled.remove(at.0);
        let Some(occupant) = self.occupants.get_mut(&at) else { return };
        occupant.has_changed = true;
        let earlier = self.code.get(&(at, occupant.version)).map(|code| &code.function);
        let functions = earlier.filter(|function| &*function.name != MODULE_BODY);
        self.changing_files.extend(functions.and_then(|function| function.file.clone()));
    }
}
