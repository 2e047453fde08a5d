//! Writes an ELF file from which perf takes names, and addr2line files and lines.

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use gimli::constants as dw;
use goblin::elf::section_header::SHT_PROGBITS;
use goblin::elf64::section_header::SIZEOF_SHDR;
use indexmap::IndexSet;
use sgxprof_core::addr::{ElfAddr, FileOffset, PAGE};
use sgxprof_core::image::{BuildId, Extent, stub};
use sgxprof_core::text::printable;

use crate::perf_data::records::Bytes;

/// addr2line decodes a whole unit for its first address there.
const SYMBOLS_PER_UNIT: usize = 500;
const DWARF_VERSION: u16 = 4;

pub struct Symbol {
    pub name: Arc<str>,
    pub file: Option<Arc<str>>,
    pub range: Range<ElfAddr>,
    /// Each line holds from its address up to the next. They rise, and lie within the range.
    pub lines: Vec<(ElfAddr, Option<NonZeroU32>)>,
}

/// The symbols must rise, and leave the first page free. An address is also its offset in the file.
pub fn with_lines(id: &BuildId, symbols: &[Symbol]) -> Vec<u8> {
    let names = Vec::from_iter(symbols.iter().map(|symbol| printable(&symbol.name)));
    let functions = names.iter().zip(symbols).map(|(name, Symbol { range, .. })| {
        (name.as_bytes(), range.start, range.end.0 - range.start.0)
    });
    let len = symbols.last().map_or(0, |last| last.range.end.0.saturating_sub(PAGE));
    let code = Extent { offset: FileOffset(PAGE), address: ElfAddr(PAGE), len };
    let mut file = stub::names_only(id, code, &Vec::from_iter(functions));

    let (mut info, mut lines) = (Bytes::default(), Bytes::default());
    for unit in symbols.chunks(SYMBOLS_PER_UNIT) {
        let (start, end) = (unit[0].range.start.0, unit[unit.len() - 1].range.end.0);
        with_length(&mut info, |out| {
            out.raw(&DWARF_VERSION.to_le_bytes()).u32(0).raw(&[8, 1]);
            out.u32(lines.0.len() as u32).u64(start).u64(end);
        });
        with_length(&mut lines, |out| line_table(out, unit));
    }
    let attributes = [
        (dw::DW_AT_stmt_list, dw::DW_FORM_sec_offset),
        (dw::DW_AT_low_pc, dw::DW_FORM_addr),
        (dw::DW_AT_high_pc, dw::DW_FORM_addr),
    ];
    let attributes = attributes.map(|(name, form)| [name.0 as u8, form.0 as u8]);
    let unit = [1, dw::DW_TAG_compile_unit.0 as u8, dw::DW_CHILDREN_no.0];
    let abbreviations = [&unit, attributes.as_flattened(), &[0; 3]].concat();
    let sections =
        [(".debug_abbrev", &abbreviations), (".debug_info", &info.0), (".debug_line", &lines.0)];
    add_sections(&mut file, &sections);
    file
}

fn with_length(out: &mut Bytes, write: impl FnOnce(&mut Bytes)) {
    let mut body = Bytes::default();
    write(&mut body);
    out.u32(body.0.len() as u32).raw(&body.0);
}

/// A number in LEB128. One that is not negative reads the same as an unsigned one.
fn number(out: &mut Bytes, mut value: i64) {
    while !(-64..64).contains(&value) {
        out.0.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.0.push(value as u8 & 0x7f);
}

/// Each function that has a file is one sequence.
fn line_table(out: &mut Bytes, symbols: &[Symbol]) {
    let with_files = symbols.iter().filter_map(|symbol| Some((symbol, symbol.file.as_deref()?)));
    let with_files = with_files.filter(|(_, file)| !file.is_empty());
    let files: IndexSet<_, std::hash::RandomState> =
        with_files.clone().map(|(_, file)| file).collect();
    out.raw(&DWARF_VERSION.to_le_bytes());
    with_length(out, |out| {
        // Steps of one byte, statements, the unused special opcodes, the operands of the twelve
        // standard ones, and no folders.
        out.raw(&[1, 1, 1, 0, 1, 13]).raw(&[0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1]).raw(&[0]);
        for file in &files {
            out.raw(printable(file).as_bytes()).raw(&[0; 4]);
        }
        out.raw(&[0]);
    });
    let step = |out: &mut Bytes, opcode: dw::DwLns, operand| number(out.raw(&[opcode.0]), operand);
    for (Symbol { range, lines, .. }, file) in with_files {
        out.raw(&[0, 9, dw::DW_LNE_set_address.0]).u64(range.start.0);
        step(out, dw::DW_LNS_set_file, files.get_index_of(file).unwrap_or(0) as i64 + 1);
        let (mut at, mut line) = (range.start, 1);
        for (next_at, next_line) in lines {
            let next_line = next_line.map_or(0, |line| line.get().into());
            step(out, dw::DW_LNS_advance_pc, (next_at.0 - at.0) as i64);
            step(out, dw::DW_LNS_advance_line, next_line - line);
            out.raw(&[dw::DW_LNS_copy.0]);
            (at, line) = (*next_at, next_line);
        }
        step(out, dw::DW_LNS_advance_pc, (range.end.0 - at.0) as i64);
        out.raw(&[0, 1, dw::DW_LNE_end_sequence.0]);
    }
}

/// The file must end with its table of sections, whose last entry is that of their names.
fn add_sections(file: &mut Vec<u8>, sections: &[(&str, &Vec<u8>)]) {
    const TABLE_AT: usize = 40;
    const COUNT_AT: usize = 60;
    const EXTENT_AT: usize = 24;
    let word = |bytes: &[u8]| u64::from_le_bytes(bytes.as_chunks().0[0]) as usize;
    let mut table = Bytes(file.split_off(word(&file[TABLE_AT..])));
    let names_extent = table.0.len() - SIZEOF_SHDR + EXTENT_AT;
    let [names_at, names_len] = [0, 8].map(|field| word(&table.0[names_extent + field..]));
    let mut names = file[names_at..][..names_len].to_vec();
    for (name, content) in sections {
        table.u32(names.len() as u32).u32(SHT_PROGBITS).u64(0).u64(0);
        table.u64(file.len() as u64).u64(content.len() as u64).u64(0).u64(1).u64(0);
        names.extend(name.bytes().chain([0]));
        file.extend(*content);
    }
    let extent = [file.len(), names.len()].map(|field| (field as u64).to_le_bytes());
    table.0[names_extent..][..16].copy_from_slice(extent.as_flattened());
    file.extend(names);
    file.resize(file.len().next_multiple_of(8), 0);
    let (table_at, count) = (file.len() as u64, (table.0.len() / SIZEOF_SHDR) as u16);
    file[TABLE_AT..][..8].copy_from_slice(&table_at.to_le_bytes());
    file[COUNT_AT..][..2].copy_from_slice(&count.to_le_bytes());
    file.extend(table.0);
}
