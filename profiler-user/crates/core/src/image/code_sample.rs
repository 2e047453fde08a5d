//! Checksums of an image's code. They show whether a file that the user names after a recording is
//! the one that ran.
//!
//! They cover only what is loaded, so they are the same for an enclave's memory, for its file, and
//! for a stripped copy of that file.

use serde::{Deserialize, Serialize};

use super::Source;
use super::elf::{Extent, Headers};
use super::exports::has_relocated_code;

const PIECES: u64 = 64;
/// Each word of an enclave costs an EDBGRD.
const MAX_PIECE_BYTES: u64 = 256;
const MAX_TABLE_BYTES: u64 = 64 << 10;

/// A part that could not be read has no checksum.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CodeSample {
    /// The checksum of the places and lengths of the segments of code.
    layout: u32,
    /// The checksum of the table that lists where each function begins.
    table: Option<u32>,
    pieces: Vec<Option<u32>>,
}

impl CodeSample {
    pub fn of(source: &dyn Source, headers: &Headers) -> Self {
        let checksum = |part: Extent| Some(crc32fast::hash(&part.read(source).ok()?));
        let layout = headers.code().flat_map(|code| [code.offset.0, code.address.0, code.len]);
        Self {
            layout: crc32fast::hash(&Vec::from_iter(layout.flat_map(u64::to_le_bytes))),
            table: headers.eh_frame_hdr().and_then(|table| checksum(table.first(MAX_TABLE_BYTES))),
            pieces: pieces(headers).map(checksum).collect(),
        }
    }

    /// Whether `file` has the code that this was taken from.
    pub fn matches(&self, file: &dyn Source, headers: &Headers) -> bool {
        let theirs = Self::of(file, headers);
        let agree = |ours: Option<u32>, theirs| ours.is_none() || ours == theirs;
        // Loaders blank other sections of code, and `strip` rewrites the ELF header.
        let text = headers.sections(file).ok().and_then(|sections| sections.named(".text"));
        let is_relocated = has_relocated_code(file, headers);
        let counts = |piece: &Extent| {
            let (piece, text) = (piece.addresses(), text.map(|text| text.addresses()));
            !is_relocated
                && text.is_none_or(|text| text.start <= piece.start && piece.end <= text.end)
        };
        let mut all = pieces(headers).zip(self.pieces.iter().zip(theirs.pieces));
        self.layout == theirs.layout
            && agree(self.table, theirs.table)
            && all.all(|(piece, (ours, theirs))| !counts(&piece) || agree(*ours, theirs))
    }
}

/// The pieces are spread over the largest segment of code, and cover all of a small one.
fn pieces(headers: &Headers) -> impl Iterator<Item = Extent> {
    headers.code().max_by_key(|code| code.len).into_iter().flat_map(|code| {
        let stride = code.len.div_ceil(PIECES);
        let rests =
            (0..PIECES).filter_map(move |index| code.from(code.address.plus(index * stride)));
        rests.map(move |rest| rest.first(stride.min(MAX_PIECE_BYTES)))
    })
}
