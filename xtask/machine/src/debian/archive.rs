//! A mirror seen through the cache. Only verified files enter the cache.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use liblzma::read::XzDecoder;

use super::Suite;
use super::download::{Client, NotOnMirror, Progress, RemoteFile};
use super::index::{Index, Package, paragraphs};
use super::mirror::Mirror;
use super::openpgp::{self, Key};
use crate::cache::{cache_dir, create_once, lock};

const INDEX: &str = "main/binary-amd64/Packages.xz";
const LARGEST_RELEASE_FILE: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freshness {
    /// A copy of any age will do.
    Cached,
    Current,
}

pub(super) struct Archive {
    client: Client,
    keys: Vec<Key>,
    cache: PathBuf,
}

impl Archive {
    /// Debian's archive, on the mirror that this machine is set up for.
    pub fn configured() -> Result<Self> {
        let cache = cache_dir()?.join("debian");
        Ok(Self::new(Mirror::configured()?, openpgp::debian_keys(), cache))
    }

    pub fn new(mirror: Mirror, keys: Vec<Key>, cache: PathBuf) -> Self {
        let client = Client::new(mirror);
        Self { client, keys, cache }
    }

    pub fn index(&self, suite: Suite, freshness: Freshness) -> Result<Index> {
        let path = self.cache.join(format!("indexes/{suite}.xz"));
        let guard = lock(&path)?;
        if freshness == Freshness::Current || !path.exists() {
            let file = self.signed_index(suite)?;
            let draft = path.with_added_extension("partial");
            let what = format!("the list of packages in Debian {suite}");
            let mut progress = Progress::announce(&what, file.size);
            // By its hash, the file stays valid while the mirror is being updated.
            let by_hash = RemoteFile {
                path: file.path.replace("Packages.xz", &format!("by-hash/SHA256/{}", file.sha256)),
                ..file.clone()
            };
            (self.client.save(&by_hash, &draft, &mut progress))
                .or_else(|_| self.client.save(&file, &draft, &mut progress))?;
            fs::rename(draft, &path)?;
        }
        drop(guard);
        let text = io::read_to_string(XzDecoder::new(File::open(&path)?))
            .with_context(|| format!("{} is damaged; delete it", path.display()))?;
        Index::parse(&text)
    }

    /// The files of `packages`, downloaded where they are missing.
    pub fn packages(&self, title: &str, packages: &[&Package]) -> Result<Vec<PathBuf>> {
        let path = |package: &Package| {
            (self.cache).join(format!("packages/{}_{}.deb", package.name, package.version))
        };
        let missing: Vec<_> = packages.iter().filter(|package| !path(package).exists()).collect();
        if !missing.is_empty() {
            let what = match missing.len() {
                1 => format!("{} {}", missing[0].name, missing[0].version),
                count => format!("{count} Debian packages for {title}"),
            };
            let size = missing.iter().map(|package| package.file.size).sum();
            let mut progress = Progress::announce(&what, size);
            for package in missing {
                create_once(&path(package), |draft| {
                    self.client.save(&package.file, draft, &mut progress)
                })?;
            }
        }
        Ok(packages.iter().map(|package| path(package)).collect())
    }

    /// What the suite's signed `InRelease` says of its index.
    fn signed_index(&self, suite: Suite) -> Result<RemoteFile> {
        let path = format!("dists/{suite}/InRelease");
        let advice = "set SGXPROF_DEBIAN_MIRROR to a Debian mirror that carries it";
        let message = match self.client.text(&path, LARGEST_RELEASE_FILE) {
            Err(error) if error.is::<NotOnMirror>() => anyhow::bail!("{error}; {advice}"),
            result => result?,
        };
        let text = openpgp::verified_text(&message, &self.keys)
            .with_context(|| format!("the mirror's {path} is not to be trusted; {advice}"))?;
        let release = paragraphs(&text).next().unwrap_or_default();
        ensure!(
            release.value("Codename") == Some(&suite.to_string()),
            "the mirror's {path} belongs to another suite; {advice}"
        );
        let entry = |line: &&str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sha256, size, INDEX] => Some(RemoteFile {
                path: format!("dists/{suite}/{INDEX}"),
                size: size.parse().ok()?,
                sha256: sha256.to_owned(),
            }),
            _ => None,
        };
        (release.lines("SHA256").iter().find_map(entry))
            .with_context(|| format!("{path} lists no {INDEX}"))
    }
}
