//! ELF images: their rules and names, from a file or from an enclave's memory.

mod build_id;
mod code_sample;
mod compression;
mod debug_file;
mod demangle;
mod elf;
#[cfg(any(test, feature = "testing"))]
pub mod example;
mod exports;
mod facts;
mod file;
mod fingerprint;
mod go_table;
mod identity;
mod in_memory;
mod mini_debug;
mod plt;
mod statics;
pub mod stub;
mod symbols;
#[cfg(test)]
mod tests;
pub mod thread_local;

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
pub use build_id::BuildId;
pub use compression::DebugSection;
pub use debug_file::DebugFileQuery;
pub use demangle::is_rust;
pub(crate) use elf::symbol_table;
pub use elf::{DebugLink, Extent, Headers, Sections};
pub use facts::ImageFacts;
pub use file::{FileVersion, ImageFile, MAX_TABLE_BYTES, Source};
pub use fingerprint::{Digest, Digests, Fingerprint};
pub use go_table::{GoFunction, GoTable};
use goblin::elf::program_header::PT_LOAD;
pub use identity::{FunctionToName, Identity, distinct_names};
pub use in_memory::ImageInMemory;
pub(crate) use in_memory::begins_image;
pub use symbols::Symbols;

use self::debug_file::{DebugFile, debug_frame};
use self::plt::Plt;
use crate::addr::{Addr, Bias, ElfAddr, FileOffset};
use crate::unwind::{
    Correction, EhFrame, MappedRules, PROLOGUE_BYTES, PlainFunction, Rules, frame_setup_len,
};

pub const VDSO: &str = "[vdso]";

/// Where an image's bytes and names are.
#[derive(Debug)]
pub enum Content {
    File(Box<dyn ImageFile>),
    /// An image that no file holds, such as the vDSO.
    Generated(Vec<u8>),
    /// An image that is only in an enclave's memory, with a file of its exported names if it has
    /// any.
    NoFile(Option<Vec<u8>>),
}

impl Content {
    pub fn file(&self) -> Option<&dyn ImageFile> {
        if let Self::File(file) = self { Some(&**file) } else { None }
    }

    /// The image's own bytes.
    pub fn source(&self) -> Option<&dyn Source> {
        match self {
            Self::File(file) => Some(&**file),
            Self::Generated(bytes) => Some(bytes),
            Self::NoFile(_) => None,
        }
    }
}

/// A section that is there, but cannot be used.
#[derive(Debug)]
pub struct UnreadableSection {
    pub name: &'static str,
    pub why: String,
}

#[derive(Debug)]
pub struct Image {
    /// A file's path, or else a name in square brackets.
    pub name: PathBuf,
    pub content: Content,
    /// The versions of its file and of its debug file, from before they were read.
    versions: [Option<FileVersion>; 2],
    /// It has the symbols or the DWARF that its own file lacks.
    pub debug_file: Option<Box<dyn ImageFile>>,
    /// Whether the symbols are those of the debug file.
    has_separate_symbols: bool,
    /// What the crate that found the file needs to find the files that its DWARF refers to.
    pub origin: Option<Box<dyn Any + Send + Sync>>,
    pub unreadable: Vec<UnreadableSection>,
    pub headers: Headers,
    pub build_id: Option<BuildId>,
    /// The id by which perf finds its names: the build id, or else one that we give to our copy.
    /// The cache may record a file under another.
    pub perf_id: Option<BuildId>,
    fingerprint: OnceLock<Option<Fingerprint>>,
    /// Whether it has no symbol table of its own.
    pub is_stripped: bool,
    pub symbols: Symbols,
    pub rules: Arc<Rules>,
    /// An image that has no file keeps the code at its entry point, since a runtime's assembly is
    /// there.
    excerpt: Option<(Extent, Vec<u8>)>,
    /// The results of [`Self::search_once`], by the bytes that were searched for.
    searched: Mutex<HashMap<&'static [u8], bool>>,
}

impl Image {
    /// This fails only if the headers are unusable. A damaged table costs just what it holds.
    pub fn load(
        name: PathBuf,
        content: Content,
        find_debug_file: impl FnOnce(DebugFileQuery) -> Option<Box<dyn ImageFile>>,
    ) -> Result<Self> {
        let version = content.file().map(ImageFile::version).transpose()?;
        let source = content.source().context("it has no content")?;
        let headers = Headers::read(source)?;
        headers.check_length(source)?;
        let sections = headers.sections(source).unwrap_or_default();
        let eh_frame = sections.named(".eh_frame").or_else(|| headers.eh_frame(source));
        let mut eh_frame = read_eh_frame(source, &headers, eh_frame);

        let (own, build_id) = ((source, &headers, &sections), headers.build_id_of_file(source));
        let wanted = || DebugFileQuery {
            build_id: build_id.as_ref(),
            link: sections.debug_link(source),
            own,
        };
        let is_stripped = !sections.has_symbols();
        // A file of names that we have made has no code, and no debug file fits it.
        let lacks_dwarf = !sections.has_dwarf() && sections.named(".text").is_some();
        let wanted = (is_stripped || lacks_dwarf).then(wanted);
        let mut debug = wanted.and_then(find_debug_file).and_then(DebugFile::new);
        let mut unreadable = Vec::new();
        let mut complain = |name, error: anyhow::Error| {
            unreadable.push(UnreadableSection { name, why: format!("{error:#}") });
        };
        match debug_frame(own, debug.as_ref()) {
            Ok(Some(bytes)) => eh_frame.add_debug_frame(&bytes, &Vec::from_iter(sections.code())),
            Ok(None) => {}
            Err(error) => complain(".debug_frame", error),
        }

        let can_take_an_id = headers.ctx.is_big() && !sections.headers.is_empty();
        let derived = |version: FileVersion| {
            BuildId::derived(&[version.lasting().map(u64::to_le_bytes).as_flattened()])
        };
        let perf_id = build_id.clone().or(version.filter(|_| can_take_an_id).map(derived));
        let mut separate = debug.as_ref().and_then(|debug| debug.symbols(&eh_frame));
        let own_symbols = separate.is_none().then(|| Symbols::read(source, &eh_frame).ok());
        let own_symbols = own_symbols.flatten().unwrap_or_default();
        debug.take_if(|debug| separate.is_none() && !debug.has_more_than_symbols());
        if is_stripped && debug.is_none() && perf_id.is_some() {
            let made = DebugFile::made_from(own, build_id.as_ref(), &own_symbols);
            let made = made.map_err(|error| complain(mini_debug::SECTION, error)).ok().flatten();
            separate = made.as_ref().and_then(|made| made.symbols(&eh_frame));
            debug = made.filter(|_| separate.is_some());
        }
        let has_separate_symbols = separate.is_some();
        let mut symbols = separate.unwrap_or(own_symbols);
        let (debug_file, debug_version) = debug.map(|debug| (debug.file, debug.version)).unzip();

        let plain = plain_functions(source, &headers, &symbols, &eh_frame);
        let plt = Plt::read(source, &headers, &sections);
        symbols.add_stubs(&plt.names(source, &sections, &symbols));
        eh_frame.add_stubs(plt.pushed);
        let mut rules = Rules::new(eh_frame, plain, headers.entry());
        rules.is_vdso = name == Path::new(VDSO);
        let image = Self {
            name,
            content,
            versions: [version, debug_version.flatten()],
            debug_file,
            has_separate_symbols,
            origin: None,
            unreadable,
            headers,
            build_id,
            perf_id,
            fingerprint: OnceLock::new(),
            is_stripped,
            symbols,
            rules: Arc::new(rules),
            excerpt: None,
            searched: Mutex::default(),
        };
        ensure!(image.is_unchanged(), "it was overwritten while it was read");
        Ok(image)
    }

    /// Returns `None` if the image has no file and needs none.
    pub fn fingerprint(&self) -> Option<&Fingerprint> {
        self.fingerprint.get_or_init(|| Fingerprint::of_file(self)).as_ref()
    }

    /// Its own file and its debug file, as far as it has them.
    pub fn files(&self) -> impl Iterator<Item = &dyn ImageFile> {
        self.content.file().into_iter().chain(self.debug_file.as_deref())
    }

    /// Whether its files still hold what they did when it was loaded.
    pub fn is_unchanged(&self) -> bool {
        let read = || {
            let mut symbols = Symbols::read(self.symbol_source()?, &self.rules.eh_frame).ok()?;
            let own = self.content.source()?;
            let sections = self.headers.sections(own).ok()?;
            symbols.add_stubs(
                &Plt::read(own, &self.headers, &sections).names(own, &sections, &symbols),
            );
            Some(symbols)
        };
        let has_same_symbols = || read().unwrap_or_default() == self.symbols;
        let files =
            [self.content.file(), self.debug_file.as_deref()].into_iter().zip(self.versions);
        files
            .filter_map(|(file, version)| file.zip(version))
            .all(|(file, version)| version.holds_for(file, has_same_symbols))
    }

    /// Adds corrections to the unwind rules. This must come before the image is mapped anywhere.
    pub fn corrected(
        mut self,
        corrections: impl FnOnce(&Self) -> Vec<(Range<ElfAddr>, Correction)>,
    ) -> Self {
        let corrections = corrections(&self);
        Arc::get_mut(&mut self.rules).expect("nobody shares the rules yet").correct(corrections);
        self
    }

    /// Finds a symbol of any type by its raw name. The range is empty if the symbol states no size.
    pub fn symbol(&self, name: &str) -> Option<Range<ElfAddr>> {
        self.symbols.find(self.symbol_source()?, name)
    }

    /// Whether `search` finds `wanted` in the image. The result is kept, since a search reads the
    /// whole file and each process that maps it would repeat that.
    pub(crate) fn search_once(&self, wanted: &'static [u8], search: impl FnOnce() -> bool) -> bool {
        let mut searched = self.searched.lock().unwrap_or_else(PoisonError::into_inner);
        *searched.entry(wanted).or_insert_with(search)
    }

    fn symbol_source(&self) -> Option<&dyn Source> {
        let separate = self.debug_file.as_deref().filter(|_| self.has_separate_symbols);
        separate.map(|file| file as &dyn Source).or(self.content.source())
    }

    /// The file that has its DWARF.
    pub fn dwarf_file(&self) -> Option<&dyn ImageFile> {
        let has_dwarf = |file: &&dyn ImageFile| {
            let sections = Headers::read(*file).and_then(|headers| headers.sections(*file));
            sections.is_ok_and(|sections| sections.has_dwarf())
        };
        self.files().filter(has_dwarf).last()
    }

    /// Whether a file would give it more names. A library OS's vDSO has none, and needs none.
    pub fn lacks_file(&self) -> bool {
        let eh_frame = &self.rules.eh_frame;
        let is_unnamed = |start| self.symbols.at(start).is_none();
        self.content.source().is_none()
            && (eh_frame.is_empty() || eh_frame.function_starts().any(is_unnamed))
    }

    /// Reads the bytes that the image places at `address`.
    pub fn read(&self, address: ElfAddr, into: &mut [u8]) -> Option<()> {
        if let Some((extent, bytes)) = &self.excerpt {
            return bytes.read_at(FileOffset(address.above(extent.address)?), into).ok();
        }
        let extent =
            self.headers.loaded_from(address).filter(|rest| rest.len >= into.len() as u64)?;
        self.content.source()?.read_at(extent.offset, into).ok()
    }

    /// The caller must bound `len`.
    pub(crate) fn bytes(&self, address: ElfAddr, len: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// The only part that can be read of an image that has no file.
    pub(crate) fn excerpt(&self) -> Option<Extent> {
        self.excerpt.as_ref().map(|(extent, _)| *extent)
    }

    /// The bias of an executable mapping of the file, from `offset` at `start`.
    pub fn bias_of_mapping(&self, start: Addr, offset: FileOffset) -> Option<Bias> {
        let covers = |code: &Extent| {
            (code.offset.page_start()..code.offset.plus(code.len)).contains(&offset)
        };
        // lld lets two segments share a page of the file.
        let code = self.headers.code().filter(covers).last()?;
        Some(Bias::between(code.address, start.plus(code.offset.0).minus(offset.0)))
    }

    pub fn heap_bytes(&self) -> usize {
        let names = if let Content::NoFile(Some(file)) = &self.content { file.len() } else { 0 };
        let made = self.debug_file.as_ref().and_then(|file| file.handle().downcast_ref());
        let names = names + made.map_or(0, Vec::<u8>::len);
        let excerpt = self.excerpt.as_ref().map_or(0, |(_, bytes)| bytes.len());
        self.symbols.heap_bytes() + self.rules.heap_bytes() + names + excerpt
    }
}

fn read_eh_frame(source: &dyn Source, headers: &Headers, extent: Option<Extent>) -> EhFrame {
    let read =
        |extent: Extent| Some(EhFrame::new(extent.read(source).ok()?.into(), extent.address));
    extent.filter(|_| headers.ctx.is_big()).and_then(read).unwrap_or_default()
}

fn plain_functions(
    source: &dyn Source,
    headers: &Headers,
    symbols: &Symbols,
    eh_frame: &EhFrame,
) -> Vec<PlainFunction> {
    let framed_from = |start: ElfAddr, end: ElfAddr| {
        let len = end.above(start)?.min(PROLOGUE_BYTES as u64);
        let prologue = source.bytes(headers.loaded_from(start)?.offset, len).ok()?;
        Some(start.plus(frame_setup_len(&prologue)?))
    };
    symbols
        .iter()
        .map(|symbol| symbol.range())
        .filter(|range| eh_frame.function_at(range.start).is_none())
        .map(|range| PlainFunction { framed_from: framed_from(range.start, range.end), range })
        .collect()
}

/// An image at its place in a process.
#[derive(Clone, Debug)]
pub struct MappedImage {
    pub image: Arc<Image>,
    pub loaded: MappedRules,
}

impl MappedImage {
    pub fn new(image: Arc<Image>, bias: Bias) -> Self {
        Self { loaded: MappedRules { rules: Arc::clone(&image.rules), bias }, image }
    }

    /// The address of its first byte.
    pub fn start(&self) -> Addr {
        self.bias().apply(self.image.headers.header_address().unwrap_or_default())
    }

    /// The address of a symbol of any type.
    pub fn address_of(&self, symbol: &str) -> Option<Addr> {
        Some(self.bias().apply(self.image.symbol(symbol)?.start))
    }

    pub fn identity_at(&self, at: Addr) -> Option<Identity> {
        let symbols = &self.image.symbols;
        symbols.at(self.bias().remove(at)).map(|symbol| symbols.identity(symbol))
    }

    /// Whether any of its segments, zero-filled data included, reaches into the page.
    pub fn has_page(&self, page: Addr) -> bool {
        self.image.headers.of_type(PT_LOAD).any(|segment| {
            let start = self.bias().apply(ElfAddr(segment.p_vaddr));
            (start.page_start()..start.plus(segment.p_memsz)).contains(&page)
        })
    }

    pub fn bias(&self) -> Bias {
        self.loaded.bias
    }
}
