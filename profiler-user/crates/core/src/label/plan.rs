//! The few reads that lead from a thread's FS base to its value. Nothing here allocates.
//!
//! The layouts are those of "ELF Handling For Thread-Local Storage", variant II: the word at the FS
//! base points to itself, the next one to the thread's vector of blocks (the DTV), and the blocks
//! of the images that were there from the start lie below.

use super::spec::LabelType;
use super::value::MAX_TEXT;
use super::{Label, LabelValue, MissingLabel};
use crate::addr::Addr;
use crate::memory::Memory;

/// The most enclaves of one process whose variable has a known location at one time.
const MAX_LOCATIONS: usize = 256;

/// How each thread's copy of a variable is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TlsStorage {
    /// The variable lies this many bytes from the FS base.
    Static(i64),
    /// A DTV that is older than `generation` may hold the block of an image that is gone.
    Glibc {
        module: u64,
        offset: u64,
        generation: u64,
    },
    Musl {
        module: u64,
        offset: u64,
    },
}

/// A word of memory that keeps its value for as long as a location is right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Guard {
    pub at: Addr,
    pub word: u64,
}

/// Where the variable lies in one enclave, and how it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LabelLocation {
    pub(super) guard: Guard,
    pub(super) storage: TlsStorage,
    pub(super) kind: LabelType,
    pub(super) size: u64,
}

/// The variable's locations in one process, by the entry points of its enclaves. The default reads
/// nothing.
#[derive(Clone, Debug, Default)]
pub struct LabelPlan {
    pub is_on: bool,
    locations: Vec<(Addr, Result<LabelLocation, MissingLabel>)>,
}

impl LabelPlan {
    /// Reads the label of a thread that stands still. Returns `None` if no label is wanted.
    pub fn read(&self, fs_base: Addr, entry: Addr, memory: &impl Memory) -> Option<Label> {
        let value = || self.location(entry)?.follow(fs_base, memory);
        self.is_on.then(|| Label { entry, value: value() })
    }

    pub fn location(&self, entry: Addr) -> Result<LabelLocation, MissingLabel> {
        let found = self.locations.iter().find(|(of, _)| *of == entry);
        found.map_or(Err(MissingLabel::NotReady), |(_, location)| *location)
    }

    pub fn entries(&self) -> impl Iterator<Item = Addr> {
        self.locations.iter().map(|(entry, _)| *entry)
    }

    /// Returns whether that has changed anything.
    pub fn set(&mut self, entry: Addr, location: Result<LabelLocation, MissingLabel>) -> bool {
        if self.locations.contains(&(entry, location)) {
            return false;
        }
        self.locations.retain(|(of, _)| *of != entry);
        self.locations.truncate(MAX_LOCATIONS - 1);
        self.locations.insert(0, (entry, location));
        true
    }
}

impl LabelLocation {
    fn follow(&self, fs_base: Addr, memory: &impl Memory) -> Result<LabelValue, MissingLabel> {
        if memory.word(self.guard.at) != Ok(self.guard.word) {
            return Err(MissingLabel::NotReady);
        }
        let at = self.storage.address(fs_base, memory).ok_or(MissingLabel::NoStorage)?;
        let integer = || {
            let mut bytes = [0; 8];
            memory
                .read(at, &mut bytes[..self.size as usize])
                .map_err(|_| MissingLabel::Unreadable)?;
            Ok(u64::from_le_bytes(bytes))
        };
        match self.kind {
            LabelType::Unsigned => integer().map(LabelValue::Unsigned),
            LabelType::Signed => {
                let unused = 64 - 8 * self.size;
                integer().map(|bits| LabelValue::Signed((bits << unused).cast_signed() >> unused))
            }
            LabelType::Chars => string(at, self.size, memory),
            LabelType::Pointer => match integer()? {
                0 => Err(MissingLabel::NotSet),
                target => string(Addr(target), u64::MAX, memory),
            },
        }
    }
}

impl TlsStorage {
    fn address(self, fs_base: Addr, memory: &impl Memory) -> Option<Addr> {
        // Until a runtime has set the thread up, FS is what the TCS says, which may be anything.
        let [_, vector] = memory.words(fs_base).ok().filter(|[own, _]| *own == fs_base.0)?;
        let word = |index: u64| memory.word(Addr(vector).plus(index.wrapping_mul(8))).ok();
        // The first word is glibc's generation, and musl's number of modules.
        let (least, index, offset) = match self {
            Self::Static(offset) => return Some(fs_base.offset(offset)),
            Self::Glibc { module, offset, generation } => (generation, 2 * module, offset),
            Self::Musl { module, offset } => (module, module, offset),
        };
        word(0).filter(|first| *first >= least)?;
        // glibc allocates a block when its thread first uses it, and has -1 there until then.
        word(index).filter(|block| block.cast_signed() > 0).map(|block| Addr(block).plus(offset))
    }
}

/// A string that ends at a NUL, or after `most` bytes.
fn string(at: Addr, most: u64, memory: &impl Memory) -> Result<LabelValue, MissingLabel> {
    let mut buffer = [0; MAX_TEXT + 1];
    let wanted = most.min(buffer.len() as u64) as usize;
    let read = memory.read_until_unreadable(at, &mut buffer[..wanted]);
    match memchr::memchr(0, &buffer[..read]).or((read == wanted).then_some(read)) {
        None => Err(MissingLabel::Unreadable),
        Some(0) => Err(MissingLabel::NotSet),
        Some(len) => Ok(LabelValue::text(&buffer[..len])),
    }
}
