//! Turns a machine's description into QEMU's command line.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use guest_init::Job;

use super::Vm;
use super::kernel::Kernel;
use super::parts::Parts;

/// The model keeps 2 MiB for itself at 1 GiB, and the EPC follows. All of it must lie below 2 GiB,
/// where QEMU's hole for devices may begin.
const MODEL_START_MIB: u32 = 1024;
const MODEL_SIZE_MIB: u32 = 2;
pub(super) const LARGEST_EPC_MIB: u32 = 1000;
pub(super) const LEAST_MEMORY_MIB: u32 = 2048;

/// No AVX, since the model saves x87 and SSE state only. Without xsaveopt Linux hangs at boot.
/// It has the SHA instructions, as server CPUs with SGX2 do.
/// TCG does not know the SGX bits, and sets them only when forced.
const CPU: &str = "Westmere,+xsave,+xsaveopt,+fsgsbase,+rdrand,+rdtscp,+sha-ni,+sgx,+sgxlc,\
                   x-force-features=on";

/// The files of one run. They have no names, so none is left behind when the caller is killed.
pub(super) struct RunFiles {
    pub initramfs: PathBuf,
    pub console: PathBuf,
    pub counters: PathBuf,
    pub qemu_log: PathBuf,
    _open: Vec<File>,
}

impl RunFiles {
    pub fn new() -> Result<Self> {
        let mut open = Vec::new();
        let mut create = || {
            let file = tempfile::tempfile()
                .context("cannot make a temporary file; set TMPDIR to a writable folder")?;
            let descriptor = file.as_raw_fd();
            open.push(file);
            anyhow::Ok(Path::new("/proc/self/fd").canonicalize()?.join(descriptor.to_string()))
        };
        Ok(Self {
            initramfs: create()?,
            console: create()?,
            counters: create()?,
            qemu_log: create()?,
            _open: open,
        })
    }
}

/// The caller adds the character device `port`, for the job and the reports.
pub(super) fn command(
    vm: &Vm,
    parts: &Parts,
    kernel: &Kernel,
    job: &Job,
    files: &RunFiles,
) -> Command {
    // The last CPUID leaf: that of the clock's rates, or else that of SGX.
    let level = if vm.slow_clock || vm.count_instructions { 0x15 } else { 0x12 };
    let mut qemu = parts.qemu.command();
    qemu.args(["-machine", "q35,smm=off,sata=off,smbus=off,i8042=off", "-no-reboot"])
        .args(["-accel", "tcg", "-cpu", &format!("{CPU},level={level}")])
        .args(["-smp", &vm.cpu_count().to_string()])
        .args(["-m", &vm.memory_mib.to_string()])
        .arg("-plugin")
        .arg(model(vm, &parts.model, &files.counters))
        .arg("-kernel")
        .arg(&kernel.image)
        .arg("-initrd")
        .arg(&files.initramfs)
        .args(["-append", &kernel_command_line(vm), "-chardev"])
        .arg(option("file,id=console", &[("path", files.console.as_ref())]))
        .args(["-serial", "chardev:console"])
        .args(["-device", "virtio-serial-pci,max_ports=2"])
        .args(["-device", "virtserialport,chardev=port"]);
    if vm.count_instructions {
        qemu.args(["-icount", "shift=0,sleep=off", "-rtc", "clock=vm"]);
    }
    share(&mut qemu, Job::ROOT_TAG, Path::new("/"), "on");
    for (index, folder) in job.writable.iter().enumerate() {
        share(&mut qemu, &Job::share_tag(index), folder, "off");
    }
    qemu
}

fn model(vm: &Vm, library: &Path, counters: &Path) -> OsString {
    let bytes = |mib: u32| OsString::from((u64::from(mib) << 20).to_string());
    let clock = match (vm.count_instructions, vm.slow_clock) {
        (true, _) => "instructions",
        (false, true) => "slow",
        (false, false) => "host",
    };
    option(
        "",
        &[
            ("file", library.as_ref()),
            ("microcode", &bytes(MODEL_START_MIB)),
            ("epc", &bytes(MODEL_START_MIB + MODEL_SIZE_MIB)),
            ("epc-size", &bytes(vm.epc_mib)),
            ("transition-cost", vm.transition_cost.to_string().as_ref()),
            ("clock", clock.as_ref()),
            ("counters", counters.as_ref()),
        ],
    )
}

fn kernel_command_line(vm: &Vm) -> String {
    let reserved = format!("memmap={}M${MODEL_START_MIB}M", MODEL_SIZE_MIB + vm.epc_mib);
    let mut args = vec![
        "console=ttyS0 loglevel=5 panic=-1",
        &reserved,
        // A busy host delays the guest's timers, which Linux would take for broken hardware.
        "no_timer_check tsc=reliable",
        // Each of these is slow when emulated, and guards against nothing here.
        "cryptomgr.notests init_on_alloc=0 rodata=off",
        // These take a tenth of a boot, to test an entropy source and to tidy the text of traces.
        "initcall_blacklist=jent_mod_init,trace_eval_init",
    ];
    // So are these, but a later argument could not turn them all back on.
    if !vm.kernel_args.iter().any(|arg| arg.contains("mitigations=")) {
        args.push("mitigations=off");
    }
    if vm.count_instructions {
        // Linux would check the HPET in a loop, which is slow while instructions are counted.
        args.push("hpet=disable");
    }
    args.extend(vm.kernel_args.iter().map(String::as_str));
    args.join(" ")
}

fn share(qemu: &mut Command, tag: &str, folder: &Path, read_only: &str) {
    let settings =
        format!("local,id={tag},security_model=none,multidevs=remap,readonly={read_only}");
    qemu.arg("-fsdev")
        .arg(option(&settings, &[("path", folder.as_ref())]))
        .args(["-device", &format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}")]);
}

/// `start`, then each `key=value`, joined by commas. A comma in a value is doubled.
pub(super) fn option(start: &str, values: &[(&str, &OsStr)]) -> OsString {
    let mut text = start.as_bytes().to_vec();
    for (key, value) in values {
        let separator = if text.is_empty() { "" } else { "," };
        text.extend(format!("{separator}{key}=").bytes());
        let pieces: Vec<_> = value.as_encoded_bytes().split(|&byte| byte == b',').collect();
        text.extend(pieces.join(&b",,"[..]));
    }
    OsString::from_vec(text)
}
