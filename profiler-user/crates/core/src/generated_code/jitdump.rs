//! Parses the records of a jitdump, as tools/perf/Documentation/jitdump-specification.txt lays them out.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::reader::{Reading, code_range};
use super::spelling::{function_of, is_from_v8};
use super::{EntryId, NamedCode};
use crate::ids::Time;
use crate::interpreted::InterpretedFunction;
use crate::sampler::record::Fields;

pub const MAGIC: &[u8] = b"DTiJ";
const HEADER_LEN: usize = 40;
const RECORD_HEADER_LEN: usize = 16;

/// The times are those of the CPU's counter.
const FLAG_ARCH_TIMESTAMP: u64 = 1;

const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const DEBUG_INFO: u32 = 2;

/// Only this much of a record is looked at. That covers the name, which comes before the code.
const MAX_LOAD_BYTES: usize = 8 << 10;
const MAX_DEBUG_INFO_BYTES: usize = 1 << 20;

/// V8 adds the length of the ELF header that `perf inject` will put before the code.
const V8_LINE_BIAS: u64 = 64;

#[derive(Default)]
pub struct Jitdump {
    /// It is absent until the header has been read.
    flags: Option<u64>,
    /// The lines of a piece of code come before it. These are its address and their bytes.
    debug_info: Option<(u64, Vec<u8>)>,
    /// A record of a move has only the code's index.
    loaded: HashMap<u64, NamedCode>,
}

pub enum Step {
    NeedsMore,
    /// The length of the record, which may be more than was given, and its entry.
    Read(u64, Option<NamedCode>),
    Damaged,
}

impl Jitdump {
    /// Reads the record at the start of `bytes`.
    pub fn step(&mut self, bytes: &[u8], reading: Reading) -> Step {
        let least = if self.flags.is_some() { RECORD_HEADER_LEN } else { HEADER_LEN };
        let Some((words, _)) = bytes.get(..least).map(<[u8]>::as_chunks) else {
            return Step::NeedsMore;
        };
        let word = |index: usize| u32::from_le_bytes(words[index]);
        let long = |index| u64::from(word(index)) | u64::from(word(index + 1)) << 32;
        let len = word(if self.flags.is_some() { 1 } else { 2 }) as usize;
        if len < least {
            return Step::Damaged;
        }
        let Some(flags) = self.flags else {
            self.flags = Some(long(8));
            return Step::Read(len as u64, None);
        };
        let wanted = match word(0) {
            CODE_LOAD | CODE_MOVE => len.min(MAX_LOAD_BYTES),
            DEBUG_INFO if len <= MAX_DEBUG_INFO_BYTES => len,
            _ => return Step::Read(len as u64, None),
        };
        let Some(mut fields) = bytes.get(least..wanted).map(Fields) else { return Step::NeedsMore };
        let made = reading.span_of(long(2)).filter(|_| flags & FLAG_ARCH_TIMESTAMP == 0);
        let (earliest, latest) = made.unwrap_or((Time(0), reading.present_at));
        let entry = match word(0) {
            CODE_LOAD => self.load(fields),
            CODE_MOVE => self.moved(fields),
            _ => {
                self.debug_info = fields.u64().map(|code| (code, fields.0.to_vec()));
                None
            }
        };
        Step::Read(len as u64, entry.map(|entry| NamedCode { earliest, latest, ..entry }))
    }

    fn load(&mut self, mut fields: Fields) -> Option<NamedCode> {
        let (_task, _vma) = (fields.task()?, fields.u64()?);
        let (start, len, index) = (fields.u64()?, fields.u64()?, fields.u64()?);
        let mut function = function_of(fields.text())?;
        let debug_info = self.debug_info.take().filter(|(code, _)| *code == start);
        let lines = debug_info.and_then(|(_, bytes)| lines(Fields(&bytes), start, &mut function));
        let entry = NamedCode {
            id: EntryId::default(),
            range: code_range(start, len)?,
            function: Some(Arc::new(function)),
            lines: lines.unwrap_or_default().into(),
            earliest: Time(0),
            latest: Time(0),
        };
        self.loaded.insert(index, entry.clone());
        Some(entry)
    }

    fn moved(&mut self, mut fields: Fields) -> Option<NamedCode> {
        let (_task, _vma, _old) = (fields.task()?, fields.u64()?, fields.u64()?);
        let range = code_range(fields.u64()?, fields.u64()?)?;
        Some(NamedCode { range, ..self.loaded.get(&fields.u64()?)?.clone() })
    }
}

/// The lines in the function's own file. If its name has no file, that of its first line counts.
fn lines(
    mut fields: Fields,
    start: u64,
    function: &mut InterpretedFunction,
) -> Option<Vec<(u32, Option<NonZeroU32>)>> {
    let start = start.checked_add(if is_from_v8(function) { V8_LINE_BIAS } else { 0 })?;
    let (mut rows, mut file) = (Vec::new(), &b""[..]);
    for _ in 0..fields.u64()? {
        let (at, line, _column, name) =
            (fields.u64()?, fields.u32()?, fields.u32()?, fields.text());
        fields.bytes(name.len() as u64 + 1)?;
        // This stands for the file of the row before.
        if name != b"\xff" {
            file = name;
        }
        rows.push((u32::try_from(at.checked_sub(start)?).ok()?, NonZeroU32::new(line), file));
    }
    rows.sort_by_key(|(distance, ..)| *distance);
    let (_, first_line, first_file) = *rows.first()?;
    if function.file.is_none() && !first_file.is_empty() {
        (function.file, function.first_line) =
            (Some(str::from_utf8(first_file).ok()?.into()), first_line);
    }
    let own = function.file.as_deref()?.as_bytes();
    let mut lines = Vec::from_iter(
        rows.iter().map(|(distance, line, file)| (*distance, line.filter(|_| *file == own))),
    );
    lines.dedup_by_key(|(_, line)| *line);
    Some(lines)
}
