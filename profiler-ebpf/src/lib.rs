//! What the kernel programs and user space agree on: the layout of their shared maps, and the
//! decisions that both sides take. All of it builds and is tested on the host.

#![no_std]

/// Defines an enum that passes between the kernel and user space as a number.
macro_rules! numbered {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])* $variant:ident $(= $value:literal)?,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$doc])* $variant $(= $value)?,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn of(number: impl Into<u64>) -> Option<Self> {
                let number = number.into();
                Self::ALL.iter().copied().find(|variant| *variant as u64 == number)
            }
        }
    };
}

pub mod convention;
pub mod counters;
pub mod events;
pub mod footprint;
pub mod kernel;
pub mod stack_selector;
pub mod thread;

use thread::ThreadState;

/// The ENCLU leaf that an asynchronous exit (AEX) leaves in rax.
pub const ERESUME: u64 = 3;
/// The ENCLU leaf that is still in rax after a synchronous exit.
pub const EEXIT: u64 = 4;

/// The bit of rflags that lets an instruction run although it has a breakpoint.
pub const RESUME_FLAG: u64 = 1 << 16;

/// The registers that tell whether a thread has just left an enclave.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExitRegisters {
    pub rax: u64,
    pub rbx: u64,
    pub rcx: u64,
    pub rip: u64,
    /// The bitwise OR of rdx, rsi, rdi and r8 to r15.
    pub scrubbed: u64,
}

impl ExitRegisters {
    /// Whether this is the synthetic state that an AEX leaves (Intel SDM vol. 3D, "Synthetic
    /// State on Asynchronous Enclave Exit"). Without the zeros, a system call that returns 3
    /// would match: SYSCALL also copies rip to rcx.
    #[inline(always)]
    pub const fn after_aex(&self) -> bool {
        self.rax == ERESUME
            && self.rip == self.rcx
            && self.scrubbed == 0
            && self.rbx != 0
            && self.rbx.is_multiple_of(4096)
    }

    /// Whether the last instruction was an EEXIT, which jumps to rbx and loads the AEP into rcx.
    #[inline(always)]
    pub const fn after_eexit(&self) -> bool {
        self.rax == EEXIT && self.rip == self.rbx && self.rcx != 0 && self.rcx != self.rip
    }
}

/// The latest record that the programs wrote to one CPU's ring: a tick of the timer, or another
/// event. The array `TICKS` holds one for each CPU, in cache lines of its own.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::AnyBitPattern))]
pub struct Tick {
    /// How many records were let through. Those that the reader never saw were lost.
    pub count: u64,
    /// `count` at the first of the latest ticks that all had the same fields below. A thread can
    /// take several in the kernel before it gives way to the reader. It is above `count` if the
    /// thread will not give way, since the scheduler's fair server runs it.
    pub same_since: u64,
    /// `MIGRATIONS[bucket]` at the time of the tick.
    pub migrated_at: u64,
    /// The thread's place in `MIGRATIONS`.
    pub bucket: u32,
    /// The process id in the initial PID namespace, which is the key of `IGNORED`.
    pub kernel_pid: u32,
    pub at: ThreadState,
    /// How many of the records were the timer's.
    pub timer_count: u64,
    /// The usage of the thread that a tick of the timer last interrupted.
    pub usage: ThreadUsage,
    /// `count` at that tick.
    pub usage_of: u64,
}

/// What the scheduler had counted for a thread when it last looked. It looks at each of its own
/// ticks and at each context switch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct ThreadUsage {
    pub cpu_nanos: u64,
    pub switches: u64,
}

/// A record of the ring `REAPED`: a process is gone, and this is all the CPU time that it had.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Reaped {
    pub time: u64,
    pub cpu_nanos: u64,
    /// The process id in our own PID namespace.
    pub pid: u64,
}

/// The length of the array `MIGRATIONS`, which holds the time at which a thread last changed
/// CPU. Threads that share a bucket can cost each other a confirmation, but never fake one.
pub const MIGRATION_BUCKETS: u32 = 1 << 13;

/// The bucket of the thread whose `task_struct` lies at `task`. The address is the one name for
/// a thread that both programs get without reading kernel memory, which lockdown forbids.
#[inline(always)]
pub const fn migration_bucket(task: u64) -> u32 {
    (task.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - MIGRATION_BUCKETS.ilog2())) as u32
}

/// The capacity of the map `IGNORED`, from a process id to the time until which its ticks are
/// dropped. A process that falls out of it is only asked about again.
pub const MAX_IGNORED: u32 = 1 << 14;

#[cfg(test)]
mod tests {
    use super::*;

    const AEX: ExitRegisters =
        ExitRegisters { rax: 3, rbx: 0x7000_1000, rcx: 0x4010, rip: 0x4010, scrubbed: 0 };

    #[test]
    fn an_aex_is_told_from_its_lookalikes() {
        assert!(AEX.after_aex());
        let syscall_that_returned_3 = ExitRegisters { scrubbed: 0x246, ..AEX };
        let about_to_enter = ExitRegisters { rax: 2, ..AEX };
        let unaligned_tcs = ExitRegisters { rbx: 0x7000_1008, ..AEX };
        for registers in [syscall_that_returned_3, about_to_enter, unaligned_tcs] {
            assert!(!registers.after_aex(), "{registers:?}");
        }
    }

    #[test]
    fn an_eexit_lands_on_rbx() {
        let exit = ExitRegisters { rax: 4, rbx: 0x4013, rcx: 0x4010, rip: 0x4013, scrubbed: 7 };
        assert!(exit.after_eexit());
        assert!(!ExitRegisters { rip: 0x4016, ..exit }.after_eexit());
        assert!(!AEX.after_eexit());
    }

    #[test]
    fn neighbouring_tasks_spread_over_the_buckets() {
        let mut used = [false; MIGRATION_BUCKETS as usize];
        for task in 0..1000 {
            used[migration_bucket(0xffff_8881_0000_0000 + task * 0x2800) as usize] = true;
        }
        assert!(used.iter().filter(|used| **used).count() > 900);
    }
}
