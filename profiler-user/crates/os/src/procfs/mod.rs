//! What `/proc` tells of a process. Any of them can end at any moment, so most answers are optional.

pub mod device;
mod namespaces;
mod status;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sgxprof_core::ids::{Pid, Task, ThreadName, Tid};
use sgxprof_core::mapping::{Mapping, Permissions, RawMapping};

use self::device::EnclaveRecognizer;
pub use self::namespaces::{HOST_PID_ADVICE, Namespace, check_proc_mount, namespace_hint};
pub use self::status::{Stat, Status};

const MAX_COMMAND_LINE_BYTES: u64 = 256 << 10;

pub fn entry(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

/// Returns the main thread, or another one if the main thread has ended.
pub fn live_thread(pid: Pid) -> Tid {
    let is_live = |tid: &Tid| !has_exited(Task { pid, tid: *tid });
    let main = pid.main_thread();
    Some(main).filter(is_live).or_else(|| threads(pid).find(is_live)).unwrap_or(main)
}

/// Whether a thread has given up its memory, its files and its root.
fn has_exited(Task { pid, tid }: Task) -> bool {
    let program = fs::read_link(entry(pid, &format!("task/{tid}/exe")));
    program.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// Returns the path of an entry through a live thread. Some entries, such as `maps`, `fd` and `root`,
/// are empty for a thread that has exited.
pub fn live_entry(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", live_thread(pid)).into()
}

fn numbers_in(folder: &Path) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all_processes() -> impl Iterator<Item = Pid> {
    numbers_in(Path::new("/proc")).map(Pid)
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Tid> {
    numbers_in(&entry(pid, "task")).map(Tid)
}

pub fn thread_name(task: Task) -> Option<ThreadName> {
    let name = fs::read(entry(task.pid, &format!("task/{}/comm", task.tid))).ok()?;
    Some(ThreadName::new(name.strip_suffix(b"\n").unwrap_or(&name)))
}

/// Returns in bytes what a line of our own `status` states, such as `VmRSS:`.
pub fn own_memory(line: &str) -> Option<u64> {
    Status::own()?.number(line.trim_end_matches(':')).map(|kibibytes: u64| kibibytes << 10)
}

pub fn parent(pid: Pid) -> Option<Pid> {
    Stat::of(pid).map(|stat| stat.parent)
}

pub fn kernel_thread(name: &str) -> Option<Pid> {
    const KTHREADD: Pid = Pid(2);
    let name_of = |pid: Pid| thread_name(Task { pid, tid: pid.main_thread() });
    let is_named = |pid| name_of(pid).is_some_and(|found| found.bytes() == name.as_bytes());
    all_processes().find(|pid| is_named(*pid) && parent(*pid) == Some(KTHREADD))
}

pub fn cpu_time(pid: Pid) -> Option<Duration> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.0 as i32));
    Some(clock.ok()?.now().ok()?.into())
}

/// The process that `id` is, or is a thread of.
pub fn process_of(id: Pid) -> Option<Pid> {
    Status::of(id)?.number("Tgid").map(Pid)
}

/// Shows `visit` each mapping in order, and whether it is an enclave's.
pub fn for_each_mapping(pid: Pid, mut visit: impl FnMut(RawMapping, bool)) {
    let thread = live_thread(pid);
    let Ok(file) = File::open(format!("/proc/{thread}/maps")) else { return };
    let (mut maps, mut line, mut recognizer) =
        (BufReader::new(file), Vec::new(), EnclaveRecognizer::new(thread));
    while maps.read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        if let Some(mapping) = RawMapping::parse(line.strip_suffix(b"\n").unwrap_or(&line)) {
            let is_enclave = recognizer.is_enclave(&mapping);
            visit(mapping, is_enclave);
        }
        line.clear();
    }
}

pub fn mappings(pid: Pid) -> Vec<(Mapping, Permissions)> {
    let mut all = Vec::new();
    for_each_mapping(pid, |mapping, is_enclave| {
        let permissions = mapping.permissions;
        all.push((mapping.into_mapping(is_enclave), permissions));
    });
    all
}

pub fn command_line(pid: Pid) -> Vec<PathBuf> {
    let mut bytes = Vec::new();
    if let Ok(file) = File::open(live_entry(pid, "cmdline")) {
        // What was read before an error is still of use.
        let _ = file.take(MAX_COMMAND_LINE_BYTES).read_to_end(&mut bytes);
    }
    let words = bytes.split(|byte| *byte == 0).filter(|word| !word.is_empty());
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}

/// Returns paths that lead to the process's open files, up to `most` of them.
pub fn open_files(pid: Pid, most: usize) -> impl Iterator<Item = PathBuf> {
    let folder = live_entry(pid, "fd");
    numbers_in(&folder).take(most).map(move |fd| folder.join(fd.to_string()))
}

/// Whether our process ids are the ones that eBPF's helpers give.
pub fn in_initial_pid_namespace() -> bool {
    Namespace::Pid.inode_unless_initial().is_none()
}

pub fn pidfd(pid: Pid) -> io::Result<OwnedFd> {
    open_pidfd(pid.main_thread(), 0)
}

/// Opens a pidfd for a thread that lives. Any thread but the main one needs Linux 6.9.
pub fn pidfd_of_live_thread(pid: Pid) -> io::Result<OwnedFd> {
    const PIDFD_THREAD: libc::c_int = libc::O_EXCL;
    let thread = live_thread(pid);
    open_pidfd(thread, if thread == pid.main_thread() { 0 } else { PIDFD_THREAD })
}

fn open_pidfd(thread: Tid, flags: libc::c_int) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::syscall(libc::SYS_pidfd_open, thread.0, flags) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the call has just made this descriptor, and nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}

pub fn own_pid() -> Pid {
    Pid(std::process::id())
}
