//! The name, the file and the lines of a method.
//!
//! A `Method` points to its `ConstMethod`, after which come its bytecodes and then its line table.
//! That points to the class's constant pool, which has the method's name and leads to the class's.
//! Each name is a `Symbol`, whose first word holds a random hash, its length and two of its bytes.

use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxBuildHasher;

use super::fields;
use super::layout::{Jdk, Layout};
use super::numbers::Numbers;
use crate::addr::Addr;
use crate::interpreted::{InterpretedFunction, Language};
use crate::memory::Memory;

const HAS_LINE_TABLE: u8 = 1;

/// In a line table, two full numbers follow this byte.
const LONG_STEP: u8 = 0xff;

/// Longer names are cut. The JVM allows 65,535 bytes.
const MAX_SYMBOL_BYTES: u16 = 1024;

/// A method has fewer bytecodes than this, and each has one entry of a few bytes at most.
const MAX_LINE_TABLE_BYTES: u64 = 1 << 18;

/// Tells a method from the others that have been or will be at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct MethodId {
    /// An unloaded class's memory goes to the next class of its size, with every pointer the same.
    /// So this is a hash of the first words of both names and of the line table.
    pub version: u64,
    bytecodes: u64,
    bytecode_count: u64,
}

/// The parts of a method that its id comes from.
struct Parts {
    id: MethodId,
    const_method: Addr,
    class: Addr,
    /// The symbols of its class's name and of its own.
    names: [Addr; 2],
}

impl Parts {
    fn read(method: Addr, layout: &Layout, memory: &dyn Memory) -> Option<Self> {
        let at = &layout.method;
        let const_method = fields::pointer(at.const_method.of(method), memory)?;
        let pool = fields::pointer(at.pool.of(const_method), memory)?;
        let class = fields::pointer(at.pool_holder.of(pool), memory)?;
        let count: u16 = fields::read(at.code_size.of(const_method), memory)?;
        let name_index = fields::read(at.name_index.of(const_method), memory)?;
        let names = [
            fields::pointer(at.class_name.of(class), memory)?,
            pool_symbol(pool, name_index, layout, memory)?,
        ];
        // A symbol's count of references changes.
        let lasting: u64 = if layout.jdk == Jdk::V11 { !0xffff_0000 } else { !0xffff };
        let headers =
            [memory.word(names[0]).ok()? & lasting, memory.word(names[1]).ok()? & lasting];
        let bytecodes = at.const_method_size.of(const_method);
        let lines: [u8; 8] = match has_line_table(const_method, layout, memory)? {
            true => first_lines(bytecodes.plus(count.into()), memory)?,
            false => [0; _],
        };
        let version = FxBuildHasher.hash_one((const_method, count, names, headers, lines));
        let id = MethodId { version, bytecodes: bytecodes.0, bytecode_count: count.into() };
        Some(Self { id, const_method, class, names })
    }
}

/// The first bytes of a line table. What follows its end may be anything.
fn first_lines(table: Addr, memory: &dyn Memory) -> Option<[u8; 8]> {
    let mut bytes = [0; 8];
    (memory.read_until_unreadable(table, &mut bytes) > 0).then_some(())?;
    // The first entry's index is a zero in the older encoding.
    let end = bytes.iter().skip(2).position(|byte| *byte == 0).map_or(8, |end| end + 2);
    bytes[end..].fill(0);
    Some(bytes)
}

fn has_line_table(const_method: Addr, layout: &Layout, memory: &dyn Memory) -> Option<bool> {
    let flags: u8 = fields::read(layout.method.flags.of(const_method), memory)?;
    Some(flags & HAS_LINE_TABLE != 0)
}

impl MethodId {
    pub fn read(method: Addr, layout: &Layout, memory: &dyn Memory) -> Option<Self> {
        Parts::read(method, layout, memory).map(|parts| parts.id)
    }

    /// A native method has none.
    pub fn has_bytecodes(self) -> bool {
        self.bytecode_count > 0
    }

    pub fn index_of(self, bytecode: Addr) -> Option<u16> {
        let index = bytecode.above(Addr(self.bytecodes))?;
        (index < self.bytecode_count).then_some(index as u16)
    }
}

pub struct Method {
    pub id: MethodId,
    pub function: Arc<InterpretedFunction>,
    /// The index of the bytecode at which each line begins, in order.
    lines: Vec<(u16, NonZeroU32)>,
}

impl Method {
    /// Returns `None` if it changed while it was read.
    pub fn read(method: Addr, layout: &Layout, memory: &dyn Memory) -> Option<Self> {
        let Parts { id, const_method, class, names } = Parts::read(method, layout, memory)?;
        let text = |symbol| symbol_text(symbol, layout, memory);
        let (class_name, name) = (text(names[0])?, text(names[1])?);
        // A method that the JVM has made up has a small pool of its own.
        let pool = fields::pointer(layout.method.class_pool.of(class), memory)?;
        let holder = if layout.jdk == Jdk::V11 { class } else { pool };
        let file = match fields::read(layout.method.source_file_index.of(holder), memory)? {
            0 => None,
            index => Some(text(pool_symbol(pool, index, layout, memory)?)?),
        };
        let lines = match has_line_table(const_method, layout, memory)? {
            true => line_table(Addr(id.bytecodes).plus(id.bytecode_count), layout.jdk, memory)?,
            false => Vec::new(),
        };
        // The JVM adds its address to the name of a hidden class, such as a lambda's.
        let class_name = class_name.rsplit_once("+0x").map_or(&*class_name, |(name, _)| name);
        let package = &class_name[..class_name.rfind('/').map_or(0, |slash| slash + 1)];
        let function = InterpretedFunction {
            language: Language::Java,
            name: format!("{}.{name}", class_name.replace('/', ".")).into(),
            file: file.map(|file| format!("{package}{file}").into()),
            first_line: lines.iter().map(|(_, line)| *line).min(),
            is_application: true,
        };
        let is_unchanged = MethodId::read(method, layout, memory) == Some(id);
        is_unchanged.then(|| Self { id, function: function.into(), lines })
    }

    pub fn line_at(&self, index: u16) -> Option<NonZeroU32> {
        let after = self.lines.partition_point(|(start, _)| *start <= index);
        self.lines[..after].last().map(|(_, line)| *line)
    }

    pub fn heap_bytes(&self) -> usize {
        let InterpretedFunction { name, file, .. } = &*self.function;
        let texts = name.len() + file.as_ref().map_or(0, |file| file.len());
        size_of::<(Self, InterpretedFunction)>() + size_of_val(&*self.lines) + texts
    }
}

fn pool_symbol(pool: Addr, index: u16, layout: &Layout, memory: &dyn Memory) -> Option<Addr> {
    fields::pointer(layout.method.pool_size.of(pool).plus(8 * u64::from(index)), memory)
}

fn symbol_text(symbol: Addr, layout: &Layout, memory: &dyn Memory) -> Option<String> {
    let len: u16 = fields::read(layout.method.symbol_len.of(symbol), memory)?;
    let (text, len) = (layout.method.symbol_text.of(symbol), len.min(MAX_SYMBOL_BYTES).into());
    fields::bytes(text, len, len, memory).map(|bytes| from_modified_utf8(&bytes))
}

/// Java encodes each unit of UTF-16 as if it were a character.
fn from_modified_utf8(mut bytes: &[u8]) -> String {
    let (mut units, low) = (Vec::new(), |byte: u8| u16::from(byte & 0x3f));
    loop {
        let (unit, len) = match *bytes {
            [] => return String::from_utf16_lossy(&units),
            [a @ ..0x80, ..] => (a.into(), 1),
            [a @ 0xc0..0xe0, b @ 0x80..0xc0, ..] => (low(a) << 6 | low(b), 2),
            [a @ 0xe0..0xf0, b @ 0x80..0xc0, c @ 0x80..0xc0, ..] => {
                (u16::from(a) << 12 | low(b) << 6 | low(c), 3)
            }
            _ => (char::REPLACEMENT_CHARACTER as u16, 1),
        };
        units.push(unit);
        bytes = &bytes[len..];
    }
}

/// Each entry is a step from the one before. A short step is five bits of index and three of line.
fn line_table(table: Addr, jdk: Jdk, memory: &dyn Memory) -> Option<Vec<(u16, NonZeroU32)>> {
    let skip = table.0 % 8;
    let words = (0..MAX_LINE_TABLE_BYTES).step_by(8);
    let words = words.map_while(|offset| memory.word(table.minus(skip).plus(offset)).ok());
    let mut numbers = Numbers::new(words.flat_map(u64::to_le_bytes).skip(skip as usize), jdk);
    let (mut index, mut line, mut lines) = (0i32, 0i32, Vec::new());
    loop {
        let (to_index, to_line) = match numbers.byte()? {
            0 => break,
            LONG_STEP => (numbers.signed()?, numbers.signed()?),
            step => ((step >> 3).into(), (step & 7).into()),
        };
        (index, line) = (index.checked_add(to_index)?, line.checked_add(to_line)?);
        let start = u16::try_from(index).ok()?;
        lines.extend(NonZeroU32::new(line.try_into().ok()?).map(|line| (start, line)));
    }
    lines.sort_by_key(|(start, _)| *start);
    Some(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_decoded_as_java_encodes_them() {
        let bytes = b"gr\xc3\xb6\xc3\x9fe \xe8\xa8\x88 \xed\xa0\xb5\xed\xb1\xa5 \xff";
        assert_eq!(from_modified_utf8(bytes), "größe 計 𝑥 \u{fffd}");
    }
}
