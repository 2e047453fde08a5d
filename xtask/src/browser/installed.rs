//! Makes a browser from Debian run on any distribution, with the same fonts everywhere.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use machine::cached_folder;
use machine::debian::{Packages, Suite, Tree};

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
const LOADER: &str = "ld-linux-x86-64.so.2";
const FONTS: [&str; 2] = ["fonts-inter", "fonts-dejavu-mono"];

pub struct Installed {
    pub tree: Tree,
    /// The words that start the browser.
    pub command_line: Vec<OsString>,
}

impl Installed {
    /// `program` is the browser's file among the `wanted` packages. `unused` are dependencies.
    pub fn new(program: &str, wanted: &[&str], unused: &[&str]) -> Result<Self> {
        let wanted = wanted.iter().chain(&FONTS).copied();
        let packages = wanted.fold(Packages::of(Suite::Trixie), Packages::newest);
        let unused = unused.iter().copied();
        let tree = unused.fold(packages.with_dependencies(), Packages::without).unpack()?;
        let original = tree.path(program);
        let (own_files, file) = original.parent().zip(original.file_name()).context("no file")?;
        let name = tree.root().file_name().context("the packages' folder has no name")?;
        let folder = cached_folder(&name.to_string_lossy(), |folder| {
            copy_programs(&tree, own_files, folder)?;
            add_fonts(&tree, folder)
        })?;
        let libraries: [PathBuf; 3] =
            [tree.path(LIBRARIES), tree.path(LIBRARIES).join("pulseaudio"), own_files.into()];
        let variable = |name: &str, value: OsString| [name.into(), value].join("=".as_ref());
        let command_line = vec![
            "env".into(),
            variable("--chdir", folder.clone().into()),
            variable("LD_LIBRARY_PATH", std::env::join_paths(libraries)?),
            variable("FONTCONFIG_FILE", folder.join("fonts.conf").into()),
            folder.join(file).into(),
        ];
        Ok(Self { tree, command_line })
    }
}

/// A browser finds its files and starts its children through `/proc/self/exe`, so it cannot be run
/// as an argument of the tree's loader. This makes copies of its programs that ask for the loader in
/// their working folder.
fn copy_programs(tree: &Tree, own_files: &Path, folder: &Path) -> Result<()> {
    symlink(tree.path(LIBRARIES).join(LOADER), folder.join(LOADER))?;
    for entry in fs::read_dir(own_files)? {
        let entry = entry?;
        let (from, to) = (entry.path(), folder.join(entry.file_name()));
        let Some(at) = place_of_loader(&from) else {
            symlink(from, to)?;
            continue;
        };
        fs::copy(from, &to)?;
        File::options().write(true).open(to)?.write_all_at(format!("{LOADER}\0").as_bytes(), at)?;
    }
    Ok(())
}

/// Where a file names its loader, if it is a program.
fn place_of_loader(file: &Path) -> Option<u64> {
    let (mut start, usual) = ([0; 4096], format!("/lib64/{LOADER}"));
    File::open(file).ok()?.read_exact_at(&mut start, 0).ok()?;
    Some(start.windows(usual.len()).position(|it| it == usual.as_bytes())? as u64)
}

fn add_fonts(tree: &Tree, folder: &Path) -> Result<()> {
    symlink(tree.path("usr/share/fonts"), folder.join("test-fonts"))?;
    let alias = |(generic, font)| {
        format!("<alias><family>{generic}</family><prefer><family>{font}</family></prefer></alias>")
    };
    let aliases = [("sans-serif", "Inter"), ("sans", "Inter"), ("monospace", "DejaVu Sans Mono")];
    let folders =
        r#"<dir prefix="relative">test-fonts</dir><cachedir prefix="xdg">fontconfig</cachedir>"#;
    let aliases = aliases.map(alias).concat();
    Ok(fs::write(
        folder.join("fonts.conf"),
        format!("<fontconfig>{folders}{aliases}</fontconfig>"),
    )?)
}
