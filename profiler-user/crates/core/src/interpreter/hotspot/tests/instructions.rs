//! A thread can stop at any instruction of a prologue, an epilogue, an adapter or a stub.
//!
//! Each line of a listing has an instruction, and what the instruction does to the registers and
//! the stack. A sample before each of them must find the same caller.

use super::fake_jvm::FakeJvm;
use super::{METHODS, STACK};
use crate::addr::Addr;
use crate::interpreter::{FrameNotes, Interpreter};
use crate::memory::Memory;
use crate::unwind::{FrameState, Pc, Register};

const CALLER_SP: u64 = STACK.0 + 0x800;
/// A compiled caller may leave the frame pointer of an older frame in rbp.
const CALLER_RBP: u64 = STACK.0 + 0x900;

fn register(name: &str) -> Option<usize> {
    let names = "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15";
    names.split(' ').position(|known| known == name)
}

/// An effect is `push REGISTER`, `pop REGISTER`, or `TO = FROM OFFSET`. `skip` marks an
/// instruction that does not run.
fn apply(effect: &str, registers: &mut [u64; 16], jvm: &mut FakeJvm) {
    let sp = Register::RSP.index();
    match effect.split_whitespace().collect::<Vec<_>>()[..] {
        [] => {}
        ["push", from] => {
            registers[sp] -= 8;
            jvm.memory.put_words(Addr(registers[sp]), &[registers[register(from).unwrap()]]);
        }
        ["pop", to] => {
            registers[register(to).unwrap()] = jvm.memory.word(Addr(registers[sp])).unwrap();
            registers[sp] += 8;
        }
        [to, "=", from, offset] => {
            let word = register(from).map_or(0, |from| registers[from]);
            registers[register(to).unwrap()] = word.wrapping_add_signed(offset.parse().unwrap());
        }
        _ => panic!("{effect}"),
    }
}

/// `install` puts the code into the JVM. Returns the function that was noted at each instruction.
#[track_caller]
fn expect_caller(listing: &str, install: impl Fn(&mut FakeJvm, &[u8]) -> Addr) -> Vec<Addr> {
    let lines =
        listing.lines().map(|line| line.trim().split_once(' ').unwrap_or((line.trim(), "")));
    let lines =
        Vec::from_iter(lines.map(|(code, effects)| (hex::decode(code).unwrap(), effects.trim())));
    let mut jvm = FakeJvm::new(17);
    jvm.load(METHODS[0], "App", "main");
    let caller = jvm.blob(32, "nmethod", &[0x90]);
    let mut pc = install(&mut jvm, &Vec::from_iter(lines.iter().flat_map(|line| line.0.clone())));
    let reader = jvm.attach().reader();
    jvm.memory.put_words(Addr(CALLER_SP - 8), &[caller.0]);
    let mut registers = [0; 16];
    let entry =
        [("rsp", CALLER_SP - 8), ("rbp", CALLER_RBP), ("r13", CALLER_SP), ("rbx", METHODS[0].0)];
    entry.iter().for_each(|(name, word)| registers[register(name).unwrap()] = *word);

    let mut noted = Vec::new();
    for (line, (code, effects)) in lines.iter().enumerate() {
        if *effects != "skip" {
            // The second time, its rule may come from the cache.
            for _ in 0..2 {
                let (memory, mut notes) = (&jvm.memory, FrameNotes::default());
                let mut frame = FrameState::with_values(Pc::Interrupted(pc), registers);
                let found = reader.step(&mut frame, memory, memory, &mut notes).map(|found| {
                    let mut found = found.unwrap();
                    (found.pc, [Register::RSP, Register::RBP].map(|it| found.value(it, memory)))
                });
                assert_eq!(
                    found,
                    Ok((Pc::Return(caller), [Ok(CALLER_SP), Ok(CALLER_RBP)])),
                    "line {line}"
                );
                noted.push(notes.frames[0].function);
            }
            effects.split(',').for_each(|effect| apply(effect, &mut registers, &mut jvm));
        }
        pc = pc.plus(code.len() as u64);
    }
    noted.into_iter().step_by(2).collect()
}

fn in_blob(name: &str) -> impl Fn(&mut FakeJvm, &[u8]) -> Addr {
    move |jvm, code| jvm.blob(0, name, code)
}

#[test]
fn a_compiled_method_from_its_entry_to_its_return() {
    let listing = "89842400c0feff
        55 push rbp
        4883ec20 rsp = rsp -32
        31ed rbp = 0 0
        e800100000
        4883c420 rsp = rsp 32
        5d pop rbp
        493ba740030000
        0f8701000000
        c3
        90 skip";
    expect_caller(listing, |jvm, code| jvm.compile(0, code, 12, 19, &[(METHODS[0], 0)]));
}

#[test]
fn a_compiled_method_that_saves_rbp_without_a_push() {
    let listing = "4883ec28 rsp = rsp -40
        48896c2420 rsp = rsp 40, push rbp, rsp = rsp -32
        31ed rbp = 0 0
        4883c420 rsp = rsp 32
        5d pop rbp
        e900100000
        90 skip";
    expect_caller(listing, |jvm, code| jvm.compile(0, code, 9, 0, &[(METHODS[0], 0)]));
}

#[test]
fn an_interpreted_method_has_its_name_until_its_frame_is_gone() {
    let listing = "58 pop rax
        6a00 push rcx
        50 push rax
        55 push rbp
        488bec rbp = rsp 0
        4155 push r13
        6a00 push rcx
        4c8b6b08 r13 = 0 0
        53 push rbx
        52 push rdx
        52 push rdx
        52 push rdx
        4156 push r14
        4155 push r13
        6a00 push rcx
        41ff24da rbx = 0 0
        488b5df8 rbx = rbp 24
        c9 rsp = rbp 0, pop rbp
        415d pop r13
        488be3 rsp = rbx 0
        41ffe5";
    let noted = expect_caller(listing, in_blob("Interpreter"));
    assert_eq!(noted.iter().position(|function| *function != METHODS[0]), Some(18));
}

#[test]
fn the_adapter_into_the_interpreter() {
    let listing = "58 pop rax
        4c8bec r13 = rsp 0
        4883ec20 rsp = rsp -32
        48890424 rsp = rsp 8, push rax
        488b4b38
        ffe1";
    expect_caller(listing, in_blob("I2C/C2I adapters"));
}

#[test]
fn a_stub_whose_forward_branch_leads_nowhere() {
    let listing = "6aff push rcx
        55 push rbp
        488bec rbp = rsp 0
        e800100000
        7406
        c9 rsp = rbp 0, pop rbp
        4883c408 rsp = rsp 8
        c3
        c9 skip
        488b2424 skip
        ff6424f8 skip";
    expect_caller(listing, in_blob("StubRoutines"));
}

#[test]
fn a_stub_that_is_too_long_to_follow() {
    let body = "90\n".repeat(200);
    let listing = format!("55 push rbp\n488bec rbp = rsp 0\n{body}c9 rsp = rbp 0, pop rbp\nc3");
    expect_caller(&listing, in_blob("StubRoutines"));
}

#[test]
fn a_stub_that_passes_an_exception_on() {
    let listing = "488b3c24
        e800100000
        488bd8
        5a pop rdx
        ffe3";
    expect_caller(listing, in_blob("StubRoutines"));
}
