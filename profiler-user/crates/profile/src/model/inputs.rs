//! The recordings that the paths of a command line stand for.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, FileTimes};
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use sgxprof_os::target_fs::open_regular;
use tempfile::NamedTempFile;

use super::recording::{GZIP_MAGIC, PERF_FOLDER_FILE, is_folder_of_one};
use crate::pack::{MANIFEST, RECORDING};
use crate::perf_data::{UNFINISHED, stock};

const MAX_FILES: usize = 1_000_000;
const LISTED_NAMES: usize = 3;

/// What `record` and perf call the file that they have replaced.
const REPLACED: &str = "old";
const TAR_MAGIC: &[u8] = b"ustar";
const TAR_MAGIC_AT: usize = 257;

#[derive(Debug)]
pub(super) struct Input {
    pub path: PathBuf,
    /// What to call it.
    pub name: PathBuf,
    /// Whether it was named itself, and not through its folder.
    pub is_named: bool,
}

#[derive(Debug, Default)]
pub struct Inputs {
    pub(super) given: Vec<PathBuf>,
    pub(super) found: Vec<Input>,
    pub(super) left_out: LeftOut,
    /// Every file that holds a recording or a part of one, whether it is read or not.
    recordings: Vec<PathBuf>,
    standard_input: Option<NamedTempFile>,
}

/// The names of the files that do not count, by the reason.
#[derive(Clone, Debug, Default)]
pub(super) struct LeftOut(BTreeMap<String, Vec<PathBuf>>);

impl LeftOut {
    pub fn add(&mut self, name: &Path, why: &str) {
        self.0.entry(why.into()).or_default().push(name.into());
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let names = |paths: &[PathBuf]| listed(paths.iter().map(|path| path.display()));
        self.0.iter().map(move |(why, paths)| format!("Left out {}: {why}.", names(paths)))
    }
}

/// The first few, and how many more there are.
pub(super) fn listed(names: impl ExactSizeIterator<Item = impl std::fmt::Display>) -> String {
    let more = names.len().saturating_sub(LISTED_NAMES);
    let first = names.take(LISTED_NAMES).join(", ");
    if more > 0 { format!("{first} and {more} more") } else { first }
}

impl Inputs {
    /// Each path is a recording, a pack, a folder of them, or `-` for standard input.
    pub fn find(paths: &[PathBuf]) -> Result<Self> {
        let mut inputs = Self { given: paths.into(), ..Self::default() };
        for path in paths {
            inputs.add(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        let named = inputs.found.iter().filter(|input| input.is_named);
        let named = HashSet::<_>::from_iter(named.flat_map(|input| input.path.canonicalize()));
        for paths in inputs.left_out.0.values_mut() {
            paths.retain(|path| !path.canonicalize().is_ok_and(|path| named.contains(&path)));
        }
        inputs.left_out.0.retain(|_, paths| !paths.is_empty());
        Ok(inputs)
    }

    /// The files that an output must not replace.
    pub fn files(&self) -> Vec<&Path> {
        self.recordings.iter().map(PathBuf::as_path).collect()
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        if matches!(path.to_str(), Some("-" | "/dev/stdin")) {
            let copy = self.standard_input.take().map_or_else(copy_standard_input, Ok)?;
            let (path, name) = (copy.path().into(), "standard input".into());
            self.found.push(Input { path, name, is_named: true });
            self.recordings.push("/dev/stdin".into());
            self.standard_input = Some(copy);
            return Ok(());
        }
        if !path.is_dir() || is_folder_of_one(path) {
            self.protect(path);
            self.found.push(Input { path: path.into(), name: path.into(), is_named: true });
            return Ok(());
        }
        let entries = fs::read_dir(path)?.take(MAX_FILES + 1).map_ok(|entry| entry.path());
        let (entries, before): (Vec<_>, _) = (entries.try_collect()?, self.found.len());
        ensure!(entries.len() <= MAX_FILES, "it has over {MAX_FILES} entries");
        for entry in entries.into_iter().sorted() {
            match self.sort_out(&entry) {
                Some(why) => self.left_out.add(&entry, why),
                None => {
                    self.found.push(Input { name: entry.clone(), path: entry, is_named: false })
                }
            }
        }
        ensure!(
            self.found.len() > before,
            "it is not a regular file, but a folder without a finished recording.{}",
            self.left_out.notes().map(|note| format!(" {note}")).join("")
        );
        Ok(())
    }

    /// Says why an entry of a folder is not read.
    fn sort_out(&mut self, entry: &Path) -> Option<&'static str> {
        let is_unfinished = entry.extension() == Some(UNFINISHED.as_ref());
        match open_regular(entry) {
            _ if is_folder_of_one(entry) => {}
            _ if entry.is_dir() => {
                return Some("folders within a folder are read only if you name them");
            }
            // Reading it will tell the user what to do.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            Ok(file) if is_unfinished || is_recording(&file) => {}
            _ => return Some("neither a recording nor a pack"),
        }
        self.protect(entry);
        if is_unfinished {
            return Some("still being written, or killed; name such a file to include it");
        }
        (entry.extension() == Some(REPLACED.as_ref()))
            .then_some("replaced by a later recording; name such a file to include it")
    }

    fn protect(&mut self, recording: &Path) {
        let parts = fs::read_dir(recording).into_iter().flatten().flatten().map(|part| part.path());
        let is_part = |part: &PathBuf| {
            let name = part.file_name().unwrap_or_default().to_string_lossy();
            [RECORDING, MANIFEST].contains(&&*name)
                || name.split('.').next() == Some(PERF_FOLDER_FILE)
        };
        self.recordings.extend(parts.filter(is_part).chain([recording.into()]));
    }
}

fn is_recording(file: &File) -> bool {
    let (mut start, mut header) = ([0; 8], [0; TAR_MAGIC_AT + TAR_MAGIC.len()]);
    let mut is_archive = || {
        flate2::read::GzDecoder::new(file).read_exact(&mut header).is_ok()
            && header.ends_with(TAR_MAGIC)
    };
    file.read_exact_at(&mut start, 0).is_ok()
        && (stock::has_magic(&start) || (start.starts_with(GZIP_MAGIC) && is_archive()))
}

/// A recording is read more than once, which a pipe does not allow.
fn copy_standard_input() -> Result<NamedTempFile> {
    ensure!(!io::stdin().is_terminal(), "it is a terminal; pipe `perf record -o -` into this");
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut copy = NamedTempFile::new().context("cannot make a file in TMPDIR")?;
    io::copy(&mut input, &mut copy).context("cannot copy it to TMPDIR")?;
    // The time of a file tells which programs have changed since it was recorded.
    let original = input.metadata().ok().filter(|metadata| metadata.is_file());
    if let Some(time) = original.and_then(|metadata| metadata.modified().ok()) {
        copy.as_file().set_times(FileTimes::new().set_modified(time))?;
    }
    Ok(copy)
}
