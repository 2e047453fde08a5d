//! EENTER, ERESUME and EEXIT: where they lead, and where interrupts land when they are slow.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use std::{mem, ptr};

use aes::Aes128;
use cmac::{Cmac, Mac};
use enclave_host::{Exit, Placement};
use libc::{REG_RAX, REG_RBX, REG_RIP};

use crate::guest::Machine;
use crate::probe::{self, CODE, DATA, FS, GS, Probe, Step, label};
use crate::sampler::{Sample, sample};

/// A function of a TCS, rsi and a routine, that enters the enclave. Its AEP is its ENCLU.
#[rustfmt::skip]
const STUB: [u8; 21] = [
    0x53,                                     // push rbx
    0x48, 0x89, 0xfb,                         // mov rbx, rdi
    0xb8, 0x02, 0x00, 0x00, 0x00,             // mov eax, 2
    0x48, 0x8d, 0x0d, 0x00, 0x00, 0x00, 0x00, // lea rcx, [rip]
    0x0f, 0x01, 0xd7,                         // enclu
    0x5b,                                     // pop rbx
    0xc3,                                     // ret
];
const AFTER_ENCLU: u64 = 19;

/// QEMU translates a physical page once, and runs that code at every address that maps the page.
#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn eenter_returns_to_whichever_mapping_it_ran_from() {
    Machine::TwoCpus.run(|| {
        let probe = Probe::new(label!(probe_bases));
        let routine = probe.address(label!(probe_bases));
        let mut file: File = tempfile::tempfile_in("/dev/shm").unwrap();
        file.write_all(&STUB).unwrap();
        for _ in 0..3 {
            let (rights, fd) = (libc::PROT_READ | libc::PROT_EXEC, file.as_raw_fd());
            // SAFETY: a new mapping, which is never unmapped, so the next one lies elsewhere.
            let stub =
                unsafe { libc::mmap(ptr::null_mut(), 4096, rights, libc::MAP_SHARED, fd, 0) };
            assert_ne!(stub, libc::MAP_FAILED);
            let seen = [const { AtomicU64::new(0) }; 3];
            type Stub = extern "C" fn(u64, &[AtomicU64; 3], u64);
            // SAFETY: the mapping holds `STUB`, and the routine changes only scratch registers.
            unsafe {
                mem::transmute::<*mut libc::c_void, Stub>(stub)(probe.tcs().0, &seen, routine)
            };
            assert_eq!(
                seen.map(AtomicU64::into_inner),
                [probe.address(FS), probe.address(GS), stub as u64 + AFTER_ENCLU]
            );
        }
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn an_enclave_can_check_its_own_report() {
    Machine::TwoCpus.run(|| {
        let plan = probe::plan(1);
        let probe = Probe::load(label!(probe_attest), &plan, Placement::Anywhere);
        let page = probe.address(DATA);
        assert_eq!(probe.enter(page, &()), Exit::Left);
        let report: [u8; 432] = probe.read(page + 1024).unwrap();
        let key: [u8; 16] = probe.read(page + 2048).unwrap();

        let signer = ring::digest::digest(&ring::digest::SHA256, &probe::signed(&plan)[128..512]);
        assert_eq!(report[48], 7, "initialised, debug and 64-bit");
        assert_eq!(report[64..96], plan.measurement());
        assert_eq!(&report[128..160], signer.as_ref());
        let mac = Cmac::<Aes128>::new(&key.into()).chain_update(&report[..384]);
        mac.verify_slice(&report[416..]).unwrap();
    });
}

const SAMPLES: u32 = 1000;

/// The shares of timer samples, in percent, that land just after EENTER, EEXIT and ERESUME. The
/// first two come from a load that enters and leaves, the last from one that resumes and faults.
fn landings(period: Duration) -> [u32; 3] {
    let fault = label!(probe_ud2_fault);
    let interrupted_at = |probe: &Probe, place, sample: &Sample| {
        let saved = sample.is_aex().then(|| probe.saved());
        saved.is_some_and(|saved| saved.rip() == probe.address(place) && saved.exit_info() == 0)
    };
    let share = |lands: &dyn Fn(&Sample) -> bool, step: &dyn Fn()| {
        let (all, landed) = (Cell::new(0), Cell::new(0));
        let observe = |sample: &Sample| {
            all.set(all.get() + 1);
            landed.set(landed.get() + u32::from(lands(sample)));
        };
        sample(period, &observe, || {
            while all.get() < SAMPLES {
                step();
            }
        });
        100 * landed.get() / all.get()
    };

    let (counting, faulting) = (Probe::new(label!(probe_count)), Probe::new(label!(probe_ud2)));
    let call = || assert_eq!(counting.enter(500, &()), Exit::Left);
    let after_eexit = |sample: &Sample| {
        sample.register(REG_RAX) == 4 && sample.register(REG_RIP) == sample.register(REG_RBX)
    };
    let mut refaults = vec![Step::Resume; 100];
    (refaults[0], refaults[98]) = (Step::Enter(0, 0), Step::SkipInstruction);
    [
        share(&|sample| interrupted_at(&counting, CODE, sample), &call),
        share(&after_eexit, &call),
        share(&|sample| interrupted_at(&faulting, fault, sample), &|| {
            faulting.run(faulting.tcs(), &refaults, drop);
        }),
    ]
}

/// A round is two transitions of 4,000 instructions, 1,000 in the enclave and a few hundred outside.
#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn slow_transitions_draw_their_share_of_interrupts() {
    Machine::CountedAndSlow.run(|| {
        let shares @ [eenter, eexit, eresume] = landings(Duration::from_micros(50));
        assert!((35..=50).contains(&eenter) && (35..=50).contains(&eexit), "{shares:?}");
        assert!(eresume >= 50, "{shares:?}");
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn slow_transitions_draw_interrupts_in_real_time_too() {
    Machine::Slow.run(|| {
        let shares = landings(Duration::from_millis(1));
        assert!(shares.iter().all(|&share| share >= 10), "{shares:?}");
    });
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn quick_transitions_draw_few_interrupts() {
    Machine::Counted.run(|| {
        let shares = landings(Duration::from_micros(50));
        assert!(shares.iter().all(|&share| share <= 5), "{shares:?}");
    });
}
