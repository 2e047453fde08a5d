//! The CPU time of processes that are gone, which `/proc` no longer tells.

use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_ebpf::Reaped;

use super::Change;
use super::tracers::trace;

pub struct ReapedProcesses(RingBuf<MapData>);

impl ReapedProcesses {
    /// `is_nested` says whether we run in another PID namespace than the initial one.
    pub(super) fn attach(ebpf: &mut Ebpf, is_nested: bool) -> Result<Self> {
        if is_nested {
            trace(ebpf, "on_exit", &["sched_process_exit"])?;
        }
        trace(ebpf, "on_free", &["sched_process_free"])?;
        Ok(Self(ebpf.take_map("REAPED").context("REAPED")?.try_into()?))
    }
}

impl Iterator for ReapedProcesses {
    type Item = (Time, Change);

    /// `None` means that there is no further one for now.
    fn next(&mut self) -> Option<Self::Item> {
        let bytes: [u8; size_of::<Reaped>()] = *self.0.next()?.first_chunk()?;
        let Reaped { time, cpu_nanos, pid } = bytemuck::must_cast(bytes);
        let (pid, cpu_time) = (Pid(pid as u32), Duration::from_nanos(cpu_nanos));
        Some((Time(time), Change::Reaped { pid, cpu_time }))
    }
}
