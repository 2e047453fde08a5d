//! Decodes a code object's table from instructions to lines. CPython describes the formats in
//! `Objects/lnotab_notes.txt` and `InternalDocs/code_objects.md`.

use std::num::NonZeroU32;

use super::layout::LineFormat;

/// An instruction or an entry of an inline cache.
pub const CODE_UNIT: u32 = 2;

/// For each stretch of instructions, the offset of its end in bytes, and its line if it has one.
#[derive(Debug, Default, PartialEq)]
pub struct LineTable(Vec<(u32, Option<NonZeroU32>)>);

impl LineTable {
    pub fn decode(format: LineFormat, mut bytes: &[u8], first_line: i32) -> Self {
        let (mut table, mut line) = (Self::default(), first_line);
        let pairs = bytes.as_chunks().0.iter().map(|&[len, step]| (len, step.cast_signed()));
        match format {
            LineFormat::Lnotab => {
                for (len, step) in pairs {
                    table.add(len.into(), Some(line));
                    line = line.wrapping_add(step.into());
                }
                table.add(u32::MAX, Some(line));
            }
            LineFormat::Ranges => {
                for (len, step) in pairs {
                    let step = Some(step).filter(|step| *step != i8::MIN);
                    line = line.wrapping_add(step.unwrap_or(0).into());
                    table.add(len.into(), step.map(|_| line));
                }
            }
            LineFormat::Locations => {
                while let Some(head) = bytes.split_off_first() {
                    // Only the first byte of an entry has its top bit set.
                    let len = bytes.iter().take_while(|byte| **byte < 0x80).count();
                    let rest = bytes.split_off(..len).unwrap_or_default();
                    let step = match head >> 3 & 15 {
                        15 => None,
                        13 | 14 => Some(signed_varint(rest)),
                        form @ 10..=12 => Some(i32::from(form) - 10),
                        _ => Some(0),
                    };
                    line = line.wrapping_add(step.unwrap_or(0));
                    table.add(CODE_UNIT * (u32::from(head & 7) + 1), step.map(|_| line));
                }
            }
        }
        table
    }

    fn add(&mut self, len: u32, line: Option<i32>) {
        let line = line.and_then(|line| NonZeroU32::new(line.try_into().ok()?));
        let end = self.0.last().map_or(0, |(end, _)| *end).saturating_add(len);
        self.0.pop_if(|(_, earlier)| *earlier == line);
        self.0.push((end, line));
    }

    pub fn line_at(&self, offset: u32) -> Option<NonZeroU32> {
        self.0.get(self.0.partition_point(|(end, _)| *end <= offset))?.1
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

/// Each byte has six bits of the number, the lowest first, and bit 6 set if another follows. The
/// lowest bit of the number is its sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let len = bytes.iter().take(5).take_while(|byte| *byte & 0x40 != 0).count() + 1;
    let digits = bytes.iter().take(len).rev();
    let number = digits.fold(0u32, |number, byte| number << 6 | u32::from(byte & 0x3f));
    let size = (number >> 1).cast_signed();
    if number & 1 == 0 { size } else { -size }
}
