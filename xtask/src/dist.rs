//! `cargo xtask dist`: a static binary, a .deb and an .rpm. docs/install.md describes them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use machine::{target_dir, workspace_root};

use crate::process::{Run, cargo};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The files that a release consists of.
pub struct Dist {
    pub binary: PathBuf,
    pub archive: PathBuf,
    pub deb: PathBuf,
    pub rpm: PathBuf,
}

/// Cargo's output folder for what is to be installed. In the usual one, such a build would replace
/// the `sgxprof` that the tests run.
pub fn build_folder() -> PathBuf {
    target_dir().join("install")
}

pub fn run() -> Result<()> {
    let Dist { binary, archive, deb, rpm } = build()?;
    [binary, archive, deb, rpm].iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

pub fn build() -> Result<Dist> {
    let folder = target_dir().join("dist");
    let dist = Dist {
        binary: folder.join("sgxprof"),
        archive: folder.join(format!("sgxprof-{VERSION}-x86_64-linux.tar.gz")),
        deb: folder.join(format!("sgxprof_{VERSION}-1_amd64.deb")),
        rpm: folder.join(format!("sgxprof-{VERSION}-1.x86_64.rpm")),
    };
    let built = static_binary()?;
    fs::create_dir_all(&folder)?;
    fs::copy(built, &dist.binary)?;
    // It is a program of its own, so that no other task has to build its libraries.
    let mut packager = cargo();
    packager.args(["run", "--locked", "--package", "packager", "--"]);
    packager.args([workspace_root(), &dist.binary, &dist.archive, &dist.deb, &dist.rpm]);
    packager.envs(commit_time().map(|time| ("SOURCE_DATE_EPOCH", time))).run()?;
    Ok(dist)
}

/// Every crate gets the flag, since a static program has to look users up in another way. Naming the
/// target keeps it from the procedural macros.
fn static_binary() -> Result<PathBuf> {
    const TARGET: &str = "x86_64-unknown-linux-gnu";
    cargo()
        .args(["build", "--locked", "--release", "--package", "sgxprof", "--target", TARGET])
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_TARGET_DIR", build_folder())
        .run()
        .context("a static build needs glibc's libc.a, which is in libc6-dev or glibc-static")?;
    Ok(build_folder().join(TARGET).join("release/sgxprof"))
}

/// The date for the packages' files, unless one is given. With it, one commit gives the same bytes twice.
fn commit_time() -> Option<String> {
    let mut git = Command::new("git");
    git.current_dir(workspace_root()).args(["log", "-1", "--format=%ct"]);
    std::env::var("SOURCE_DATE_EPOCH").or_else(|_| git.capture()).ok().map(|it| it.trim().into())
}
