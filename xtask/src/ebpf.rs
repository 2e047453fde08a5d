//! Builds the checked-in eBPF object, and tells when it is stale.
//!
//! The object's bytes depend on the compiler's version, so a rebuild cannot serve as the check.
//! A stamp beside the object holds a hash of what it was built from, and a hash of the object.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use machine::{target_dir, workspace_root};
use sha2::{Digest, Sha256};

use crate::process::{Run, cargo};
use crate::rust_src::RustSrc;
use crate::tools;

const OBJECT: &str = "profiler-user/crates/live/ebpf/sgxprof.bpf.o";
const STAMP: &str = "profiler-user/crates/live/ebpf/sgxprof.bpf.stamp";
const TARGET: &str = "bpfel-unknown-none";
const PACKAGE: [&str; 4] = ["--package", "sgxprof-ebpf", "--features", "programs"];

/// Rebuilds the object and its stamp.
pub fn build() -> Result<()> {
    let (root, rust_src) = (workspace_root(), RustSrc::with("library/core")?);
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")));
    // Panic messages and line tables hold paths. Of those that match, the last one counts.
    let mut places = vec![(root.to_owned(), "/sgxprof")];
    let registries = cargo_home.and_then(|home| fs::read_dir(home.join("registry/src")).ok());
    places.extend(
        registries.into_iter().flatten().flatten().map(|registry| (registry.path(), "/crates")),
    );
    places.extend([(target_dir(), "/target"), (rust_src.root().to_owned(), "/rust")]);
    let flags: Vec<_> = places
        .iter()
        .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()))
        .collect();

    let inputs = inputs_hash()?;
    cargo_for_bpf(&rust_src, "build")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("PATH", tools::path_with(&tools::bpf_linker()?)?)
        .run()?;
    let object = fs::read(target_dir().join(TARGET).join("ebpf/sgxprof-ebpf"))?;
    // Writing the same bytes again would make cargo rebuild the profiler.
    if fs::read(root.join(OBJECT)).ok().as_ref() != Some(&object) {
        fs::write(root.join(OBJECT), &object).with_context(|| format!("cannot write {OBJECT}"))?;
    }
    fs::write(root.join(STAMP), stamp(&inputs, &object))?;
    eprintln!("Wrote {OBJECT} ({} bytes) and {STAMP}", object.len());
    Ok(())
}

/// Fails unless the object is the one that was built from today's sources.
pub fn check() -> Result<()> {
    let read = |file| {
        fs::read(workspace_root().join(file))
            .with_context(|| format!("cannot read {file}; run `cargo xtask ebpf`"))
    };
    ensure!(
        read(STAMP)? == stamp(&inputs_hash()?, &read(OBJECT)?).as_bytes(),
        "{OBJECT} was not built from the sources in profiler-ebpf; run `cargo xtask ebpf`"
    );
    Ok(())
}

/// `cargo clippy` on the programs, ready for the lint arguments.
pub fn clippy() -> Result<Command> {
    let mut clippy = cargo_for_bpf(&RustSrc::with("library/core")?, "clippy");
    // Its flags differ from the build's, and each would undo the other's work.
    clippy.env("CARGO_TARGET_DIR", target_dir().join("ebpf-clippy"));
    Ok(clippy)
}

fn cargo_for_bpf(rust_src: &RustSrc, subcommand: &str) -> Command {
    let mut cargo = rust_src.cargo(subcommand, TARGET, "core");
    cargo.args(PACKAGE).args(["--bin", "sgxprof-ebpf", "--profile", "ebpf"]);
    cargo
}

fn stamp(inputs: &str, object: &[u8]) -> String {
    format!(
        "# Written by `cargo xtask ebpf`.\ninputs {inputs}\nobject {:x}\n",
        Sha256::digest(object)
    )
}

/// Covers the crate's files, the versions of its dependencies and the profiles that it builds with.
fn inputs_hash() -> Result<String> {
    let root = workspace_root();
    let tree = cargo()
        .args([
            "tree", "--edges", "normal", "--prefix", "none", "--color", "never", "--target", TARGET,
        ])
        .args(PACKAGE)
        .capture()?;
    // A line is a name, a version, and notes such as the checkout's path.
    let mut inputs: Vec<_> =
        tree.lines().map(|line| line.split(' ').take(2).collect::<String>()).collect();
    inputs.sort();
    inputs.dedup();
    inputs.push(profiles(&fs::read_to_string(root.join("Cargo.toml"))?));
    for file in source_files(&root.join("profiler-ebpf"))? {
        inputs.push(file.strip_prefix(root)?.display().to_string());
        inputs.push(fs::read_to_string(&file)?.replace("\r\n", "\n"));
    }
    Ok(format!("{:x}", Sha256::digest(inputs.join("\0"))))
}

/// The settings of the `ebpf` profile and of `release`, which it inherits from.
fn profiles(manifest: &str) -> String {
    let mut inside = false;
    let lines = manifest.lines().map(str::trim).filter(|line| {
        if line.starts_with('[') {
            inside =
                ["[profile.ebpf", "[profile.release"].iter().any(|start| line.starts_with(start));
        }
        inside && !line.is_empty() && !line.starts_with('#')
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn source_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, path) = (entry.file_name(), entry.path());
        if name.as_encoded_bytes().starts_with(b".") || name == "target" {
            continue;
        } else if entry.file_type()?.is_dir() {
            files.extend(source_files(&path)?);
        } else if name == "Cargo.toml"
            || path.extension().is_some_and(|extension| extension == "rs")
        {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_profiles_of_the_programs_count() {
        let manifest = "[profile.dev]\ndebug = 1\n\n# Why.\n[profile.ebpf]\n# Why.\nlto = true\n\n[lints]\na = 1\n";
        assert_eq!(profiles(manifest), "[profile.ebpf]\nlto = true");
    }
}
