//! Asks the kernel for the addresses of a few of its symbols.

use std::os::fd::AsFd;

use sgxprof_core::addr::Addr;
use sgxprof_os::kernel::Kernel;

use super::commands;

/// A name with its NUL, and then the address.
type Question = [u64; 4];
const NAME_BYTES: usize = 24;

const KALLSYMS_LOOKUP_NAME: i32 = 179;

const fn instruction(code: u8, to: u8, from: u8, offset: i16, value: i32) -> u64 {
    code as u64
        | ((to | from << 4) as u64) << 8
        | (offset as u16 as u64) << 16
        | (value as u32 as u64) << 32
}

/// Calls `bpf_kallsyms_lookup_name` on a copy of the question in its stack. aya cannot load a program
/// of the only type that may do so.
fn program() -> Vec<u64> {
    const STACK: u8 = 10;
    const COPY: i16 = -(size_of::<Question>() as i16);
    const ANSWER: i16 = NAME_BYTES as i16;
    let load = |to, from, offset| instruction(0x79, to, from, offset, 0);
    let store = |to, offset, from| instruction(0x7b, to, from, offset, 0);
    let copy = |to, from| instruction(0xbf, to, from, 0, 0);
    let set = |to, value: i16| instruction(0xb7, to, 0, 0, value.into());
    let add = |to, value: i16| instruction(0x07, to, 0, 0, value.into());
    let (call, exit) =
        (instruction(0x85, 0, 0, 0, KALLSYMS_LOOKUP_NAME), instruction(0x95, 0, 0, 0, 0));

    let mut all = vec![copy(6, 1)];
    all.extend((0..=ANSWER).step_by(8).flat_map(|at| [load(2, 6, at), store(STACK, COPY + at, 2)]));
    all.extend([
        copy(1, STACK),
        add(1, COPY),
        set(2, ANSWER),
        set(3, 0),
        copy(4, STACK),
        add(4, COPY + ANSWER),
    ]);
    all.extend([call, load(2, STACK, COPY + ANSWER), store(6, ANSWER, 2), exit]);
    all
}

/// An address is absent if the kernel has no such symbol, or hides it. A name has up to 23 bytes.
/// Before Linux 5.16 it has to read `/proc/kallsyms`, which takes far longer.
pub fn kernel_addresses<const N: usize>(names: [&str; N]) -> [Option<Addr>; N] {
    let Ok(program) = commands::load_syscall_program(&program()) else {
        return Kernel::addresses_of(names);
    };
    names.map(|name| {
        let mut question = Question::default();
        let room = &mut bytemuck::bytes_of_mut(&mut question)[..NAME_BYTES - 1];
        room.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        let status = commands::run(program.as_fd(), &mut question).ok()?;
        (status == 0).then_some(Addr(question[NAME_BYTES / 8]))
    })
}
