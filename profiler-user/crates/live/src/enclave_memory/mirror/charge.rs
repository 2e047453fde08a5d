//! Who pays for an enclave's evicted pages.
//!
//! ksgxd charges them to the memory cgroup of the process that mapped the enclave last, which is
//! the mirror. So a mirror enters the target's cgroup first. Where it cannot, it lives only for as
//! long as nothing is evicted.

use std::fs::{self, File};
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sgxprof_core::ids::Pid;
use sgxprof_os::cgroup::MemoryCgroup;
use sgxprof_os::procfs;
use sgxprof_os::procfs::Namespace;

use crate::enclave_memory::pressure;

/// Where ksgxd cannot be seen, this much new shared memory in our own cgroup shows its work.
const TOLERATED_BYTES: u64 = 1 << 20;

static FIRST_SHARED_BYTES: LazyLock<Option<u64>> = LazyLock::new(own_shared_bytes);
static HAS_BEEN_CHARGED: AtomicBool = AtomicBool::new(false);

fn own_shared_bytes() -> Option<u64> {
    let stat = fs::read_to_string(MemoryCgroup::own_folder()?.join("memory.stat")).ok()?;
    stat.lines().find_map(|line| line.strip_prefix("shmem ")?.parse().ok())
}

/// Whether a mirror outside the target's cgroup still does no harm.
pub fn may_stay_in_own_cgroup() -> bool {
    let is_charged = || match pressure::can_see_paging() {
        true => pressure::has_paged_since_start(),
        false => (FIRST_SHARED_BYTES.zip(own_shared_bytes()))
            .is_none_or(|(first, now)| now > first + TOLERATED_BYTES),
    };
    if !HAS_BEEN_CHARGED.load(Relaxed) && is_charged() {
        HAS_BEEN_CHARGED.store(true, Relaxed);
    }
    !HAS_BEEN_CHARGED.load(Relaxed)
}

pub fn share_cgroup(a: Pid, b: Pid) -> bool {
    MemoryCgroup::of(a) == MemoryCgroup::of(b)
}

fn open_member_list(cgroup: &MemoryCgroup) -> Option<File> {
    File::options().write(true).open(cgroup.folder()?.join("cgroup.procs")).ok()
}

/// Moves this process to the target's memory cgroup, and returns whether it is there.
pub fn join_cgroup_of(target: Pid) -> bool {
    if !share_cgroup(procfs::own_pid(), target)
        && let Some(mut members) = MemoryCgroup::of(target).as_ref().and_then(open_member_list)
    {
        // The comparison below tells whether it has worked.
        let _ = members.write_all(b"0");
    }
    share_cgroup(procfs::own_pid(), target)
}

/// Whether mirrors could not enter the cgroups of other services. It changes nothing.
pub fn is_kept_out_of_cgroups() -> bool {
    MemoryCgroup::of(procfs::own_pid()).is_some_and(|own| {
        Namespace::Cgroup.inode_unless_initial().is_some()
            || open_member_list(&own.root()).is_none()
    })
}
