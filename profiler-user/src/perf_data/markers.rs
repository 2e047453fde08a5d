//! Frames that stand for a fact instead of for code.
//!
//! perf drops a chain with an unknown context marker, and shows a mapping without symbols as
//! `[unknown]`. So each marker is a symbol of one small ELF file, mapped into every process.

use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};
use sha2::{Digest, Sha256};

use crate::addr::{Addr, Bias, ElfAddr};
use crate::image::{BuildId, Content, Image, Placed};

/// The last page below 2^47, which Linux never gives to a process that has not asked for it.
const MAPPED_AT: Addr = Addr(0x7fff_ffff_f000);
const TEXT_AT: u64 = 0x100;
const SYMBOL_LEN: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// Enclave frames that could not be read.
    Enclave,
    /// The thread may have run during the read.
    Unconfirmed,
    /// Outer frames are missing here.
    Cut,
    Eenter,
    Eexit,
}

impl Marker {
    const ALL: [Self; 5] = [Self::Enclave, Self::Unconfirmed, Self::Cut, Self::Eenter, Self::Eexit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enclave => "[enclave]",
            Self::Unconfirmed => "[unconfirmed]",
            Self::Cut => "[cut]",
            Self::Eenter => "[eenter]",
            Self::Eexit => "[eexit]",
        }
    }

    fn start(self) -> u64 {
        TEXT_AT + self as u64 * SYMBOL_LEN
    }

    /// The middle of its symbol, since some readers step back from a return address.
    pub fn address(self) -> Addr {
        MAPPED_AT.plus(self.start() + SYMBOL_LEN / 2)
    }

    /// The image that holds all markers.
    pub fn image() -> Placed {
        let bytes = write_elf().expect("the layout is fixed");
        let image = Image::from_content("[sgxprof]".into(), Content::Generated(bytes));
        Placed::new(image.expect("we wrote it").into(), Bias::between(ElfAddr(0), MAPPED_AT))
    }
}

fn write_elf() -> object::write::Result<Vec<u8>> {
    let id = BuildId::new(&Sha256::digest(Marker::ALL.map(Marker::name).concat()));
    let note_head = [4, id.bytes().len() as u32, elf::NT_GNU_BUILD_ID].map(u32::to_le_bytes);
    let note = [note_head.as_flattened(), b"GNU\0", id.bytes()].concat();
    let text = vec![0xcc; Marker::ALL.len() * SYMBOL_LEN as usize];
    let (note_len, text_len) = (note.len() as u64, text.len() as u64);

    let mut bytes = Vec::new();
    let mut out = Writer::new(Endianness::Little, true, &mut bytes);
    out.reserve_file_header();
    out.reserve_program_headers(2);
    let note_at = out.reserve(note.len(), 4) as u64;
    out.reserve_until(TEXT_AT as usize);
    out.reserve(text.len(), 1);
    let note_name = out.add_section_name(b".note.gnu.build-id");
    let text_name = out.add_section_name(b".text");
    out.reserve_section_index();
    let text_index = out.reserve_section_index();
    let names = Marker::ALL.map(|marker| {
        out.reserve_symbol_index(Some(text_index));
        out.add_string(marker.name().as_bytes())
    });
    out.reserve_symtab_section_index();
    out.reserve_symtab();
    out.reserve_strtab_section_index();
    out.reserve_strtab();
    out.reserve_shstrtab_section_index();
    out.reserve_shstrtab();
    out.reserve_section_headers();

    out.write_file_header(&FileHeader {
        os_abi: elf::ELFOSABI_NONE,
        abi_version: 0,
        e_type: elf::ET_DYN,
        e_machine: elf::EM_X86_64,
        e_entry: 0,
        e_flags: 0,
    })?;
    out.write_align_program_headers();
    for (p_type, p_flags, at, len, p_align) in [
        (elf::PT_LOAD, elf::PF_R | elf::PF_X, 0, TEXT_AT + text_len, 4096),
        (elf::PT_NOTE, elf::PF_R, note_at, note_len, 4),
    ] {
        let (p_offset, p_vaddr, p_paddr, p_filesz, p_memsz) = (at, at, at, len, len);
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
    out.pad_until(TEXT_AT as usize);
    out.write(&text);
    out.write_null_symbol();
    for (marker, name) in Marker::ALL.into_iter().zip(names) {
        out.write_symbol(&Sym {
            name: Some(name),
            section: Some(text_index),
            st_info: elf::STB_GLOBAL << 4 | elf::STT_FUNC,
            st_other: 0,
            st_shndx: 0,
            st_value: marker.start(),
            st_size: SYMBOL_LEN,
        });
    }
    out.write_strtab();
    out.write_shstrtab();
    out.write_null_section_header();
    for (name, sh_type, flags, at, sh_size) in [
        (note_name, elf::SHT_NOTE, elf::SHF_ALLOC, note_at, note_len),
        (text_name, elf::SHT_PROGBITS, elf::SHF_ALLOC | elf::SHF_EXECINSTR, TEXT_AT, text_len),
    ] {
        out.write_section_header(&SectionHeader {
            name: Some(name),
            sh_type,
            sh_flags: flags.into(),
            sh_addr: at,
            sh_offset: at,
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
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_marker_is_named_from_its_address_and_the_one_before() {
        let placed = Marker::image();
        let symbols = &placed.image.symbols;
        for marker in Marker::ALL {
            for address in [marker.address(), marker.address().minus(1)] {
                let symbol = symbols.at(placed.bias().remove(address)).unwrap();
                assert_eq!(symbols.name(symbol), marker.name());
            }
        }
        assert!(placed.image.build_id.is_some());
    }
}
