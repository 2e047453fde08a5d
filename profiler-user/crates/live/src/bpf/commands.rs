//! The commands of the `bpf` system call that aya offers only for the programs of an object file.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const PROG_LOAD: libc::c_int = 5;
const PROG_TEST_RUN: libc::c_int = 10;
const PROG_TYPE_SYSCALL: u32 = 31;
const SLEEPABLE: u32 = 1 << 4;

/// This and the next are the starts of `bpf_attr` for their commands.
#[repr(C)]
#[derive(Default)]
struct Load {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    unused: [u32; 5],
    flags: u32,
}

#[repr(C)]
#[derive(Default)]
struct Run {
    program: u32,
    result: u32,
    unused: [u32; 8],
    context_len: u32,
    context_len_out: u32,
    context: u64,
}

/// # Safety
///
/// `attributes` must suit the command, and what it points to must be live and as long as it states.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: the caller has promised it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Loads a program of the type that only [`run`] starts, and that may change its context.
pub fn load_syscall_program(instructions: &[u64]) -> io::Result<OwnedFd> {
    let mut load = Load {
        kind: PROG_TYPE_SYSCALL,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        licence: c"Dual MIT/GPL".as_ptr() as u64,
        flags: SLEEPABLE,
        ..Load::default()
    };
    // SAFETY: the instructions and the licence outlive the call, which makes a new descriptor.
    unsafe { bpf(PROG_LOAD, &mut load).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// Runs a program once, and returns its result.
pub fn run(program: BorrowedFd, context: &mut [u64]) -> io::Result<u32> {
    let mut run = Run {
        program: program.as_raw_fd() as u32,
        context_len: size_of_val(context) as u32,
        context: context.as_mut_ptr() as u64,
        ..Run::default()
    };
    // SAFETY: the context outlives the call, and any bytes are valid in it.
    unsafe { bpf(PROG_TEST_RUN, &mut run) }.map(|_| run.result)
}
