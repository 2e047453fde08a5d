//! The files that the values of `--image` stand for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sgxprof_core::image::Headers;
use walkdir::WalkDir;

use super::open_regular;
use crate::image_file::DiskFile;

/// The most entries of one folder, with its subfolders.
pub const MAX_FOLDER_ENTRIES: usize = 100_000;

/// Each value is a file or a folder. The paths that it returns are absolute.
pub fn given_files(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in given {
        add(path, &mut files).with_context(|| format!("cannot use --image {}", path.display()))?;
    }
    Ok(files)
}

fn add(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let path = path.canonicalize()?;
    if !path.is_dir() {
        Headers::of_any_file(&DiskFile(open_regular(&path)?))
            .context("give the enclave's ELF file")?;
    }
    for (count, entry) in WalkDir::new(path).sort_by_file_name().into_iter().enumerate() {
        ensure!(
            count < MAX_FOLDER_ENTRIES,
            "it has over {MAX_FOLDER_ENTRIES} entries; name a smaller folder"
        );
        let file = entry.ok().filter(|entry| !entry.file_type().is_dir());
        files.extend(file.map(|file| file.into_path()));
    }
    Ok(())
}
