//! Reads the kernel's memory, by running an eBPF program that copies it into a shared array.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use aya::maps::Map;
use aya::programs::ProgramFd;
use memmap2::MmapRaw;
use parking_lot::Mutex;
use sgxprof_core::addr::Addr;
use sgxprof_core::memory::{Memory, ReadError};
use sgxprof_ebpf::footprint::COPY_BYTES;

use super::tick_arrays::map_array;

const BPF_PROG_TEST_RUN: libc::c_int = 10;

/// The start of `bpf_attr` for that command. aya runs only the programs that it owns.
#[repr(C)]
#[derive(Default)]
struct TestRun {
    program: u32,
    result: u32,
    unused: [u32; 8],
    context_len: u32,
    context_len_out: u32,
    context: u64,
}

pub struct KernelMemory {
    on_copy: ProgramFd,
    copy: Mutex<MmapRaw>,
}

impl KernelMemory {
    pub(super) fn new(on_copy: ProgramFd, copy: Map) -> Result<Self> {
        Ok(Self { on_copy, copy: Mutex::new(map_array::<[u8; COPY_BYTES]>(copy, 1)?) })
    }
}

impl Memory for KernelMemory {
    /// It reads a page at most.
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let (copy, arguments) = (self.copy.lock(), [at.0, into.len() as u64]);
        let mut run = TestRun {
            program: self.on_copy.as_fd().as_raw_fd() as u32,
            context_len: size_of_val(&arguments) as u32,
            context: arguments.as_ptr() as u64,
            ..TestRun::default()
        };
        // SAFETY: the struct and the arguments that it points to outlive the call, and have the stated lengths.
        let status = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut run, size_of::<TestRun>())
        };
        if status != 0 || run.result != 1 || into.len() > copy.len() {
            return Err(ReadError::Unreadable);
        }
        // SAFETY: the bytes are inside the mapping, and only a run under this lock writes them.
        into.copy_from_slice(unsafe { std::slice::from_raw_parts(copy.as_ptr(), into.len()) });
        Ok(())
    }
}
