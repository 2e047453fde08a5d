//! A sparse file costs its maker nothing, and would fill our memory or the disk with its zeros.

use std::fs::File;

use anyhow::{Result, ensure};
use nix::unistd::{Whence, lseek};

/// A file system that compresses makes holes of an image's zeroed data too.
const MAX_HOLE_BYTES: u64 = 64 << 20;

/// Returns a file's length, unless it is largely holes. This moves the file's position.
pub fn len_unless_sparse(file: &File) -> Result<u64> {
    let len = file.metadata()?.len();
    let next =
        |kind, from: u64| lseek(file, from as i64, kind).map_or(len, |at| len.min(at as u64));
    let (mut at, mut in_holes) = (0, 0);
    while len > MAX_HOLE_BYTES && at < len {
        let hole = next(Whence::SeekHole, at);
        // A hole has a block at least, so this ends even if the file changes meanwhile.
        at = next(Whence::SeekData, hole).max(hole + 512);
        in_holes += at - hole;
        ensure!(in_holes <= MAX_HOLE_BYTES, "it is a sparse file with over 64 MiB of holes");
    }
    Ok(len)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn holes_are_added_up() {
        let file = tempfile::tempfile().unwrap();
        let extend =
            |at| file.write_all_at(b"data", at).map(|()| len_unless_sparse(&file).ok()).unwrap();
        assert_eq!([0, 40 << 20].map(extend), [Some(4), Some((40 << 20) + 4)]);
        assert_eq!([80 << 20, 1 << 40].map(extend), [None, None]);
    }
}
