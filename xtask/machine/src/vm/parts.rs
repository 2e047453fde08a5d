//! What every run needs: the SGX model, the guest's init and a QEMU that can load the model.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, ensure};

use super::qemu::option;
use crate::CargoBuild;
use crate::cache::path_from_env;
use crate::debian::{Packages, Suite, Tree};

const QEMU: &str = "qemu-system-x86_64";
/// The first release with version 7 of the plugin interface, for which the model is written.
const QEMU_SERIES: &str = "11.1";

pub(super) struct Parts {
    pub model: PathBuf,
    pub init: Vec<u8>,
    pub qemu: Qemu,
}

impl Parts {
    /// Builds and fetches them, once in a process.
    pub fn get() -> Result<&'static Self> {
        static PARTS: OnceLock<Parts> = OnceLock::new();
        static PREPARING: Mutex<()> = Mutex::new(());
        let _turn = PREPARING.lock();
        if let Some(parts) = PARTS.get() {
            return Ok(parts);
        }
        let model = CargoBuild::cdylib("sgx-model").release().build()?;
        let init = fs::read(build_init()?)?;
        let qemu = Qemu::find(&model)?;
        Ok(PARTS.get_or_init(|| Self { model, init, qemu }))
    }
}

fn build_init() -> Result<PathBuf> {
    let mut build = CargoBuild::bin("guest-init", "guest-init")
        .release()
        .rustc_arg("-Ctarget-feature=+crt-static")
        .rustc_arg("-Cstrip=symbols");
    if !has_static_libc() {
        // Fedora's compiler comes without one. `-B` finds Debian's, with its start-up files, and
        // the sysroot serves the absolute paths in its linker scripts.
        let libc = Packages::of(Suite::Bookworm).newest("libc6-dev").unpack()?;
        for (option, folder) in [("-B", "usr/lib/x86_64-linux-gnu/"), ("--sysroot=", "")] {
            let mut arg = OsString::from(format!("-Clink-arg={option}"));
            arg.push(libc.path(folder));
            build = build.rustc_arg(arg);
        }
    }
    build.build()
}

fn has_static_libc() -> bool {
    // The compiler repeats the bare name of a file that it does not find.
    let answer = Command::new("cc").arg("-print-file-name=libc.a").output();
    answer.is_ok_and(|answer| answer.stdout.starts_with(b"/"))
}

pub(super) enum Qemu {
    Installed(PathBuf),
    Unpacked(Tree),
}

impl Qemu {
    fn find(model: &Path) -> Result<Self> {
        if let Some(program) = path_from_env("SGXPROF_QEMU") {
            let name = program.display().to_string();
            return Self::Installed(program).tried(model).with_context(|| {
                format!(
                    "SGXPROF_QEMU is {name}, but QEMU {QEMU_SERIES} with plugins and 9p is needed"
                )
            });
        }
        Self::Installed(QEMU.into()).tried(model).or_else(|_| {
            let packages = Packages::of(Suite::TrixieBackports).newest("qemu-system-x86");
            let tree = packages.with_dependencies().without("ipxe-qemu").unpack()?;
            Self::Unpacked(tree).tried(model).with_context(|| {
                format!("Debian's QEMU does not suit; set SGXPROF_QEMU to a QEMU {QEMU_SERIES}")
            })
        })
    }

    pub fn command(&self) -> Command {
        let mut command = match self {
            Self::Installed(program) => Command::new(program),
            Self::Unpacked(tree) => {
                let mut command = tree.command(&format!("usr/bin/{QEMU}"));
                command.env("QEMU_MODULE_DIR", tree.path("usr/lib/x86_64-linux-gnu/qemu"));
                for firmware in ["usr/share/qemu", "usr/share/seabios"] {
                    command.arg("-L").arg(tree.path(firmware));
                }
                command
            }
        };
        command.args(["-nodefaults", "-no-user-config", "-display", "none"]);
        command
    }

    /// Starts it with the model and a 9p device. A version number would not tell whether it was
    /// built with them, nor whether a later release still takes the model.
    fn tried(self, model: &Path) -> Result<Self> {
        let mut child = (self.command())
            .args(["-machine", "q35", "-accel", "tcg", "-S", "-monitor", "stdio"])
            .args(["-fsdev", "local,id=f,path=/,security_model=none,readonly=on"])
            .args(["-device", "virtio-9p-pci,fsdev=f,mount_tag=f", "-plugin"])
            .arg(option("", &[("file", OsStr::new(model))]))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        // If it has exited already, its status tells why. The monitor drops what it has not read
        // when its input closes, so that stays open.
        let mut input = child.stdin.take().context("QEMU has no input")?;
        let _ = input.write_all(b"quit\n");
        let output = child.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "it ended with {}. {}", output.status, complaint.trim());
        Ok(self)
    }
}
