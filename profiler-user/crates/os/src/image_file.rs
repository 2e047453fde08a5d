//! Open files as the core reads them, and the changes that we make to our own copies of images.

use std::any::Any;
use std::borrow::Borrow;
use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use sgxprof_core::addr::FileOffset;
use sgxprof_core::image::{
    BuildId, Content, Digest, FileVersion, Headers, ImageFile, Sections, Source, stub,
};

/// A `File` or a `&File`. It is read and never mapped: a mapped file that the target truncates
/// would kill us with SIGBUS.
#[derive(Debug)]
pub struct DiskFile<F>(pub F);

impl<F: Borrow<File>> Source for DiskFile<F> {
    fn read_at(&self, offset: FileOffset, into: &mut [u8]) -> Result<()> {
        self.0.borrow().read_exact_at(into, offset.0).context("the file is cut short or unreadable")
    }
}

impl<F: Borrow<File> + Debug + Send + Sync> ImageFile for DiskFile<F> {
    fn version(&self) -> Result<FileVersion> {
        Ok(version(self.0.borrow())?)
    }

    fn handle(&self) -> &dyn Any {
        self.0.borrow()
    }
}

pub fn version(file: &File) -> io::Result<FileVersion> {
    let status = file.metadata()?;
    Ok(FileVersion {
        device: status.dev(),
        inode: status.ino(),
        size: status.len(),
        modified: (status.mtime(), status.mtime_nsec()),
        status_changed: (status.ctime(), status.ctime_nsec()),
    })
}

pub fn boxed(file: File) -> Box<dyn ImageFile> {
    Box::new(DiskFile(file))
}

pub fn content(file: File) -> Content {
    Content::File(boxed(file))
}

/// The open file, unless the core has made this one up in memory.
pub fn on_disk(file: &dyn ImageFile) -> Option<&File> {
    file.handle().downcast_ref()
}

/// Another handle of the file, or a file in memory with the bytes that the core has made up.
pub fn duplicate(file: &dyn ImageFile) -> Result<File> {
    if let Some(file) = on_disk(file) {
        return Ok(file.try_clone()?);
    }
    let copy = File::from(memfd_create(c"names", MFdFlags::MFD_CLOEXEC)?);
    copy.write_all_at(&file.bytes(FileOffset(0), file.size()?)?, 0)?;
    Ok(copy)
}

/// Fails if it is no ELF file.
pub fn build_id(file: &File) -> Result<Option<BuildId>> {
    Ok(Headers::read(&DiskFile(file))?.build_id_of_file(&DiskFile(file)))
}

pub fn sections(file: &File) -> Result<Sections> {
    Headers::read(&DiskFile(file))?.sections(&DiskFile(file))
}

/// Gives our copy of an image this build id, so that perf can tell it from any other version.
pub fn set_build_id(copy: &File, id: &BuildId) -> Result<()> {
    stub::set_build_id(&DiskFile(copy), id, |at, bytes| Ok(copy.write_all_at(bytes, at.0)?))
}

/// Makes `copy` state that its original has this digest.
pub fn state_digest(copy: &File, original: &Digest) -> Result<()> {
    Ok(copy.write_all_at(&original.trailer(), copy.metadata()?.len())?)
}

#[cfg(test)]
mod tests {
    use sgxprof_core::image::Image;
    use sgxprof_core::image::example::{file_with, small_elf};

    use super::*;

    #[test]
    fn an_image_notices_that_its_file_was_overwritten() {
        let file = file_with(&small_elf());
        let image = Image::load("x".into(), content(file.try_clone().unwrap()), |_| None).unwrap();
        assert!(image.is_unchanged() && image.content.file().and_then(on_disk).is_some());
        file.write_all_at(b"more", small_elf().len() as u64).unwrap();
        assert!(!image.is_unchanged());
    }

    #[test]
    fn a_copy_of_made_up_bytes_takes_another_id_and_states_its_original() {
        let (original, id) = (small_elf(), BuildId::derived(&[b"another"]));
        assert!(on_disk(&original).is_none());
        let (copy, digest) = (duplicate(&original).unwrap(), Digest::of(&original).unwrap());
        assert!(digest.is_of(&DiskFile(&copy)));
        set_build_id(&copy, &id).unwrap();
        state_digest(&copy, &digest).unwrap();
        assert_eq!(build_id(&copy).unwrap(), Some(id));
        assert_eq!(Digest::stated_in(&DiskFile(&copy)), Some(digest));
    }
}
