//! Finds the symbols of a stripped file, in the places where gdb looks and among those of `--image`.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};

use flate2::CrcWriter;
use sgxprof_core::image::{DebugFileQuery, Headers, ImageFile};

use crate::image_file;
use crate::image_file::DiskFile;
use crate::target_fs::{FileRights, Root, len_unless_sparse, open_regular};

const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// The largest file whose checksum is computed.
const MAX_CHECKED_BYTES: u64 = 4 << 30;

/// A file up to this size has its checksum computed although it has the right build id.
const MAX_RECHECKED_BYTES: u64 = 256 << 20;

/// Searches the target's `root` first, and then our own by the build id. Without a `root`, the image's
/// path is one of ours.
pub fn find(
    wanted: &DebugFileQuery,
    image: &Path,
    root: Option<&Root>,
    given: &[PathBuf],
) -> Option<Box<dyn ImageFile>> {
    in_usual_places(wanted, image, root)
        .next()
        .or_else(|| among(wanted, given).next())
        .map(image_file::boxed)
}

pub fn in_usual_places<'a>(
    wanted: &'a DebugFileQuery,
    image: &'a Path,
    root: Option<&'a Root>,
) -> impl Iterator<Item = File> + 'a {
    let by_id = wanted.build_id.map(|id| id.to_string()).map(|id| {
        PathBuf::from(format!("{DEBUG_FOLDER}/.build-id/{}/{}.debug", &id[..2], &id[2..]))
    });
    let link = wanted.link.as_ref().map(|link| &link.name);
    let by_link = link.zip(image.parent()).into_iter().flat_map(|(name, folder)| {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        [folder.to_owned(), folder.join(".debug"), mirrored].map(|folder| folder.join(name))
    });
    let open =
        move |path: PathBuf| root.map_or_else(|| open_regular(&path), |root| root.open(&path)).ok();
    // A later build with the same id puts its debug file in the same place.
    let is_linked = |file: &File| {
        let is_large = file.metadata().is_ok_and(|metadata| metadata.len() > MAX_RECHECKED_BYTES);
        wanted.build_id.is_none() || is_large || has_checksum(wanted, file)
    };
    let theirs = by_id.clone().into_iter().filter_map(open);
    let theirs = theirs.chain(by_link.filter_map(open).filter(is_linked));
    // A process may claim any id, so that finds only what everybody may read.
    let public = by_id.into_iter().flat_map(|path| Root::own(FileRights::default())?.open(&path));
    theirs.chain(public).filter(|file| belongs(wanted, file))
}

/// Opens the files of `--image` that have the wanted symbols.
pub fn among<'a>(
    wanted: &'a DebugFileQuery,
    given: &'a [PathBuf],
) -> impl Iterator<Item = File> + 'a {
    let link = wanted.link.as_ref().map(|link| &*link.name);
    // Without a build id, only the name says which files are worth a checksum.
    let given =
        given.iter().filter(move |path| wanted.build_id.is_some() || path.file_name() == link);
    given.flat_map(|path| open_regular(path)).filter(|file| belongs(wanted, file))
}

fn has_checksum(wanted: &DebugFileQuery, file: &File) -> bool {
    wanted.link.as_ref().is_some_and(|link| checksum(file).is_ok_and(|sum| sum == link.checksum))
}

fn belongs(wanted: &DebugFileQuery, file: &File) -> bool {
    let elf = &DiskFile(file);
    let Ok(headers) = Headers::read(elf) else { return false };
    let Ok(sections) = headers.sections(elf) else { return false };
    let is_match = || match wanted.build_id {
        Some(id) => {
            headers.build_id_of_file(elf).as_ref() == Some(id)
                && wanted.fits(elf, &headers, &sections)
        }
        None => has_checksum(wanted, file),
    };
    sections.named(".symtab").is_some() && len_unless_sparse(file).is_ok() && is_match()
}

fn checksum(mut file: &File) -> io::Result<u32> {
    file.rewind()?;
    let mut file = BufReader::with_capacity(1 << 20, io::Read::take(file, MAX_CHECKED_BYTES));
    let mut writer = CrcWriter::new(io::sink());
    io::copy(&mut file, &mut writer)?;
    Ok(writer.crc().sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_the_crc_32_of_the_whole_file() {
        let mut file = tempfile::tempfile().unwrap();
        io::Write::write_all(&mut file, b"123456789").unwrap();
        assert_eq!(checksum(&file).unwrap(), 0xcbf4_3926);
    }
}
