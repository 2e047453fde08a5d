//! Access to a real process, through `/proc` and two system calls that read its memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Tid, Time};
use sgxprof_core::memory::ReadError;
use sgxprof_os::procfs::device;
use sgxprof_os::{clock, procfs};
use syscalls::Sysno;

use super::access::{MirrorMemory, MirrorProcess, ProcessAccess};
use super::maps::TooManyMappings;
use super::mirror::{self, Mirror};
use super::pressure;
use super::read_problem::{self, NoMirror};
use super::spans::{self, Spans};
use super::stack_gap::StackGap;

#[derive(Debug)]
pub struct LinuxAccess {
    pid: Pid,
    file: MemoryFile,
    stack_gap: StackGap,
}

impl LinuxAccess {
    pub fn open(pid: Pid) -> io::Result<Self> {
        pressure::check_for_imminent_paging();
        Ok(Self { pid, file: MemoryFile::open(pid)?, stack_gap: StackGap::default() })
    }
}

impl ProcessAccess for LinuxAccess {
    fn is_gone(&self) -> bool {
        self.file.is_gone()
    }

    #[inline]
    fn read_directly(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.file.read(at, into)
    }

    #[inline]
    fn read_ordinary(&self, thread: Tid, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        if self.stack_gap.overlaps(thread, &(at..at.plus(into.len() as u64))) {
            return Err(ReadError::Unreadable);
        }
        read_unless_device(thread, at, into)
    }

    fn has_sgx_driver(&self) -> bool {
        device::has_driver()
    }

    fn find_span(&self, thread: Tid, at: Addr) -> Result<Option<Range<Addr>>, TooManyMappings> {
        spans::look_up(thread, at)
    }

    #[inline]
    fn has_paged_since_boot(&self) -> bool {
        pressure::has_paged_since_boot()
    }

    #[inline]
    fn has_paged_since_start(&self) -> bool {
        pressure::has_paged_since_start()
    }

    #[inline]
    fn check_for_paging(&self) {
        pressure::check_for_paging();
    }

    #[inline]
    fn is_paging_over(&self) -> bool {
        pressure::is_paging_over()
    }

    #[inline]
    fn is_known_to_preempt(&self) -> bool {
        pressure::is_known_to_preempt()
    }

    fn now(&self) -> Time {
        clock::now()
    }

    fn check_for_imminent_paging(&self) {
        pressure::check_for_imminent_paging();
    }

    fn find_out_preemption(&self) -> bool {
        pressure::find_out_preemption()
    }

    fn live_thread(&self) -> Tid {
        procfs::live_thread(self.pid)
    }

    fn spans(&self) -> Spans {
        Spans::of(self.pid)
    }

    fn descriptors(&self) -> Vec<RawFd> {
        device::descriptors(self.pid)
    }

    fn borrow_descriptors(&self, numbers: &[RawFd]) -> Vec<(RawFd, OwnedFd)> {
        if device::is_isgx() {
            return Vec::new();
        }
        mirror::borrow_devices(self.pid, numbers).unwrap_or_default()
    }

    fn start_mirror(&self) -> Result<Box<dyn MirrorProcess>, NoMirror> {
        Ok(Box::new(Mirror::start(self.pid)?))
    }

    fn may_mirror_in_own_cgroup(&self) -> bool {
        mirror::may_stay_in_own_cgroup()
    }

    fn report_missing_mirror(&self, why: NoMirror) {
        read_problem::note(self.pid, why);
    }
}

#[derive(Debug)]
pub struct LinuxMirrorMemory {
    file: MemoryFile,
    spans: Spans,
}

impl LinuxMirrorMemory {
    pub fn open(mirror: Pid) -> io::Result<Self> {
        Ok(Self { file: MemoryFile::open(mirror)?, spans: Spans::of(mirror) })
    }
}

impl MirrorMemory for LinuxMirrorMemory {
    #[inline]
    fn spans(&self) -> &Spans {
        &self.spans
    }

    #[inline]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.file.read(at, into)
    }

    fn is_gone(&self) -> bool {
        self.file.is_gone()
    }
}

/// This is `/proc/pid/mem`, opened for reading only. In an enclave's pages the kernel turns each word
/// into an EDBGRD; no other interface reaches them. It reaches a device's registers too.
///
/// Read only addresses that are mapped. For any other, Linux 6.4 and later take the process's
/// `mmap_lock` for writing, which can deadlock even a mirror.
#[derive(Debug)]
struct MemoryFile {
    mem: File,
    /// This file is tied to the same address space, and tells of its end without a lock.
    pagemap: File,
}

impl MemoryFile {
    fn open(pid: Pid) -> io::Result<Self> {
        // In this order, an `exec` between the two counts as the end.
        let pagemap = File::open(procfs::live_entry(pid, "pagemap"))?;
        Ok(Self { mem: File::open(procfs::live_entry(pid, "mem"))?, pagemap })
    }

    /// Whether the process has ended, or has called `exec`.
    fn is_gone(&self) -> bool {
        // While the address space lives, a read of less than one entry is refused.
        matches!(self.pagemap.read_at(&mut [0], 0), Ok(0))
    }

    #[inline]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let (file, to) = (self.mem.as_raw_fd() as usize, into.as_mut_ptr() as usize);
        // SAFETY: the descriptor is open, and the kernel writes only to `into`. libc's wrapper makes
        // each call a point of cancellation, which costs a sample 2%.
        match unsafe { syscalls::syscall4(Sysno::pread64, file, to, into.len(), at.0 as usize) } {
            Ok(len) if len == into.len() => Ok(()),
            Ok(0) => Err(ReadError::Gone),
            _ => Err(ReadError::Unreadable),
        }
    }
}

/// Reads ordinary memory. The kernel refuses the mappings of devices, enclaves among them.
/// It goes by the thread's id, and so knows nothing of `exec`.
#[inline]
fn read_unless_device(thread: Tid, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
    let (thread, len) = (nix::unistd::Pid::from_raw(thread.0 as i32), into.len());
    let from = RemoteIoVec { base: at.0 as usize, len };
    match process_vm_readv(thread, &mut [io::IoSliceMut::new(into)], &[from]) {
        Ok(read) if read == len => Ok(()),
        Err(Errno::ESRCH) => Err(ReadError::Gone),
        _ => Err(ReadError::Unreadable),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    use sgxprof_core::memory::Memory;

    use super::*;
    use crate::enclave_memory::ProcessMemory;

    #[test]
    fn the_program_that_follows_an_exec_is_not_read_for_the_first() {
        let script = "echo; read line; exec sh -c 'echo; read line'";
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (pid, mut lines) =
            (Pid(child.id()), BufReader::new(child.stdout.take().unwrap()).lines());
        let mut first_mapping = || {
            lines.next();
            procfs::mappings(pid)[0].0.range.start
        };
        let (before, memory) = (first_mapping(), ProcessMemory::open(pid).unwrap());
        assert!(memory.word(before).is_ok());
        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        assert_eq!(memory.word(first_mapping()), Err(ReadError::Gone));
        child.wait().unwrap();
    }
}
