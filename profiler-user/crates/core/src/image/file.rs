//! How the core sees the bytes of an image. The crates above supply the files.

use std::any::Any;
use std::fmt::Debug;

use anyhow::{Context, Result, ensure};

use crate::addr::FileOffset;

/// The largest symbol, string or unwind table. Chromium's are below 200 MiB.
pub const MAX_TABLE_BYTES: u64 = 1 << 30;

/// The bytes of an ELF image by their offsets in its file, wherever they are now.
pub trait Source {
    /// Fills all of `into`, or fails.
    fn read_at(&self, offset: FileOffset, into: &mut [u8]) -> Result<()>;

    fn bytes(&self, offset: FileOffset, len: u64) -> Result<Vec<u8>> {
        ensure!(len <= MAX_TABLE_BYTES, "a table of {len} bytes is above the limit of 1 GiB");
        // Read the last byte first, so that a false length is found out before it is allocated.
        if len > 4096 {
            self.read_at(offset.plus(len - 1), &mut [0])?;
        }
        let mut bytes = vec![0; len as usize];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}

/// A whole file, which somebody may overwrite while we hold it open.
pub trait ImageFile: Source + Debug + Send + Sync {
    /// The version that it has now.
    fn version(&self) -> Result<FileVersion>;

    /// Gives the crate that opened the file its own handle back.
    fn handle(&self) -> &dyn Any;

    fn size(&self) -> Result<u64> {
        Ok(self.version()?.size)
    }
}

impl Source for Vec<u8> {
    fn read_at(&self, offset: FileOffset, into: &mut [u8]) -> Result<()> {
        let bytes = self.get(offset.0 as usize..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(bytes.context("the image is cut short")?);
        Ok(())
    }
}

/// A file that exists only in our own memory, where it never changes.
impl ImageFile for Vec<u8> {
    fn version(&self) -> Result<FileVersion> {
        Ok(FileVersion { size: self.len() as u64, ..FileVersion::default() })
    }

    fn handle(&self) -> &dyn Any {
        self
    }
}

/// One version of one file, as `stat` tells it. Times are in seconds and nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileVersion {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, i64),
    /// This also changes with a write that puts the time of modification back, as `cp -p` does.
    pub status_changed: (i64, i64),
}

impl FileVersion {
    /// The fields that stay the same when the file is deleted or linked.
    pub(super) fn lasting(self) -> [u64; 5] {
        [self.device, self.inode, self.size, self.modified.0 as u64, self.modified.1 as u64]
    }

    /// Whether `file` still has this version's content. A file that was only deleted or linked
    /// looks like one whose time was put back, and then `looks_the_same` decides.
    pub fn holds_for(self, file: &dyn ImageFile, looks_the_same: impl FnOnce() -> bool) -> bool {
        file.version()
            .is_ok_and(|now| now == self || (now.lasting() == self.lasting() && looks_the_same()))
    }
}
