//! Reads the parts of an ELF image that we need, from a file or from memory, within stated limits.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow, ensure};
use goblin::container::Ctx;
use goblin::elf::header::{EM_386, EM_AARCH64, EM_X86_64, ET_DYN, ET_EXEC, Header};
use goblin::elf::program_header::{
    PF_X, PT_DYNAMIC, PT_GNU_EH_FRAME, PT_LOAD, PT_NOTE, ProgramHeader,
};
use goblin::elf::section_header::{SHT_NOBITS, SectionHeader};
use goblin::elf::sym::{Sym, Symtab};

use super::{BuildId, DebugSection, Source};
use crate::addr::{ElfAddr, FileOffset};

const MAX_SEGMENTS: usize = 256;
pub(super) const MAX_NOTE_BYTES: u64 = 4096;
const MAX_SECTION_NAME_BYTES: u64 = 4 << 20;

/// A piece of the file, and where it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: FileOffset,
    pub address: ElfAddr,
    pub len: u64,
}

impl Extent {
    fn of_segment(header: &ProgramHeader) -> Self {
        Self {
            offset: FileOffset(header.p_offset),
            address: ElfAddr(header.p_vaddr),
            len: header.p_filesz,
        }
    }

    pub fn of_section(header: &SectionHeader) -> Self {
        Self {
            offset: FileOffset(header.sh_offset),
            address: ElfAddr(header.sh_addr),
            len: header.sh_size,
        }
    }

    pub fn addresses(&self) -> Range<ElfAddr> {
        self.address..self.address.plus(self.len)
    }

    /// The part from `address` on, if that lies inside.
    pub fn from(&self, address: ElfAddr) -> Option<Self> {
        let skip = address.above(self.address).filter(|skip| *skip < self.len)?;
        Some(Self { offset: self.offset.plus(skip), address, len: self.len - skip })
    }

    /// At most `len` bytes from its start.
    pub fn first(self, len: u64) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    pub fn read(&self, source: &(impl Source + ?Sized)) -> Result<Vec<u8>> {
        source.bytes(self.offset, self.len)
    }
}

/// A `PT_LOAD` segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub extent: Extent,
    pub is_code: bool,
}

/// The ELF header and the program headers, which loading keeps.
#[derive(Clone, Debug)]
pub struct Headers {
    header: Header,
    pub ctx: Ctx,
    pub program: Vec<ProgramHeader>,
}

impl Headers {
    pub fn read(source: &(impl Source + ?Sized)) -> Result<Self> {
        let headers = Self::of_any_file(source)?;
        let Header { e_machine, e_type, .. } = headers.header;
        ensure!(headers.is_x86() || e_machine == EM_AARCH64, "it is neither for x86 nor for arm64");
        ensure!(matches!(e_type, ET_EXEC | ET_DYN), "it is neither a program nor a library");
        Ok(headers)
    }

    /// Of any other image, which only a file of perf can name, nothing but the names is used.
    pub fn is_x86(&self) -> bool {
        matches!(self.header.e_machine, EM_X86_64 | EM_386)
    }

    /// This also takes a file that cannot be loaded, such as one with a part of an image's DWARF.
    pub fn of_any_file(source: &(impl Source + ?Sized)) -> Result<Self> {
        let header = goblin::elf::Elf::parse_header(&source.bytes(FileOffset(0), 64)?)
            .map_err(|_| anyhow!("it is not an ELF file"))?;
        let ctx = Ctx::new(header.container()?, header.endianness()?);
        let count = usize::from(header.e_phnum);
        ensure!(count <= MAX_SEGMENTS, "it has more than {MAX_SEGMENTS} program headers");
        let len = count * ProgramHeader::size(ctx);
        let table = source.bytes(FileOffset(header.e_phoff), len as u64)?;
        Ok(Self { header, ctx, program: ProgramHeader::parse(&table, 0, count, ctx)? })
    }

    /// Fails if the file is shorter than its headers say. Its build id would still be there.
    pub(crate) fn check_length(&self, source: &(impl Source + ?Sized)) -> Result<()> {
        let (table, _) = self.section_table();
        let last = Some(table).filter(|table| table.len > 0).or(self.code().last());
        last.map_or(Ok(()), |last| {
            source.read_at(last.offset.plus(last.len.saturating_sub(1)), &mut [0])
        })
    }

    /// A hash of where its segments go, which differs between most images.
    pub fn layout(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for Segment { extent, .. } in self.segments() {
            (extent.address, extent.len).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Where the ELF header itself is loaded.
    pub fn header_address(&self) -> Option<ElfAddr> {
        Some(self.segments().find(|segment| segment.extent.offset == FileOffset(0))?.extent.address)
    }

    /// A constant word that is likely to differ in any other image: the end of the build id, or
    /// else of the table of functions.
    pub fn distinctive_word(&self) -> Option<ElfAddr> {
        // Property notes are aligned to 8 bytes, and a build id begins its segment or follows a
        // tag.
        let notes = self.of_type(PT_NOTE).find(|notes| notes.p_align < 8 && notes.p_filesz >= 24);
        let in_notes = notes
            .map(|notes| ElfAddr(notes.p_vaddr).plus(if notes.p_filesz >= 36 { 28 } else { 16 }));
        in_notes.or_else(|| {
            self.eh_frame_hdr().map(|table| table.address.plus(table.len.saturating_sub(8)))
        })
    }

    pub(crate) fn dynamic(&self) -> Option<Extent> {
        self.of_type(PT_DYNAMIC).next().map(Extent::of_segment)
    }

    /// The place of the section headers, and the index of the one with their names.
    pub fn section_table(&self) -> (Extent, usize) {
        let len = usize::from(self.header.e_shnum) * SectionHeader::size(self.ctx);
        let table = Extent {
            offset: FileOffset(self.header.e_shoff),
            address: ElfAddr(0),
            len: len as u64,
        };
        (table, self.header.e_shstrndx.into())
    }

    pub(crate) fn has_fixed_addresses(&self) -> bool {
        self.header.e_type == ET_EXEC
    }

    pub fn entry(&self) -> ElfAddr {
        ElfAddr(self.header.e_entry)
    }

    pub(super) fn of_type(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader> {
        self.program.iter().filter(move |header| header.p_type == kind)
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.of_type(PT_LOAD).map(|header| Segment {
            extent: Extent::of_segment(header),
            is_code: header.p_flags & PF_X != 0,
        })
    }

    pub fn code(&self) -> impl Iterator<Item = Extent> {
        self.segments().filter(|segment| segment.is_code).map(|segment| segment.extent)
    }

    /// The segment of code that holds `address`.
    pub(crate) fn code_at(&self, address: ElfAddr) -> Option<Extent> {
        self.code().find(|code| code.addresses().contains(&address))
    }

    /// The part of a segment from `address` to its end.
    pub(crate) fn loaded_from(&self, address: ElfAddr) -> Option<Extent> {
        self.segments().find_map(|segment| segment.extent.from(address))
    }

    pub fn build_id(&self, source: &(impl Source + ?Sized)) -> Option<BuildId> {
        self.of_type(PT_NOTE).find_map(|header| {
            let notes = Extent::of_segment(header).first(MAX_NOTE_BYTES).read(source).ok()?;
            BuildId::in_notes(&notes, if header.p_align == 8 { 8 } else { 4 })
        })
    }

    /// A whole file may have its id in a section that no segment holds.
    pub fn build_id_of_file(&self, file: &(impl Source + ?Sized)) -> Option<BuildId> {
        self.build_id(file).or_else(|| self.sections(file).ok()?.build_id(file))
    }

    pub(crate) fn eh_frame_hdr(&self) -> Option<Extent> {
        self.of_type(PT_GNU_EH_FRAME).next().map(Extent::of_segment)
    }

    /// Finds `.eh_frame` without section headers. Nothing states its length, so the result reaches
    /// to the end of its segment.
    pub fn eh_frame(&self, source: &(impl Source + ?Sized)) -> Option<Extent> {
        let hdr = self.eh_frame_hdr()?;
        let mut bytes = hdr.first(32).read(source).ok()?;
        // The table has not been read, so the parser must not expect it.
        *bytes.get_mut(2)? = gimli::DW_EH_PE_omit.0;
        let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(hdr.address.0);
        let parsed = gimli::EhFrameHdr::new(&bytes, gimli::LittleEndian).parse(&bases, 8).ok()?;
        self.loaded_from(ElfAddr(parsed.eh_frame_ptr().direct().ok()?))
    }

    /// The section headers, which only a file has.
    pub fn sections(&self, source: &(impl Source + ?Sized)) -> Result<Sections> {
        let (table, names_index) = self.section_table();
        let count = self.header.e_shnum.into();
        let headers = SectionHeader::parse_from(&table.read(source)?, 0, count, self.ctx)?;
        let names = headers.get(names_index).context("no section names")?;
        let names = Extent::of_section(names).first(MAX_SECTION_NAME_BYTES).read(source)?;
        Ok(Sections { headers, ctx: self.ctx, names })
    }
}

#[derive(Debug, Default)]
pub struct Sections {
    pub headers: Vec<SectionHeader>,
    pub ctx: Ctx,
    names: Vec<u8>,
}

/// The content of `.gnu_debuglink`.
pub struct DebugLink {
    /// A file name, without a folder.
    pub name: OsString,
    pub checksum: u32,
}

impl Sections {
    /// Go's linker leaves the build id out of the note segment, and perf reads it from the section.
    pub fn build_id(&self, source: &(impl Source + ?Sized)) -> Option<BuildId> {
        let note = self.named(".note.gnu.build-id").filter(|note| note.len <= MAX_NOTE_BYTES)?;
        BuildId::in_notes(&note.read(source).ok()?, 4)
    }

    pub fn debug_link(&self, source: &(impl Source + ?Sized)) -> Option<DebugLink> {
        let link =
            self.named(".gnu_debuglink").filter(|link| link.len <= 4096)?.read(source).ok()?;
        let name =
            Some(string_at(&link, 0)).filter(|name| !name.is_empty() && !name.contains(&b'/'))?;
        Some(DebugLink {
            name: OsStr::from_bytes(name).into(),
            checksum: u32::from_le_bytes(*link.last_chunk()?),
        })
    }

    /// The addresses of its sections of code, which a separate debug file has too.
    pub fn code(&self) -> impl Iterator<Item = Range<ElfAddr>> {
        let code =
            self.headers.iter().filter(|header| header.is_executable() && header.sh_size > 0);
        code.map(|header| Extent::of_section(header).addresses())
    }

    pub fn named(&self, name: &str) -> Option<Extent> {
        self.header(name).map(Extent::of_section)
    }

    pub fn header(&self, name: &str) -> Option<&SectionHeader> {
        self.headers.iter().find(|header| self.is_named(header, name))
    }

    /// Whether the section has this name, and content in the file.
    pub(super) fn is_named(&self, header: &SectionHeader, name: &str) -> bool {
        header.sh_type != SHT_NOBITS && is_string_at(&self.names, header.sh_name, name)
    }

    /// A section of debug information, in whichever form the file has it.
    pub fn debug(&self, name: &str) -> Option<DebugSection> {
        DebugSection::all(self, name).next()
    }

    pub fn has_symbols(&self) -> bool {
        self.named(".symtab").is_some()
    }

    pub fn has_dwarf(&self) -> bool {
        self.debug(".debug_info").is_some()
    }
}

/// Unlike [`string_at`], this never looks further than the length of `text`.
pub fn is_string_at(table: &[u8], offset: usize, text: &str) -> bool {
    let rest = table.get(offset..).and_then(|rest| rest.strip_prefix(text.as_bytes()));
    rest.is_some_and(|rest| rest.first().is_none_or(|byte| *byte == 0))
}

/// An entry of a string table, cut to 4 KiB. One that lies outside is empty.
pub fn string_at(table: &[u8], offset: usize) -> &[u8] {
    let rest = table.get(offset..).unwrap_or_default();
    rest[..rest.len().min(4096)].split(|byte| *byte == 0).next().unwrap_or_default()
}

/// The symbols in the bytes of a `.symtab` or a `.dynsym`.
pub fn symbol_table(bytes: &[u8], ctx: Ctx) -> Result<Symtab<'_>> {
    Ok(Symtab::parse(bytes, 0, bytes.len() / Sym::size(ctx.container), ctx)?)
}
