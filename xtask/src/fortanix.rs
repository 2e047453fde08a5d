//! Builds `tests/fortanix-app` as a Fortanix EDP enclave, and as an ordinary program to compare with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use machine::{cached_folder, target_dir, workspace_root};

use crate::process::{Run, cargo};
use crate::rust_src::{RustSrc, rustc_version};
use crate::tools;
use crate::workloads::c_compiler;

const TARGET: &str = "x86_64-fortanix-unknown-sgx";
const LIBUNWIND: &str = "src/llvm-project/libunwind";

/// The built program, and what runs it.
#[derive(Clone)]
pub struct FortanixApp {
    pub runner: PathBuf,
    pub sgxs: PathBuf,
    pub elf: PathBuf,
    /// The same source, built for this machine.
    pub native: PathBuf,
}

impl FortanixApp {
    pub fn build() -> Result<Self> {
        let (tools, rust_src) = (tools::fortanix_tools()?, RustSrc::with(LIBUNWIND)?);
        let libunwind = libunwind(&rust_src.root().join(LIBUNWIND))?;
        in_app(&mut rust_src.cargo("rustc", TARGET, "std,panic_unwind"))
            .args(["--release", "--locked", "--", "-L"])
            .arg(libunwind)
            .capture()?;
        in_app(&mut cargo()).args(["build", "--release", "--locked"]).capture()?;

        let elf = app_target_dir().join(TARGET).join("release/fortanix-app");
        // Under cargo, Fortanix's tools put the .sgxs beside the ELF file in the same way.
        let sgxs = elf.with_added_extension("sgxs");
        let draft = tempfile::NamedTempFile::new_in(app_target_dir())?;
        Command::new(tools.join("ftxsgx-elf2sgxs"))
            .arg(&elf)
            .args([
                "--heap-size",
                "0x400000",
                "--stack-size",
                "0x40000",
                "--threads",
                "10",
                "--debug",
                "--output",
            ])
            .arg(draft.path())
            .capture()?;
        crate::workloads::replace_if_changed(draft.path(), &sgxs)?;
        let native = app_target_dir().join("release/fortanix-app");
        Ok(Self { runner: tools.join("ftxsgx-runner"), sgxs, elf, native })
    }
}

/// Points a cargo command at the app, which is a workspace of its own.
pub fn in_app(cargo: &mut Command) -> &mut Command {
    cargo
        .current_dir(workspace_root().join("tests/fortanix-app"))
        .env("CARGO_TARGET_DIR", app_target_dir())
}

fn app_target_dir() -> PathBuf {
    target_dir().join("fortanix")
}

/// The folder of a `libunwind.a` for the target. `-Zbuild-std` builds only the Rust parts of std.
fn libunwind(source: &Path) -> Result<PathBuf> {
    const FLAGS: &str = "-c -O2 -fPIC -ffreestanding -fno-stack-protector -fvisibility=hidden -funwind-tables \
        -U_FORTIFY_SOURCE -DNDEBUG -DRUST_SGX=1 -D_LIBUNWIND_IS_BAREMETAL -D_LIBUNWIND_IS_NATIVE_ONLY";
    const C: &str = "-std=c99 -fexceptions";
    const FILES: [(&str, &str); 6] = [
        ("UnwindLevel1.c", C),
        ("UnwindLevel1-gcc-ext.c", C),
        ("UnwindRustSgx.c", C),
        ("UnwindRegistersRestore.S", ""),
        ("UnwindRegistersSave.S", ""),
        ("libunwind.cpp", "-std=c++17 -nostdinc++ -fno-exceptions -fno-rtti"),
    ];
    cached_folder(&format!("libunwind-sgx-{}", rustc_version()?), |folder| {
        for (file, language) in FILES {
            let object = folder.join(file).with_extension("o");
            c_compiler()
                .args(FLAGS.split_whitespace().chain(language.split_whitespace()))
                .arg("-I")
                .args([
                    source.join("include"),
                    source.join("src").join(file),
                    "-o".into(),
                    object.clone(),
                ])
                .capture()
                .context("cannot build libunwind, which needs a C and a C++ compiler")?;
            Command::new("ar").arg("crs").args([&folder.join("libunwind.a"), &object]).capture()?;
            fs::remove_file(object)?;
        }
        Ok(())
    })
}
