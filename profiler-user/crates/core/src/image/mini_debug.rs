//! MiniDebugInfo, in which Fedora and its relatives keep the names of a stripped file's functions.
//!
//! The section `.gnu_debugdata` holds a small ELF file, compressed with xz. Its symbol table leaves
//! out what `.dynsym` has. We add those symbols, which makes it an ordinary debug file that perf
//! can read too.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use goblin::elf::section_header::{SHN_ABS, SHT_DYNSYM, SHT_SYMTAB, SectionHeader};

use super::elf::symbol_table;
use super::{Extent, Headers, Sections, Source};

pub const SECTION: &str = ".gnu_debugdata";

/// That of a web browser unpacks to some tens of MiB.
const MAX_BYTES: u64 = 256 << 20;

const SECTION_HEADER_BYTES: usize = 64;

/// Makes a debug file from `packed`, which is that section of `file`.
pub fn debug_file(
    packed: Extent,
    (file, headers, sections): (&dyn Source, &Headers, &Sections),
) -> Result<Vec<u8>> {
    let mut mini = unpack(&packed.first(MAX_BYTES).read(file)?)?;
    let its_headers = Headers::read(&mini)?;
    ensure!(headers.ctx.is_big() && its_headers.ctx == headers.ctx, "it is for 32-bit code");
    let its_sections = its_headers.sections(&mini)?;
    let id = its_headers.build_id_of_file(&mini);
    ensure!(
        id.is_none_or(|id| Some(id) == headers.build_id_of_file(file))
            && its_sections.code().all(|code| sections.code().any(|own| own == code)),
        "it is from another build"
    );
    let own = Table::read(&mini, &its_sections, SHT_SYMTAB)?.context("it has no symbols")?;
    let Some(exported) = Table::read(file, sections, SHT_DYNSYM)? else { return Ok(mini) };

    let Table { mut symbols, mut names, places } = own;
    for symbol in symbol_table(&exported.symbols, headers.ctx)?.iter() {
        let Some(section) = sections.headers.get(symbol.st_shndx).filter(|it| it.is_alloc()) else {
            continue;
        };
        let is_same = |other: &SectionHeader| {
            (other.sh_addr, other.sh_size, other.sh_flags)
                == (section.sh_addr, section.sh_size, section.sh_flags)
        };
        let index = its_sections.headers.iter().take(256).position(is_same);
        symbols.extend(u32::try_from(names.len() + symbol.st_name)?.to_le_bytes());
        symbols.extend([symbol.st_info, symbol.st_other]);
        symbols.extend((index.unwrap_or(SHN_ABS as usize) as u16).to_le_bytes());
        symbols.extend([symbol.st_value, symbol.st_size].map(u64::to_le_bytes).as_flattened());
    }
    names.extend(exported.names);

    let table = its_headers.section_table().0.offset.0 as usize;
    for (index, content) in places.into_iter().zip([symbols, names]) {
        mini.resize(mini.len().next_multiple_of(8), 0);
        // These are sh_offset and sh_size.
        let place = [mini.len(), content.len()].map(|field| (field as u64).to_le_bytes());
        let at = table + index * SECTION_HEADER_BYTES + 24;
        mini.get_mut(at..at + 16).context("it is cut short")?.copy_from_slice(place.as_flattened());
        mini.extend(content);
    }
    Ok(mini)
}

fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let reader = lzma_rust2::XzReader::new_mem_limit(packed, true, (MAX_BYTES >> 10) as u32);
    let mut plain = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut plain).ok().context("its xz data is damaged")?;
    ensure!(plain.len() as u64 <= MAX_BYTES, "it is above the limit of {} MiB", MAX_BYTES >> 20);
    Ok(plain)
}

/// A symbol table with its strings.
pub(super) struct Table {
    pub symbols: Vec<u8>,
    pub names: Vec<u8>,
    /// The indices of the two sections.
    places: [usize; 2],
}

impl Table {
    pub fn read(file: &dyn Source, sections: &Sections, kind: u32) -> Result<Option<Self>> {
        let all = &sections.headers;
        let Some(index) = all.iter().position(|it| it.sh_type == kind) else { return Ok(None) };
        let places = [index, all[index].sh_link as usize];
        let [symbols, names] =
            places.map(|at| Extent::of_section(all.get(at).context("no symbol names")?).read(file));
        Ok(Some(Self { symbols: symbols?, names: names?, places }))
    }
}
