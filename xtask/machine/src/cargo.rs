//! Builds members of this workspace and finds what was built.

use std::env;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cache::path_from_env;

/// The top folder of the checkout.
pub fn workspace_root() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.ancestors().nth(2).unwrap_or(manifest)
}

/// Cargo's output folder: `CARGO_TARGET_DIR`, or else `target` in the checkout.
pub fn target_dir() -> PathBuf {
    // Cargo runs a test in its package's folder, so a relative path counts from the checkout.
    let folder = path_from_env("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    let folder = workspace_root().join(folder);
    path::absolute(&folder).unwrap_or(folder)
}

/// One build of a program or shared library of this workspace.
#[derive(Clone, Debug)]
pub struct CargoBuild {
    package: String,
    bin: Option<String>,
    release: bool,
    rustc_args: Vec<OsString>,
}

impl CargoBuild {
    /// The program `bin` of `package`.
    pub fn bin(package: &str, bin: &str) -> Self {
        Self { bin: Some(bin.to_owned()), ..Self::cdylib(package) }
    }

    /// The shared library of `package`.
    pub fn cdylib(package: &str) -> Self {
        Self { package: package.to_owned(), bin: None, release: false, rustc_args: Vec::new() }
    }

    /// Uses the release profile.
    pub fn release(mut self) -> Self {
        self.release = true;
        self
    }

    /// Adds an argument for the compiler, for the last crate only.
    pub fn rustc_arg(mut self, arg: impl Into<OsString>) -> Self {
        self.rustc_args.push(arg.into());
        self
    }

    /// Builds it if it is out of date, and returns the file's path.
    pub fn build(&self) -> Result<PathBuf> {
        let mut messages = tempfile::tempfile()?;
        let spawned = self.command().stdout(messages.try_clone()?).stderr(Stdio::piped()).spawn();
        let mut cargo = spawned.context("cannot run cargo")?;
        let said = show_progress(cargo.stderr.take().context("cargo has no standard error")?)?;
        ensure!(cargo.wait()?.success(), "cargo could not build {}:\n{said}", self.package);
        messages.rewind()?;
        io::read_to_string(messages)?
            .lines()
            .rev()
            .find_map(|line| self.artefact(&serde_json::from_str(line).ok()?))
            .with_context(|| format!("cargo named no output for {}", self.package))
    }

    fn command(&self) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        // These describe the package that is running. Build scripts watch some of them, and would
        // run again whenever the caller differs.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(&name);
            }
        }
        cargo
            .current_dir(workspace_root())
            .stdin(Stdio::null())
            .args(["rustc", "--message-format=json-render-diagnostics"])
            .args(["--package", &self.package])
            .arg("--target-dir")
            .arg(target_dir())
            .args(self.release.then_some("--release"));
        match &self.bin {
            Some(bin) => cargo.args(["--bin", bin]),
            None => cargo.arg("--lib"),
        };
        cargo.arg("--").args(&self.rustc_args);
        cargo
    }

    fn artefact(&self, message: &Value) -> Option<PathBuf> {
        let path = match self.bin {
            Some(_) => message["executable"].as_str(),
            None => (message["filenames"].as_array()?.iter())
                .filter_map(Value::as_str)
                .find(|name| name.ends_with(".so")),
        };
        path.map(PathBuf::from)
    }
}

/// Passes on the lines in which cargo says that it works or waits, and returns all of its text.
fn show_progress(stderr: impl Read) -> io::Result<String> {
    let mut text = String::new();
    for line in BufReader::new(stderr).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
        if ["Compiling ", "Downloading ", "Blocking "].iter().any(|verb| line.contains(verb)) {
            eprint!("{line}");
        }
        text += &line;
    }
    Ok(text)
}
