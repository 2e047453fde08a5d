//! Small images for tests.

use std::path::Path;
use std::sync::Arc;

use super::{BuildId, Content, Extent, Image, stub};
use crate::addr::{ElfAddr, FileOffset};

/// An ELF file with a build id and seven functions of 16 bytes, from 0x100 on.
pub fn small_elf() -> Vec<u8> {
    let names = ["one", "two", "three", "four", "five", "six", "seven"].map(str::as_bytes);
    let starts = (0x100..).step_by(16).map(ElfAddr);
    let functions = Vec::from_iter(names.iter().zip(starts).map(|(name, at)| (*name, at, 16)));
    let code = Extent { offset: FileOffset(0), address: ElfAddr(0), len: 0x170 };
    stub::names_only(&BuildId::derived(&names), code, &functions)
}

#[expect(clippy::disallowed_types, reason = "the crates above test with real files")]
pub fn file_with(bytes: &[u8]) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file
}

pub fn loaded_file(name: &str, bytes: &[u8]) -> Arc<Image> {
    Image::load(name.into(), Content::File(Box::new(bytes.to_vec())), |_| None).unwrap().into()
}

#[expect(clippy::disallowed_methods, reason = "tests read what a real compiler has made")]
pub fn read_file(path: &Path) -> Content {
    Content::File(Box::new(std::fs::read(path).unwrap()))
}
