//! The machine that we run on, as `/proc` shows it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fs, io};

use nix::time::ClockId;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{KernelPid, Pid, Task, ThreadName, Tid, Time, nanos};
use sgxprof_core::image::Image;
use sgxprof_core::mapping::{Mapping, Permissions};
use sgxprof_os::cgroup::{Cgroup, container_of};
use sgxprof_os::procfs::{Stat, Status};
use sgxprof_os::target_fs::Root;
use sgxprof_os::{clock, procfs, vdso};

use super::{Birth, Machine, Origin, OwnIds};
use crate::enclave_memory::{Mirror, ProcessMemory};

pub struct Linux;

impl Machine for Linux {
    fn now(&self) -> Time {
        clock::now()
    }

    fn own_pid(&self) -> Pid {
        procfs::own_pid()
    }

    fn vdso(&self) -> Option<Arc<Image>> {
        vdso::own_vdso()
    }

    fn processes(&self) -> Vec<Pid> {
        procfs::all_processes().collect()
    }

    fn kernel_pid(&self, pid: Pid) -> Option<KernelPid> {
        static IS_THE_SAME: LazyLock<bool> = LazyLock::new(procfs::in_initial_pid_namespace);
        IS_THE_SAME.then_some(KernelPid(pid.0))
    }

    fn origin(&self, pid: Pid) -> Option<Origin> {
        let Stat { parent, started, .. } = Stat::of(pid)?;
        let uptime = Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?);
        let born = clock::now().minus(uptime.saturating_sub(started));
        Some(Origin { parent, birth: Birth(nanos(started)), born })
    }

    fn own_ids(&self, pid: Pid) -> Option<OwnIds> {
        let status = Status::of(pid)?;
        let last = |name| status.field(name)?.split_whitespace().last()?.parse().ok();
        Some(OwnIds { pid: last("NSpid").map_or(pid, Pid), user: last("Uid")? })
    }

    fn threads(&self, pid: Pid) -> Vec<(Tid, ThreadName)> {
        let named = |tid| Some((tid, procfs::thread_name(Task { pid, tid })?));
        procfs::threads(pid).filter_map(named).collect()
    }

    fn has_thread(&self, task: Task) -> bool {
        procfs::thread_name(task).is_some()
    }

    fn has_main_thread_ended(&self, pid: Pid) -> bool {
        procfs::live_thread(pid) != pid.main_thread()
    }

    fn cpu_time(&self, pid: Pid) -> Option<Duration> {
        procfs::cpu_time(pid)
    }

    fn is_in_cgroup(&self, pid: Pid, cgroup: &Cgroup) -> bool {
        cgroup.holds(pid)
    }

    fn container(&self, pid: Pid) -> Option<String> {
        container_of(pid)
    }

    fn is_mirror(&self, pid: Pid) -> bool {
        Mirror::is(pid)
    }

    fn mappings(&self, pid: Pid) -> Vec<(Mapping, Permissions)> {
        procfs::mappings(pid)
    }

    fn open_memory(&self, pid: Pid) -> Option<Arc<ProcessMemory>> {
        ProcessMemory::open(pid).ok().map(Arc::new)
    }

    fn program(&self, pid: Pid) -> Option<PathBuf> {
        fs::read_link(procfs::live_entry(pid, "exe")).ok()
    }

    fn command_line(&self, pid: Pid) -> Vec<PathBuf> {
        procfs::command_line(pid)
    }

    fn root(&self, pid: Pid) -> io::Result<Root> {
        Root::of(pid)
    }

    fn mount_namespace(&self, pid: Pid) -> Option<fs::File> {
        fs::File::open(procfs::live_entry(pid, "ns/mnt")).ok()
    }

    fn mapped_file(&self, pid: Pid, mapping: &Range<Addr>) -> PathBuf {
        procfs::live_entry(pid, &format!("map_files/{:x}-{:x}", mapping.start.0, mapping.end.0))
    }

    fn open_files(&self, pid: Pid, most: usize) -> Vec<PathBuf> {
        procfs::open_files(pid, most).collect()
    }
}
