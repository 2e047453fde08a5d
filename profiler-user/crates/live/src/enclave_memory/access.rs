//! The two system calls that read another process.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::memory::{Memory, ReadError};
use sgxprof_os::procfs;
use syscalls::Sysno;

/// `/proc/pid/mem`, opened for reading only. In an enclave's pages the kernel turns each word
/// into an EDBGRD; no other interface reaches them. It reaches a device's registers too.
///
/// Read only addresses that are mapped. For any other, Linux 6.4 and later take the process's
/// `mmap_lock` for writing, which can deadlock even a mirror.
#[derive(Debug)]
pub struct MemoryFile {
    mem: File,
    /// It is tied to the same address space, and tells of its end without a lock.
    pagemap: File,
}

impl MemoryFile {
    pub fn open(pid: Pid) -> io::Result<Self> {
        // In this order, an `exec` between the two counts as the end.
        let pagemap = File::open(procfs::live_entry(pid, "pagemap"))?;
        Ok(Self { mem: File::open(procfs::live_entry(pid, "mem"))?, pagemap })
    }

    /// Whether the process has ended, or has called `exec`.
    pub fn is_gone(&self) -> bool {
        // While the address space lives, a read of less than one entry is refused.
        matches!(self.pagemap.read_at(&mut [0], 0), Ok(0))
    }
}

impl Memory for MemoryFile {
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
pub fn read_ordinary(thread: Tid, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
    let (thread, len) = (nix::unistd::Pid::from_raw(thread.0 as i32), into.len());
    let from = RemoteIoVec { base: at.0 as usize, len };
    match process_vm_readv(thread, &mut [io::IoSliceMut::new(into)], &[from]) {
        Ok(read) if read == len => Ok(()),
        Err(Errno::ESRCH) => Err(ReadError::Gone),
        _ => Err(ReadError::Unreadable),
    }
}
