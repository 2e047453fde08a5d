//! The few reads that lead from a thread's FS base to its value. Nothing here allocates.
//!
//! The layouts are those of "ELF Handling For Thread-Local Storage", variant II: the word at the FS
//! base points to itself, the next one to the thread's vector of blocks (the DTV), and the blocks
//! of the images that were there from the start lie below.

use super::spec::LabelType;
use super::value::MAX_TEXT;
use super::{Label, Missing, Value};
use crate::addr::Addr;
use crate::memory::Memory;

/// The most enclaves of one process whose variable has a known location at one time.
const MAX_ROUTES: usize = 256;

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
pub struct Route {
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
    routes: Vec<(Addr, Result<Route, Missing>)>,
}

impl LabelPlan {
    /// Reads the label of a thread that stands still. Returns `None` if no label is wanted.
    pub fn read(&self, fs_base: Addr, entry: Addr, memory: &impl Memory) -> Option<Label> {
        let value = || self.route(entry)?.follow(fs_base, memory);
        self.is_on.then(|| Label { entry, value: value() })
    }

    pub fn route(&self, entry: Addr) -> Result<Route, Missing> {
        let found = self.routes.iter().find(|(of, _)| *of == entry);
        found.map_or(Err(Missing::NotReady), |(_, route)| *route)
    }

    pub fn entries(&self) -> impl Iterator<Item = Addr> {
        self.routes.iter().map(|(entry, _)| *entry)
    }

    /// Returns whether that has changed anything.
    pub fn set(&mut self, entry: Addr, route: Result<Route, Missing>) -> bool {
        if self.routes.contains(&(entry, route)) {
            return false;
        }
        self.routes.retain(|(of, _)| *of != entry);
        self.routes.truncate(MAX_ROUTES - 1);
        self.routes.insert(0, (entry, route));
        true
    }
}

impl Route {
    fn follow(&self, fs_base: Addr, memory: &impl Memory) -> Result<Value, Missing> {
        if memory.word(self.guard.at) != Ok(self.guard.word) {
            return Err(Missing::NotReady);
        }
        let at = self.storage.address(fs_base, memory).ok_or(Missing::NoStorage)?;
        let integer = || {
            let mut bytes = [0; 8];
            memory.read(at, &mut bytes[..self.size as usize]).map_err(|_| Missing::Unreadable)?;
            Ok(u64::from_le_bytes(bytes))
        };
        match self.kind {
            LabelType::Unsigned => integer().map(Value::Unsigned),
            LabelType::Signed => {
                let unused = 64 - 8 * self.size;
                integer().map(|bits| Value::Signed((bits << unused).cast_signed() >> unused))
            }
            LabelType::Chars => string(at, self.size, memory),
            LabelType::Pointer => match integer()? {
                0 => Err(Missing::NotSet),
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
fn string(at: Addr, most: u64, memory: &impl Memory) -> Result<Value, Missing> {
    let mut buffer = [0; MAX_TEXT + 1];
    let wanted = most.min(buffer.len() as u64) as usize;
    let read = memory.read_until_unreadable(at, &mut buffer[..wanted]);
    match memchr::memchr(0, &buffer[..read]).or((read == wanted).then_some(read)) {
        None => Err(Missing::Unreadable),
        Some(0) => Err(Missing::NotSet),
        Some(len) => Ok(Value::text(&buffer[..len])),
    }
}
