//! Parses a line of a perf map: the address and the size in hexadecimal, and then the name.

use super::reader::{Reading, code_range};
use super::spelling::{function_of, is_from_v8};
use super::{EntryId, NamedCode};
use crate::ids::Time;

fn number(text: &[u8]) -> Option<(u64, &[u8])> {
    let text = text.trim_ascii_start();
    let (word, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace)?);
    let digits = word.strip_prefix(b"0x").or(word.strip_prefix(b"0X")).unwrap_or(word);
    Some((u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest))
}

pub fn entry(line: &[u8], reading: Reading) -> Option<NamedCode> {
    let (start, rest) = number(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))?;
    let (len, name) = number(rest)?;
    let function = function_of(name)?;
    Some(NamedCode {
        id: EntryId::default(),
        range: code_range(start, len)?,
        lines: [].into(),
        // Any other runtime may have kept the line in a buffer for any time.
        earliest: if is_from_v8(&function) { reading.absent_at } else { Time(0) },
        latest: reading.present_at,
        function: Some(function.into()),
    })
}
