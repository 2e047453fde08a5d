//! An ELF image as a loader left it in an enclave: how it is found, and matched with a file.

use std::iter::successors;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow};
use goblin::elf::header::ELFMAG;

use super::code_sample::CodeSample;
use super::elf::{Extent, Headers};
use super::{BuildId, Content, Fingerprint, Image, Source, Symbols, exports, read_eh_frame};
use crate::addr::{Addr, Bias, ElfAddr, FileOffset, PAGE};
use crate::memory::{Memory, ReadError};
use crate::unwind::Rules;

/// The most unwind data that is read from an enclave, at one EDBGRD for each 8 bytes.
const MAX_EH_FRAME_BYTES: u64 = 32 << 20;

/// This much code is kept of an image without a file. Linkers put a runtime's entry code last.
const BYTES_BELOW_ENTRY: u64 = 256 << 10;
const BYTES_ABOVE_ENTRY: u64 = 8 << 10;

/// An image is compared by the start of the table that lists where each function begins, and by
/// pieces of code spread over the whole.
const COMPARED_TABLE_BYTES: u64 = 64 << 10;
const COMPARED_PIECES: u64 = 256;
const PIECE_BYTES: u64 = 64;

/// A debugger writes this over the instructions at which it stops.
const INT3: u8 = 0xcc;
const MAX_BREAKPOINTS: usize = 16;

pub struct ImageInMemory<'a, M> {
    memory: &'a M,
    pub headers: Headers,
    pub bias: Bias,
    pub build_id: Option<BuildId>,
}

/// Memory as a file that begins at this address. It serves to read an image's headers, before its
/// segments are known.
struct MemoryFrom<'a, M>(&'a M, Addr);

impl<M: Memory> Source for MemoryFrom<'_, M> {
    fn read_at(&self, offset: FileOffset, into: &mut [u8]) -> Result<()> {
        self.0.read(self.1.plus(offset.0), into).map_err(|error| anyhow!("{error:?}"))
    }
}

impl<M: Memory> Source for ImageInMemory<'_, M> {
    fn read_at(&self, offset: FileOffset, into: &mut [u8]) -> Result<()> {
        let holds =
            |extent: &Extent| (extent.offset..extent.offset.plus(extent.len)).contains(&offset);
        let mut extents = self.headers.segments().map(|segment| segment.extent);
        let extent = extents.find(holds).context("not loaded")?;
        let start = self.bias.apply(extent.address);
        MemoryFrom(self.memory, start).read_at(FileOffset(offset.0 - extent.offset.0), into)
    }
}

impl<'a, M: Memory> ImageInMemory<'a, M> {
    /// Steps down from `pc` a page at a time, as far as `floor`, to the header of the image whose
    /// code holds it. Returns it with the pages of that code.
    pub fn find(pc: Addr, floor: Addr, memory: &'a M) -> Option<(Self, Range<Addr>)> {
        Self::headers_below(pc, floor, memory).find_map(|header| Self::holding(pc, header, memory))
    }

    /// The pages from that of `pc` down to `floor` that begin as an ELF file does.
    pub fn headers_below(pc: Addr, floor: Addr, memory: &'a M) -> impl Iterator<Item = Addr> {
        let pages = successors(Some(pc.page_start()), move |page| {
            (*page > floor).then(|| page.minus(PAGE))
        });
        let words = pages.map(|page| (page, memory.word(page)));
        let words = words.take_while(|(_, word)| *word != Err(ReadError::Gone));
        words
            .filter_map(|(page, word)| word.ok()?.to_le_bytes().starts_with(ELFMAG).then_some(page))
    }

    /// The image at `header` and the pages of its code, if those hold `pc`.
    pub fn holding(pc: Addr, header: Addr, memory: &'a M) -> Option<(Self, Range<Addr>)> {
        let image = Self::at(header, memory)?;
        let code = (image.headers.code().map(|code| image.bias.apply_range(&code.addresses())))
            .map(|code| code.start.page_start()..code.end.page_end())
            .find(|pages| pages.contains(&pc))?;
        Some((image, code))
    }

    /// The image whose header is at `header_at`.
    pub fn at(header_at: Addr, memory: &'a M) -> Option<Self> {
        let headers = Headers::read(&MemoryFrom(memory, header_at)).ok()?;
        let bias = Bias::between(headers.header_address()?, header_at);
        let mut image = Self { memory, headers, bias, build_id: None };
        image.build_id = image.headers.build_id(&image);
        Some(image)
    }

    pub fn first_code(&self) -> Option<Addr> {
        self.headers.code().next().map(|code| self.bias.apply(code.address))
    }

    /// Whether `file` is the one that was loaded.
    pub fn came_from(&self, file: &dyn Source) -> bool {
        let Ok(headers) = Headers::read(file) else { return false };
        headers.check_length(file).is_ok()
            && headers.code().next().is_some()
            && headers.segments().eq(self.headers.segments())
            && headers.build_id(file) == self.build_id
            && self.compare(file, self.build_id.is_some())
    }

    /// Whether the code is that of `file`, as far as it is compared.
    pub fn has_code_of(&self, file: &dyn Source) -> bool {
        self.compare(file, false)
    }

    /// A patched or relinked copy keeps its build id. So the code is compared even if `id_agrees`,
    /// and then only what cannot be compared is taken on trust.
    fn compare(&self, file: &dyn Source, id_agrees: bool) -> bool {
        let Ok(headers) = Headers::read(file) else { return false };
        // Loaders patch data, and Fortanix's blanks a code section too, but none touches `.text`.
        let text = headers.sections(file).ok().and_then(|sections| sections.named(".text"));
        let Some(code) = text.or_else(|| headers.code().next()) else { return false };
        let table =
            headers.eh_frame_hdr().map(|table| (table.offset, table.len.min(COMPARED_TABLE_BYTES)));
        let stride = (code.len / COMPARED_PIECES).max(PIECE_BYTES);
        let pieces = (0..code.len)
            .step_by(stride as usize)
            .map(|skip| (code.offset.plus(skip), PIECE_BYTES.min(code.len - skip)));
        let mut breakpoints = 0..MAX_BREAKPOINTS;
        let mut agree = |(loaded, stored): (&u8, &u8)| {
            loaded == stored || (*loaded == INT3 && breakpoints.next().is_some())
        };
        let is_relocated = id_agrees && exports::has_relocated_code(file, &headers);
        pieces.filter(|_| !is_relocated).chain(table).all(|(offset, len)| {
            // The loader may still be at work, so zeros prove nothing.
            let is_there = |loaded: &Vec<u8>| !id_agrees || loaded.iter().any(|byte| *byte != 0);
            let Some(loaded) = self.bytes(offset, len).ok().filter(is_there) else {
                return id_agrees;
            };
            file.bytes(offset, len).is_ok_and(|stored| loaded.iter().zip(&stored).all(&mut agree))
        })
    }

    fn code_at_entry(&self) -> Option<Extent> {
        let entry = self.headers.entry();
        let code = self.headers.code_at(entry)?;
        let code =
            code.from(ElfAddr(entry.0.saturating_sub(BYTES_BELOW_ENTRY)).max(code.address))?;
        Some(code.first(entry.above(code.address)? + BYTES_ABOVE_ENTRY))
    }

    /// Makes an image from memory alone, for when no file matches.
    pub fn into_image(self, path: Option<&Path>) -> Image {
        let extent = self.headers.eh_frame(&self).map(|whole| whole.first(MAX_EH_FRAME_BYTES));
        let eh_frame = read_eh_frame(&self, &self.headers, extent);
        let code = Some(CodeSample::of(&self, &self.headers));
        let fingerprint = Fingerprint { build_id: self.build_id.clone(), digests: None, code };
        let id = BuildId::derived(&[&serde_json::to_vec(&fingerprint).expect("it has no map")]);
        let names = exports::names_file(&self, &self.headers, self.bias, &id);
        let symbols = names.as_ref().and_then(|file| Symbols::read(file, &eh_frame).ok());
        let id_of = |file| Headers::read(file).ok()?.build_id(file);
        let image = Image {
            fingerprint: OnceLock::new(),
            searched: Mutex::default(),
            is_stripped: true,
            name: path.and_then(Path::file_name).unwrap_or("[enclave-image]".as_ref()).into(),
            versions: [None; 2],
            debug_file: None,
            has_separate_symbols: false,
            origin: None,
            unreadable: Vec::new(),
            perf_id: names.as_ref().and_then(id_of).or(Some(id)),
            symbols: symbols.unwrap_or_default(),
            content: Content::NoFile(names),
            excerpt: self.code_at_entry().and_then(|code| Some((code, code.read(&self).ok()?))),
            rules: Arc::new(Rules::new(eh_frame, Vec::new(), self.headers.entry())),
            headers: self.headers,
            build_id: self.build_id,
        };
        Image { fingerprint: image.lacks_file().then_some(fingerprint).into(), ..image }
    }
}

/// Whether the memory at `at` begins as an ELF file does.
pub fn begins_image(memory: &impl Memory, at: Addr) -> bool {
    memory.word(at).is_ok_and(|word| word.to_le_bytes().starts_with(ELFMAG))
}
