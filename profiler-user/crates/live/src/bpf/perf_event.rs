//! The perf events that we open.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::ids::{Cpu, Tid, nanos};
use sgxprof_core::sampler::record::SAMPLED_REGISTERS;

use super::{Capability, Privileges, Refusal, Ring};
use crate::tuning::RING_TIME;

const MAX_RING_BYTES: usize = 8 << 20;

/// This is room for about 2,000 records.
const CHANGE_RING_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct TimerOptions {
    pub period: Duration,
    /// How much of the user stack the kernel copies into each sample. It must be a multiple of 8.
    pub stack_bytes: u16,
    /// How many records of other events the ring needs room for.
    pub spare: usize,
}

pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Opens a `cpu-clock` event that takes samples. It needs no PMU, and
    /// unlike the hardware counters it keeps running inside an enclave.
    pub(super) fn timer(
        cpu: Cpu,
        options: TimerOptions,
        filter: BorrowedFd<'_>,
    ) -> Result<(Self, Ring)> {
        let mut attr = sampling(sys::PERF_COUNT_SW_CPU_CLOCK, options);
        attr.sample_period = nanos(options.period);
        attr.set_disabled(1);
        attr.set_exclude_idle(1);

        let samples = RING_TIME.div_duration_f64(options.period) as usize + 4 + options.spare;
        let bytes = samples * (usize::from(options.stack_bytes) + 1024);
        let (event, ring) = Self::with_ring(attr, cpu, bytes.min(MAX_RING_BYTES))?;
        Ok((event.with_program(filter)?, ring))
    }

    /// Opens a timer that interrupts the present CPU, and records nothing. A timer for our thread
    /// would make every context switch of the machine slower for a second.
    pub(super) fn own_timer(period: Duration) -> Result<Self> {
        let mut attr = software(sys::PERF_COUNT_SW_CPU_CLOCK);
        attr.sample_period = nanos(period);
        Self::open(attr, -1, nix::sched::sched_getcpu()? as i32)
    }

    /// Opens the event by which our programs write records of the same form to this timer's ring.
    pub(super) fn output(&self, cpu: Cpu, options: TimerOptions) -> Result<Self> {
        let mut attr = sampling(sys::PERF_COUNT_SW_BPF_OUTPUT, options);
        attr.sample_period = 1;
        attr.set_exclude_callchain_kernel(1);
        let event = Self::open(attr, -1, cpu.0 as i32)?;
        // SAFETY: both descriptors are open, and the ioctl takes no pointer.
        check(unsafe { ioctls::SET_OUTPUT(event.0.as_raw_fd(), self.0.as_raw_fd()) })?;
        Ok(event)
    }

    /// Runs `program` before the thread, or one that it starts, runs the instruction `at`.
    pub(super) fn breakpoint(thread: Tid, at: Addr, program: BorrowedFd<'_>) -> Result<Self> {
        let mut attr = trigger(sys::PERF_TYPE_BREAKPOINT, 0);
        (attr.bp_type, attr.bp_addr, attr.bp_len) = (sys::HW_BREAKPOINT_X, at.0, 8);
        attr.set_exclude_kernel(1);
        attr.set_inherit(1);
        attr.set_inherit_thread(1);
        attr.set_remove_on_exec(1);
        Self::open(attr, thread.0 as i32, -1)?.with_program(program)
    }

    pub(super) fn uprobe(
        thread: Tid,
        file: &File,
        offset: FileOffset,
        program: BorrowedFd<'_>,
    ) -> Result<Self> {
        let kind = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type");
        let mut attr = trigger(kind.context("the kernel has no uprobes")?.trim().parse()?, 0);
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        (attr.config1, attr.config2) = (path.as_ptr() as u64, offset.0);
        let opened = Self::open(attr, thread.0 as i32, -1).map_err(|error| {
            // The timers have opened, so this is the rule that some kernels have for uprobes alone.
            let lacking = Privileges::read().lacks(&[Capability::SysAdmin]);
            let lacking = lacking.filter(|_| error.is::<Refusal>());
            lacking.map_or(error, |name| anyhow!("on this kernel, uprobes need {name}"))
        });
        opened.context("cannot set a uprobe")?.with_program(program)
    }

    /// Runs `program` at the end of each page fault that needed no disk.
    pub(super) fn minor_faults(cpu: Cpu, program: BorrowedFd<'_>) -> Result<Self> {
        let attr = trigger(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS_MIN);
        Self::open(attr, -1, cpu.0 as i32)?.with_program(program)
    }

    fn with_program(self, program: BorrowedFd<'_>) -> Result<Self> {
        // SAFETY: both descriptors are open, and the ioctl takes no pointer.
        check(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd() as u32) })
            .context("cannot attach the eBPF program")?;
        Ok(self)
    }

    /// Opens an event without samples that reports forks, exits, names and new code mappings. It is
    /// running on return. Unless it is `prompt`, it wakes its reader only when a quarter of the ring
    /// is full.
    pub fn process_changes(cpu: Cpu, prompt: bool) -> Result<(Self, Ring)> {
        let mut attr = software(sys::PERF_COUNT_SW_DUMMY);
        attr.wakeup_watermark = if prompt { 1 } else { CHANGE_RING_BYTES as u32 / 4 };
        attr.set_watermark(1);
        attr.set_sample_id_all(1);
        attr.set_task(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        Self::with_ring(attr, cpu, CHANGE_RING_BYTES)
            .with_context(|| format!("cannot watch processes start and end on CPU {cpu}"))
    }

    /// `thread` or `cpu` is -1 for any.
    fn open(mut attr: perf_event_attr, thread: i32, cpu: i32) -> Result<Self> {
        let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is a whole, initialised structure of the size that it states.
        let fd = check(unsafe { perf_event_open(&raw mut attr, thread, cpu, -1, flags) })
            .map_err(|error| explain(error, Refusal::of_perf_event))?;
        // SAFETY: the call has just made this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    fn with_ring(attr: perf_event_attr, cpu: Cpu, ring_bytes: usize) -> Result<(Self, Ring)> {
        let event = Self::open(attr, -1, cpu.0 as i32)?;
        let ring = Ring::map(event.as_fd(), ring_bytes.next_power_of_two())
            .map_err(|error| explain(error, Refusal::of_ring))
            .context("cannot map the perf event's ring buffer")?;
        Ok((event, ring))
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the descriptor is open, and the ioctl takes no pointer.
        check(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// The next tick comes a whole `period` from now.
    pub fn set_period(&self, period: Duration) -> io::Result<()> {
        let period = nanos(period);
        // SAFETY: the descriptor is open, and the ioctl only reads the word, which outlives it.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), sys::PERIOD as _, &raw const period) })
            .map(drop)
    }

    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: the descriptor is open, and the ioctl takes no pointer.
        check(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn software(config: u32) -> perf_event_attr {
    let mut attr = perf_event_attr {
        type_: sys::PERF_TYPE_SOFTWARE,
        size: size_of::<perf_event_attr>() as u32,
        config: config.into(),
        sample_type: u64::from(sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME),
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attr.set_use_clockid(1);
    attr
}

/// Describes an event whose records are samples, in the form that the readers parse.
fn sampling(config: u32, options: TimerOptions) -> perf_event_attr {
    let mut attr = software(config);
    attr.sample_type |= u64::from(
        sys::PERF_SAMPLE_IP
            | sys::PERF_SAMPLE_CALLCHAIN
            | sys::PERF_SAMPLE_RAW
            | sys::PERF_SAMPLE_REGS_USER
            | sys::PERF_SAMPLE_STACK_USER,
    );
    attr.sample_regs_user = SAMPLED_REGISTERS;
    attr.sample_stack_user = options.stack_bytes.into();
    attr.wakeup_events = 1;
    attr.set_exclude_callchain_user(1);
    attr
}

/// Describes an event that only runs a program.
fn trigger(kind: u32, config: u32) -> perf_event_attr {
    let mut attr = perf_event_attr { type_: kind, ..software(config) };
    attr.sample_period = 1;
    attr
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn explain(error: io::Error, judge: fn(&Privileges, Errno) -> Option<Refusal>) -> anyhow::Error {
    let refusal =
        error.raw_os_error().and_then(|number| judge(&Privileges::read(), Errno::from_raw(number)));
    refusal.map_or_else(|| anyhow!(error), Into::into)
}
