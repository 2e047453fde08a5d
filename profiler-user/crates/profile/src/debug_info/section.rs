//! A section of DWARF, read from its file a block at a time.
//!
//! A few lookups touch little of the gigabytes that a debug file can have, so it is not read whole.
//! Nor is it mapped: whoever overwrote it would kill us with SIGBUS, or lend us another file's names.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use anyhow::{Result, ensure};
use gimli::{Error, LittleEndian, ReaderOffsetId};
use sgxprof_core::image::{DebugSection, Extent, FileVersion, MAX_TABLE_BYTES, Source};
use sgxprof_os::image_file;
use sgxprof_os::image_file::DiskFile;

const BLOCK_BYTES: usize = 16 << 10;
/// The blocks that are kept of each section. A block's number decides its place among them.
const KEPT_BLOCKS: usize = 256;
/// Only strings are searched for their end, or copied whole.
const MAX_STRING_BYTES: usize = 1 << 20;

/// A file that is read only for as long as it stays as it was.
#[derive(Debug)]
pub struct WatchedFile {
    pub file: File,
    version: FileVersion,
    links: u64,
    has_changed: Cell<bool>,
}

impl WatchedFile {
    pub fn new(file: &File) -> Result<Self> {
        let (file, version) = (file.try_clone()?, image_file::version(file)?);
        Ok(Self { links: file.metadata()?.nlink(), file, version, has_changed: Cell::new(false) })
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed.get()
    }

    /// A write sets the file's time before it changes a byte, so the check comes after the read.
    fn read(&self, read: impl FnOnce(&dyn Source) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let bytes = read(&DiskFile(&self.file));
        let was_only_linked =
            || self.file.metadata().is_ok_and(|metadata| metadata.nlink() != self.links);
        if !self.version.holds_for(&DiskFile(&self.file), was_only_linked) {
            self.has_changed.set(true);
        }
        ensure!(!self.has_changed(), "it changed while it was read");
        bytes
    }
}

#[derive(Debug)]
enum SectionBytes {
    Unpacked(Vec<u8>),
    InFile { file: Rc<WatchedFile>, extent: Extent, blocks: RefCell<Vec<Option<Block>>> },
}

#[derive(Clone, Debug)]
struct Block {
    number: usize,
    bytes: Vec<u8>,
}

impl SectionBytes {
    /// Shows `look` some of the bytes from `at` on, and at least one. `at` must lie in the section.
    fn look_at<T>(&self, at: usize, look: impl FnOnce(&[u8]) -> T) -> gimli::Result<T> {
        let (file, extent, mut blocks) = match self {
            Self::Unpacked(bytes) => return Ok(look(&bytes[at..])),
            Self::InFile { file, extent, blocks } => (file, extent, blocks.borrow_mut()),
        };
        let number = at / BLOCK_BYTES;
        let block = match &mut blocks[number % KEPT_BLOCKS] {
            Some(block) if block.number == number => block,
            place => {
                let start = (number * BLOCK_BYTES) as u64;
                let len = (extent.len - start).min(BLOCK_BYTES as u64);
                let part = Extent { offset: extent.offset.plus(start), len, ..*extent };
                let bytes = file.read(|file| part.read(file)).map_err(|_| Error::Io)?;
                place.insert(Block { number, bytes })
            }
        };
        Ok(look(&block.bytes[at % BLOCK_BYTES..]))
    }
}

/// A part of a section, as gimli reads it.
#[derive(Clone, Debug)]
pub struct DwarfSection {
    bytes: Rc<SectionBytes>,
    range: Range<usize>,
}

impl DwarfSection {
    /// An absent section is empty.
    pub(super) fn new(file: &Rc<WatchedFile>, section: Option<DebugSection>) -> Result<Self> {
        let Some(section @ DebugSection { extent, .. }) = section else {
            return Ok(Self::unpacked(Vec::new()));
        };
        // A compressed section cannot be read in parts, so it stays in memory.
        if section.is_compressed() {
            return file.read(|file| section.read(file, MAX_TABLE_BYTES)).map(Self::unpacked);
        }
        DiskFile(&file.file).read_at(extent.offset.plus(extent.len - 1), &mut [0])?;
        let blocks = RefCell::new(vec![None; KEPT_BLOCKS]);
        let bytes = Rc::new(SectionBytes::InFile { file: Rc::clone(file), extent, blocks });
        Ok(Self { bytes, range: 0..extent.len as usize })
    }

    fn unpacked(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), bytes: Rc::new(SectionBytes::Unpacked(bytes)) }
    }

    /// The end of its first `len` bytes, if it has that many.
    fn after(&self, len: usize) -> gimli::Result<usize> {
        (len <= self.range.len()).then(|| self.range.start + len).ok_or_else(|| self.ended())
    }

    fn ended(&self) -> Error {
        Error::UnexpectedEof(gimli::Reader::offset_id(self))
    }
}

impl gimli::Reader for DwarfSection {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.range.len()
    }

    fn empty(&mut self) {
        self.range.end = self.range.start;
    }

    fn truncate(&mut self, len: usize) -> gimli::Result<()> {
        self.after(len).map(|end| self.range.end = end)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.range.start - base.range.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.range.start as u64)
    }

    /// It only serves gimli's own messages, which we do not show.
    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let (mut seen, most) = (0, self.range.len().min(MAX_STRING_BYTES));
        while seen < most {
            let (found, len) = self.bytes.look_at(self.range.start + seen, |bytes| {
                let bytes = &bytes[..bytes.len().min(most - seen)];
                (memchr::memchr(byte, bytes), bytes.len())
            })?;
            if let Some(at) = found {
                return Ok(seen + at);
            }
            seen += len;
        }
        Err(self.ended())
    }

    fn skip(&mut self, len: usize) -> gimli::Result<()> {
        self.after(len).map(|start| self.range.start = start)
    }

    fn split(&mut self, len: usize) -> gimli::Result<Self> {
        let range = self.range.start..self.after(len)?;
        self.range.start = range.end;
        Ok(Self { bytes: Rc::clone(&self.bytes), range })
    }

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.range.len().min(MAX_STRING_BYTES)];
        self.clone().read_slice(&mut bytes)?;
        Ok(bytes.into())
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::from).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    fn read_slice(&mut self, mut into: &mut [u8]) -> gimli::Result<()> {
        self.after(into.len())?;
        while !into.is_empty() {
            let len = self.bytes.look_at(self.range.start, |bytes| {
                let len = bytes.len().min(into.len());
                into[..len].copy_from_slice(&bytes[..len]);
                len
            })?;
            self.range.start += len;
            into = &mut into[len..];
        }
        Ok(())
    }
}
