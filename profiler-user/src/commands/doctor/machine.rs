//! What the CPU, `/proc` and `/sys` say. A setting that cannot be read is `None`.

use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};
use sgxprof_live::bpf::{Privileges, online_cpus};
use sgxprof_loader::DEVICE;

/// The longest file is `/proc/cpuinfo`, and only its start is needed.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub cpu: Processor,
    pub driver: Driver,
    pub kernel: Kernel,
    pub rights: Privileges,
    pub security: Security,
}

#[derive(Clone, Debug, Default)]
pub struct Processor {
    /// Its model, its microcode, and how many are online.
    pub description: String,
    pub is_virtual: bool,
    pub has_sgx: bool,
    pub has_flc: bool,
    /// The CPU hides this and the next two while the firmware has SGX off.
    pub has_sgx1: bool,
    pub has_sgx2: bool,
    pub epc_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    /// Whether Linux's own driver runs, even if a container has no device for it.
    pub is_running: bool,
    /// Why the device does not open.
    pub refusal: Option<ErrorKind>,
    pub is_noexec: bool,
    pub out_of_tree: Option<&'static str>,
}

#[derive(Clone, Debug, Default)]
pub struct Kernel {
    /// The text that `uname -rv` prints.
    pub description: String,
    pub command_line: String,
    pub has_btf: bool,
    pub shows_addresses: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Security {
    /// The modes, with the present one in brackets.
    pub lockdown: Option<String>,
    pub ptrace_scope: Option<i32>,
    pub selinux_enforces: Option<bool>,
    pub has_apparmor: bool,
    /// This process's SELinux context or AppArmor profile.
    pub label: Option<String>,
}

impl Machine {
    pub fn read() -> Self {
        let device = File::options().read(true).write(true).open(DEVICE);
        let mut modules = ["isgx", "intel_sgx"].into_iter();
        let driver = Driver {
            is_running: Path::new("/sys/class/misc/sgx_enclave").exists(),
            refusal: device.err().map(|error| error.kind()),
            is_noexec: statvfs(DEVICE).is_ok_and(|dev| dev.flags().contains(FsFlags::ST_NOEXEC)),
            out_of_tree: modules.find(|name| Path::new("/sys/module").join(name).exists()),
        };
        let uname = ["/proc/sys/kernel/osrelease", "/proc/sys/kernel/version"];
        let kernel = Kernel {
            description: uname.map(|path| text(path).unwrap_or_default()).join(" "),
            command_line: text("/proc/cmdline").unwrap_or_default(),
            has_btf: Path::new("/sys/kernel/btf/vmlinux").exists(),
            shows_addresses: sgxprof_os::kernel::Kernel::running().is_some(),
        };
        let security = Security {
            lockdown: text("/sys/kernel/security/lockdown"),
            ptrace_scope: number("/proc/sys/kernel/yama/ptrace_scope"),
            selinux_enforces: number("/sys/fs/selinux/enforce").map(|value| value != 0),
            has_apparmor: text("/sys/module/apparmor/parameters/enabled").as_deref() == Some("Y"),
            label: text("/proc/self/attr/current"),
        };
        Self { cpu: processor(), driver, kernel, rights: Privileges::read(), security }
    }
}

fn processor() -> Processor {
    const SGX_LEAF: u32 = 0x12;
    let bit = |word: u32, number: u32| word >> number & 1 != 0;
    // A leaf that the CPU lacks answers with another's values.
    let features = (__cpuid(0).eax >= 7).then(|| __cpuid_count(7, 0));
    let has_sgx = features.is_some_and(|leaf| bit(leaf.ebx, 2));
    let is_virtual = bit(__cpuid(1).ecx, 31);
    let info = text("/proc/cpuinfo").unwrap_or_default();
    let mut parts = vec![field(&info, "model name").unwrap_or("an unknown CPU").to_owned()];
    parts.extend(field(&info, "microcode").map(|version| format!("microcode {version}")));
    parts.push(format!("{} online", online_cpus().map_or(1, |cpus| cpus.len())));
    parts.extend(is_virtual.then(|| "in a virtual machine".into()));
    Processor {
        description: parts.join(", "),
        is_virtual,
        has_sgx,
        has_flc: features.is_some_and(|leaf| bit(leaf.ecx, 30)),
        has_sgx1: has_sgx && bit(__cpuid_count(SGX_LEAF, 0).eax, 0),
        has_sgx2: has_sgx && bit(__cpuid_count(SGX_LEAF, 0).eax, 1),
        epc_bytes: sgxprof_os::epc::epc_bytes().unwrap_or(0),
    }
}

fn text(path: &str) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_matches(['\0', '\n', ' ']).to_owned())
}

fn number(path: &str) -> Option<i32> {
    text(path)?.parse().ok()
}

/// Returns the value of the first line `name: value`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}
