//! Tells whether a file that we hold open has been written to since we read it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

/// One version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    /// The device, inode, length and time of modification, which survive the file's deletion.
    pub lasting: [u64; 5],
    /// This also changes with a write that puts the time of modification back, as `cp -p` does.
    status_changed: (i64, i64),
}

impl FileVersion {
    pub fn of(file: &File) -> io::Result<Self> {
        let it = file.metadata()?;
        Ok(Self {
            lasting: [it.dev(), it.ino(), it.len(), it.mtime() as u64, it.mtime_nsec() as u64],
            status_changed: (it.ctime(), it.ctime_nsec()),
        })
    }

    /// Whether `file` still has this version's content. A file that was only deleted or linked
    /// looks like one whose time was put back, and then `looks_the_same` decides.
    pub fn holds_for(self, file: &File, looks_the_same: impl FnOnce() -> bool) -> bool {
        Self::of(file)
            .is_ok_and(|now| now == self || (now.lasting == self.lasting && looks_the_same()))
    }
}
