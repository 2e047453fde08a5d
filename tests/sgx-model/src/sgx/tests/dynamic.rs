//! SGX2, beyond what Linux's selftests reach.

use super::*;

const EAUG: u64 = 13;
const EMODPR: u64 = 14;
const EMODT: u64 = 15;
const EACCEPT: u64 = 5;
const EMODPE: u64 = 6;
const EACCEPTCOPY: u64 = 7;

// The first word of a SECINFO.
const R: u64 = 0x201;
const RW: u64 = 0x203;
const RX: u64 = 0x205;
const PENDING: u64 = 0x8;
const MODIFIED: u64 = 0x10;
const RESTRICTED: u64 = 0x20;
const TRIMMED: u64 = 0x400;

// The error codes of a user's access to a page that is present.
const LOAD: u32 = 5;
const STORE: u32 = 7;
const FETCH: u32 = 0x15;

impl Rig {
    /// A thread is inside, and [`FREE`] is pending.
    fn augmented() -> Self {
        let mut rig = Self::debug();
        rig.put(PAGE_INFO, &[FREE, 0, 0, SECS]);
        rig.encls(EAUG, [PAGE_INFO, FREE, 0]).unwrap();
        rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
        rig
    }

    fn propose(&mut self, leaf: u64, secinfo: u64) -> Outcome {
        self.put(METADATA, &[secinfo]);
        self.encls(leaf, [METADATA, FREE, 0])
    }

    fn request(&mut self, leaf: u64, secinfo: u64) -> Outcome {
        self.put(DATA + 512, &[secinfo]);
        self.enclu(leaf, [DATA + 512, FREE, DATA])
    }

    fn track(&mut self) {
        expect(self.on_page(ETRACK, SECS), Status::Success);
        self.aex(None);
        self.enclu(ERESUME, [TCS, AEP, 0]).unwrap();
    }

    /// Which of a load, a store and a jump the page tables let through.
    fn passes(&self) -> [bool; 3] {
        let rights = PageEntry(self.word(PAGE_TABLE + FREE / 512)).rights();
        [LOAD, STORE, FETCH].map(|access| rights.cover(access))
    }

    fn error_code(&mut self, access: u32) -> Option<u32> {
        let mut fault = Exception::page_fault(Linear(FREE), access);
        let space = AddressSpace { memory: &self.ram, cr3: 0, privilege: Privilege::Kernel };
        self.sgx.attribute_fault(self.thread.as_ref().unwrap(), &space, &mut fault);
        fault.error_code
    }
}

#[test]
fn a_pending_page_is_closed_to_the_enclave_the_debugger_and_the_kernel() {
    let mut rig = Rig::augmented();
    assert_eq!((rig.passes(), rig.error_code(LOAD)), ([false; 3], Some(0x8005)));
    let read = rig.encls(EDBGRD, [42, FREE, 0]).unwrap();
    assert_eq!((read.rax, read.rbx), (Status::PageNotDebuggable as u64, 42));
    expect(rig.on_page(EDBGWR, FREE), Status::PageNotDebuggable);
    expect(rig.propose(EMODPR, R), Status::PageNotModifiable);
    expect(rig.propose(EMODT, TRIMMED), Status::PageNotModifiable);
    assert_eq!(rig.request(EMODPE, RX), page_fault(FREE, 0x8005));

    assert_eq!(rig.request(EACCEPT, RW), GP);
    expect(rig.request(EACCEPT, R | PENDING), Status::PageAttributesMismatch);
    expect(rig.request(EACCEPT, RW | PENDING), Status::Success);
    expect(rig.request(EACCEPT, RW | PENDING), Status::PageAttributesMismatch);
    expect(rig.on_page(EDBGRD, FREE), Status::Success);
    assert_eq!((rig.passes(), rig.error_code(FETCH)), ([true, true, false], Some(0x8015)));
}

#[test]
fn eacceptcopy_fills_a_pending_page_once() {
    let mut rig = Rig::augmented();
    rig.put(DATA + 4088, &[42]);
    expect(rig.request(EACCEPTCOPY, RX), Status::Success);
    assert_eq!((rig.word(FREE + 4088), rig.passes()), (42, [true, false, true]));
    expect(rig.request(EACCEPTCOPY, RX), Status::PageAttributesMismatch);
}

#[test]
fn a_restriction_is_accepted_only_once_every_thread_has_been_out() {
    let mut rig = Rig::augmented();
    expect(rig.request(EACCEPT, RW | PENDING), Status::Success);
    let flushes = rig.sgx.tlb_generation();
    expect(rig.propose(EMODPR, RX), Status::Success);
    expect(rig.request(EACCEPT, R | RESTRICTED), Status::NotTracked);
    rig.track();
    expect(rig.request(EACCEPT, R | RESTRICTED), Status::Success);
    assert_eq!((rig.passes(), rig.error_code(STORE)), ([true, false, false], Some(0x8007)));
    assert!(rig.sgx.tlb_generation() > flushes);
    rig.request(EMODPE, RW | RX).unwrap();
    assert_eq!(rig.word(PAGE_TABLE + FREE / 512), FREE | 0x27, "the entry is the kernel's again");
}

#[test]
fn a_fault_that_the_kernel_asked_for_has_no_sgx_bit() {
    let mut rig = Rig::augmented();
    rig.put(PAGE_TABLE + FREE / 512, &[FREE | 5]);
    assert_eq!(rig.error_code(STORE), Some(STORE));
    rig.track();
    assert_eq!(rig.passes(), [false; 3], "the entry that Linux wrote anew is guarded again");
}

#[test]
fn a_trimmed_page_leaves_a_running_enclave_once_it_is_accepted() {
    let mut rig = Rig::augmented();
    expect(rig.request(EACCEPT, RW | PENDING), Status::Success);
    expect(rig.propose(EMODT, TRIMMED), Status::Success);
    rig.track();
    assert_eq!(rig.on_page(EDBGRD, FREE), page_fault(FREE, 0x8001));
    expect(rig.on_page(EREMOVE, FREE), Status::EnclaveActive);
    expect(rig.request(EACCEPT, TRIMMED | MODIFIED), Status::Success);
    expect(rig.on_page(EREMOVE, FREE), Status::Success);
}

#[test]
fn a_new_tcs_is_checked_and_cannot_be_entered_before_that() {
    let mut rig = Rig::augmented();
    expect(rig.request(EACCEPT, RW | PENDING), Status::Success);
    expect(rig.propose(EMODT, 0x100), Status::Success);
    rig.track();
    let inside = rig.thread.take();
    assert_eq!(rig.enclu(EENTER, [FREE, AEP, 0]), page_fault(FREE, 0x8007));
    rig.thread = inside;
    assert_eq!(rig.request(EACCEPT, 0x100 | MODIFIED), GP, "it has no SSA frame");
    rig.put(FREE + 24, &[1 << 32]);
    expect(rig.request(EACCEPT, 0x100 | MODIFIED), Status::Success);
}

#[test]
fn a_page_is_still_pending_after_an_eviction() {
    let mut rig = Rig::augmented();
    expect(rig.on_page(EBLOCK, FREE), Status::Success);
    rig.track();
    expect(rig.write_out(FREE), Status::Success);
    expect(rig.with_page(ELDU, FREE, [FREE, SECS], VERSIONS), Status::Success);
    expect(rig.request(EACCEPT, RW | PENDING), Status::Success);
}
