//! Decides which package files a request stands for.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};

use super::Packages;
use super::download::NotOnMirror;
use super::index::{Index, Package, Relation};
use super::version;

#[derive(Clone, Debug)]
pub(super) enum Wanted {
    Package { name: String, series: String },
    Kernel { series: String, flavour: String },
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Package { name, series } if series.is_empty() => f.write_str(name),
            Self::Package { name, series } => write!(f, "{name} {series}"),
            Self::Kernel { series, .. } => write!(f, "Linux {series}"),
        }
    }
}

/// The packages for `request`. The last of `indexes` is its own suite's.
pub(super) fn select<'a>(request: &Packages, indexes: &'a [Index]) -> Result<Vec<&'a Package>> {
    let own = indexes.last().context("no index was given")?;
    let mut chosen = BTreeMap::new();
    for wanted in &request.wanted {
        let found = match wanted {
            Wanted::Package { name, series } => {
                let in_series = |package: &&Package| version::in_series(&package.version, series);
                newest(own.versions(name).filter(in_series)).map(|package| vec![package])
            }
            Wanted::Kernel { series, flavour } => kernel(own, series, flavour),
        };
        let found = found.ok_or_else(|| NotOnMirror(wanted.to_string()))?;
        chosen.extend(found.into_iter().map(|package| (&*package.name, package)));
    }
    if request.dependencies {
        add_dependencies(&mut chosen, indexes, &request.left_out)?;
    }
    Ok(chosen.into_values().collect())
}

fn newest<'a>(packages: impl Iterator<Item = &'a Package>) -> Option<&'a Package> {
    packages.max_by(|a, b| version::compare(&a.version, &b.version))
}

/// A kernel is `linux-image-RELEASE`, which in newer series only names packages with its parts.
fn kernel<'a>(index: &'a Index, series: &str, flavour: &str) -> Option<Vec<&'a Package>> {
    let release = |package: &'a Package| {
        let release = package.name.strip_prefix("linux-image-")?;
        let number = release.strip_suffix(flavour)?;
        // Without this, `amd64` would take `cloud-amd64` and `rt-amd64` too.
        let is_flavour = number.strip_suffix('-')?.ends_with(|c: char| c.is_ascii_digit());
        (is_flavour && version::in_series(number, series)).then_some(release)
    };
    let image = newest(index.all().filter(|package| release(package).is_some()))?;
    let release = release(image)?;
    let parts = ["base", "binary", "modules"]
        .iter()
        .filter_map(|part| newest(index.versions(&format!("linux-{part}-{release}"))));
    Some([image].into_iter().chain(parts).collect())
}

fn add_dependencies<'a>(
    chosen: &mut BTreeMap<&'a str, &'a Package>,
    indexes: &'a [Index],
    left_out: &[String],
) -> Result<()> {
    let mut pending: Vec<&Package> = chosen.values().copied().collect();
    while let Some(package) = pending.pop() {
        for alternatives in package.dependencies() {
            let met = |relation: &Relation| {
                left_out.iter().any(|name| name == relation.name)
                    || chosen.get(relation.name).is_some_and(|have| relation.allows(have))
                    || chosen.values().any(|have| have.provides(relation.name))
            };
            if alternatives.iter().any(met) {
                continue;
            }
            // A choice is only ever replaced by a newer version, so this loop ends.
            let found = (alternatives.iter())
                .find_map(|relation| candidate(relation, indexes))
                .filter(|new| {
                    let old = chosen.get(&*new.name);
                    old.is_none_or(|old| version::compare(&new.version, &old.version).is_gt())
                })
                .ok_or_else(|| {
                    let name = alternatives[0].name;
                    NotOnMirror(format!("{name} in a version that suits {}", package.name))
                })?;
            chosen.insert(&found.name, found);
            pending.push(found);
        }
    }
    Ok(())
}

fn candidate<'a>(relation: &Relation, indexes: &'a [Index]) -> Option<&'a Package> {
    let real =
        |index: &'a Index| newest(index.versions(relation.name).filter(|p| relation.allows(p)));
    let provider = |index: &'a Index| {
        let providers = index.all().filter(|package| package.provides(relation.name));
        providers.min_by_key(|package| &package.name)
    };
    (indexes.iter().find_map(real)).or_else(|| indexes.iter().find_map(provider))
}

#[cfg(test)]
mod tests {
    use super::super::Suite;
    use super::*;

    /// Each row is a name, a version and further fields.
    fn index(rows: &[(&str, &str, &str)]) -> Index {
        let paragraph = |(name, version, more): &(&str, &str, &str)| {
            format!(
                "Package: {name}\nVersion: {version}\nFilename: f\nSize: 1\nSHA256: 0\n{more}\n\n"
            )
        };
        Index::parse(&rows.iter().map(paragraph).collect::<String>()).unwrap()
    }

    fn names(request: Packages, indexes: &[Index]) -> Vec<String> {
        let chosen = select(&request, indexes).unwrap();
        chosen.iter().map(|p| format!("{} {}", p.name, p.version)).collect()
    }

    #[test]
    fn dependencies_come_from_backports_only_when_they_must() {
        let base = index(&[
            ("a", "1", "Depends: app"),
            ("b", "1", ""),
            ("gawk", "1", "Provides: awk"),
            ("perl", "1", ""),
        ]);
        let backports = index(&[
            ("app", "2", "Pre-Depends: gone | a\nDepends: b (>= 2~), awk, perl:any"),
            ("a", "2", ""),
            ("b", "2", ""),
        ]);
        let request = Packages::of(Suite::TrixieBackports).newest("app");
        assert_eq!(
            names(request.with_dependencies().without("perl"), &[base, backports]),
            ["a 1", "app 2", "b 2", "gawk 1"]
        );
    }

    #[test]
    fn a_kernel_is_the_newest_of_its_series_and_flavour() {
        let indexes = [index(&[
            ("linux-image-6.1.0-9-amd64", "6.1.9", ""),
            ("linux-image-6.1.0-10-amd64", "6.1.10", ""),
            ("linux-image-6.1.0-11-rt-amd64", "6.1.11", ""),
            ("linux-image-6.12.1+deb13-amd64", "6.12.1", ""),
            ("linux-image-7.3.1+deb13-cloud-amd64", "7.3.1", ""),
            ("linux-binary-7.3.1+deb13-cloud-amd64", "7.3.1", ""),
            ("linux-modules-7.3.1+deb13-cloud-amd64", "7.3.1", ""),
        ])];
        let kernel = |series, flavour| Packages::of(Suite::Trixie).kernel(series, flavour);
        assert_eq!(names(kernel("6.1", "amd64"), &indexes), ["linux-image-6.1.0-10-amd64 6.1.10"]);
        assert_eq!(names(kernel("7", "cloud-amd64"), &indexes).len(), 3);
        assert!(select(&kernel("6.2", "amd64"), &indexes).unwrap_err().is::<NotOnMirror>());
    }
}
