//! Programs from conda-forge, installed into the cache on first use.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use machine::cached_folder;

use crate::process::{Run, on_path};

pub fn is_available() -> bool {
    on_path("micromamba").is_some()
}

/// The prefix of an environment with these packages, such as `python=3.13`.
pub fn environment(packages: &[&str]) -> Result<PathBuf> {
    let name = format!("{}-conda-forge", packages.join("-").replace('=', "-"));
    let folder = cached_folder(&name, |folder| {
        eprintln!("Fetching {} from conda-forge with micromamba", packages.join(", "));
        let mut create = Command::new("micromamba");
        create.args("create --yes --override-channels --channel conda-forge".split(' '));
        create.arg("--prefix").arg(folder.join("prefix")).args(packages).capture().map(drop)
    })?;
    Ok(folder.join("prefix"))
}

/// The folder into which pip has installed a package, such as `py-spy==0.4.4`. Its programs are in `bin`.
pub fn pip_package(package: &str) -> Result<PathBuf> {
    cached_folder(&package.replace("==", "-"), |folder| {
        let mut pip = Command::new(environment(&["python=3.13", "pip"])?.join("bin/python"));
        pip.args(["-m", "pip", "install", package, "--target"]).arg(folder).capture().map(drop)
    })
}
