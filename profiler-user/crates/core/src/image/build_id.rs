//! The id by which perf finds an image's names.

use std::str::FromStr;

use derive_more::Display;
use goblin::elf::note::NT_GNU_BUILD_ID;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

/// A build id, cut to the 20 bytes that perf keeps.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{}", hex::encode(_0))]
pub struct BuildId(Box<[u8]>);

impl BuildId {
    pub const MAX_LEN: usize = 20;

    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes[..bytes.len().min(Self::MAX_LEN)].into())
    }

    /// Makes an id by hashing `from`, for something that has no id of its own.
    pub fn derived(from: &[&[u8]]) -> Self {
        Self::new(&from.iter().fold(Sha256::new(), Sha256::chain_update).finalize())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Finds the build id among ELF notes whose fields are padded to `alignment`.
    pub fn in_notes(notes: &[u8], alignment: usize) -> Option<Self> {
        let mut at = 0;
        loop {
            let (header, _) = notes.get(at..at + 12)?.as_chunks();
            let [name_len, len, kind] = [0, 1, 2].map(|field| u32::from_le_bytes(header[field]));
            let name = notes.get(at + 12..at + 12 + name_len as usize)?;
            at = (at + 12 + name.len()).next_multiple_of(alignment);
            let content = notes.get(at..at + len as usize)?;
            if kind == NT_GNU_BUILD_ID && name == b"GNU\0" && content.len() >= 2 {
                return Some(Self::new(content));
            }
            at = (at + content.len()).next_multiple_of(alignment);
        }
    }
}

impl FromStr for BuildId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = hex::decode(text).ok().filter(|id| (2..=Self::MAX_LEN).contains(&id.len()));
        bytes.map(|bytes| Self(bytes.into())).ok_or("it is no build id")
    }
}

impl Serialize for BuildId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for BuildId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
