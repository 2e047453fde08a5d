//! What user space tells the programs of the events, and what they send back with a stack.

use crate::convention::{Convention, Operand, Role};
use crate::counters::{Event, Key};
use crate::stack_selector::StackSelector;
use crate::thread::ThreadState;

/// The capacity of the maps of threads and of TCSs.
pub const MAX_THREADS: u32 = 1 << 14;
pub const MAX_PROCESSES: u32 = 1 << 14;
pub const MAX_SITES: u32 = 1 << 15;
pub const MAX_ENCLAVES: u32 = 1 << 12;
/// Each group stands for 2 MiB of an enclave.
pub const MAX_PAGE_GROUPS: u32 = 1 << 15;
/// The most descriptors of a poll that are kept.
pub const MAX_DESCRIPTORS: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Settings {
    /// A bit for each [`Event`] whose stacks are wanted.
    pub events: u32,
    pub own_pid: u32,
    pub slow_nanos: u64,
    /// How long a batch of samples should last.
    pub window_nanos: u64,
    /// This is zero under confidentiality lockdown, where aya turns a read of user memory into a forbidden one.
    pub may_read: u64,
    /// The number of Linux's own SGX device in the kernel's form, or 0 without one.
    pub sgx_device: u64,
}

/// The array `CPUS` has one for each CPU.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug)]
pub struct CpuState {
    /// User space sets this while the recording lasts.
    pub counting: u64,
    /// User space sets this to have stacks taken so many times less often.
    pub interval_factor: u64,
    /// The time that our threads have run here, and when the present one began, if any.
    pub own_time: u64,
    pub own_since: u64,
    pub selectors: [StackSelector; Event::ALL.len()],
}

/// A probed instruction. The key of `SITES` is a process and an address.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
pub struct Site {
    pub convention: Convention,
    /// Where a switchless call's number is.
    pub number: Operand,
    pub role: Role,
    /// Tells the process from an earlier one with its id. The key of `CALLS` is this and a TCS.
    pub attachment: u32,
}

/// An event whose stack is to be taken: the raw data of its record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct RawEvent {
    pub key: Key,
    pub tid: u32,
    /// How many events it stands for.
    pub weight: u32,
    pub nanos: u64,
    /// An ECALL's time in OCALLs, a wait's time spent runnable, or a fault's address.
    pub detail: u64,
    pub at: ThreadState,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Descriptor {
    /// These three are a `struct pollfd`.
    pub fd: i32,
    pub asked: u16,
    pub returned: u16,
    /// Its inode's mode, or [`Self::NO_MODE`].
    pub mode: u32,
}

impl Descriptor {
    pub const NO_MODE: u32 = u32::MAX;
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Poll {
    /// This is negative if the poll has no timeout.
    pub timeout_nanos: i64,
    pub count: u64,
    pub result: i64,
    /// How many of the descriptors could be read.
    pub kept: u64,
    pub descriptors: [Descriptor; MAX_DESCRIPTORS],
}

/// The raw data of a wait. It is sent as the thread gets a CPU again, when the kernel still takes
/// another for the running one. The record ends before `poll`, unless the wait was a poll.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct WaitRecord {
    pub event: RawEvent,
    /// The registers in the order of their DWARF numbers, and then rip.
    pub registers: [u64; 17],
    /// This is non-zero for a 32-bit process.
    pub is_32_bit: u64,
    pub poll: Poll,
}

/// The value of `WAITS`, whose key is a task's address.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Wait {
    pub record: WaitRecord,
    /// When the thread lost its CPU, or 0 while it has one.
    pub off_since: u64,
    /// When it was woken, or 0 if it has not slept.
    pub woken_at: u64,
    /// The `own_time` of the CPU that it left, at that moment.
    pub own_time: u64,
    pub cpu: u32,
    pub is_ours: u16,
    pub in_poll: u16,
    /// How many waits like this poll's have been counted.
    pub poll_number: u64,
}
