//! What this process is allowed, as far as the kernel says so before anything is tried.
//! docs/containers.md has the smallest set.

use std::fs;

use nix::sys::resource::{Resource, getrlimit};
use sgxprof_os::procfs;
use sgxprof_os::procfs::{Namespace, Status};

/// Each has the number that Linux gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(prefix = "CAP_", serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Capability {
    DacOverride = 1,
    DacReadSearch = 2,
    IpcLock = 14,
    SysPtrace = 19,
    SysAdmin = 21,
    SysNice = 23,
    SysResource = 24,
    Syslog = 34,
    Perfmon = 38,
    Bpf = 39,
}

impl Capability {
    /// Without these, nothing is recorded.
    pub const TO_SAMPLE: [Self; 2] = [Self::Bpf, Self::Perfmon];
    /// Without these, no other user's memory or files open.
    pub const TO_READ: [Self; 2] = [Self::SysPtrace, Self::DacReadSearch];
    /// These add the capabilities that confirm more stacks and name the kernel's frames.
    pub const USUAL: [Self; 6] = [
        Self::Bpf,
        Self::Perfmon,
        Self::SysPtrace,
        Self::DacReadSearch,
        Self::SysNice,
        Self::Syslog,
    ];

    /// Returns the wider capability that the kernel accepts in its place.
    fn substitute(self) -> Self {
        match self {
            Self::Bpf | Self::Perfmon => Self::SysAdmin,
            Self::DacReadSearch => Self::DacOverride,
            other => other,
        }
    }
}

/// What this process is allowed. A setting that cannot be read is `None`.
#[derive(Clone, Debug, Default)]
pub struct Privileges {
    pub is_root: bool,
    /// This has a bit for each effective capability.
    pub capabilities: u64,
    pub in_user_namespace: bool,
    pub in_pid_namespace: bool,
    pub has_seccomp: bool,
    /// `None` means that there is no limit.
    pub memlock_bytes: Option<u64>,
    pub perf_event_paranoid: Option<i32>,
    pub kptr_restrict: Option<i32>,
}

impl Privileges {
    pub fn read() -> Self {
        let setting = |name: &str| {
            fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
        };
        let status = Status::own();
        let memlock = getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft);
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            capabilities: status.as_ref().and_then(Status::capabilities).unwrap_or(0),
            in_user_namespace: Namespace::User.inode_unless_initial().is_some(),
            in_pid_namespace: Namespace::Pid.inode_unless_initial().is_some(),
            has_seccomp: status
                .is_some_and(|status| status.field("Seccomp").is_some_and(|mode| mode != "0")),
            memlock_bytes: memlock.filter(|bytes| *bytes != libc::RLIM_INFINITY),
            perf_event_paranoid: setting("perf_event_paranoid"),
            kptr_restrict: setting("kptr_restrict"),
        }
    }

    pub fn has(&self, capability: Capability) -> bool {
        [capability, capability.substitute()]
            .iter()
            .any(|enough| self.capabilities >> *enough as u32 & 1 != 0)
    }

    /// Returns the names of the wanted capabilities that are missing, if any are.
    pub fn lacks(&self, wanted: &[Capability]) -> Option<String> {
        let missing =
            wanted.iter().filter(|capability| !self.has(**capability)).map(ToString::to_string);
        Some(Vec::from_iter(missing).join(", ")).filter(|names| !names.is_empty())
    }

    /// Whether nobody has set out to let this process record.
    pub fn are_ordinary(&self) -> bool {
        !self.is_root && !Capability::TO_SAMPLE.iter().any(|needed| self.has(*needed))
    }

    /// Why some processes cannot be read, or not even seen.
    pub fn blind_spots(&self) -> impl Iterator<Item = String> + use<> {
        let unreadable = self.lacks(&Capability::TO_READ).map(|names| {
            format!(
                "Without {names}, only this user's own processes can be read. Other users' processes \
                 get no stacks or names, and their enclaves may be missed. Grant what is missing, or use sudo."
            )
        });
        let unseen = self.in_pid_namespace.then(|| {
            format!(
                "Only the processes of this PID namespace can be seen. {}",
                procfs::HOST_PID_ADVICE
            )
        });
        unreadable.into_iter().chain(unseen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capabilities_have_the_names_that_linux_gives_them() {
        let names =
            "CAP_BPF, CAP_PERFMON, CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH, CAP_SYS_NICE, CAP_SYSLOG";
        assert_eq!(Privileges::default().lacks(&Capability::USUAL).unwrap(), names);
    }
}
