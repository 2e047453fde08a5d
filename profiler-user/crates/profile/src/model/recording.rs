//! Opens one recording, whoever wrote it and however it is stored.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use sgxprof_os::target_fs::open_regular;
use tempfile::TempDir;

use super::unpack::{Wanted, unpack};
use crate::pack::{MANIFEST, RECORDING, SYMBOLS};
use crate::perf_data::stock::{self, StockFile};
use crate::perf_data::{CacheFolder, OverwriteGuard, Reader};

pub const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// With `--threads` or `--kcore`, perf writes a folder that has this file, and others with a number added.
pub const PERF_FOLDER_FILE: &str = "data";

/// Opens it for reading, with advice if that fails.
pub fn open_recording(path: &Path) -> Result<File> {
    open_regular(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!("there is no such file; `sgxprof record` writes one"),
        io::ErrorKind::PermissionDenied => {
            anyhow!("it belongs to another user; ask for a copy, or use sudo")
        }
        _ => error.into(),
    })
}

/// Whether it is a folder that is one recording: a pack's, or one that perf wrote.
pub fn is_folder_of_one(path: &Path) -> bool {
    let has = |name: &str| path.join(name).exists();
    let is_perfs =
        || open_regular(&path.join(PERF_FOLDER_FILE)).is_ok_and(|it| stock::is_stock(&it));
    path.join(MANIFEST).is_file() || ((has("data.0") || has("kcore_dir")) && is_perfs())
}

pub enum Records {
    /// Those of sgxprof or of Gramine.
    Own(Box<Reader<OverwriteGuard>>),
    Perf(Box<StockFile<OverwriteGuard>>),
}

/// The files of a pack's images.
pub struct PackedSymbols {
    pub folder: CacheFolder,
    _unpacked: Option<TempDir>,
}

pub struct Recording {
    pub records: Records,
    pub symbols: Option<PackedSymbols>,
    pub bytes: u64,
    /// The recording was over by then.
    pub modified: SystemTime,
}

impl Recording {
    /// `path` is a perf.data, a pack, or a folder of one.
    pub fn open(path: &Path, wanted: Wanted) -> Result<Self> {
        let (mut path, mut others) = (path.to_owned(), Vec::new());
        if path.join(MANIFEST).is_file() {
            path.push(RECORDING);
        } else if is_folder_of_one(&path) {
            path.push(PERF_FOLDER_FILE);
            let numbered = (0..).map(|number: u32| path.with_extension(number.to_string()));
            for other in numbered.take_while(|other| other.exists()) {
                others.push(OverwriteGuard::new(open_recording(&other)?)?);
            }
        }
        let mut file = open_recording(&path)?;
        let (modified, mut magic, mut unpacked) = (file.metadata()?.modified()?, [0; 2], None);
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == GZIP_MAGIC {
            let folder =
                unpacked.insert(tempfile::tempdir().context("cannot make a folder in TMPDIR")?);
            unpack(OverwriteGuard::new(file)?, folder.path(), wanted)?;
            path = folder.path().join(RECORDING);
            file = open_regular(&path).context("the pack has no recording")?;
        }
        let symbols = (unpacked.is_some() || path.with_file_name(MANIFEST).is_file()).then(|| {
            let folder = CacheFolder::at(path.with_file_name(SYMBOLS));
            PackedSymbols { folder, _unpacked: unpacked }
        });
        let bytes = file.metadata()?.len();
        let records = match (stock::is_stock(&file), OverwriteGuard::new(file)?) {
            (true, file) => Records::Perf(StockFile::new(file, others)?.into()),
            (false, file) => Records::Own(Reader::new(file)?.into()),
        };
        Ok(Self { records, symbols, bytes, modified })
    }
}
