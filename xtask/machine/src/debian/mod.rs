//! Fetches Debian packages and unpacks them into the cache, with no root and no Debian tool.
//!
//! ```no_run
//! use machine::debian::{Packages, Suite};
//!
//! let tree = Packages::of(Suite::TrixieBackports)
//!     .newest("linux-perf")
//!     .with_dependencies()
//!     .unpack()?;
//! tree.command("usr/bin/perf").arg("version").status()?;
//! # anyhow::Ok(())
//! ```
//!
//! Trust runs from the keys in `archive-keys.txt` to a suite's `InRelease`, and from there by
//! SHA-256 to its index and to each package. The mirror itself is not trusted.

mod archive;
mod deb;
mod download;
mod index;
mod mirror;
mod openpgp;
mod select;
#[cfg(test)]
mod tests;
mod tree;
mod version;

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};

use self::archive::{Archive, Freshness};
use self::download::NotOnMirror;
use self::select::Wanted;
pub use self::tree::Tree;
use crate::cached_folder;

/// A Debian release, or its backports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    Bullseye,
    Bookworm,
    Trixie,
    TrixieBackports,
}

impl Suite {
    /// The suites that supply this one's dependencies, the preferred one first.
    fn with_base(self) -> Vec<Self> {
        match self {
            Self::TrixieBackports => vec![Self::Trixie, self],
            _ => vec![self],
        }
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bullseye => "bullseye",
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
            Self::TrixieBackports => "trixie-backports",
        })
    }
}

/// A set of amd64 packages to unpack into one folder.
///
/// "Newest" means newest when the set is first asked for: after that the cache answers, with no
/// network.
#[derive(Clone, Debug)]
pub struct Packages {
    suite: Suite,
    wanted: Vec<Wanted>,
    dependencies: bool,
    left_out: Vec<String>,
}

impl Packages {
    /// An empty set, to be filled from `suite`.
    pub fn of(suite: Suite) -> Self {
        Self { suite, wanted: Vec::new(), dependencies: false, left_out: Vec::new() }
    }

    /// Adds the newest version of the package `name`.
    pub fn newest(self, name: &str) -> Self {
        self.version(name, "")
    }

    /// Adds the newest version of `name` in the series `prefix`: `1.95` takes 1.95.0, and `1.9`
    /// does not.
    pub fn version(mut self, name: &str, prefix: &str) -> Self {
        self.wanted.push(Wanted::Package { name: name.to_owned(), series: prefix.to_owned() });
        self
    }

    /// Adds the image and modules of the newest kernel in `series` (`6.12`, or `7`) and `flavour`
    /// (`amd64`, `cloud-amd64`).
    pub fn kernel(mut self, series: &str, flavour: &str) -> Self {
        self.wanted.push(Wanted::Kernel { series: series.to_owned(), flavour: flavour.to_owned() });
        self
    }

    /// Adds all that the packages depend on, down to the C library.
    pub fn with_dependencies(mut self) -> Self {
        self.dependencies = true;
        self
    }

    /// Leaves out the dependency `name`, and whatever only it needs.
    pub fn without(mut self, name: &str) -> Self {
        self.left_out.push(name.to_owned());
        self
    }

    /// Downloads and unpacks the packages, unless the cache has them. No maintainer script runs.
    pub fn unpack(&self) -> Result<Tree> {
        let title = self.title();
        let key = download::sha256(format!("{self:?}").as_bytes());
        let name = format!("debian/trees/{}-{}", title.replace(' ', "-"), &key[..12]);
        let root = cached_folder(&name, |folder| self.unpack_from(&Archive::configured()?, folder));
        let root =
            root.with_context(|| format!("cannot get {title} from Debian {}", self.suite))?;
        Ok(Tree::new(root))
    }

    fn unpack_from(&self, archive: &Archive, folder: &Path) -> Result<()> {
        let fetch = |freshness| {
            let suites = match self.dependencies {
                true => self.suite.with_base(),
                false => vec![self.suite],
            };
            let indexes = (suites.iter())
                .map(|&suite| archive.index(suite, freshness))
                .collect::<Result<Vec<_>>>()?;
            archive.packages(&self.title(), &select::select(self, &indexes)?)
        };
        let files = match fetch(Freshness::Cached) {
            // Each point release replaces packages, so an old index names files that are gone.
            Err(error) if error.is::<NotOnMirror>() => fetch(Freshness::Current),
            result => result,
        }?;
        files.iter().try_for_each(|file| {
            deb::unpack(file, folder).with_context(|| format!("cannot unpack {}", file.display()))
        })
    }

    fn title(&self) -> String {
        self.wanted.first().map_or_else(|| "nothing".to_owned(), Wanted::to_string)
    }
}
