//! What an image's file says of its thread-local variables.

use goblin::elf::dynamic::{DF_1_PIE, DT_DEBUG, DT_FLAGS_1};
use goblin::elf::program_header::{PT_TLS, ProgramHeader};
use goblin::elf::reloc::{R_X86_64_DTPMOD64, R_X86_64_TLSDESC, R_X86_64_TPOFF64, RelocSection};
use goblin::elf::section_header::{SHT_DYNSYM, SHT_RELA};
use goblin::elf::sym::{STB_LOCAL, STT_TLS, Sym};

use super::demangle::demangle;
use super::elf::{string_at, symbol_table};
use super::{Extent, Image, exports};
use crate::addr::ElfAddr;

/// The most relocations of one image that are kept. Few have more than some dozens.
const MAX_USES: usize = 4096;

#[derive(Debug)]
pub struct TlsVariable {
    /// The name as the linker knows it.
    pub name: Vec<u8>,
    /// The offset within the image's block.
    pub offset: u64,
    pub size: u64,
    pub is_global: bool,
}

/// What a loader writes for a relocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsModel {
    /// The distance from the FS base.
    Offset,
    /// The number of the block.
    Module,
    /// A function and its argument, which is the distance from the FS base or a pointer to the
    /// number of the block.
    Descriptor,
}

/// A relocation that concerns thread-local storage.
#[derive(Debug)]
pub struct TlsRelocation {
    pub at: ElfAddr,
    pub model: TlsModel,
    /// A relocation without a symbol is about the image's own block.
    pub symbol: Option<Vec<u8>>,
    pub addend: i64,
}

fn block(image: &Image) -> Option<&ProgramHeader> {
    image.headers.of_type(PT_TLS).next().filter(|_| image.headers.ctx.is_big())
}

pub fn has_variables(image: &Image) -> bool {
    block(image).is_some()
}

/// Finds the variables whose raw or demangled name is `wanted`. It stops at two, which are enough
/// to show that the name is ambiguous.
pub fn variables(image: &Image, wanted: &str) -> Vec<TlsVariable> {
    let (Some(block), Some(source)) = (block(image), image.symbol_source()) else {
        return Vec::new();
    };
    let is_inside = |symbol: &Sym| symbol.st_value.saturating_add(symbol.st_size) <= block.p_memsz;
    let mut found: Vec<TlsVariable> = Vec::new();
    for symbol in image.symbols.defined(source).filter(|symbol| symbol.st_type() == STT_TLS) {
        let name = string_at(&image.symbols.names, symbol.st_name);
        // A version follows an @, and a compiler's own additions follow a dot.
        let name = name.split(|byte| *byte == b'@').next().unwrap_or_default();
        let text = String::from_utf8_lossy(name);
        let is_wanted =
            text == wanted || text.split('.').next() == Some(wanted) || demangle(&text) == wanted;
        let is_new = found.len() < 2 && found.iter().all(|other| other.offset != symbol.st_value);
        if is_wanted && is_new && is_inside(&symbol) {
            let (offset, size) = (symbol.st_value, symbol.st_size);
            let is_global = symbol.st_bind() != STB_LOCAL;
            found.push(TlsVariable { name: name.into(), offset, size, is_global });
        }
    }
    found
}

/// The distance from the FS base that the linker has assumed for a variable of a main image.
pub fn offset_in_main(image: &Image, variable: &TlsVariable) -> Option<i64> {
    let block = block(image)?;
    let end = block.p_vaddr.checked_add(block.p_memsz)?;
    let len = end.checked_next_multiple_of(block.p_align.max(1))? - block.p_vaddr;
    i64::try_from(len - variable.offset).ok().map(|below| -below)
}

/// Whether it was linked as a program, and not as a library.
pub(crate) fn is_program(image: &Image) -> bool {
    let entries =
        image.content.source().and_then(|source| exports::dynamic(source, &image.headers));
    let says_so =
        |[tag, value]: &[u64; 2]| *tag == DT_DEBUG || (*tag == DT_FLAGS_1 && value & DF_1_PIE != 0);
    image.headers.has_fixed_addresses() || entries.iter().flatten().any(says_so)
}

pub fn uses(image: &Image) -> Option<Vec<TlsRelocation>> {
    let (source, ctx) = (image.content.source()?, image.headers.ctx);
    let sections = image.headers.sections(source).ok().filter(|_| ctx.is_big())?.headers;
    let read = |index: usize| Extent::of_section(sections.get(index)?).read(source).ok();
    let table = sections.iter().position(|section| section.sh_type == SHT_DYNSYM)?;
    let (symbols, names) = (read(table)?, read(sections[table].sh_link as usize)?);
    let symbols = symbol_table(&symbols, ctx).ok()?;

    let is_dynamic =
        |at: &usize| sections[*at].sh_type == SHT_RELA && sections[*at].sh_link as usize == table;
    let mut uses = Vec::new();
    // A loader knows two such tables.
    for bytes in (0..sections.len()).filter(is_dynamic).take(2).filter_map(read) {
        let relocations = RelocSection::parse(&bytes, 0, bytes.len(), true, ctx).ok()?;
        let found = relocations.iter().filter_map(|relocation| {
            let model = match relocation.r_type {
                R_X86_64_TPOFF64 => TlsModel::Offset,
                R_X86_64_DTPMOD64 => TlsModel::Module,
                R_X86_64_TLSDESC => TlsModel::Descriptor,
                _ => return None,
            };
            let symbol = match relocation.r_sym {
                0 => None,
                index => Some(string_at(&names, symbols.get(index)?.st_name).into()),
            };
            Some(TlsRelocation {
                at: ElfAddr(relocation.r_offset),
                model,
                symbol,
                addend: relocation.r_addend?,
            })
        });
        uses.extend(found.take(MAX_USES));
    }
    Some(uses)
}
