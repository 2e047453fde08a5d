//! Reads code objects, and tells each from the others that have had its address.
//!
//! A code object's *version* is one number that does that. From 3.12 CPython supplies it, for one
//! word. Before that it is a hash of the name, the file, the first line and the line table, which
//! takes a dozen words. So a worker may declare a code object *settled*, and readers then leave its
//! check to that worker.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hasher};
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use rustc_hash::{FxBuildHasher, FxHasher};

use super::atomic_set::AtomicSet;
use super::layout::{BYTES_DATA, FrameKind, Layout, LineFormat, OBJECT_SIZE, OBJECT_TYPE};
use super::lines::{CODE_UNIT, LineTable};
use crate::addr::Addr;
use crate::interpreted::{InterpretedFrame, InterpretedFunction, Language};
use crate::interpreter::{CopiedPieces, FrameNotes};
use crate::memory::{Memory, ReadError};

/// What a frame has in place of a version if its code is settled, or could not be read.
pub const SETTLED: u64 = 0;
pub const UNREADABLE: u64 = 1;

/// Longer names and paths are cut.
const MAX_TEXT_BYTES: u64 = 1024;
/// A longer line table is left to the worker, since the thread waits while a reader copies it.
const MAX_COPIED_TABLE: u64 = 4 << 10;
/// A function with a longer one has over 100,000 lines, and is shown without them.
const MAX_TABLE: u64 = 4 << 20;
/// How many of the frames before are searched for the same code, as in a recursion.
const RECENT_FRAMES: usize = 32;

/// The fields of a code object that lead to its names.
#[derive(Clone, Copy, Debug, Hash)]
struct Header {
    first_line: i32,
    file: Addr,
    name: Addr,
    line_table: Addr,
}

impl Header {
    fn read(code: Addr, layout: &Layout, memory: &dyn Memory) -> Result<Self, ReadError> {
        let at = code.plus(layout.code.file);
        let [file, name, line_table] = match layout.code.has_qualified_name {
            true => (&memory).words(at).map(|[file, _, name, table]| [file, name, table])?,
            false => (&memory).words(at)?,
        }
        .map(Addr);
        let first_line = half_word(code.plus(layout.code.first_line), memory)?.cast_signed();
        Ok(Self { first_line, file, name, line_table })
    }
}

fn half_word(at: Addr, memory: &dyn Memory) -> Result<u32, ReadError> {
    let mut bytes = [0; 4];
    memory.read(at, &mut bytes).map(|()| u32::from_le_bytes(bytes))
}

/// Where a string's characters are.
struct Text {
    start: Addr,
    bytes: u64,
    /// The bytes of each character.
    width: u64,
}

impl Text {
    fn locate(string: Addr, layout: &Layout, memory: &dyn Memory) -> Result<Self, ReadError> {
        let [len, _, state] = (&memory).words(string.plus(OBJECT_SIZE))?;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
        if !is_compact || !matches!(width, 1 | 2 | 4) {
            return Err(ReadError::Unreadable);
        }
        let start = string.plus(layout.text[usize::from(!is_ascii)]);
        Ok(Self { start, bytes: len.saturating_mul(width).min(MAX_TEXT_BYTES), width })
    }

    fn digest(&self, memory: &dyn Memory) -> Result<u64, ReadError> {
        let mut buffer = [0; MAX_TEXT_BYTES as usize];
        let text = &mut buffer[..self.bytes as usize];
        memory.read(self.start, text).map(|()| FxBuildHasher.hash_one(&*text))
    }

    fn read(&self, memory: &dyn Memory) -> Result<String, ReadError> {
        let bytes = bytes(self.start..self.start.plus(self.bytes), memory)?;
        let character = |bytes: &[u8]| {
            let number = bytes.iter().rfold(0, |number, byte| number << 8 | u32::from(*byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Ok(bytes.chunks(self.width as usize).map(character).collect())
    }
}

fn bytes(range: Range<Addr>, memory: &dyn Memory) -> Result<Vec<u8>, ReadError> {
    let mut bytes = vec![0; (range.end.0.wrapping_sub(range.start.0)) as usize];
    memory.read(range.start, &mut bytes).map(|()| bytes)
}

/// The digest of the latest file's name, which the next function is likely to share.
#[derive(Default)]
pub struct LatestFile(Option<(Addr, u64)>);

/// It is never [`SETTLED`] or [`UNREADABLE`].
pub fn version(
    code: Addr,
    layout: &Layout,
    memory: &dyn Memory,
    latest: &mut LatestFile,
) -> Result<u64, ReadError> {
    // CPython's number is 0 once its counter has run out.
    if let Some(offset) = layout.code.version
        && let number @ 1.. = half_word(code.plus(offset), memory)?
    {
        return Ok(u64::from(number) << 1);
    }
    let header = Header::read(code, layout, memory)?;
    let digest = |string| Text::locate(string, layout, memory)?.digest(memory);
    let file = match latest.0 {
        Some((file, digest)) if file == header.file => digest,
        _ => latest.0.insert((header.file, digest(header.file)?)).1,
    };
    let table_len = memory.word(header.line_table.plus(OBJECT_SIZE))?;
    let mut table_start = [0; 8];
    memory
        .read(header.line_table.plus(BYTES_DATA), &mut table_start[..table_len.min(8) as usize])?;
    let mut hasher = FxHasher::default();
    std::hash::Hash::hash(
        &(header, file, digest(header.name)?, table_len, table_start),
        &mut hasher,
    );
    Ok(hasher.finish() | 1 << 63)
}

/// Everything of a code object but its long parts.
struct Parts {
    object_type: Addr,
    /// The number of its code units, from 3.11.
    units: u64,
    first_line: i32,
    name: Text,
    file: Text,
    line_table: Range<Addr>,
}

impl Parts {
    fn locate(code: Addr, layout: &Layout, memory: &dyn Memory) -> Result<Self, ReadError> {
        let [object_type, units] = (&memory).words(code.plus(OBJECT_TYPE))?;
        let Header { first_line, file, name, line_table } = Header::read(code, layout, memory)?;
        let table_len =
            Some(memory.word(line_table.plus(OBJECT_SIZE))?).filter(|it| *it <= MAX_TABLE);
        let table = line_table.plus(BYTES_DATA);
        Ok(Self {
            object_type: Addr(object_type),
            units,
            first_line,
            name: Text::locate(name, layout, memory)?,
            file: Text::locate(file, layout, memory)?,
            line_table: table..table.plus(table_len.unwrap_or(0)),
        })
    }
}

/// Keeps a copy of all that is read through it.
struct Copying<'a>(RefCell<&'a mut CopiedPieces>, &'a dyn Memory);

impl Memory for Copying<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let mut pieces = self.0.borrow_mut();
        into.copy_from_slice(pieces.copy(at, into.len(), self.1).ok_or(ReadError::NotCopied)?);
        Ok(())
    }
}

/// The readers' side. A worker changes both sets.
#[derive(Default)]
pub struct CodeReader {
    /// The keys of the code objects that have been sent to the worker.
    pub copied: AtomicSet,
    /// The addresses of those that are settled.
    pub settled: AtomicSet,
}

pub fn key(code: Addr, version: u64) -> u64 {
    FxBuildHasher.hash_one((code, version))
}

impl CodeReader {
    /// Gives each frame its code's version, and copies the code objects that are new.
    pub fn identify(&self, layout: &Layout, memory: &dyn Memory, notes: &mut FrameNotes) {
        let mut latest = LatestFile::default();
        for index in 0..notes.frames.len() {
            let code = notes.frames[index].function;
            let mut recent = notes.frames[..index].iter().rev().take(RECENT_FRAMES);
            notes.frames[index].version = match recent.find(|frame| frame.function == code) {
                Some(same) => same.version,
                None if self.settled.contains(code.0) => SETTLED,
                None => version(code, layout, memory, &mut latest).map_or(UNREADABLE, |version| {
                    self.copy_if_new(code, version, layout, memory, &mut notes.copied);
                    version
                }),
            };
        }
    }

    fn copy_if_new(
        &self,
        code: Addr,
        version: u64,
        layout: &Layout,
        memory: &dyn Memory,
        pieces: &mut CopiedPieces,
    ) {
        let before = pieces.0.len();
        let mut copy = || {
            let parts = Parts::locate(code, layout, &Copying(pieces.into(), memory)).ok()?;
            for text in [parts.name, parts.file] {
                pieces.copy(text.start, text.bytes as usize, memory)?;
            }
            let len = parts.line_table.end.above(parts.line_table.start)?;
            if len <= MAX_COPIED_TABLE {
                pieces.copy(parts.line_table.start, len as usize, memory)?;
            }
            Some(())
        };
        if !self.copied.contains(key(code, version)) && copy().is_none() {
            pieces.0.truncate(before);
        }
    }

    /// Spares later samples the copies that this one has.
    pub fn note_sent(&self, notes: &FrameNotes) {
        for frame in notes.frames.iter().filter(|_| !notes.copied.0.is_empty()) {
            if notes.copied.word(frame.function.plus(OBJECT_TYPE)).is_ok() {
                self.copied.insert(key(frame.function, frame.version));
            }
        }
    }
}

/// A code object as a worker keeps it.
pub struct Code {
    pub object_type: Addr,
    pub function: Arc<InterpretedFunction>,
    /// CPython puts a frame of such code around `__init__`, and hides it from tracebacks.
    pub is_shim: bool,
    /// It is absent if the table could not be read.
    pub lines: Option<LineTable>,
    instructions: Instructions,
}

/// How a frame says where in its code it is.
enum Instructions {
    /// By an index, in units of so many bytes.
    Counted(i64),
    /// By an address in this range.
    At(Range<Addr>),
}

impl Code {
    pub fn read(code: Addr, layout: &Layout, memory: &dyn Memory) -> Result<Self, ReadError> {
        let Parts { object_type, units, first_line, name, file, line_table } =
            Parts::locate(code, layout, memory)?;
        let (name, file) = (name.read(memory)?, file.read(memory)?);
        let lines = bytes(line_table, memory).ok();
        let start = code.plus(layout.code.size);
        Ok(Self {
            object_type,
            is_shim: name == "__init__" && file == name,
            function: Arc::new(InterpretedFunction {
                language: Language::Python,
                name: name.into(),
                file: Some(file.into()),
                first_line: first_line.try_into().ok().and_then(NonZeroU32::new),
                is_application: true,
            }),
            lines: lines.map(|bytes| LineTable::decode(layout.code.lines, &bytes, first_line)),
            instructions: match (layout.frame.kind, layout.code.lines) {
                (FrameKind::Object, LineFormat::Lnotab) => Instructions::Counted(1),
                (FrameKind::Object, _) => Instructions::Counted(CODE_UNIT.into()),
                _ => Instructions::At(start..start.plus(units.saturating_mul(CODE_UNIT.into()))),
            },
        })
    }

    /// Whether a frame with this position can be running it. One that has not begun is just before
    /// the first instruction.
    pub fn has_position(&self, position: u64) -> bool {
        match &self.instructions {
            Instructions::Counted(_) => true,
            Instructions::At(range) => {
                self.is_shim
                    || (range.start.minus(CODE_UNIT.into())..=range.end).contains(&Addr(position))
            }
        }
    }

    pub fn frame_at(&self, position: u64, in_enclave: bool) -> InterpretedFrame {
        let offset = match &self.instructions {
            Instructions::Counted(unit) => i64::from(position as i32) * unit,
            Instructions::At(range) => position.wrapping_sub(range.start.0).cast_signed(),
        };
        let line = match offset.try_into() {
            Ok(offset) => self.lines.as_ref().and_then(|lines| lines.line_at(offset)),
            Err(_) => self.function.first_line,
        };
        let function = Arc::clone(&self.function);
        InterpretedFrame { function, line, is_inlined: false, in_enclave }
    }

    pub fn heap_bytes(&self) -> usize {
        let texts = self.function.name.len() + self.function.file.as_deref().map_or(0, str::len);
        2 * size_of::<Self>() + texts + self.lines.as_ref().map_or(0, LineTable::heap_bytes)
    }
}

/// It keeps the place of a frame whose name is in doubt.
pub fn unknown_frame(in_enclave: bool) -> InterpretedFrame {
    static UNKNOWN: LazyLock<Arc<InterpretedFunction>> = LazyLock::new(|| {
        let (language, name) = (Language::Python, "[unknown]".into());
        Arc::new(InterpretedFunction {
            language,
            name,
            file: None,
            first_line: None,
            is_application: true,
        })
    });
    InterpretedFrame { function: Arc::clone(&UNKNOWN), line: None, is_inlined: false, in_enclave }
}
