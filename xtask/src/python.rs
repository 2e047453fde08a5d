//! Builds of CPython for the tests and the benchmark, and `tests/python-app` under Gramine.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use machine::cached_folder;
use machine::debian::{Packages, Suite, Tree};
use machine::workspace_root;

use crate::gramine;
use crate::process::Run;
use crate::tools::write_launcher;

/// One of Debian's, which are stripped and have the interpreter in the program.
pub struct DebianPython {
    tree: Tree,
    /// Such as `python3.11`.
    program: &'static str,
}

pub fn service() -> PathBuf {
    workspace_root().join("tests/python-app/service.py")
}

impl DebianPython {
    pub fn v3_11() -> Result<Self> {
        Self::fetch(Suite::Bookworm, "python3.11")
    }

    pub fn v3_13() -> Result<Self> {
        Self::fetch(Suite::Trixie, "python3.13")
    }

    fn fetch(suite: Suite, program: &'static str) -> Result<Self> {
        let tree = Packages::of(suite).newest(program).with_dependencies().unpack()?;
        let python = Self { tree, program };
        // Debian compiles the library when it installs it. Without that, each start takes seconds.
        let name = python.tree.root().file_name().unwrap_or_default().to_string_lossy();
        cached_folder(&format!("compiled-{name}"), |_| {
            let mut import = python.tree.command(&format!("usr/bin/{program}"));
            import.env_clear().args(["-c", "import asyncio, json, typing"]).run()
        })?;
        Ok(python)
    }

    pub fn write_launcher(&self, path: &Path) -> Result<()> {
        write_launcher(path, &self.tree.command_line(&format!("usr/bin/{}", self.program)))
    }

    /// Makes `gramine-sgx python /service.py ARGUMENTS` work in `folder`.
    pub fn sign(&self, folder: &Path) -> Result<()> {
        fs::copy(service(), folder.join("service.py"))?;
        let libraries = if self.tree.path("lib").exists() { "lib" } else { "usr/lib" };
        let settings: [&str; _] = [
            &format!("-Droot={}", self.tree.root().display()),
            &format!("-Dprogram={}", self.program),
            &format!("-Dlibraries={libraries}"),
        ];
        let template = service().with_file_name("python.manifest.template");
        gramine::sign(folder, "python", &template, &settings)
    }
}
