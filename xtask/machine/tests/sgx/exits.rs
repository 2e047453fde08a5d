//! What an asynchronous exit saves, what it shows, and what ERESUME brings back.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use enclave_host::{Exit, PAGE, Placement};
use libc::*;

use crate::guest::Machine;
use crate::probe::{self, CODE, FS, GS, INVALID_OPCODE, PAGE_FAULT, Probe, Step, label, vector};
use crate::sampler::{Sample, sample};

const PERIOD: Duration = Duration::from_micros(200);
const ARITHMETIC_FLAGS: u64 = 0x8d5;
const DIRECTION_FLAG: u64 = 0x400;
const RESUME_FLAG: u64 = 0x1_0000;

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn an_interrupt_shows_only_the_synthetic_state() {
    Machine::TwoCpus.run(|| {
        for placement in [Placement::Anywhere, Placement::AtZero] {
            let probe = Probe::load(label!(probe_wait), &probe::plan(1), placement);
            let (turn, seen) = (AtomicU64::new(0), Cell::new(None));
            let observe = |sample: &Sample| {
                if turn.load(SeqCst) == 1 && sample.is_aex() {
                    let registers: [u64; 18] = std::array::from_fn(|r| sample.register(r as c_int));
                    seen.set(Some((registers, *sample.fpu(), probe.saved(), probe.cssa())));
                    turn.store(2, SeqCst);
                }
            };
            sample(PERIOD, &observe, || assert_eq!(probe.enter(0, &turn), Exit::Left));

            let (registers, fpu, saved, cssa) = seen.get().unwrap();
            let register = |which: c_int| registers[which as usize];
            assert_eq!(register(REG_RBX), probe.tcs().0);
            assert_eq!(register(REG_RIP), probe.word(probe.tcs().0 + 40), "the AEP");
            assert_eq!([REG_RSP, REG_RBP].map(register), saved.host_stack());
            assert_eq!([REG_RDX, REG_RSI, REG_RDI].map(register), [0; 3]);
            assert_eq!(registers[REG_R8 as usize..=REG_R15 as usize], [0; 8]);
            assert_eq!(register(REG_EFL) & (ARITHMETIC_FLAGS | RESUME_FLAG), 0);
            assert_eq!((fpu.cwd, fpu.swd, fpu.ftw, fpu.mxcsr), (0x37f, 0, 0, 0x1fb0));
            assert_eq!(fpu._xmm[7].element, [0; 4]);

            assert_eq!((cssa, probe.cssa()), (1, 0));
            assert_eq!((saved.rsp(), saved.exit_info()), (u64::MAX, 0));
            assert_eq!(saved.bases(), [FS, GS].map(|page| probe.address(page)));
            assert!(saved.rip() - probe.address(CODE) < PAGE);
        }
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn exitinfo_names_the_exception() {
    Machine::TwoCpus.run(|| {
        for (entry, expected) in [(label!(probe_divide), 0), (label!(probe_ud2), INVALID_OPCODE)] {
            let probe = Probe::new(entry);
            assert_eq!(vector(probe.enter(0, &())), Some(expected));
            assert_eq!(probe.saved().exit_info(), 0x8000_0300 | u32::from(expected));
        }
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn a_page_fault_shows_the_page_and_not_the_offset() {
    Machine::TwoCpus.run(|| {
        let probe = Probe::new(label!(probe_store));
        let address = probe.address(CODE);
        let exit = probe.enter(address + 0x123, &());
        assert_eq!(exit, Exit::Exception { vector: PAGE_FAULT, error_code: 7, address });
        assert_eq!(probe.saved().rip(), probe.address(label!(probe_store_fault)));
        assert_eq!(probe.saved().exit_info(), 0, "the enclave did not ask for EXINFO");
    });
}

/// An FXSAVE image, and then rflags.
#[repr(C, align(16))]
struct State([AtomicU64; 65]);

/// Between the exit and ERESUME, a handler in the enclave changes all of this state.
#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn x87_sse_and_flags_are_saved_in_the_ssa_and_restored() {
    Machine::TwoCpus.run(|| {
        for flags in [0, ARITHMETIC_FLAGS, DIRECTION_FLAG | 0x41] {
            let mut image = [0; 65];
            // Single precision, the top of the stack at 5, and three registers in use.
            image[0] = 0x007f | 0x2800 << 16 | 0xe0 << 32;
            image[3] = 0xffff << 32 | 0x7f80;
            for (index, word) in image.iter_mut().enumerate().take(52).skip(4) {
                let is_exponent = index < 20 && index % 2 == 1;
                *word = if is_exponent { 0x4000 } else { (0x0123_4567 * index as u64) | 1 << 63 };
            }
            image[64] = flags;

            let (probe, state) =
                (Probe::new(label!(probe_state)), State(image.map(AtomicU64::new)));
            let enter = Step::Enter(0, &raw const state as u64);
            let mut exits = Vec::new();
            probe.run(probe.tcs(), &[enter, Step::SkipInstruction, Step::Resume], |exit| {
                if exit != Exit::Left {
                    let xsave: [u64; 65] =
                        std::array::from_fn(|i| probe.word(probe.xsave() + 8 * i as u64));
                    assert_eq!((&xsave[..52], xsave[64]), (&image[..52], 3));
                    state.0.iter().for_each(|word| word.store(u64::MAX, SeqCst));
                }
                exits.push(vector(exit));
            });
            assert_eq!(exits, [Some(INVALID_OPCODE), None, None]);
            let after = state.0.map(AtomicU64::into_inner);
            assert_eq!(after[..52], image[..52]);
            assert_eq!(after[64] & (ARITHMETIC_FLAGS | DIRECTION_FLAG), flags);
        }
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn lazy_flags_and_sums_survive_thousands_of_interrupts_on_two_cpus() {
    Machine::TwoCpus.run(|| {
        let probe = Probe::new(label!(probe_stress));
        let stress = |tcs| {
            let (shared, exits) = ([const { AtomicU64::new(0) }; 2], Cell::new(0));
            let observe = |sample: &Sample| {
                exits.set(exits.get() + u64::from(sample.is_aex()));
                shared[0].store(exits.get() / 5000, SeqCst);
            };
            sample(PERIOD, &observe, || {
                assert_eq!(probe.enter_thread(tcs, 0, &raw const shared as u64), Exit::Left);
            });
            let rounds = shared[1].load(SeqCst);
            assert!(rounds > 0 && rounds != u64::MAX, "broken after {} exits", exits.get());
        };
        std::thread::scope(|scope| {
            for &tcs in probe.enclave.threads() {
                scope.spawn(move || stress(tcs));
            }
        });
    });
}
