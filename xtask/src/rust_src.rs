//! Finds or fetches the source of Rust's standard library, for targets that are built with `-Zbuild-std`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use machine::cached_folder;
use machine::debian::{Packages, Suite};

use crate::process::{Run, cargo};

/// The component is 4 MB. Where rustup cannot download, it may hang and not fail.
const RUSTUP_DEADLINE: Duration = Duration::from_secs(30);
const IN_SYSROOT: &str = "lib/rustlib/src/rust";

/// The top of a source tree that matches the compiler.
pub struct RustSrc(PathBuf);

impl RustSrc {
    /// A tree that has `needed`, a path such as `library/core`. Debian's leaves some parts out.
    pub fn with(needed: &str) -> Result<Self> {
        let version = rustc_version()?;
        let mut failures = String::new();
        for source in [from_toolchain, from_debian, from_conda_forge] {
            match source(&version) {
                Ok(root) if root.join(needed).exists() => return Ok(Self(root)),
                Ok(root) => failures += &format!("\n  {} has no {needed}", root.display()),
                Err(error) => failures += &format!("\n  {error:#}"),
            }
        }
        bail!("found no source for Rust {version}; run `rustup component add rust-src`{failures}")
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// `cargo SUBCOMMAND` for `target`, building the standard `crates` from this tree.
    pub fn cargo(&self, subcommand: &str, target: &str, crates: &str) -> Command {
        let mut cargo = cargo();
        cargo
            .env("RUSTC_BOOTSTRAP", "1")
            // Cargo has no other way to take the source from outside the toolchain.
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", self.0.join("library"))
            // Flags that the user means for this machine's CPU must not reach another target.
            .env("CARGO_ENCODED_RUSTFLAGS", "")
            .args([subcommand, "--target", target])
            .arg(format!("-Zbuild-std={crates}"));
        cargo
    }
}

pub(crate) fn rustc() -> Command {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    rustc.current_dir(machine::workspace_root());
    rustc
}

pub(crate) fn rustc_version() -> Result<String> {
    let text = rustc().arg("--version").capture()?;
    Ok(text.split(' ').nth(1).context("rustc named no version")?.to_owned())
}

fn from_toolchain(version: &str) -> Result<PathBuf> {
    let root =
        Path::new(rustc().args(["--print", "sysroot"]).capture()?.trim_end()).join(IN_SYSROOT);
    if !root.exists() {
        // The empty folder records the attempt, so that a rustup that hangs is waited for once.
        cached_folder(&format!("rust-src-{version}-asked-rustup"), |_| {
            eprintln!("Adding rust-src to the toolchain with rustup");
            let mut rustup = Command::new("rustup");
            rustup.current_dir(machine::workspace_root()).args(["component", "add", "rust-src"]);
            if let Err(error) = rustup.run_within(RUSTUP_DEADLINE) {
                eprintln!("{error:#}; looking elsewhere");
            }
            Ok(())
        })?;
    }
    ensure!(root.exists(), "the toolchain has no rust-src component");
    Ok(root)
}

fn from_debian(version: &str) -> Result<PathBuf> {
    let tree = Packages::of(Suite::TrixieBackports).version("rust-src", version).unpack()?;
    Ok(tree.path(&format!("usr/src/rustc-{version}")))
}

fn from_conda_forge(version: &str) -> Result<PathBuf> {
    let folder = cached_folder(&format!("rust-src-{version}-conda-forge"), |folder| {
        eprintln!("Fetching rust-src {version} from conda-forge with micromamba");
        Command::new("micromamba")
            .args([
                "create",
                "--yes",
                "--no-deps",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--prefix",
            ])
            .arg(folder.join("prefix"))
            .arg(format!("rust-src={version}"))
            .capture()
            .map(drop)
    })?;
    Ok(folder.join("prefix").join(IN_SYSROOT))
}
