//! Asks the servers of `DEBUGINFOD_URLS` for files, by their build ids.
//!
//! It has the variables and the cache of elfutils' client, so what gdb has fetched is not fetched
//! again. A file is used and kept only if it is the one that was asked for.

mod download;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use itertools::Itertools;
use sgxprof_core::image::{BuildId, DebugFileQuery, Fingerprint, Headers};
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::sudo::{IfMissing, InvokingUser};
use sgxprof_os::target_fs::{debug_file, open_regular};
use sgxprof_os::terminal;
use tempfile::NamedTempFile;

use self::download::{DownloadLimits, Failure, cannot_save, download};
use super::{DwarfFile, SharedLink};

/// A server may have to unpack a large package before it answers.
const DEFAULT_SILENCE_SECONDS: u64 = 30;
const DEFAULT_SECONDS: u64 = 600;
const DEFAULT_BYTES: u64 = 4 << 30;

/// This stands for no limit, and can still be added to a time.
const MAX_SECONDS: u64 = 1 << 30;

/// A note names this many files.
const MAX_NAMED: usize = 5;

pub struct Debuginfod {
    urls: Vec<String>,
    cache: PathBuf,
    user: InvokingUser,
    limits: DownloadLimits,
    outcomes: Mutex<Outcomes>,
}

#[derive(Default)]
struct Outcomes {
    /// The paths that have been asked for in vain.
    missed: BTreeSet<String>,
    /// The servers that are not asked again, with the reason.
    given_up: BTreeMap<String, String>,
    /// The names of the files that were not got, by the reason.
    failures: BTreeMap<String, BTreeSet<String>>,
}

impl Debuginfod {
    /// Returns `None` unless `DEBUGINFOD_URLS` names a server.
    pub fn from_environment(user: &InvokingUser) -> Option<Self> {
        Self::new(user, |name| std::env::var_os(name))
    }

    fn new(user: &InvokingUser, variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let urls = variable("DEBUGINFOD_URLS")?;
        // The other words set elfutils' policy on signatures.
        let urls = urls.to_str()?.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let with_scheme = |url: &str| match url.contains("://") {
            true => url.trim_end_matches('/').to_owned(),
            false => format!("http://{}", url.trim_end_matches('/')),
        };
        let urls =
            Some(urls.map(with_scheme).unique().collect_vec()).filter(|it| !it.is_empty())?;
        let old = Some(user.home.join(".debuginfod_client_cache")).filter(|old| old.is_dir());
        let cache =
            variable("DEBUGINFOD_CACHE_PATH").map(PathBuf::from).or(old).unwrap_or_else(|| {
                let all =
                    variable("XDG_CACHE_HOME").map_or(user.home.join(".cache"), PathBuf::from);
                all.join("debuginfod_client")
            });
        let limit = |name, default| {
            let number = variable(name).and_then(|text| text.to_str()?.trim().parse::<i64>().ok());
            number.map_or(default, |number| if number > 0 { number as u64 } else { u64::MAX })
        };
        let time = |name, default| Duration::from_secs(limit(name, default).min(MAX_SECONDS));
        let limits = DownloadLimits {
            silence: time("DEBUGINFOD_TIMEOUT", DEFAULT_SILENCE_SECONDS),
            time: time("DEBUGINFOD_MAXTIME", DEFAULT_SECONDS),
            bytes: limit("DEBUGINFOD_MAXSIZE", DEFAULT_BYTES),
        };
        Some(Self { urls, cache, user: user.clone(), limits, outcomes: Mutex::default() })
    }

    /// The debug file of the image at `path`.
    pub fn debug_file(&self, wanted: &DebugFileQuery, path: &Path) -> Option<File> {
        let fits = |file: &File| debug_file::belongs(wanted, file);
        self.fetch((wanted.build_id?, "debuginfo"), path, fits)
    }

    /// The image's own file.
    pub fn executable(&self, fingerprint: &Fingerprint, path: &Path) -> Option<File> {
        let fits = |file: &File| {
            let file = &DiskFile(file);
            Headers::read(file).is_ok_and(|headers| headers.code().any(|code| code.len > 0))
                && fingerprint.has_code_of(file)
        };
        self.fetch((fingerprint.build_id.as_ref()?, "executable"), path, fits)
    }

    pub(super) fn shared_file(&self, link: &SharedLink) -> Option<File> {
        let fits = |file: &File| DwarfFile::new(file).is_ok_and(|file| link.leads_to(&file));
        self.fetch((&link.id, "debuginfo"), &link.path, fits)
    }

    fn fetch(
        &self,
        (id, kind): (&BuildId, &str),
        path: &Path,
        fits: impl Fn(&File) -> bool,
    ) -> Option<File> {
        let (folder, request) = (self.cache.join(id.to_string()), format!("buildid/{id}/{kind}"));
        let kept = open_regular(&folder.join(kind)).ok().filter(&fits);
        if kept.is_some() || self.outcomes().missed.contains(&request) {
            return kept;
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut reasons = Vec::new();
        for url in &self.urls {
            let (server, earlier) =
                (without_password(url), self.outcomes().given_up.get(url).cloned());
            let announce =
                || terminal::say(format!("Fetching the {kind} of {name} from {server}."));
            let attempt = || {
                let draft = self.draft().map_err(cannot_save)?;
                download(&format!("{url}/{request}"), draft.as_file(), self.limits, announce)?;
                match fits(draft.as_file()) {
                    true => self.keep(draft, &folder, kind).map_err(cannot_save),
                    false => Err(Failure::OfFile(
                        "sent a file that is damaged or from another build".into(),
                    )),
                }
            };
            match earlier.map_or_else(attempt, |why| Err(Failure::OfServer(why))) {
                Ok(file) => return Some(file),
                Err(Failure::NotFound) => reasons.push(format!("{server} has no such file")),
                Err(Failure::OfFile(why)) => reasons.push(format!("{server} {why}")),
                Err(Failure::OfServer(why)) => {
                    reasons.push(format!("{server} {why}"));
                    self.outcomes().given_up.insert(url.clone(), why);
                }
            }
        }
        let mut outcomes = self.outcomes();
        outcomes.missed.insert(request);
        outcomes.failures.entry(reasons.join(", and ")).or_default().insert(name.into());
        None
    }

    /// It lies in the cache's own folder, so a miss leaves nothing behind.
    fn draft(&self) -> anyhow::Result<NamedTempFile> {
        self.user.with_own_rights(|| {
            self.user.folder(&self.cache, IfMissing::Make)?;
            Ok(NamedTempFile::new_in(&self.cache)?)
        })?
    }

    fn keep(&self, draft: NamedTempFile, folder: &Path, kind: &str) -> anyhow::Result<File> {
        self.user.with_own_rights(|| {
            let folder = self.user.folder(folder, IfMissing::Make)?;
            Ok(draft.persist(folder.path_of(kind))?)
        })?
    }

    fn outcomes(&self) -> MutexGuard<'_, Outcomes> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What could not be fetched, and why.
    pub fn notes(&self) -> Vec<String> {
        let note = |(why, names): (&String, &BTreeSet<String>)| {
            let more = names.len().checked_sub(MAX_NAMED).filter(|more| *more > 0);
            format!(
                "debuginfod gave nothing for {}{}: {why}. Check DEBUGINFOD_URLS, or install the \
                 debug files.",
                names.iter().take(MAX_NAMED).join(", "),
                more.map_or(String::new(), |more| format!(" and {more} more"))
            )
        };
        self.outcomes().failures.iter().map(note).collect()
    }
}

/// Notes go into reports, which people pass on.
fn without_password(url: &str) -> String {
    match url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?))) {
        Some((scheme, (_, server))) => format!("{scheme}://{server}"),
        None => url.into(),
    }
}
