//! Signs programs for Gramine, and finds a debug build of it, whose own profiler is our baseline.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use machine::workspace_root;

use crate::process::Run;
use crate::workloads::Workloads;

/// Makes `gramine-sgx NAME` and `gramine-direct NAME` work in `folder`, with the tools on PATH. Each
/// of `settings` is an option for the template, such as `-Dsize=1G`.
pub fn sign(folder: &Path, name: &str, template: &Path, settings: &[&str]) -> Result<()> {
    const SIGN: &str = r#"
        gramine-manifest "$@" "$0.manifest"
        [ -e key.pem ] || gramine-sgx-gen-private-key key.pem
        gramine-sgx-sign --key key.pem --manifest "$0.manifest" --output "$0.manifest.sgx"
    "#;
    let mut sh = Command::new("sh");
    sh.args(["-ec", SIGN, name]).args(settings).arg(template);
    sh.current_dir(folder).capture().map(drop)
}

/// Names the prefix that it is installed under.
pub const VARIABLE: &str = "SGXPROF_DEBUG_GRAMINE";

pub struct DebugGramine(PathBuf);

impl DebugGramine {
    pub fn find() -> Result<Self> {
        let prefix = env::var_os(VARIABLE).with_context(|| format!("{VARIABLE} is not set"))?;
        Ok(Self(std::path::absolute(prefix)?))
    }

    pub fn launcher(&self) -> PathBuf {
        self.0.join("bin/gramine-sgx")
    }

    /// Makes `folder` hold the test program, signed as `app`. With `stacks`, Gramine profiles it,
    /// with or without them.
    pub fn sign_shares(&self, folder: &Path, stacks: Option<bool>) -> Result<()> {
        const SIGN: &str = r#"
            touch scratch
            "$0/bin/gramine-manifest" $2 "$1" app.manifest
            "$0/bin/gramine-sgx-gen-private-key" key.pem
            "$0/bin/gramine-sgx-sign" --key key.pem --manifest app.manifest --output app.manifest.sgx
        "#;
        fs::create_dir_all(folder)?;
        Workloads::Program.build_as::<&str>(&folder.join("app"), &[])?;
        let is_python = |it: &PathBuf| it.join("graminelibos").is_dir();
        let folders = fs::read_dir(self.0.join("lib"))?.flatten().map(|it| it.path());
        let python = folders
            .flat_map(|it| ["site-packages", "dist-packages"].map(|name| it.join(name)))
            .filter(is_python);
        let mut sh = Command::new("sh");
        sh.args(["-ec", SIGN])
            .arg(&self.0)
            .arg(workspace_root().join("tests/gramine-app/app.manifest.template"));
        sh.arg(stacks.map(|it| format!("-Dprofile_stacks={it}")).unwrap_or_default());
        sh.env("PYTHONPATH", env::join_paths(python)?).current_dir(folder).capture().map(drop)
    }
}
