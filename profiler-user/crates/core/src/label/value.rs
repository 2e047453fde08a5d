//! A label's value, which the target chooses freely, and its forms as text and as JSON.

use std::fmt::{self, Write};

use serde::{Serialize, Serializer};

use crate::text::printable;

/// The most bytes of a string that are kept.
pub const MAX_TEXT: usize = 64;

/// Many JSON readers round numbers from here on.
const INEXACT_IN_JSON: u64 = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LabelValue {
    Unsigned(u64),
    Signed(i64),
    /// The bytes are padded with NULs.
    Text {
        bytes: [u8; MAX_TEXT],
        is_cut: bool,
    },
}

impl LabelValue {
    pub fn text(text: &[u8]) -> Self {
        let (mut bytes, len) = ([0; MAX_TEXT], text.len().min(MAX_TEXT));
        bytes[..len].copy_from_slice(&text[..len]);
        Self::Text { bytes, is_cut: text.len() > len }
    }

    /// `escape` is given each piece of a string that is UTF-8. Other bytes are written as `\xff`.
    fn written(&self, escape: impl Fn(&str) -> String) -> String {
        match self {
            Self::Unsigned(number) => number.to_string(),
            Self::Signed(number) => number.to_string(),
            Self::Text { bytes, is_cut } => {
                let bytes = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
                let mut out = String::new();
                for chunk in bytes.utf8_chunks() {
                    let _ =
                        write!(out, "{}{}", escape(chunk.valid()), chunk.invalid().escape_ascii());
                }
                out + if *is_cut { "..." } else { "" }
            }
        }
    }
}

/// The text is safe for a terminal, and is one item for perf's `--comms`, which has no quoting.
impl fmt::Display for LabelValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |text: &str| printable(&text.replace('\\', r"\\").replace(',', r"\x2c"));
        // perf pads with spaces, and would show two values as one.
        let text = self.written(escape);
        f.pad(&text.strip_suffix(' ').map_or(text.clone(), |rest| format!(r"{rest}\x20")))
    }
}

impl Serialize for LabelValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Unsigned(number) if number < INEXACT_IN_JSON => serializer.serialize_u64(number),
            Self::Signed(number) if number.unsigned_abs() < INEXACT_IN_JSON => {
                serializer.serialize_i64(number)
            }
            _ => serializer.serialize_str(&self.written(str::to_owned)),
        }
    }
}
