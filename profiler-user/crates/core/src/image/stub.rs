//! Writes the ELF files that perf needs where no real one will do.

use anyhow::{Context, Result, ensure};
use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

use super::elf::{Extent, Headers, MAX_NOTE_BYTES};
use super::{BuildId, Image, ImageFile};
use crate::addr::{ElfAddr, FileOffset};

const NOTE_SECTION: &[u8] = b".note.gnu.build-id";

/// Any number of symbols can share one long name.
const MAX_NAME_BYTES: usize = 256 << 20;

/// A function's name, start and size.
pub type FunctionSymbol<'a> = (&'a [u8], ElfAddr, u64);

/// The first functions, for as long as their names together have at most `limit` bytes.
pub(super) fn up_to_name_bytes<N: AsRef<[u8]>>(
    functions: impl Iterator<Item = (N, ElfAddr, u64)>,
    limit: usize,
) -> Vec<(N, ElfAddr, u64)> {
    let mut bytes = 0;
    let fits = |(name, ..): &(N, _, _)| {
        bytes += name.as_ref().len();
        bytes <= limit
    };
    functions.take_while(fits).collect()
}

fn note(id: &BuildId) -> Vec<u8> {
    let head = [4, id.bytes().len() as u32, elf::NT_GNU_BUILD_ID].map(u32::to_le_bytes);
    [head.as_flattened(), b"GNU\0", id.bytes()].concat()
}

/// A file with nothing but names for the addresses of `code`, as a separate debug file has.
pub fn names_only(id: &BuildId, code: Extent, functions: &[FunctionSymbol]) -> Vec<u8> {
    let note = note(id);
    let mut bytes = Vec::new();
    let mut out = Writer::new(Endianness::Little, true, &mut bytes);
    out.reserve_file_header();
    out.reserve_program_headers(2);
    let note_at = out.reserve(note.len(), 4) as u64;
    let note_name = out.add_section_name(NOTE_SECTION);
    let text_name = out.add_section_name(b".text");
    out.reserve_section_index();
    let text_index = out.reserve_section_index();
    let mut names = Vec::new();
    for (name, ..) in functions {
        out.reserve_symbol_index(Some(text_index));
        names.push(out.add_string(name));
    }
    out.reserve_symtab_section_index();
    out.reserve_symtab();
    out.reserve_strtab_section_index();
    out.reserve_strtab();
    out.reserve_shstrtab_section_index();
    out.reserve_shstrtab();
    out.reserve_section_headers();

    let (e_type, e_machine) = (elf::ET_DYN, elf::EM_X86_64);
    let header =
        FileHeader { os_abi: 0, abi_version: 0, e_type, e_machine, e_entry: 0, e_flags: 0 };
    out.write_file_header(&header).expect("a vector takes any length");
    let text = (code.offset.0, code.address.0, code.len);
    let notes = (note_at, note_at, note.len() as u64);
    out.write_align_program_headers();
    for (p_type, p_flags, (p_offset, p_vaddr, len), p_align) in
        [(elf::PT_LOAD, elf::PF_R | elf::PF_X, text, 4096), (elf::PT_NOTE, elf::PF_R, notes, 4)]
    {
        let (p_paddr, p_filesz, p_memsz) = (p_vaddr, len, len);
        out.write_program_header(&ProgramHeader {
            p_type,
            p_flags,
            p_offset,
            p_vaddr,
            p_paddr,
            p_filesz,
            p_memsz,
            p_align,
        });
    }
    out.write(&note);
    out.write_null_symbol();
    for (&(_, start, st_size), name) in functions.iter().zip(names) {
        out.write_symbol(&Sym {
            name: Some(name),
            section: Some(text_index),
            st_info: elf::STB_GLOBAL << 4 | elf::STT_FUNC,
            st_other: 0,
            st_shndx: 0,
            st_value: start.0,
            st_size,
        });
    }
    out.write_strtab();
    out.write_shstrtab();
    out.write_null_section_header();
    for (name, sh_type, flags, (sh_offset, sh_addr, sh_size)) in [
        (note_name, elf::SHT_NOTE, elf::SHF_ALLOC, notes),
        (text_name, elf::SHT_NOBITS, elf::SHF_ALLOC | elf::SHF_EXECINSTR, text),
    ] {
        out.write_section_header(&SectionHeader {
            name: Some(name),
            sh_type,
            sh_flags: flags.into(),
            sh_addr,
            sh_offset,
            sh_size,
            sh_link: 0,
            sh_info: 0,
            sh_addralign: 4,
            sh_entsize: 0,
        });
    }
    out.write_symtab_section_header(1);
    out.write_strtab_section_header();
    out.write_shstrtab_section_header();
    bytes
}

/// Makes a file of names for the first segment of code of a loaded image.
pub fn names_of(image: &Image, id: &BuildId) -> Vec<u8> {
    let nothing = Extent { offset: FileOffset(0), address: ElfAddr(0), len: 0 };
    let code = image.headers.code().next().unwrap_or(nothing);
    let symbols = image.symbols.iter().filter(|symbol| code.addresses().contains(&symbol.start));
    let named = symbols.map(|symbol| (image.symbols.name(symbol), symbol.start, symbol.len.into()));
    let named = up_to_name_bytes(named, MAX_NAME_BYTES);
    let functions = named.iter().map(|(name, start, len)| (name.as_bytes(), *start, *len));
    names_only(id, code, &functions.collect::<Vec<_>>())
}

/// Gives `file` this build id, by telling `write` which bytes to put where. An id that it has
/// already must be of the same length.
pub fn set_build_id(
    file: &dyn ImageFile,
    id: &BuildId,
    mut write: impl FnMut(FileOffset, &[u8]) -> Result<()>,
) -> Result<()> {
    let headers = Headers::read(file)?;
    let Some(old) = headers.build_id_of_file(file) else { return add_build_id(file, id, write) };
    ensure!(old.bytes().len() == id.bytes().len(), "its build id has another length");
    let sections = headers.sections(file).unwrap_or_default();
    let in_segments = headers.of_type(elf::PT_NOTE);
    let in_sections = sections.headers.iter().filter(|section| section.sh_type == elf::SHT_NOTE);
    let notes = (in_segments.map(|segment| (segment.p_offset, segment.p_filesz)))
        .chain(in_sections.map(|section| (section.sh_offset, section.sh_size)));
    let named = [b"GNU\0", old.bytes()].concat();
    for (offset, len) in notes {
        let bytes = file.bytes(FileOffset(offset), len.min(MAX_NOTE_BYTES)).unwrap_or_default();
        for at in memchr::memmem::find_iter(&bytes, &named) {
            write(FileOffset(offset).plus(at as u64 + 4), id.bytes())?;
        }
    }
    let new = headers.build_id_of_file(file).filter(|new| new == id);
    new.map(drop).context("its build id cannot be changed")
}

/// A note, longer section names and a longer section table go after the end of a 64-bit file.
fn add_build_id(
    file: &dyn ImageFile,
    id: &BuildId,
    mut write: impl FnMut(FileOffset, &[u8]) -> Result<()>,
) -> Result<()> {
    const ENTRY_LEN: usize = 64;
    let headers = Headers::read(file)?;
    let (table, names_index) = headers.section_table();
    let mut table = table.read(file)?;
    let count = u16::try_from(table.len() / ENTRY_LEN + 1)?;
    ensure!(headers.ctx.is_big() && names_index + 1 < count.into(), "it has no section names");
    let old_names = Extent::of_section(&headers.sections(file)?.headers[names_index]);
    let names = [&file.bytes(old_names.offset, old_names.len)?, NOTE_SECTION, b"\0"].concat();

    let note = note(id);
    let note_at = file.size()?.next_multiple_of(8);
    let names_at = note_at + note.len() as u64;
    let table_at = (names_at + names.len() as u64).next_multiple_of(8);
    let place = [names_at, names.len() as u64].map(u64::to_le_bytes);
    table[names_index * ENTRY_LEN + 24..][..16].copy_from_slice(place.as_flattened());
    let name_and_type = old_names.len | u64::from(elf::SHT_NOTE) << 32;
    let entry = [name_and_type, 0, 0, note_at, note.len() as u64, 0, 4, 0];
    table.extend(entry.iter().flat_map(|field| field.to_le_bytes()));

    // The last two are e_shoff and e_shnum.
    let (e_shoff, e_shnum) = (table_at.to_le_bytes(), count.to_le_bytes());
    let pieces = [
        (&note[..], note_at),
        (&names, names_at),
        (&table, table_at),
        (&e_shoff, 40),
        (&e_shnum, 60),
    ];
    for (bytes, at) in pieces {
        write(FileOffset(at), bytes)?;
    }
    Ok(())
}
