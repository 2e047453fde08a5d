//! A folder of unpacked packages, and how to run a program in it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Before Debian 13, the C library and a few others lay outside `usr`.
const LIBRARY_FOLDERS: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
const LOADER: &str = "ld-linux-x86-64.so.2";

/// Unpacked packages, laid out as they would be under `/`.
#[derive(Clone, Debug)]
pub struct Tree {
    root: PathBuf,
}

impl Tree {
    pub(super) fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// The folder that stands for `/`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where `file`, such as `usr/bin/perf`, lies.
    pub fn path(&self, file: &str) -> PathBuf {
        self.root.join(file.trim_start_matches('/'))
    }

    /// The words that start `program` with the tree's own loader and libraries, so that it runs on
    /// any distribution. The tree must have been unpacked with its dependencies.
    pub fn command_line(&self, program: &str) -> Vec<OsString> {
        let [usr_lib, lib] = LIBRARY_FOLDERS.map(|folder| self.path(folder));
        let loader = match usr_lib.join(LOADER) {
            loader if loader.exists() => loader,
            _ => lib.join(LOADER),
        };
        vec![
            loader.into(),
            "--library-path".into(),
            [usr_lib.as_os_str(), lib.as_os_str()].join(":".as_ref()),
            self.path(program).into(),
        ]
    }

    /// [`Self::command_line`], ready for its arguments.
    pub fn command(&self, program: &str) -> Command {
        let words = self.command_line(program);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }
}
