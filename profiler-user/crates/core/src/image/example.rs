//! Small images for tests.

use std::fs::File;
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

pub fn file_with(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file
}

pub fn loaded_file(name: &str, bytes: &[u8]) -> Arc<Image> {
    Image::load(name.into(), Content::File(file_with(bytes)), |_| None).unwrap().into()
}
