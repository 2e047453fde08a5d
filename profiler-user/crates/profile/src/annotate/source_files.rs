//! Finds the text of source lines. A recording has only their paths and numbers.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::target_fs::open_regular;

use crate::model::SourceLine;

/// SQLite's amalgamation has 9 MiB.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// What is kept of all files together.
const MAX_BYTES: u64 = 4 * MAX_FILE_BYTES;
const MAX_FILES: usize = 1000;
const MAX_LINE_CHARS: usize = 500;
const MAX_PATH_PARTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Missing {
    NotFound,
    Changed,
    TooLarge,
}

struct SourceFile {
    text: String,
    line_starts: Vec<u32>,
}

impl SourceFile {
    fn new(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').to_owned();
        let breaks = text.match_indices('\n').map(|(at, _)| at as u32 + 1);
        Self { line_starts: [0].into_iter().chain(breaks).collect(), text }
    }

    fn line(&self, number: u32) -> Option<String> {
        let start = *self.line_starts.get(number.checked_sub(1)? as usize)?;
        let line = self.text[start as usize..].lines().next()?.trim();
        Some(
            line.chars().take(MAX_LINE_CHARS).map(|it| if it == '\t' { ' ' } else { it }).collect(),
        )
    }
}

pub struct SourceFiles<'a> {
    /// The user vouches for the files in these.
    folders: &'a [PathBuf],
    files: BTreeMap<Arc<str>, Result<SourceFile, Missing>>,
    bytes: u64,
}

impl<'a> SourceFiles<'a> {
    pub fn new(folders: &'a [PathBuf]) -> Self {
        Self { folders, files: BTreeMap::new(), bytes: 0 }
    }

    /// The code was made before `made`, so a file that has changed since then is another text.
    pub fn text(&mut self, source: &SourceLine, made: Option<SystemTime>) -> Option<String> {
        if !self.files.contains_key(&source.file) && self.files.len() < MAX_FILES {
            // The target has chosen the path, so it must not open what the user could not.
            let read = || self.read(Path::new(&*source.file), made);
            let file =
                InvokingUser::detect().with_own_rights(read).unwrap_or(Err(Missing::NotFound));
            self.bytes += file.as_ref().map_or(0, |file| file.text.len() as u64);
            self.files.insert(Arc::clone(&source.file), file);
        }
        self.files.get(&source.file)?.as_ref().ok()?.line(source.line)
    }

    fn read(&self, recorded: &Path, made: Option<SystemTime>) -> Result<SourceFile, Missing> {
        let given = self.candidates(recorded).find_map(|path| open_regular(&path).ok());
        let limit = made.filter(|_| given.is_none());
        let file = given.or_else(|| open_regular(recorded).ok()).ok_or(Missing::NotFound)?;
        let metadata = file.metadata().map_err(|_| Missing::NotFound)?;
        if limit.zip(metadata.modified().ok()).is_some_and(|(made, changed)| changed > made) {
            return Err(Missing::Changed);
        }
        if metadata.len() > MAX_FILE_BYTES.min(MAX_BYTES.saturating_sub(self.bytes)) {
            return Err(Missing::TooLarge);
        }
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(|_| Missing::NotFound)?;
        Ok(SourceFile::new(&bytes))
    }

    /// Each end of the recorded path in each folder, from the longest on.
    fn candidates(&self, recorded: &Path) -> impl Iterator<Item = PathBuf> {
        let mut parts = Vec::new();
        for part in recorded.components() {
            match part {
                Component::Normal(name) => parts.push(name),
                Component::ParentDir => drop(parts.pop()),
                _ => {}
            }
        }
        let starts = parts.len().saturating_sub(MAX_PATH_PARTS)..parts.len();
        let ends = Vec::from_iter(starts.map(|start| PathBuf::from_iter(&parts[start..])));
        ends.into_iter().flat_map(|end| self.folders.iter().map(move |folder| folder.join(&end)))
    }

    /// One sentence for each reason why text is missing.
    pub fn notes(&self) -> Vec<String> {
        let mut missing: BTreeMap<Missing, Vec<&str>> = BTreeMap::new();
        for (path, file) in &self.files {
            if let Err(why) = file {
                missing.entry(*why).or_default().push(path);
            }
        }
        let note = |(why, paths): (Missing, Vec<&str>)| {
            let subject = match paths.len() - 1 {
                0 => paths[0].to_owned(),
                more => format!("{} and {more} more", paths[0]),
            };
            let reason = match why {
                Missing::NotFound => {
                    "it was not found. Name the folder of the sources with --source"
                }
                Missing::Changed => {
                    "it is newer than the code that ran. Name a folder that has that code's \
                     sources with --source"
                }
                Missing::TooLarge => "it is too large",
            };
            format!("The text of {subject} is not shown, since {reason}.")
        };
        missing.into_iter().map(note).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use super::*;

    fn line(path: &Path, line: u32) -> SourceLine {
        SourceLine { file: path.to_str().unwrap().into(), line }
    }

    #[test]
    fn lines_are_found_however_an_editor_has_saved_them() {
        let file = SourceFile::new(b"\xef\xbb\xbfone\r\n\r\n\tcaf\xe9\tx\r\nlast");
        let lines = Vec::from_iter((0..6).map(|number| file.line(number)));
        let expected = [None, Some("one"), Some(""), Some("caf\u{fffd} x"), Some("last"), None];
        assert_eq!(lines, expected.map(|text| text.map(String::from)));
    }

    #[test]
    fn a_file_that_changed_after_the_build_is_shown_only_if_the_user_names_it() {
        let folder = tempfile::tempdir().unwrap();
        let (path, folders) = (folder.path().join("a.c"), [folder.path().to_owned()]);
        fs::write(&path, "int a;\n").unwrap();
        let earlier = Some(SystemTime::now() - Duration::from_secs(3600));
        let mut files = SourceFiles::new(&[]);
        assert_eq!(files.text(&line(&path, 1), earlier), None);
        assert!(files.notes()[0].contains("newer than the code"));
        assert_eq!(SourceFiles::new(&folders).text(&line(&path, 1), earlier).unwrap(), "int a;");
    }

    #[test]
    fn the_longest_end_of_a_path_decides_and_stays_in_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        let tree = folder.path().join("tree");
        fs::create_dir_all(tree.join("db")).unwrap();
        for (name, text) in [("util.c", "top"), ("db/util.c", "db"), ("../secret", "outside")] {
            fs::write(tree.join(name), text).unwrap();
        }
        let folders = [tree];
        let text = |path: &str| SourceFiles::new(&folders).text(&line(path.as_ref(), 1), None);
        assert_eq!(text("/build/out/../db/util.c").unwrap(), "db");
        assert_eq!(text("/build/util.c").unwrap(), "top");
        assert_eq!(text("/build/../../secret"), None);
    }
}
