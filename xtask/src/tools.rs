//! Programs that the builds and tests need, installed into the cache on first use.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use machine::cached_folder;
use machine::debian::{Packages, Suite};

use crate::process::{Run, cargo, on_path};

/// The folder that holds bpf-linker. This version uses the compiler's own LLVM.
pub fn bpf_linker() -> Result<PathBuf> {
    cargo_install("bpf-linker", "0.10.4", |_, _| Ok(()))
}

/// The folder that holds `ftxsgx-elf2sgxs` and `ftxsgx-runner`.
pub fn fortanix_tools() -> Result<PathBuf> {
    let installed = cargo_install("fortanix-sgx-tools", "0.6.4", |cargo, scratch| {
        let packages = Packages::of(Suite::Trixie).newest("protobuf-compiler");
        let tree = packages.with_dependencies().unpack()?;
        write_launcher(&scratch.join("protoc"), &tree.command_line("usr/bin/protoc"))?;
        // The runner's speed limits how many usercalls a test can make. Higher levels build slowly.
        cargo.args(["--bin", "ftxsgx-elf2sgxs", "--bin", "ftxsgx-runner"]);
        cargo.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1").env("PATH", path_with(scratch)?);
        Ok(())
    });
    installed.context(
        "cannot build Fortanix's tools, which need pkg-config and OpenSSL's headers (libssl-dev)",
    )
}

pub(crate) fn cargo_install(
    name: &str,
    version: &str,
    prepare: impl FnOnce(&mut Command, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let root = cached_folder(&format!("{name}-{version}"), |root| {
        eprintln!("Building {name} {version} into the cache, once; this takes a minute or two");
        let scratch = tempfile::tempdir_in(root)?;
        let mut cargo = cargo();
        cargo
            .args(["install", "--locked", "--version", version, name, "--root"])
            .arg(root)
            .env("CARGO_TARGET_DIR", scratch.path().join("target"));
        prepare(&mut cargo, scratch.path())?;
        cargo.run()
    })?;
    Ok(root.join("bin"))
}

/// PATH with `folder` in front.
pub fn path_with(folder: &Path) -> Result<OsString> {
    let path = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([folder.to_owned()].into_iter().chain(env::split_paths(&path)))?)
}

/// Writes a script that runs `words` with its own arguments after them.
pub fn write_launcher(path: &Path, words: &[OsString]) -> Result<()> {
    let mut script = b"#!/bin/sh\nexec".to_vec();
    for word in words {
        let pieces: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
        script.extend([b" '", &pieces.join(&br"'\''"[..])[..], b"'"].concat());
    }
    script.extend(b" \"$@\"\n");
    fs::write(path, script)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

/// Stock perf, as a reader of our files that we did not write.
#[derive(Clone, Debug)]
pub struct Perf(Vec<OsString>);

impl Perf {
    /// The installed one if it works, or else Debian stable's.
    pub fn usual() -> Result<Self> {
        // Ubuntu's `perf` is a script that fails when the running kernel's own perf is missing.
        let works = |perf: &PathBuf| Command::new(perf).arg("version").capture().is_ok();
        match on_path("perf").filter(works) {
            Some(perf) => Ok(Self(vec![perf.into()])),
            None => Self::from_debian(Suite::Trixie),
        }
    }

    /// The newest that Debian has.
    pub fn newest() -> Result<Self> {
        Self::from_debian(Suite::TrixieBackports)
    }

    fn from_debian(suite: Suite) -> Result<Self> {
        let tree = Packages::of(suite).newest("linux-perf").with_dependencies().unpack()?;
        Ok(Self(tree.command_line("usr/bin/perf")))
    }

    /// Writes a script that runs this perf.
    pub fn write_launcher(&self, path: &Path) -> Result<()> {
        write_launcher(path, &self.0)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]);
        command
    }
}
