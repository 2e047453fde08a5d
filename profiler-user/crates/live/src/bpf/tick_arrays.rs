//! The eBPF arrays that readers see as plain memory, without a system call.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Result, bail};
use aya::maps::Map;
use bytemuck::AnyBitPattern;
use memmap2::{MmapOptions, MmapRaw};
use sgxprof_core::ids::Cpu;
use sgxprof_ebpf::{MIGRATION_BUCKETS, Tick};

/// Each CPU's latest tick, and when each thread last changed CPU.
pub struct TickArrays {
    ticks: MmapRaw,
    migrations: MmapRaw,
}

impl TickArrays {
    pub(super) fn map(ticks: Map, cpus: usize, migrations: Map) -> Result<Self> {
        Ok(Self {
            ticks: map_array::<Tick>(ticks, cpus)?,
            migrations: map_array::<u64>(migrations, MIGRATION_BUCKETS as usize)?,
        })
    }

    pub fn latest_tick(&self, cpu: Cpu) -> Tick {
        element(&self.ticks, cpu.0)
    }

    /// Whether the thread of `tick` may have been moved to another CPU since.
    pub fn migrated_since(&self, tick: &Tick) -> bool {
        element::<u64>(&self.migrations, tick.bucket) != tick.migrated_at
    }
}

pub(super) fn map_array<T>(map: Map, len: usize) -> Result<MmapRaw> {
    let Map::Array(array) = map else { bail!("a shared map is not an array") };
    let fd = array.fd().as_fd().as_raw_fd();
    Ok(MmapOptions::new().len(len * size_of::<T>()).populate().map_raw(fd)?)
}

pub(super) fn element<T: AnyBitPattern>(array: &MmapRaw, index: u32) -> T {
    assert!((index as usize) < array.len() / size_of::<T>());
    // SAFETY: the element is inside the page-aligned mapping, and any bytes are a valid `T`. The
    // kernel writes it, so the read is volatile.
    unsafe { array.as_ptr().cast::<T>().add(index as usize).read_volatile() }
}
