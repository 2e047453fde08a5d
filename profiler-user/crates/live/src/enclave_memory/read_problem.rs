//! Tells the user why enclaves go unread, and what would help.

use parking_lot::Mutex;
use sgxprof_core::ids::Pid;
use sgxprof_os::procfs::device;

use super::{mirror, pressure};

/// Why a process has no mirror.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoMirror {
    Closed,
    Forbidden,
    MainThreadGone,
    Cgroup,
    Isgx,
    AddressTaken,
    Slow,
    Failed,
}

/// A cause, and a whole sentence that says what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadProblem {
    pub cause: String,
    pub fix: String,
}

static LATEST: Mutex<Option<(Pid, NoMirror)>> = Mutex::new(None);

impl NoMirror {
    pub(super) fn notice(self, pid: Pid) -> String {
        let ReadProblem { cause, fix } = self.problem();
        format!(
            "An enclave of process {pid} is not read, so its samples show only [enclave]. This machine \
             may have evicted enclave pages, and a direct read could then hang it. sgxprof would read \
             the enclave through a helper process instead, but {cause}. {fix}"
        )
    }

    fn problem(self) -> ReadProblem {
        let (cause, fix) = match self {
            Self::Closed => (
                "the process has closed its descriptor of the SGX device",
                "Make the program keep that descriptor open, or record on a machine that has not evicted \
                 an enclave page since it booted.",
            ),
            Self::Forbidden => (
                "sgxprof may not borrow the process's descriptor of the SGX device",
                "Give sgxprof CAP_SYS_PTRACE, and allow the system call pidfd_getfd.",
            ),
            Self::MainThreadGone => (
                "the process's main thread has ended, and this kernel lets sgxprof borrow no other thread's \
                 descriptor of the SGX device",
                "Use Linux 6.9 or later.",
            ),
            Self::Cgroup => (
                "sgxprof cannot enter a target's memory cgroup, and would be charged for its evicted pages",
                "Run sgxprof as root or with CAP_DAC_OVERRIDE. In a container, it also needs \
                 --cgroupns=host and a writable /sys/fs/cgroup.",
            ),
            Self::Isgx => (
                "the driver isgx lets no second process map an enclave",
                "Use the driver in Linux 5.11 or later.",
            ),
            Self::AddressTaken => (
                "the enclave's addresses overlap sgxprof's own code",
                "Turn address randomisation on.",
            ),
            Self::Slow => (
                "mapping the enclave has taken over 10 s so far",
                "A recording starts to read the enclave once it is mapped. If its container is paused, \
                 resume it.",
            ),
            Self::Failed => ("the helper process has failed", "Run sgxprof with -v to see why."),
        };
        ReadProblem { cause: cause.into(), fix: fix.into() }
    }
}

pub(super) fn note(pid: Pid, why: NoMirror) {
    *LATEST.lock() = Some((pid, why));
}

fn without_preemption() -> ReadProblem {
    let build =
        nix::sys::utsname::uname().map(|kernel| kernel.version().to_string_lossy().into_owned());
    lack_of_preemption(
        pressure::can_see_paging(),
        build.is_ok_and(|build| build.contains("PREEMPT_DYNAMIC")),
    )
}

fn lack_of_preemption(sees_reclaimer: bool, is_dynamic: bool) -> ReadProblem {
    let (when, alternative) = match sees_reclaimer {
        true => ("while the EPC is short", ""),
        false => (
            "at all, since sgxprof cannot see from here when the EPC is short",
            " Or run sgxprof in the host's PID namespace.",
        ),
    };
    let fix = match is_dynamic {
        true => {
            "Boot with preempt=voluntary, or write that word to /sys/kernel/debug/sched/preempt."
        }
        false => {
            "Use a kernel that is built with CONFIG_PREEMPT_VOLUNTARY or CONFIG_PREEMPT_DYNAMIC."
        }
    };
    ReadProblem {
        cause: format!(
            "this kernel does not preempt, so a read could hang the machine, and enclaves are not read {when}"
        ),
        fix: format!("{fix}{alternative}"),
    }
}

/// What keeps enclaves from being read while the EPC is short, if the kernel does not preempt now.
pub fn of_preemption() -> Option<ReadProblem> {
    (!pressure::find_out_preemption()).then(without_preemption)
}

/// What would keep enclaves from getting the mirrors that they need once the EPC has been short.
pub fn of_mirrors() -> Option<ReadProblem> {
    let cgroup = || mirror::is_kept_out_of_cgroups().then_some(NoMirror::Cgroup);
    device::is_isgx().then_some(NoMirror::Isgx).or_else(cgroup).map(NoMirror::problem)
}

/// If some enclave has had to go unread, this says why, and what would help.
pub fn notice() -> Option<String> {
    if pressure::has_paged_without_preemption() {
        let ReadProblem { cause, fix } = without_preemption();
        return Some(format!("Some samples show only [enclave]: {cause}. {fix}"));
    }
    let (pid, why) = (*LATEST.lock())?;
    Some(why.notice(pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boot_option_is_advised_only_to_a_kernel_that_has_it() {
        let advises = |is_dynamic| lack_of_preemption(true, is_dynamic).fix.contains("preempt=");
        assert!(advises(true) && !advises(false));
        assert!(lack_of_preemption(false, true).fix.contains("PID namespace"));
    }
}
