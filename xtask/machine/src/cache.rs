//! The download cache, which any number of processes and threads may fill at once.

use std::env;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

/// The cache folder, created if need be: `SGXPROF_CACHE`, or else `sgxprof` in the XDG cache.
pub fn cache_dir() -> Result<PathBuf> {
    let folder = path_from_env("SGXPROF_CACHE")
        .or_else(|| {
            // The XDG specification says to ignore a relative path.
            let xdg = path_from_env("XDG_CACHE_HOME").filter(|path| path.is_absolute());
            let home = || Some(env::home_dir()?.join(".cache"));
            Some(xdg.or_else(home)?.join("sgxprof"))
        })
        .context("there is no home folder to keep downloads in; set SGXPROF_CACHE to a folder")?;
    fs::create_dir_all(&folder).with_context(|| {
        let folder = folder.display();
        format!("cannot create the cache {folder}; set SGXPROF_CACHE to a writable folder")
    })?;
    Ok(path::absolute(folder)?)
}

/// The folder `name` in the cache. If it is missing, `fill` is given an empty folder, which takes
/// that name once `fill` has succeeded. Other callers wait meanwhile.
pub fn cached_folder(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    create_once(&cache_dir()?.join(name), |draft| {
        fs::create_dir(draft)?;
        fill(draft)
    })
}

/// Has `create` make a file or folder under another name and renames it to `path`, unless `path`
/// exists. So whatever is found at `path` is whole.
pub(crate) fn create_once(
    path: &Path,
    create: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    if !path.exists() {
        let _lock = lock(path)?;
        if !path.exists() {
            let draft = path.with_added_extension("partial");
            discard(&draft); // A process that was killed leaves one.
            create(&draft).inspect_err(|_| discard(&draft))?;
            fs::rename(&draft, path)?;
        }
    }
    Ok(path.to_owned())
}

/// Waits for the right to change `path`, which lasts until the result is dropped.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let take = || {
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        let file = File::create(path.with_added_extension("lock"))?;
        file.lock().map(|()| file)
    };
    take().with_context(|| {
        let path = path.display();
        format!("cannot write {path}; set SGXPROF_CACHE to a writable folder")
    })
}

/// The path in the environment variable `name`. An empty variable counts as unset.
pub(crate) fn path_from_env(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name)?;
    (!value.is_empty()).then(|| value.into())
}

fn discard(path: &Path) {
    // If neither works and something is there, creating it again reports the cause.
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::thread;

    use super::*;

    #[test]
    fn racing_callers_create_it_once() {
        let folder = tempfile::tempdir().unwrap();
        let (path, calls) = (folder.path().join("a/b"), AtomicU32::new(0));
        let create = |draft: &Path| {
            calls.fetch_add(1, Ordering::Relaxed);
            Ok(fs::write(draft, "whole")?)
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let path = create_once(&path, create).unwrap();
                    assert_eq!(fs::read(path).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(calls.into_inner(), 1);
    }

    #[test]
    fn a_failed_attempt_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let failed = create_once(&path, |draft| {
            fs::write(draft, "half")?;
            anyhow::bail!("cut off")
        });
        assert!(failed.is_err());
        assert!(!path.exists() && !path.with_added_extension("partial").exists());
    }
}
