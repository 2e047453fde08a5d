//! Takes the regular files out of a pack's one folder. A small pack can claim any amount.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sgxprof_core::text::memory_size;

use crate::pack::{MANIFEST, RECORDING};
use crate::perf_data::MAX_IMAGES;

const MAX_UNPACKED_BYTES: u64 = 64 << 30;
/// Each image has up to three, and split DWARF has one for each unit.
const MAX_FILES: usize = 3 * MAX_IMAGES + 500_000;
/// Between one file's content and the next. tar's reader holds a name of any length in memory.
const MAX_HEADER_BYTES: u64 = 64 << 10;

const DAMAGED: &str = "it is compressed, but no whole pack";

/// Fails once more is read than has been allowed.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(into)?;
        let left = self.1.get().checked_sub(len as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a file's header is too long"))?);
        Ok(len)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    All,
    /// It comes first, so this is quick. The pack's checksum is not reached.
    Recording,
}

pub fn unpack(pack: impl Read, into: &Path, wanted: Wanted) -> Result<()> {
    let (ration, mut total) = (Cell::new(MAX_HEADER_BYTES), 0_u64);
    let mut archive = tar::Archive::new(LimitedReader(flate2::read::GzDecoder::new(pack), &ration));
    for (index, entry) in archive.entries()?.enumerate() {
        ensure!(index < MAX_FILES, "it has over {MAX_FILES} files");
        let mut entry = entry.context(DAMAGED)?;
        total = total.saturating_add(entry.size());
        ensure!(
            total <= MAX_UNPACKED_BYTES,
            "it holds over {}; unpack it with tar, and name its folder",
            memory_size(MAX_UNPACKED_BYTES)
        );
        ration.set(entry.size() + MAX_HEADER_BYTES);
        let name: PathBuf = entry.path()?.components().skip(1).collect();
        let stays_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(stays_inside, "{DAMAGED}: {} leads out of it", name.display());
        if entry.header().entry_type().is_file() && name.parent().is_some() {
            extract(&mut entry, &into.join(&name)).map_err(|error| {
                let is_full =
                    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
                let why = if is_full { "TMPDIR has no room to unpack it" } else { DAMAGED };
                anyhow::Error::new(error).context(why)
            })?;
        }
        if wanted == Wanted::Recording && name == Path::new(RECORDING) {
            return Ok(());
        }
    }
    // The checksum comes last.
    io::copy(&mut archive.into_inner().0.take(MAX_HEADER_BYTES), &mut io::sink())
        .context(DAMAGED)?;
    ensure!(into.join(MANIFEST).is_file(), "{DAMAGED}: it has no {MANIFEST}");
    Ok(())
}

fn extract(content: &mut impl Read, to: &Path) -> io::Result<u64> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    io::copy(content, &mut File::create(to)?)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tar::EntryType;

    use super::*;

    /// A pack whose one header claims `len` bytes, of which it has a megabyte.
    fn refusal(kind: EntryType, name: &str, len: u64) -> String {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(len);
        header.set_cksum();
        let mut pack = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        pack.write_all(&[header.as_bytes(), &vec![b'a'; 1 << 20][..]].concat()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let error = unpack(&*pack.finish().unwrap(), folder.path(), Wanted::All).unwrap_err();
        assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        format!("{error:#}")
    }

    #[test]
    fn a_wild_header_is_refused_before_anything_is_written() {
        assert!(refusal(EntryType::Regular, "p/perf.data", 65 << 30).contains("over 64 GiB"));
        assert!(refusal(EntryType::GNULongName, "x", 1 << 30).contains("header is too long"));
        assert!(refusal(EntryType::Regular, "p/../../x", 1).contains("leads out of it"));
    }
}
