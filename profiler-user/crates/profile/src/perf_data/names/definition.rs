//! How a recording holds its definitions.
//!
//! perf refuses records that it does not know. So they are written as JSON in the paths of mappings
//! of data, which no sample lies in. A mapping's offset is the number of those that continue its text.

use std::ffi::OsStr;
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use sgxprof_core::addr::{Addr, FileOffset, PAGE};
use sgxprof_core::generated_code::{EntryId, NamedCode};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::image::BuildId;
use sgxprof_core::interpreted::{InterpretedFunction, Language};

use crate::perf_data::{Map, MappingRecord, Stamp, Writer};

const PREFIX: &[u8] = b"[sgxprof-names]";

/// This is the page after that of the descriptions of images.
const MAPPED_AT: Addr = Addr(0x8000_1000_1000);

/// perf holds a path in 4,096 bytes.
const TEXT_BYTES_PER_RECORD: usize = 4000;

/// The target chooses names and paths, so longer ones are cut.
const MAX_TEXT_BYTES: usize = 1024;

/// No definition comes near this.
const MAX_UNFINISHED_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Definition {
    /// The id by which perf finds the functions of a language.
    Language { language: Language, id: BuildId },
    /// The function whose slot begins at this address.
    Function {
        at: Addr,
        #[serde(flatten)]
        function: Function,
    },
    /// A place in the function of its slot.
    Frame {
        at: Addr,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        line: Option<NonZeroU32>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        inlined: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        enclave: bool,
    },
    /// The id by which perf finds the names of generated code.
    GeneratedCode { id: BuildId },
    /// From here on the process runs this program, which has generated code.
    Program { program: u64, pid: Pid, wall_clock_lead_nanos: u64 },
    /// Where perf's file has a block of a program's generated code.
    Block { program: u64, at: Addr, offset: u64 },
    /// An entry of one of the program's perf maps or jitdumps.
    Code {
        program: u64,
        #[serde(flatten)]
        entry: CodeEntry,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    line: Option<NonZeroU32>,
    application: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodeEntry {
    map: u16,
    index: u32,
    start: Addr,
    end: Addr,
    function: Option<Function>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lines: Vec<(u32, Option<NonZeroU32>)>,
    earliest_nanos: u64,
    latest_nanos: u64,
}

impl From<&NamedCode> for CodeEntry {
    fn from(NamedCode { id, range, function, lines, earliest, latest }: &NamedCode) -> Self {
        Self {
            map: id.file,
            index: id.index,
            start: range.start,
            end: range.end,
            function: function.as_deref().map(Function::of),
            lines: lines.to_vec(),
            earliest_nanos: earliest.0,
            latest_nanos: latest.0,
        }
    }
}

impl From<CodeEntry> for NamedCode {
    fn from(entry: CodeEntry) -> Self {
        Self {
            id: EntryId { file: entry.map, index: entry.index },
            range: entry.start..entry.end,
            function: entry.function.map(|function| function.in_language(Language::Jit).into()),
            lines: entry.lines.into(),
            earliest: Time(entry.earliest_nanos),
            latest: Time(entry.latest_nanos),
        }
    }
}

impl Function {
    pub fn of(function: &InterpretedFunction) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
        Self {
            name: cut(&function.name),
            file: function.file.as_deref().map(cut),
            line: function.first_line,
            application: function.is_application,
        }
    }

    pub fn text_bytes(&self) -> usize {
        self.name.len() + self.file.as_ref().map_or(0, String::len)
    }

    pub fn in_language(self, language: Language) -> InterpretedFunction {
        InterpretedFunction {
            language,
            name: self.name.into(),
            file: self.file.map(Into::into),
            first_line: self.line,
            is_application: self.application,
        }
    }
}

/// They share records as far as they fit, since perf keeps an object for each path.
pub fn write(definitions: &[Definition], writer: &mut Writer, stamp: Stamp) {
    let mut text = Vec::new();
    let mut flush = |text: &mut Vec<u8>| {
        let pieces = text.chunks(TEXT_BYTES_PER_RECORD);
        for (left, piece) in (0..pieces.len() as u64).rev().zip(pieces) {
            let path = [PREFIX, piece].concat();
            let map = Map::bare(MAPPED_AT..MAPPED_AT.plus(PAGE), OsStr::from_bytes(&path).as_ref());
            writer.map(stamp, &Map { is_code: false, offset: FileOffset(left), ..map });
        }
        text.clear();
    };
    for definition in definitions {
        let json = serde_json::to_vec(definition).expect("all its keys are strings");
        if text.len() + json.len() > TEXT_BYTES_PER_RECORD {
            flush(&mut text);
        }
        text.extend(json);
    }
    flush(&mut text);
}

#[derive(Debug, Default)]
pub struct DefinitionReader {
    unfinished: Vec<u8>,
}

impl DefinitionReader {
    /// Returns the definitions that this mapping completes. Those of unknown kinds are passed over.
    pub fn read(&mut self, mapping: &MappingRecord) -> Vec<Definition> {
        let piece = mapping.path.as_os_str().as_bytes().strip_prefix(PREFIX);
        let Some(piece) = piece.filter(|_| mapping.range.start == MAPPED_AT) else {
            return Vec::new();
        };
        self.unfinished.extend(piece);
        if mapping.offset.0 > 0 && self.unfinished.len() < MAX_UNFINISHED_BYTES {
            return Vec::new();
        }
        let text = std::mem::take(&mut self.unfinished);
        let values = serde_json::Deserializer::from_slice(&text).into_iter::<serde_json::Value>();
        values
            .map_while(Result::ok)
            .filter_map(|value| serde_json::from_value(value).ok())
            .collect()
    }
}
