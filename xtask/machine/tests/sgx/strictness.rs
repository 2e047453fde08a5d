//! The model refuses what hardware refuses.

use std::io;

use enclave_host::{Enclave, Exit, Placement, Plan};

use crate::guest::Machine;
use crate::probe::{self, CODE, INVALID_OPCODE, PROTECTION, Probe, Step, label, vector};

fn errno<T>(result: io::Result<T>) -> Option<i32> {
    result.err()?.raw_os_error()
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn a_production_enclave_runs_but_cannot_be_read() {
    Machine::TwoCpus.run(|| {
        for (debug, expected) in [(true, None), (false, Some(libc::EIO))] {
            let plan = Plan { debug, ..probe::plan(1) };
            let probe = Probe::load(label!(probe_count), &plan, Placement::Anywhere);
            assert_eq!(probe.enter(1, &()), Exit::Left);
            assert_eq!(errno(probe.read::<8>(probe.address(CODE))), expected);
        }
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn a_tcs_cannot_be_read_past_its_fields() {
    Machine::TwoCpus.run(|| {
        let probe = Probe::new(label!(probe_count));
        let tcs = probe.tcs().0;
        assert_eq!(probe.word(tcs + 32), CODE.0);
        assert_eq!(errno(probe.read::<72>(tcs)), None);
        assert_eq!(errno(probe.read::<80>(tcs)), Some(libc::EIO));
        assert_eq!(errno(probe.read::<8>(tcs + 4088)), Some(libc::EIO));
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn einit_checks_the_measurement_the_attributes_and_the_signature() {
    Machine::TwoCpus.run(|| {
        let plan = probe::plan(1);
        let signed = probe::signed(&plan);
        let refusal = |plan: &Plan, signed: &[u8; 1808]| {
            let error = Enclave::load_signed(plan, Placement::Anywhere, signed).err()?;
            Some(error.to_string())
        };
        let einit = Some("EINIT failed".to_owned());
        assert_eq!(refusal(&plan, &signed), None);

        let mut patched = plan.clone();
        patched.regions[0].bytes[4095] ^= 1;
        assert_eq!(refusal(&patched, &signed), einit);
        let production = Plan { debug: false, ..plan.clone() };
        assert_eq!(refusal(&plan, &probe::signed(&production)), einit);
        // The header, the modulus, the signature, the security version, Q1 and Q2.
        for offset in [0, 200, 600, 1026, 1100, 1500] {
            let mut damaged = signed;
            damaged[offset] ^= 1;
            assert_eq!(refusal(&plan, &damaged), einit, "byte {offset}");
        }
    });
}

/// The saved rip and flags show that the fault is exact, though it comes in the middle of a block.
#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn syscall_cpuid_and_int_fault_inside_an_enclave() {
    Machine::TwoCpus.run(|| {
        for (entry, instruction) in [
            (label!(probe_syscall), label!(probe_syscall_fault)),
            (label!(probe_cpuid), label!(probe_cpuid_fault)),
            (label!(probe_int80), label!(probe_int80_fault)),
        ] {
            let probe = Probe::new(entry);
            assert_eq!(vector(probe.enter(0, &())), Some(INVALID_OPCODE));
            let saved = probe.saved();
            assert_eq!(saved.rip(), probe.address(instruction));
            assert_eq!(saved.exit_info(), 0x8000_0306);
            // 0 - 39 sets CF, AF and SF.
            assert_eq!((saved.rax(), saved.rflags() & 0x8d5), (39, 0x91), "{entry:?}");
        }
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn entry_needs_a_free_frame_and_resumption_a_full_one() {
    Machine::TwoCpus.run(|| {
        // This routine faults at any depth when rdi is 0.
        let (probe, enter) = (Probe::new(label!(probe_ud2)), Step::Enter(0, 0));
        let mut seen = Vec::new();
        probe.run(probe.tcs(), &[Step::Resume, enter, enter, enter], |exit| {
            seen.push((vector(exit).unwrap(), probe.cssa()));
        });
        let expected =
            [(PROTECTION, 0), (INVALID_OPCODE, 1), (probe::PAGE_FAULT, 2), (PROTECTION, 2)];
        assert_eq!(seen, expected);
    });
}
