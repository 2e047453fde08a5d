//! The model on a made-up machine, for what Linux's driver never asks of a CPU. Tests that run
//! real code in an enclave are in `xtask/machine/tests`.

mod dynamic;
mod notify;

use std::cell::RefCell;

use super::enclave::{EnclaveId, Identity};
use super::status::Status;
use super::*;
use crate::arch::structures::{Attributes, MISC_EXINFO, SecInfo};
use crate::arch::*;

const ECREATE: u64 = 0;
const EADD: u64 = 1;
const EREMOVE: u64 = 3;
const EDBGRD: u64 = 4;
const EDBGWR: u64 = 5;
const ELDU: u64 = 8;
const EBLOCK: u64 = 9;
const EPA: u64 = 10;
const EWB: u64 = 11;
const ETRACK: u64 = 12;
const EGETKEY: u64 = 1;
const EENTER: u64 = 2;
const ERESUME: u64 = 3;
const EEXIT: u64 = 4;

// Every address maps to itself. The page tables come first, and the enclave is the EPC's start.
const PAGE_TABLE: u64 = 0x3000;
const PAGE_INFO: u64 = 0x4000;
const METADATA: u64 = 0x5000;
const CONTENTS: u64 = 0x6000;
const BASE: u64 = 0x1_0000;
const TCS: u64 = BASE;
const SSA: u64 = BASE + 0x1000;
const DATA: u64 = BASE + 0x3000;
/// In the enclave's range, but not added.
const FREE: u64 = BASE + 0x4000;
const SECS: u64 = BASE + 0x8000;
const VERSIONS: u64 = BASE + 0x9000;
const END: u64 = 0x2_0000;
/// The only SSA frame has two pages.
const GPR: u64 = SSA + 0x2000 - 184;
const AEP: u64 = 0x7777;

struct Ram(RefCell<Vec<u8>>);

impl Memory for Ram {
    fn read(&self, at: Physical, into: &mut [u8]) {
        into.copy_from_slice(&self.0.borrow()[at.0 as usize..][..into.len()]);
    }

    fn write(&self, at: Physical, bytes: &[u8]) {
        self.0.borrow_mut().put(at.0 as usize, bytes);
    }

    fn replace_word(&self, at: Physical, _: u64, new: u64) -> bool {
        self.write(at, &new.to_le_bytes());
        true
    }
}

struct Rig {
    sgx: Sgx,
    ram: Ram,
    thread: Option<Thread>,
}

type Outcome = Result<Registers, Exception>;

impl Rig {
    /// A machine with one enclave that is ready to enter.
    fn new(attributes: Attributes, misc_select: u32) -> Self {
        let mut rig = Self {
            sgx: Sgx::new(Physical(BASE), END - BASE, Box::leak(Box::default())),
            ram: Ram(RefCell::new(vec![0; END as usize])),
            thread: None,
        };
        for table in [0, 0x1000, 0x2000] {
            rig.put(table, &[(table + 0x1000) | 7]);
        }
        // The tables themselves are not mapped.
        for page in (PAGE_INFO..END).step_by(4096) {
            rig.put(PAGE_TABLE + page / 512, &[page | 7]);
        }

        let flags = (Attributes::REQUIRED.0 | attributes.0) as u64;
        rig.put(CONTENTS, &[0x8000, BASE, 2 | u64::from(misc_select) << 32, 0, 0, 0, flags, 3]);
        rig.with_page(ECREATE, SECS, [0, 0], 0).unwrap();
        rig.put(CONTENTS, &[0, 0, SSA - BASE, 1 << 32, DATA - BASE, 0, 0, 0]);
        for (page, info) in [(TCS, 0x100), (SSA, 0x203), (SSA + 0x1000, 0x203), (DATA, 0x203)] {
            rig.put(METADATA, &[info]);
            rig.with_page(EADD, page, [page, SECS], 0).unwrap();
        }
        rig.encls(EPA, [3, VERSIONS, 0]).unwrap();
        rig.sgx.epc.enclave_mut(EnclaveId(1)).secs.attributes.0 |= Attributes::INIT.0;
        rig.sgx.epc.enclave_mut(EnclaveId(1)).identity = Some(Identity {
            measurement: [1; 32],
            signer: [2; 32],
            product: 0,
            security_version: 5,
        });
        rig
    }

    fn debug() -> Self {
        Self::new(Attributes::DEBUG, 0)
    }

    fn put(&self, at: u64, words: &[u64]) {
        self.ram.0.borrow_mut().put_words(at as usize, words);
    }

    fn word(&self, at: u64) -> u64 {
        self.ram.0.borrow().u64(at as usize)
    }

    fn execute(&mut self, privilege: Privilege, rax: u64, [rbx, rcx, rdx]: [u64; 3]) -> Outcome {
        let mut registers = Registers { rax, rbx, rcx, rdx, ..Registers::default() };
        let space = AddressSpace { memory: &self.ram, cr3: 0, privilege };
        match privilege {
            Privilege::Kernel => self.sgx.encls(&mut registers, &space)?,
            Privilege::User => drop(self.sgx.enclu(&mut self.thread, &mut registers, &space)?),
        }
        Ok(registers)
    }

    fn encls(&mut self, leaf: u64, operands: [u64; 3]) -> Outcome {
        self.execute(Privilege::Kernel, leaf, operands)
    }

    fn enclu(&mut self, leaf: u64, operands: [u64; 3]) -> Outcome {
        self.execute(Privilege::User, leaf, operands)
    }

    /// Runs a leaf that takes a PAGEINFO.
    fn with_page(&mut self, leaf: u64, page: u64, [address, secs]: [u64; 2], slot: u64) -> Outcome {
        self.put(PAGE_INFO, &[address, CONTENTS, METADATA, secs]);
        self.encls(leaf, [PAGE_INFO, page, slot])
    }

    fn on_page(&mut self, leaf: u64, page: u64) -> Outcome {
        self.encls(leaf, [0, page, 0])
    }

    fn write_out(&mut self, page: u64) -> Outcome {
        self.with_page(EWB, page, [0, 0], VERSIONS)
    }

    fn evict_data(&mut self) {
        expect(self.on_page(EBLOCK, DATA), Status::Success);
        expect(self.on_page(ETRACK, SECS), Status::Success);
        expect(self.write_out(DATA), Status::Success);
    }

    fn load_data_as(&mut self, address: u64) -> Outcome {
        self.with_page(ELDU, DATA, [address, SECS], VERSIONS)
    }

    /// Returns the exception as the kernel sees it.
    fn aex(&mut self, mut exception: Option<Exception>) -> Option<Exception> {
        let (mut registers, mut state) = (Registers::default(), FxState::synthetic(None));
        let thread = self.thread.take().unwrap();
        self.sgx.aex(thread, &mut registers, &mut state, &mut exception, &self.ram);
        exception
    }
}

#[track_caller]
fn expect(outcome: Outcome, status: Status) {
    assert_eq!(outcome.map(|registers| registers.rax), Ok(status as u64));
}

const GP: Outcome = Err(Exception::PROTECTION);

fn page_fault(address: u64, code: u32) -> Outcome {
    Err(Exception::page_fault(Linear(address), code))
}

#[test]
fn debug_access_needs_a_debug_enclave() {
    let mut debug = Rig::debug();
    expect(debug.encls(EDBGWR, [42, DATA + 8, 0]), Status::Success);
    assert_eq!(debug.on_page(EDBGRD, DATA + 8).unwrap().rbx, 42);

    let mut production = Rig::new(Attributes::REQUIRED, 0);
    for page in [DATA, TCS] {
        assert_eq!(production.on_page(EDBGRD, page + 8), GP);
        assert_eq!(production.on_page(EDBGWR, page + 8), GP);
    }
}

#[test]
fn debug_access_stops_where_hardware_stops_it() {
    let mut rig = Rig::debug();
    expect(rig.on_page(EDBGRD, TCS + 64), Status::Success);
    assert_eq!(rig.on_page(EDBGRD, TCS + 72), GP);
    assert_eq!(rig.on_page(EDBGRD, DATA + 4), GP);
    assert_eq!(rig.on_page(EDBGRD, SECS), page_fault(SECS, 0x8001));
    expect(rig.on_page(EDBGWR, TCS + 8), Status::Success);
    assert_eq!(rig.on_page(EDBGWR, TCS + 24), GP);
}

#[test]
fn an_initialised_enclave_takes_no_more_pages() {
    assert_eq!(Rig::debug().with_page(EADD, FREE, [FREE, SECS], 0), GP);
}

#[test]
fn eviction_waits_for_the_threads_that_may_still_reach_the_page() {
    let mut rig = Rig::debug();
    rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
    expect(rig.write_out(DATA), Status::PageNotBlocked);
    expect(rig.on_page(EBLOCK, DATA), Status::Success);
    expect(rig.write_out(DATA), Status::NotTracked);
    expect(rig.on_page(ETRACK, SECS), Status::Success);
    expect(rig.write_out(DATA), Status::NotTracked);
    expect(rig.on_page(ETRACK, SECS), Status::TrackingIncomplete);
    expect(rig.on_page(EREMOVE, DATA), Status::EnclaveActive);

    rig.aex(None);
    rig.enclu(ERESUME, [TCS, AEP, 0]).unwrap();
    expect(rig.write_out(DATA), Status::Success);
    expect(rig.write_out(SECS), Status::ChildPresent);
    expect(rig.on_page(EREMOVE, SECS), Status::ChildPresent);
}

#[test]
fn only_the_page_that_was_evicted_loads_again() {
    let mut rig = Rig::debug();
    rig.put(DATA, &[42]);
    rig.evict_data();
    rig.put(DATA, &[0]);
    expect(rig.load_data_as(DATA + 0x1000), Status::MacMismatch);
    rig.put(CONTENTS, &[43]);
    expect(rig.load_data_as(DATA), Status::MacMismatch);
    rig.put(CONTENTS, &[42]);
    expect(rig.load_data_as(DATA), Status::Success);
    assert_eq!(rig.word(DATA), 42);

    expect(rig.on_page(EREMOVE, DATA), Status::Success);
    expect(rig.load_data_as(DATA), Status::MacMismatch);
}

#[test]
fn entry_faults_on_a_page_that_it_cannot_reach() {
    let mut rig = Rig::debug();
    let slot = PAGE_TABLE + GPR / 4096 * 8;
    let entry = rig.word(slot);
    for (changed, code) in [(0, 6), (entry & !2, 7), (entry & !4, 7), (DATA | 7, 0x8007)] {
        rig.put(slot, &[changed]);
        assert_eq!(rig.enclu(EENTER, [TCS, AEP, 0]), page_fault(GPR, code));
    }
    rig.put(slot, &[entry & !0x20]);
    assert_eq!(rig.enclu(EENTER, [DATA, AEP, 0]), page_fault(DATA, 0x8007));
    rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
    assert_eq!(rig.word(slot) & 0x20, 0x20, "the page counts as accessed");
}

#[test]
fn each_leaf_belongs_inside_or_outside() {
    let mut rig = Rig::debug();
    assert_eq!(rig.enclu(EEXIT, [0; 3]), GP);
    assert_eq!(rig.enclu(EGETKEY, [DATA, DATA, 0]), GP);
    rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
    assert_eq!(rig.enclu(EENTER, [TCS, AEP, 0]), GP);
    assert_eq!(rig.enclu(EEXIT, [1 << 60, 0, 0]), GP);
    let outside = rig.enclu(EEXIT, [0x1234, 0, 0]).unwrap();
    assert_eq!((outside.rip, outside.rax, outside.rcx), (0x1234, EEXIT, AEP));
}

#[test]
fn a_tcs_takes_one_thread_at_a_time() {
    let mut rig = Rig::debug();
    rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
    let other_cpu = rig.thread.take();
    assert_eq!(rig.enclu(EENTER, [TCS, AEP, 0]), GP);
    rig.thread = other_cpu;
    rig.enclu(EEXIT, [0; 3]).unwrap();
    rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
}

#[test]
fn exitinfo_and_exinfo_follow_miscselect() {
    let fault = Exception::page_fault(Linear(0x12345), 6);
    let breakpoint = Exception { vector: Vector::BREAKPOINT, ..Exception::INVALID_OPCODE };
    for (misc_select, exception, exit_info, details) in [
        (MISC_EXINFO, None, 0, [0, 0]),
        (MISC_EXINFO, Some(fault), 0x8000_030e, [0x12345, 6]),
        (MISC_EXINFO, Some(Exception::PROTECTION), 0x8000_030d, [0, 0]),
        (0, Some(fault), 0, [0, 0]),
        (0, Some(Exception::PROTECTION), 0, [0, 0]),
        (0, Some(breakpoint), 0x8000_0603, [0, 0]),
    ] {
        let mut rig = Rig::new(Attributes::DEBUG, misc_select);
        rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
        rig.put(GPR + 160, &[0x8000_0306]);
        let seen = rig.aex(exception);
        assert_eq!(rig.word(GPR + 160), exit_info, "{exception:?}");
        assert_eq!([rig.word(GPR - 16), rig.word(GPR - 8)], details);
        if exception == Some(fault) {
            assert_eq!(seen, Some(Exception::page_fault(Linear(0x12000), 6)));
        }
    }
}

#[test]
fn sealing_keys_are_bound_to_the_enclave() {
    let key = |attributes, name: u64, version: u64| {
        let mut rig = Rig::new(attributes, 0);
        rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
        rig.put(DATA + 512, &[name | 2 << 16 | version << 32]);
        let status = rig.enclu(EGETKEY, [DATA + 512, DATA + 1024, 0]).unwrap().rax;
        (status, rig.word(DATA + 1024))
    };
    let (debug, production, seal, provision) = (Attributes::DEBUG, Attributes::REQUIRED, 4, 1);
    assert_eq!(key(debug, seal, 5).0, 0);
    assert_eq!(key(debug, seal, 5), key(debug, seal, 5));
    assert_ne!(key(debug, seal, 5), key(debug, seal, 4));
    assert_ne!(key(debug, seal, 5), key(production, seal, 5));
    assert_eq!(key(debug, seal, 6), (Status::InvalidSecurityVersion as u64, 0));
    assert_eq!(key(debug, provision, 5), (Status::InvalidAttribute as u64, 0));
    assert_eq!(key(debug, 9, 5), (Status::InvalidKeyName as u64, 0));
}

/// A panic would end the whole machine, so no operand may cause one.
#[test]
fn wild_instructions_fault_and_never_panic() {
    let mut seed = 0x9e37_79b9_7f4a_7c15_u64;
    let mut pick = |choices: &[u64]| {
        seed ^= seed << 13;
        seed ^= seed >> 7;
        seed ^= seed << 17;
        choices[(seed >> 20) as usize % choices.len()]
    };
    let values = [
        0,
        3,
        PAGE_INFO,
        TCS,
        SSA,
        DATA,
        DATA + 4,
        DATA + 0x1000,
        SECS,
        VERSIONS,
        END,
        !0xfff,
        1 << 63,
    ];
    let mut successes = 0;
    for _ in 0..50 {
        let mut rig = Rig::debug();
        for _ in 0..1000 {
            rig.put(PAGE_INFO, &[pick(&[0, DATA]), CONTENTS, METADATA, pick(&[0, SECS])]);
            let leaf = pick(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]);
            let privilege = [Privilege::Kernel, Privilege::User][pick(&[0, 1]) as usize];
            let operands = [(); 3].map(|()| pick(&values));
            successes += u32::from(rig.execute(privilege, leaf, operands).is_ok());
            if rig.thread.is_some() && pick(&[0, 1, 2, 3]) == 0 {
                rig.aex(None);
            }
        }
    }
    assert!(successes > 1000, "only {successes} got past their first checks");
}
