//! The work that the host gives the guest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A command and its surroundings. No part of it may hold a NUL byte.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// Files in the initramfs, in the order in which to load them.
    pub modules: Vec<PathBuf>,
    /// Host folders to mount at their own paths, under the tags that [`Job::share_tag`] gives.
    pub writable: Vec<PathBuf>,
    pub folder: PathBuf,
    pub env: Vec<(OsString, OsString)>,
    pub command: Vec<OsString>,
    /// Whether to let the kernel finish its background work from boot first.
    pub settle: bool,
}

impl Job {
    /// Where the job lies in the initramfs.
    pub const FILE: &str = "job";
    /// The 9p tag of the host's root.
    pub const ROOT_TAG: &str = "root";
    /// The guest's folder that holds `sgx-counters`.
    pub const TOOLS: &str = "/run/machine/bin";
    /// An empty, writable home folder in the guest.
    pub const HOME: &str = "/run/machine/home";

    pub fn share_tag(index: usize) -> String {
        format!("share{index}")
    }

    /// Each record is a keyword and its values, all ended by NUL.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut record = |keyword: &str, values: &[&OsStr]| {
            for word in [OsStr::new(keyword)].iter().chain(values) {
                bytes.extend(word.as_bytes());
                bytes.push(0);
            }
        };
        for module in &self.modules {
            record("module", &[module.as_ref()]);
        }
        for folder in &self.writable {
            record("writable", &[folder.as_ref()]);
        }
        record("folder", &[self.folder.as_ref()]);
        for (name, value) in &self.env {
            record("env", &[name, value]);
        }
        for word in &self.command {
            record("word", &[word]);
        }
        if self.settle {
            record("settle", &[]);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut words = bytes.strip_suffix(&[0])?.split(|&byte| byte == 0);
        let mut next = || words.next().map(|word| OsStr::from_bytes(word).to_owned());
        let mut job = Self::default();
        while let Some(keyword) = next() {
            match keyword.to_str()? {
                "module" => job.modules.push(next()?.into()),
                "writable" => job.writable.push(next()?.into()),
                "folder" => job.folder = next()?.into(),
                "env" => job.env.push((next()?, next()?)),
                "word" => job.command.push(next()?),
                "settle" => job.settle = true,
                _ => return None,
            }
        }
        Some(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_words_survive() {
        let job = Job {
            modules: vec!["a.ko".into()],
            writable: vec!["/a b".into(), "/c\nd".into()],
            folder: OsStr::from_bytes(b"/\xff").into(),
            env: vec![("EMPTY".into(), "".into())],
            command: vec!["settle".into(), "".into()],
            settle: false,
        };
        assert_eq!(Job::decode(&job.encode()), Some(job));
    }
}
