//! Reads a suite's list of packages, and the paragraph format that apt's other files share.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::download::RemoteFile;
use super::version;

/// Fields, each with its value and continuation lines.
#[derive(Default)]
pub(super) struct Paragraph<'a>(Vec<(&'a str, Vec<&'a str>)>);

impl<'a> Paragraph<'a> {
    /// The lines of the field `name`, in whatever case it is spelt.
    pub fn lines(&self, name: &str) -> &[&'a str] {
        let field = self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
        field.map_or(&[], |(_, lines)| lines)
    }

    pub fn value(&self, name: &str) -> Option<&'a str> {
        self.lines(name).first().copied()
    }

    pub fn words(&self, name: &str) -> impl Iterator<Item = &'a str> {
        self.lines(name).iter().flat_map(|line| line.split_whitespace())
    }
}

/// Splits deb822 text into paragraphs.
pub(super) fn paragraphs(text: &str) -> impl Iterator<Item = Paragraph<'_>> {
    let mut lines = text.lines().filter(|line| !line.starts_with('#'));
    std::iter::from_fn(move || {
        let mut fields: Vec<(&str, Vec<&str>)> = Vec::new();
        for line in lines.by_ref() {
            let trimmed = line.trim_ascii();
            match fields.last_mut() {
                Some(_) if trimmed.is_empty() => break,
                Some((_, value)) if line.starts_with([' ', '\t']) => value.push(trimmed),
                _ => fields.extend(
                    (trimmed.split_once(':'))
                        .map(|(key, value)| (key.trim_ascii(), vec![value.trim_ascii()])),
                ),
            }
        }
        (!fields.is_empty()).then_some(Paragraph(fields))
    })
}

/// One version of one package.
#[derive(Debug)]
pub(super) struct Package {
    pub name: String,
    pub version: String,
    pub file: RemoteFile,
    depends: String,
    provides: String,
}

impl Package {
    /// What it needs: each item lists alternatives.
    pub fn dependencies(&self) -> impl Iterator<Item = Vec<Relation<'_>>> {
        (self.depends.split(','))
            .filter(|item| !item.trim().is_empty())
            .map(|item| item.split('|').map(Relation::parse).collect())
    }

    pub fn provides(&self, name: &str) -> bool {
        (self.provides.split(',')).any(|item| Relation::parse(item).name == name)
    }
}

/// A package name with an optional bound, as in `libc6 (>= 2.38)`.
pub(super) struct Relation<'a> {
    pub name: &'a str,
    operator: &'a str,
    version: &'a str,
}

impl<'a> Relation<'a> {
    fn parse(text: &'a str) -> Self {
        let (name, bound) = text.split_once('(').unwrap_or((text, ""));
        let bound = bound.trim().trim_end_matches(')');
        let version = bound.trim_start_matches(['<', '=', '>']);
        Self {
            name: name.split_once(':').map_or(name, |(name, _arch)| name).trim(),
            operator: &bound[..bound.len() - version.len()],
            version: version.trim(),
        }
    }

    pub fn allows(&self, package: &Package) -> bool {
        let order = version::compare(&package.version, self.version);
        match self.operator {
            "<<" => order.is_lt(),
            "<=" => order.is_le(),
            "=" => order.is_eq(),
            ">=" => order.is_ge(),
            ">>" => order.is_gt(),
            _ => true,
        }
    }
}

/// The packages of one suite, by name.
pub(super) struct Index(HashMap<String, Vec<Package>>);

impl Index {
    pub fn parse(text: &str) -> Result<Self> {
        let mut packages = HashMap::<_, Vec<_>>::new();
        for paragraph in paragraphs(text) {
            let field = |name| {
                (paragraph.value(name).map(str::to_owned))
                    .with_context(|| format!("a package in the index has no {name}"))
            };
            let list = |name| paragraph.lines(name).join(" ");
            let package = Package {
                name: field("Package")?,
                version: field("Version")?,
                file: RemoteFile {
                    path: field("Filename")?,
                    size: field("Size")?.parse().context("a package's size is no number")?,
                    sha256: field("SHA256")?,
                },
                depends: format!("{},{}", list("Pre-Depends"), list("Depends")),
                provides: list("Provides"),
            };
            packages.entry(package.name.clone()).or_default().push(package);
        }
        Ok(Self(packages))
    }

    pub fn versions(&self, name: &str) -> impl Iterator<Item = &Package> + use<'_> {
        self.0.get(name).into_iter().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = &Package> {
        self.0.values().flatten()
    }
}
