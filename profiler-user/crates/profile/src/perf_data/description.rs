//! What a recording says of an image beyond its mappings, so that a reader takes no other file for it.
//!
//! perf refuses records that it does not know. So this is written as the path of a mapping of data,
//! which no sample lies in.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::image::{BuildId, Digests, Fingerprint};

use super::{MAX_IMAGES, Map, MappingRecord, Stamp, Writer};

const PREFIX: &[u8] = b"[sgxprof-image]";

/// This address is above all markers, where no process maps anything.
const MAPPED_AT: Addr = Addr(0x8000_1000_0000);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Description {
    /// The id that the image's mappings have.
    pub id: BuildId,
    #[serde(flatten)]
    pub fingerprint: Fingerprint,
    /// The image's own path. A mapping may name our copy instead.
    #[serde(skip)]
    pub path: PathBuf,
}

impl Description {
    /// An image that was found only in an enclave's memory has none.
    pub fn digests(&self) -> Option<&Digests> {
        self.fingerprint.digests.as_ref()
    }

    pub fn write(&self, writer: &mut Writer, stamp: Stamp) {
        let (range, path) = (MAPPED_AT..MAPPED_AT.plus(PAGE), self.encode());
        writer.map(stamp, &Map { is_code: false, ..Map::bare(range, &path) });
    }

    fn encode(&self) -> PathBuf {
        let json = serde_json::to_vec(self).expect("it has no map");
        OsString::from_vec([PREFIX, &json, self.path.as_os_str().as_bytes()].concat()).into()
    }

    fn decode(text: &[u8]) -> Option<Self> {
        let text = text.strip_prefix(PREFIX)?;
        let mut values = serde_json::Deserializer::from_slice(text).into_iter();
        let description: Self = values.next()?.ok()?;
        let path = OsStr::from_bytes(&text[values.byte_offset()..]).into();
        Some(Self { path, ..description })
    }
}

/// The descriptions in one recording. Each comes before the first mapping with its id.
#[derive(Debug, Default)]
pub struct Descriptions(HashMap<BuildId, Description>);

impl Descriptions {
    /// Takes note of the mapping, if it is a description.
    pub fn add(&mut self, mapping: &MappingRecord) -> Result<()> {
        if mapping.range.start == MAPPED_AT
            && let Some(description) = Description::decode(mapping.path.as_os_str().as_bytes())
        {
            self.0.entry(description.id.clone()).or_insert(description);
        }
        ensure!(self.0.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
        Ok(())
    }

    pub fn get(&self, id: &BuildId) -> Option<&Description> {
        self.0.get(id)
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::image::example::{loaded_file, small_elf};

    use super::*;

    #[test]
    fn a_description_is_read_back_and_a_damaged_one_is_no_trouble() {
        let fingerprint = loaded_file("/x", &small_elf()).fingerprint().unwrap().clone();
        let path = OsStr::from_bytes(b"/caf\xe9 {1}").into();
        let description = Description { id: BuildId::new(b"id"), fingerprint, path };
        let whole = description.encode().into_os_string().into_vec();
        assert_eq!(Description::decode(&whole), Some(description));

        let mut random = fastrand::Rng::with_seed(11);
        let read = (0..5000).filter_map(|_| {
            let mut text = whole.clone();
            text[random.usize(..whole.len())] = random.choice(*b"\"0,}f\xc3 ").unwrap();
            Description::decode(&text[..whole.len() - random.usize(..20)])
        });
        assert!(read.inspect(|decoded| assert!(decoded.id.bytes().len() >= 2)).count() > 100);
    }
}
