//! Finds the host's file behind a path that a program under Gramine uses.
//!
//! The manifest lists mounts. One of type `chroot`, the default, shows a file or folder of the host.
//! A `tmpfs` stays in the enclave's memory, and an `encrypted` one is of no use to the host. All other
//! paths lie in the root, which is the loader's working folder unless the manifest says otherwise.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Launch, MAX_MANIFEST_BYTES, host_path};
use crate::runtime::HostProcess;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Mounts {
    root: Mount,
    mounts: Vec<Mount>,
    start_dir: PathBuf,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Mount {
    path: PathBuf,
    uri: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    fs: Mounts,
}

impl Mounts {
    /// Only the first process names its manifest. Its id in Gramine is 1.
    pub fn of_first_process(host: &HostProcess) -> Option<Self> {
        Self::parse(&host.files.read(&Launch::of(host)?.manifest()?, MAX_MANIFEST_BYTES)?)
    }

    fn parse(manifest: &[u8]) -> Option<Self> {
        toml::from_slice(manifest).ok().map(|manifest: Manifest| manifest.fs)
    }

    /// A relative path starts at the program's first working folder. The error is the type of a
    /// mount that the host cannot see into.
    pub fn on_host(&self, path: &Path) -> Result<PathBuf, &str> {
        let path = Path::new("/").join(&self.start_dir).join(path);
        let is_above = |mount: &&Mount| mount.path.is_absolute() && path.starts_with(&mount.path);
        let mounts = self.mounts.iter().filter(is_above);
        let mount = mounts.max_by_key(|mount| mount.path.iter().count()).unwrap_or(&self.root);
        if let Some(kind) = mount.kind.as_deref().filter(|kind| *kind != "chroot") {
            return Err(kind);
        }
        let start = mount.uri.as_ref().and_then(|uri| host_path(uri.as_bytes()));
        let below = path.iter().skip(mount.path.iter().count().max(1));
        Ok(start.unwrap_or_else(|| ".".into()).iter().chain(below).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides() {
        let found = |manifest: &str, path: &str| {
            let mounts = Mounts::parse(manifest.as_bytes()).unwrap();
            mounts
                .on_host(path.as_ref())
                .map_or_else(String::from, |path| path.display().to_string())
        };
        let inline = r#"fs.start_dir = "/tmp/work"
            fs.mounts = [{ path = "/tmp/work", uri = 'file:/w' }, { path = "/tmp/", uri = "file:out/" }]"#;
        let tables = "[fs.root]\nuri = 'file:/r'\n[[fs.mounts]]\ntype = 'tmpfs'\npath = '/tmp'";
        for (manifest, path, expected) in [
            (inline, "/tmp/perf-1.map", "out/perf-1.map"),
            (inline, "jit-1.dump", "/w/jit-1.dump"),
            (tables, "/tmp/perf-1.map", "tmpfs"),
            (tables, "/tmp2/a", "/r/tmp2/a"),
            ("", "/tmp/perf-1.map", "./tmp/perf-1.map"),
        ] {
            assert_eq!(found(manifest, path), expected);
        }
    }
}
