//! Finds the debug file of an image, in the places where gdb looks and among those of `--image`.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};

use flate2::CrcWriter;
use sgxprof_core::image::{BuildId, DebugFileQuery, DebugLink, Headers, ImageFile};

use crate::image_file;
use crate::image_file::DiskFile;
use crate::target_fs::{FileRights, Root, len_unless_sparse, open_regular};

pub const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// The folders whose files come from packages.
const SYSTEM_FOLDERS: [&str; 6] = ["/usr/lib", "/usr/lib64", "/usr/bin", "/lib", "/lib64", "/bin"];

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
    best(in_usual_places(wanted, image, root).chain(among(wanted, given))).map(image_file::boxed)
}

/// The first that has DWARF, or else the first.
pub fn best(files: impl Iterator<Item = File>) -> Option<File> {
    let mut first = None;
    for file in files {
        if image_file::sections(&file).is_ok_and(|sections| sections.has_dwarf()) {
            return Some(file);
        }
        first = first.or(Some(file));
    }
    first
}

/// Such a file gets a new build id with new code, and its debug file is in another package.
pub fn is_from_package(image: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| image.starts_with(folder))
}

pub fn path_by_id(id: &BuildId) -> PathBuf {
    let id = id.to_string();
    format!("{DEBUG_FOLDER}/.build-id/{}/{}.debug", &id[..2], &id[2..]).into()
}

/// Looks in our own root. A process may claim any id, so this finds only what everybody may read.
pub fn public_by_id(id: &BuildId) -> Option<File> {
    Root::own(FileRights::default()).ok()?.open(&path_by_id(id)).ok()
}

/// The folders in which the file that an image links to may be.
pub fn folders(image: &Path) -> impl Iterator<Item = PathBuf> {
    image.parent().into_iter().flat_map(|folder| {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        [folder.to_owned(), folder.join(".debug"), mirrored]
    })
}

/// A file of ours that lies where the link leads, but has another checksum.
pub fn mismatch(link: &DebugLink, image: &Path) -> Option<PathBuf> {
    let differs = |file: File| checksum(&file).is_ok_and(|sum| sum != link.checksum);
    let mut paths = folders(image).map(|folder| folder.join(&link.name));
    paths.find(|path| path != image && open_regular(path).is_ok_and(differs))
}

pub fn in_usual_places<'a>(
    wanted: &'a DebugFileQuery,
    image: &'a Path,
    root: Option<&'a Root>,
) -> impl Iterator<Item = File> + 'a {
    let by_link = (wanted.link.iter())
        .flat_map(|link| folders(image).map(|folder| folder.join(&link.name)))
        .filter(move |path| path != image);
    let open =
        move |path: PathBuf| root.map_or_else(|| open_regular(&path), |root| root.open(&path)).ok();
    // A later build with the same id puts its debug file in the same place.
    let is_linked = |file: &File| {
        let is_large = file.metadata().is_ok_and(|metadata| metadata.len() > MAX_RECHECKED_BYTES);
        wanted.build_id.is_none() || is_large || has_checksum(wanted, file)
    };
    let theirs = wanted.build_id.map(path_by_id).into_iter().filter_map(open);
    let theirs = theirs.chain(by_link.filter_map(open).filter(is_linked));
    let public = wanted.build_id.into_iter().filter_map(public_by_id);
    theirs.chain(public).filter(|file| belongs(wanted, file))
}

/// Opens the files of `--image` that have the wanted symbols or DWARF.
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

/// Whether it has no code, like a debug file or one of our files of names.
pub fn has_only_names(file: &File) -> bool {
    image_file::sections(file).is_ok_and(|sections| sections.named(".text").is_none())
}

/// Whether the file describes the image's code, whatever its build id.
pub fn has_code_of(wanted: &DebugFileQuery, file: &File) -> bool {
    let elf = &DiskFile(file);
    let fits = |headers: Headers| {
        headers.sections(elf).is_ok_and(|sections| wanted.fits(elf, &headers, &sections))
    };
    Headers::read(elf).is_ok_and(fits)
}

/// Whether the file is from the same build as the image, and adds something to it.
pub fn belongs(wanted: &DebugFileQuery, file: &File) -> bool {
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
    wanted.gains_from(&sections) && len_unless_sparse(file).is_ok() && is_match()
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
