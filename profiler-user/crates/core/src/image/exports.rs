//! The exported functions of a loaded image, found without section headers.

use goblin::elf::dynamic::{
    DF_TEXTREL, DT_FLAGS, DT_GNU_HASH, DT_HASH, DT_RELA, DT_STRSZ, DT_STRTAB, DT_SYMTAB,
    DT_TEXTREL, DT_VERDEF, DT_VERNEED, DT_VERSYM,
};

use super::elf::{Headers, string_at, symbol_table};
use super::{BuildId, Source, stub};
use crate::addr::{Addr, Bias, ElfAddr};

/// No more than this is read of each table, since each 8 bytes cost one EDBGRD.
const MAX_BYTES: u64 = 4 << 20;
const MAX_DYNAMIC_BYTES: u64 = 16 << 10;

/// Linkers put these tables near `.dynsym`. Nothing states where `.dynsym` ends, so the next table
/// marks its end.
const NEIGHBOURS: [u64; 7] =
    [DT_STRTAB, DT_HASH, DT_GNU_HASH, DT_VERSYM, DT_VERDEF, DT_VERNEED, DT_RELA];

/// The tags and values of the dynamic section.
pub fn dynamic(source: &dyn Source, headers: &Headers) -> Option<Vec<[u64; 2]>> {
    let dynamic = headers.dynamic().filter(|_| headers.ctx.is_big())?;
    let bytes = dynamic.first(MAX_DYNAMIC_BYTES).read(source).ok()?;
    let entries = bytes.as_chunks::<16>().0.iter().map(|entry| bytemuck::must_cast(*entry));
    Some(entries.take_while(|[tag, _]: &[u64; 2]| *tag != 0).collect())
}

/// Whether a loader writes addresses into its code.
pub fn has_relocated_code(source: &dyn Source, headers: &Headers) -> bool {
    let says_so = |[tag, value]: &[u64; 2]| {
        *tag == DT_TEXTREL || (*tag == DT_FLAGS && value & DF_TEXTREL != 0)
    };
    dynamic(source, headers).is_some_and(|entries| entries.iter().any(says_so))
}

/// Makes a file that gives perf the names in `.dynsym`, if there are any. The file's id is a hash
/// of those names and `of`.
pub fn names_file(
    source: &dyn Source,
    headers: &Headers,
    bias: Bias,
    of: &BuildId,
) -> Option<Vec<u8>> {
    let entries = dynamic(source, headers)?;
    let value = |wanted| entries.iter().find(|[tag, _]| *tag == wanted).map(|[_, value]| *value);
    // glibc's loader relocates these in place, and others leave them.
    let table = |tag| {
        let value = value(tag)?;
        headers
            .loaded_from(bias.remove(Addr(value)))
            .or_else(|| headers.loaded_from(ElfAddr(value)))
    };

    let (symbols, names) = (table(DT_SYMTAB)?, table(DT_STRTAB)?);
    let distances =
        NEIGHBOURS.into_iter().filter_map(|tag| table(tag)?.address.above(symbols.address));
    let symbols = symbols.first(distances.min()?.min(MAX_BYTES)).read(source).ok()?;
    let names = names.first(value(DT_STRSZ)?.min(MAX_BYTES)).read(source).ok()?;

    let code = headers.code().max_by_key(|code| code.len)?;

    let functions = (symbol_table(&symbols, headers.ctx).ok()?.iter())
        .filter(|symbol| {
            symbol.is_function()
                && symbol.st_size > 0
                && code.addresses().contains(&ElfAddr(symbol.st_value))
        })
        .map(|symbol| (string_at(&names, symbol.st_name), ElfAddr(symbol.st_value), symbol.st_size))
        .filter(|(name, ..)| !name.is_empty());
    let functions = stub::up_to_name_bytes(functions, 2 * MAX_BYTES as usize);
    // With the image's own id, perf's cache would keep this file in place of the real one.
    let id = BuildId::derived(&[&symbols, &names, format!("{code:?}").as_bytes(), of.bytes()]);
    (!functions.is_empty()).then(|| stub::names_only(&id, code, &functions))
}
