//! Loads each image file once, however many processes use it.

use std::collections::HashMap;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::{Content, Image};

/// One version of one file.
#[derive(PartialEq, Eq, Hash)]
struct FileKey {
    device: u64,
    inode: u64,
    len: u64,
    changed: (i64, i64),
}

impl FileKey {
    fn of(file: &Metadata) -> Self {
        let changed = (file.ctime(), file.ctime_nsec());
        Self { device: file.dev(), inode: file.ino(), len: file.len(), changed }
    }
}

#[derive(Default)]
pub struct Store {
    files: HashMap<FileKey, Arc<Image>>,
}

impl Store {
    pub fn load(&mut self, path: &Path, file: File) -> Result<Arc<Image>> {
        let key = FileKey::of(&file.metadata()?);
        if let Some(image) = self.files.get(&key) {
            return Ok(Arc::clone(image));
        }
        let image = Arc::new(Image::from_content(path.to_owned(), Content::File(file))?);
        self.files.insert(key, Arc::clone(&image));
        Ok(image)
    }
}

/// Opens a regular file for reading. A FIFO or a device is never opened, since that alone can
/// block or have effects.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
