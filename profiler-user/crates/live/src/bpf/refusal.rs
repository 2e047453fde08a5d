//! Finds out why the kernel has refused something. It gives one error number for many causes.

use nix::errno::Errno;
use sgxprof_core::text::memory_size;

use super::privileges::{Capability, Privileges};

/// Why the kernel has refused. Its text names the cause, and then the fix.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}. {}", self.cause(), self.fix())]
pub enum Refusal {
    OrdinaryUser,
    UserNamespace,
    /// These capabilities are missing.
    Capabilities(String),
    /// The eBPF maps exceed this limit on locked memory, in bytes.
    MapsDoNotFit(u64),
    /// The ring buffers exceed this limit on locked memory, in bytes.
    RingsDoNotFit(u64),
    Paranoid(i32),
    Forbidden(SystemCall),
    NoSuchCall(SystemCall),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum SystemCall {
    Bpf,
    PerfEventOpen,
}

impl Refusal {
    pub(super) fn of_programs(error: &anyhow::Error) -> Option<Self> {
        const NO_COMMAND: libc::c_int = -1;
        let causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
        let errno = causes.filter_map(std::io::Error::raw_os_error).next().map(Errno::from_raw);
        // SAFETY: the kernel reads nothing of an argument whose length is 0.
        let answer = Errno::result(unsafe { libc::syscall(libc::SYS_bpf, NO_COMMAND, 0, 0) });
        Self::judge_programs(&Privileges::read(), errno, answer.err())
    }

    /// `errno_of_invalid_command` is EINVAL if nothing keeps the system call from reaching the kernel.
    fn judge_programs(
        privileges: &Privileges,
        errno: Option<Errno>,
        errno_of_invalid_command: Option<Errno>,
    ) -> Option<Self> {
        Self::of_identity(privileges).or(
            match (errno, errno_of_invalid_command, privileges.memlock_bytes) {
                (_, Some(Errno::ENOSYS), _) => Some(Self::NoSuchCall(SystemCall::Bpf)),
                (Some(Errno::EPERM), Some(Errno::EINVAL), Some(limit)) => {
                    Some(Self::MapsDoNotFit(limit))
                }
                (Some(Errno::EPERM), ..) | (_, Some(Errno::EPERM | Errno::EACCES), _) => {
                    Some(Self::Forbidden(SystemCall::Bpf))
                }
                _ => None,
            },
        )
    }

    pub(super) fn of_perf_event(privileges: &Privileges, errno: Errno) -> Option<Self> {
        // The levels above 2 are a patch of Debian's and Ubuntu's, which asks for CAP_SYS_ADMIN.
        let paranoid = privileges
            .perf_event_paranoid
            .filter(|level| *level > 2 && !privileges.has(Capability::SysAdmin));
        match (errno, paranoid) {
            (Errno::ENOSYS, _) => Some(Self::NoSuchCall(SystemCall::PerfEventOpen)),
            (Errno::EACCES, Some(level)) => {
                Self::of_identity(privileges).or(Some(Self::Paranoid(level)))
            }
            (Errno::EACCES | Errno::EPERM, _) => {
                Self::of_identity(privileges).or(Some(Self::Forbidden(SystemCall::PerfEventOpen)))
            }
            _ => None,
        }
    }

    pub(super) fn of_ring(privileges: &Privileges, errno: Errno) -> Option<Self> {
        privileges.memlock_bytes.filter(|_| errno == Errno::EPERM).map(Self::RingsDoNotFit)
    }

    /// Finds what rules out any recording by this process.
    pub(super) fn of_identity(privileges: &Privileges) -> Option<Self> {
        if privileges.in_user_namespace {
            Some(Self::UserNamespace)
        } else if privileges.are_ordinary() {
            Some(Self::OrdinaryUser)
        } else {
            privileges.lacks(&Capability::TO_SAMPLE).map(Self::Capabilities)
        }
    }

    pub fn cause(&self) -> String {
        match self {
            Self::OrdinaryUser => "recording needs root, to load eBPF programs".into(),
            Self::UserNamespace => {
                "in a user namespace, not even root may load eBPF programs".into()
            }
            Self::Capabilities(names) => {
                format!("sgxprof lacks {names}, and so cannot load eBPF programs")
            }
            Self::MapsDoNotFit(limit) => format!(
                "the eBPF maps do not fit in {} of locked memory, which is the limit for them on this kernel",
                memory_size(*limit)
            ),
            Self::RingsDoNotFit(limit) => {
                format!("the sample buffers do not fit in {} of locked memory", memory_size(*limit))
            }
            Self::Paranoid(level) => format!(
                "perf_event_paranoid is {level}, at which this kernel does not accept CAP_PERFMON"
            ),
            Self::Forbidden(call) => {
                format!("a seccomp filter or a security module forbids the system call {call}")
            }
            Self::NoSuchCall(call) => {
                format!("the kernel has no system call {call}, or a sandbox hides it")
            }
        }
    }

    pub fn fix(&self) -> String {
        match self {
            Self::OrdinaryUser => format!(
                "Run it with sudo, or give it {}",
                Privileges::default().lacks(&Capability::USUAL).unwrap_or_default()
            ),
            Self::UserNamespace => {
                "Run it as the host's root, outside any rootless container".into()
            }
            Self::Capabilities(_) => {
                "Grant what is missing; for a container, use --cap-add or --privileged".into()
            }
            Self::MapsDoNotFit(_) => {
                format!("Raise `ulimit -l`, or give sgxprof {}", Capability::SysResource)
            }
            Self::RingsDoNotFit(_) => {
                format!("Raise `ulimit -l`, give sgxprof {}, or lower -F", Capability::IpcLock)
            }
            Self::Paranoid(_) => format!(
                "Run `sysctl kernel.perf_event_paranoid=2` as root, or give sgxprof {}",
                Capability::SysAdmin
            ),
            Self::Forbidden(_) => {
                "Allow bpf and perf_event_open, as a privileged container does".into()
            }
            Self::NoSuchCall(_) => {
                "Run it on a kernel with CONFIG_BPF_SYSCALL and CONFIG_PERF_EVENTS".into()
            }
        }
    }
}

impl std::error::Error for Refusal {}

#[cfg(test)]
mod tests {
    use Errno::{EACCES, EINVAL, ENOMEM, ENOSYS, EPERM};

    use super::*;

    fn with(capabilities: &[Capability]) -> Privileges {
        Privileges {
            capabilities: capabilities.iter().map(|capability| 1 << *capability as u32).sum(),
            memlock_bytes: Some(4096),
            perf_event_paranoid: Some(3),
            ..Privileges::default()
        }
    }

    #[test]
    fn one_error_number_is_put_down_to_each_of_its_causes() {
        let judge = |privileges: &Privileges, errno, errno_of_invalid_command| {
            Refusal::judge_programs(privileges, Some(errno), Some(errno_of_invalid_command))
        };
        let enough = with(&Capability::TO_SAMPLE);
        assert_eq!(judge(&with(&[]), EPERM, EINVAL), Some(Refusal::OrdinaryUser));
        assert_eq!(
            judge(&with(&[Capability::Bpf]), EPERM, EINVAL),
            Some(Refusal::Capabilities("CAP_PERFMON".into()))
        );
        let rootless = Privileges { in_user_namespace: true, ..enough.clone() };
        assert_eq!(judge(&rootless, EPERM, EINVAL), Some(Refusal::UserNamespace));
        assert_eq!(judge(&enough, EPERM, EINVAL), Some(Refusal::MapsDoNotFit(4096)));
        assert_eq!(judge(&enough, EPERM, EPERM), Some(Refusal::Forbidden(SystemCall::Bpf)));
        assert_eq!(judge(&enough, ENOSYS, ENOSYS), Some(Refusal::NoSuchCall(SystemCall::Bpf)));
        // The verifier's answer to a program that is too new for it.
        assert_eq!(judge(&enough, EACCES, EINVAL), None);
    }

    #[test]
    fn paranoia_is_blamed_only_where_it_can_be_the_cause() {
        let (enough, admin) = (with(&Capability::TO_SAMPLE), with(&[Capability::SysAdmin]));
        let forbidden = Some(Refusal::Forbidden(SystemCall::PerfEventOpen));
        assert_eq!(Refusal::of_perf_event(&enough, EACCES), Some(Refusal::Paranoid(3)));
        assert_eq!(Refusal::of_perf_event(&enough, EPERM), forbidden);
        assert_eq!(Refusal::of_perf_event(&admin, EACCES), forbidden);
        assert_eq!(Refusal::of_perf_event(&enough, EINVAL), None);
        assert_eq!(Refusal::of_ring(&enough, ENOMEM), None);
    }
}
