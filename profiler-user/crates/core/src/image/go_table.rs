//! Reads the table of functions that Go's linker writes for Go's own runtime, from Go 1.18 on.
//!
//! Go code has no `.eh_frame`, and stripping leaves this table in place. Its header has the offsets
//! of the other parts: the names, the stack depths, and an index that leads from each function's
//! start to its record.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader};

use super::elf::{Extent, Headers, Sections, string_at};
use super::{BuildId, Source, Symbols, stub};
use crate::addr::ElfAddr;

/// The table's first byte is its version. These bytes follow: padding, the instruction quantum and
/// the word size.
const SIGNATURE: [u8; 7] = [0xff, 0xff, 0xff, 0, 0, 1, 8];
const SINCE_1_18: u8 = 0xf0;
const SINCE_1_20: u8 = 0xf1;

/// Before Go 1.26, position-independent programs have the table in one of the last two sections.
const SECTIONS: [&str; 3] = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
/// Where the module record keeps the start of Go's code, which Go 1.26 took out of the table.
const MODULE_TEXT_AT: u64 = 176;

/// Kubernetes' programs have about 100,000 functions.
const MAX_FUNCTIONS: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 64 << 20;

pub struct GoTable {
    /// The table, from its header on.
    bytes: Vec<u8>,
    text: ElfAddr,
}

pub struct GoFunction<'a> {
    pub range: Range<ElfAddr>,
    pub name: &'a [u8],
    /// It begins a stack.
    pub is_outermost: bool,
    /// It sets rsp in a way that its depths do not follow.
    pub writes_sp: bool,
    depths: &'a [u8],
}

impl GoTable {
    pub fn read(source: &dyn Source, headers: &Headers) -> Option<Self> {
        let sections = headers.sections(source).ok().filter(|_| headers.ctx.is_big())?;
        sections.named(".go.buildinfo").or(sections.named(".note.go.buildid"))?;
        let bytes = SECTIONS.iter().find_map(|name| sections.named(name))?.read(source).ok()?;
        Self::new(bytes, || text_in_module(source, &sections))
    }

    /// Finds the table in a section.
    fn new(mut bytes: Vec<u8>, text: impl FnOnce() -> Option<ElfAddr>) -> Option<Self> {
        let is_header = |[version, rest @ ..]: &[u8; 8]| {
            [SINCE_1_18, SINCE_1_20].contains(version) && *rest == SIGNATURE
        };
        bytes.drain(..8 * bytes.as_chunks().0.iter().position(is_header)?);
        let stated = word(&bytes, 3).filter(|address| *address != 0).map(ElfAddr);
        Some(Self { text: stated.or_else(text)?, bytes })
    }

    /// The part that the header's word `index` leads to.
    fn part(&self, index: usize) -> &[u8] {
        word(&self.bytes, index).and_then(|at| self.bytes.get(at as usize..)).unwrap_or_default()
    }

    /// The functions in the order of their addresses, up to the first that is damaged.
    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        let count = word(&self.bytes, 1).unwrap_or(0).min(MAX_FUNCTIONS);
        (0..count as usize).map_while(|index| self.function(index))
    }

    /// A debug file for a stripped program, with Go's functions and the `exported` ones.
    pub(crate) fn names_file(
        &self,
        id: &BuildId,
        headers: &Headers,
        exported: &Symbols,
    ) -> Option<Vec<u8>> {
        let code = headers.code_at(self.text)?;
        let own = self.functions().map(|function| (function.name, function.range));
        let exported = exported.iter().map(|symbol| (exported.raw_name(symbol), symbol.range()));
        let functions = (own.chain(exported))
            .filter(|(name, range)| !name.is_empty() && !range.is_empty())
            .map(|(name, range)| (name, range.start, range.end.0 - range.start.0));
        Some(stub::names_only(id, code, &stub::up_to_name_bytes(functions, MAX_NAME_BYTES)))
    }

    fn function(&self, index: usize) -> Option<GoFunction<'_>> {
        let (names, depths, functions) = (self.part(4), self.part(7), self.part(8));
        let [start, record, end] = [0, 1, 2].map(|field| half_word(functions, 2 * index + field));
        let (start, record, end) = (start?, functions.get(record? as usize..)?, end?);
        if half_word(record, 0)? != start || end < start {
            return None;
        }
        let flags = record.get(if self.bytes[0] == SINCE_1_18 { 37 } else { 41 })?;
        Some(GoFunction {
            range: self.text.plus(start.into())..self.text.plus(end.into()),
            name: string_at(names, half_word(record, 1)? as usize),
            is_outermost: flags & 1 != 0,
            writes_sp: flags & 2 != 0,
            depths: match half_word(record, 4)? {
                0 => &[],
                at => depths.get(at as usize..)?,
            },
        })
    }
}

impl GoFunction<'_> {
    /// How far rsp lies below the return address, for each stretch of its code.
    pub fn depths(&self) -> impl Iterator<Item = (Range<ElfAddr>, i32)> {
        let (mut rest, mut start, mut depth) =
            (EndianSlice::new(self.depths, LittleEndian), self.range.start, -1_i32);
        std::iter::from_fn(move || {
            let change = rest.read_uleb128_u32().ok().filter(|change| *change != 0)?;
            depth = depth.checked_add((change >> 1) as i32 ^ -((change & 1) as i32))?;
            let end = start.plus(rest.read_uleb128_u32().ok()?.into());
            let stretch = std::mem::replace(&mut start, end)..end;
            (!stretch.is_empty() && end <= self.range.end && depth >= 0).then_some((stretch, depth))
        })
        .fuse()
    }
}

fn text_in_module(source: &dyn Source, sections: &Sections) -> Option<ElfAddr> {
    let module = sections.named(".go.module")?;
    let field = Extent { len: 8, ..module.from(module.address.plus(MODULE_TEXT_AT))? };
    word(&field.read(source).ok()?, 0).filter(|address| *address != 0).map(ElfAddr)
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    bytes.as_chunks().0.get(index).copied().map(u64::from_le_bytes)
}

fn half_word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}
