//! The value of `--label`.

use std::str::FromStr;

use super::MissingLabel;

const TYPES: &str = "TYPE is unsigned, signed, chars (a char array) or pointer (a char *)";

/// How a variable's bytes are to be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum LabelType {
    Unsigned,
    Signed,
    /// An array that holds a C string.
    Chars,
    /// A pointer to a C string.
    Pointer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelSpec {
    pub symbol: String,
    stated: Option<LabelType>,
}

impl FromStr for LabelSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A comma may also lie among a template's arguments.
        let parts = text.rsplit_once(',').filter(|(_, after)| !after.contains('>'));
        let symbol = parts.map_or(text, |(symbol, _)| symbol).trim();
        if !(1..=1024).contains(&symbol.len()) || symbol.contains(char::is_control) {
            return Err("name a thread-local variable, as in request_id or tenant,pointer");
        }
        let stated = parts.map(|(_, word)| word.trim().parse().map_err(|_| TYPES)).transpose()?;
        Ok(Self { symbol: symbol.into(), stated })
    }
}

impl LabelSpec {
    /// The type of a variable of `size` bytes.
    pub(super) fn type_of(&self, size: u64) -> Result<LabelType, MissingLabel> {
        match (self.stated, size) {
            (_, 0) => Err(MissingLabel::WrongSize),
            (None | Some(LabelType::Unsigned), 1 | 2 | 4 | 8) => Ok(LabelType::Unsigned),
            (Some(LabelType::Signed), 1 | 2 | 4 | 8) => Ok(LabelType::Signed),
            (Some(LabelType::Pointer), 8) => Ok(LabelType::Pointer),
            (None | Some(LabelType::Chars), _) => Ok(LabelType::Chars),
            _ => Err(MissingLabel::WrongSize),
        }
    }
}
