//! Reads the kernel's memory, by running an eBPF program that copies it into a shared array.

use std::os::fd::AsFd;

use anyhow::Result;
use aya::maps::Map;
use aya::programs::ProgramFd;
use memmap2::MmapRaw;
use parking_lot::Mutex;
use sgxprof_core::addr::Addr;
use sgxprof_core::memory::{Memory, ReadError};
use sgxprof_ebpf::footprint::COPY_BYTES;

use super::commands;
use super::tick_arrays::map_array;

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
        let copy = self.copy.lock();
        let result = commands::run(self.on_copy.as_fd(), &mut [at.0, into.len() as u64]);
        if result.ok() != Some(1) || into.len() > copy.len() {
            return Err(ReadError::Unreadable);
        }
        // SAFETY: the bytes are inside the mapping, and only a run under this lock writes them.
        into.copy_from_slice(unsafe { std::slice::from_raw_parts(copy.as_ptr(), into.len()) });
        Ok(())
    }
}
