//! A fingerprint tells an image from all others. A build id does not: a patched or relinked copy
//! keeps it, and anybody can write any id into a file.

use anyhow::Result;
use derive_more::Display;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::code_sample::CodeSample;
use super::elf::Headers;
use super::{BuildId, Image, ImageFile, Source, stub};
use crate::addr::FileOffset;

/// A file of up to this many pieces is hashed whole. In a larger file, this many pieces are spread
/// over its length, so that gigabytes of DWARF hold up no recording.
const MAX_PIECES: u64 = 128;
const PIECE_BYTES: u64 = 128 << 10;

/// The names of functions come from these sections, so they are always hashed whole.
const NAME_SECTIONS: [&str; 6] =
    [".symtab", ".strtab", ".dynsym", ".dynstr", ".gopclntab", ".eh_frame_hdr"];

/// A copy that differs from its original ends with the original's digest and then these bytes.
const COPY_MAGIC: &[u8; 8] = b"SGXCOPY1";

/// A cryptographic hash of a file.
#[derive(Clone, Debug, Display, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(BuildId);

impl Digest {
    pub fn of(file: &dyn ImageFile) -> Result<Self> {
        let len = file.size()?;
        let stride = len.div_ceil(MAX_PIECES).max(PIECE_BYTES);
        let mut parts = Vec::from_iter(
            (0..len).step_by(stride as usize).map(|at| at..len.min(at + PIECE_BYTES)),
        );
        if stride > PIECE_BYTES {
            let sections = Headers::read(file)?.sections(file).unwrap_or_default();
            let tables = NAME_SECTIONS.iter().filter_map(|name| sections.named(name));
            let ends = tables.map(|table| {
                [table.offset, table.offset.plus(table.len)].map(|edge| len.min(edge.0))
            });
            // The section headers come last.
            parts.extend(ends.chain([[len - PIECE_BYTES, len]]).map(|[start, end]| start..end));
        }
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; PIECE_BYTES as usize]);
        hasher.update(len.to_le_bytes());
        for part in parts {
            for at in part.clone().step_by(buffer.len()) {
                let piece = &mut buffer[..PIECE_BYTES.min(part.end - at) as usize];
                file.read_at(FileOffset(at), piece)?;
                hasher.update(piece);
            }
        }
        Ok(Self(BuildId::new(&hasher.finalize())))
    }

    pub fn is_of(&self, file: &dyn ImageFile) -> bool {
        Self::of(file).is_ok_and(|digest| digest == *self)
    }

    /// The digest that a copy of ours states for its original, if it differs from that.
    pub fn stated_in(copy: &dyn ImageFile) -> Option<Self> {
        let mut end = [0; BuildId::MAX_LEN + COPY_MAGIC.len()];
        let at = copy.size().ok()?.checked_sub(end.len() as u64)?;
        copy.read_at(FileOffset(at), &mut end).ok()?;
        Some(Self(BuildId::new(end.strip_suffix(COPY_MAGIC)?)))
    }

    /// The digest of the file that `copy` was made from. Any file can state one, so use this only
    /// on the files of a cache or a pack.
    pub fn of_original(copy: &dyn ImageFile) -> Option<Self> {
        Self::stated_in(copy).or_else(|| Self::of(copy).ok())
    }

    /// The bytes at the end of a copy that state this as its original's digest.
    pub fn trailer(&self) -> Vec<u8> {
        [self.0.bytes(), COPY_MAGIC].concat()
    }
}

/// The files that an image's names come from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digests {
    pub file: Digest,
    /// The digest of its separate debug file.
    pub debug: Option<Digest>,
}

impl Digests {
    /// One id that stands for both files.
    pub fn joined(&self) -> BuildId {
        let debug = self.debug.as_ref().map_or(&[][..], |debug| debug.0.bytes());
        BuildId::derived(&[self.file.0.bytes(), debug])
    }
}

/// All that a reader needs to know an image's file again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The build id that the image itself has.
    pub build_id: Option<BuildId>,
    /// They are absent if no file was found for the image.
    pub digests: Option<Digests>,
    pub code: Option<CodeSample>,
}

impl Fingerprint {
    /// Returns `None` for an image that we have generated.
    pub(super) fn of_file(image: &Image) -> Option<Self> {
        let file = image.content.file()?;
        let read = || {
            let debug = image.debug_file.as_deref().map(Digest::of).transpose().ok()?;
            let digests = Digests { file: Digest::of(file).ok()?, debug };
            let code = CodeSample::of(file, &image.headers);
            image.is_unchanged().then_some((digests, Some(code)))
        };
        // If the file has been overwritten, the names in our memory are all that is left.
        let of_names = || {
            let names = stub::names_of(image, &BuildId::derived(&[]));
            (Digests { file: Digest(BuildId::derived(&[&names])), debug: None }, None)
        };
        let (digests, code) = read().unwrap_or_else(of_names);
        Some(Self { build_id: image.build_id.clone(), digests: Some(digests), code })
    }

    /// Whether `file` holds the same program, with or without its symbols.
    pub fn has_code_of(&self, file: &dyn Source) -> bool {
        Headers::read(file).is_ok_and(|headers| {
            headers.build_id_of_file(file) == self.build_id
                && self.code.as_ref().is_none_or(|code| code.matches(file, &headers))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::example::small_elf;

    #[test]
    fn a_changed_name_shows_in_the_digest_of_a_file_of_any_size() {
        let name_at = memchr::memmem::find(&small_elf(), b"seven").unwrap();
        for len in [small_elf().len(), 40 << 20] {
            let mut file = small_elf();
            file.resize(len, 0);
            let before = Digest::of(&file).unwrap();
            assert!(before.is_of(&file));
            file[name_at + 1] = b'C';
            assert!(!before.is_of(&file));
            file.extend(before.trailer());
            assert!(!before.is_of(&file) && Digest::of_original(&file) == Some(before));
        }
    }
}
