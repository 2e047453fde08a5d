//! AEX-Notify.

use super::*;

const EDECCSSA: u64 = 9;
const CSSA: u64 = TCS + 24;

/// The enclave gets a second SSA frame, in [`DATA`] and the page after it.
fn rig(attributes: Attributes, flags: u64) -> Rig {
    let mut rig = Rig::new(attributes, 0);
    rig.put(TCS + 8, &[flags, SSA - BASE, 2 << 32]);
    let info = SecInfo::AUGMENTED.accepted();
    rig.sgx.epc.set(Physical(FREE), Some(epc::Page::new(info, EnclaveId(1), Linear(FREE))));
    rig
}

#[test]
fn the_flag_must_agree_with_the_attribute_unless_a_debugger_opted_in() {
    let (with, without) = (Attributes::AEX_NOTIFY, Attributes::REQUIRED);
    for (attributes, flags, enters) in
        [(with, 2, true), (with, 0, false), (with, 1, true), (without, 2, false), (with, 6, false)]
    {
        let entered = rig(attributes, flags).enclu(EENTER, [TCS, AEP, 0]);
        assert_eq!(entered.is_ok(), enters, "{attributes:?} {flags}");
    }
}

#[test]
fn a_notification_keeps_cssa_until_edeccssa() {
    let mut rig = rig(Attributes::AEX_NOTIFY, 2);
    let cssa = |rig: &Rig| rig.word(CSSA) as u32;
    rig.enclu(EENTER, [TCS, AEP, 0]).unwrap();
    assert_eq!(rig.enclu(EDECCSSA, [0; 3]), GP);
    rig.put(GPR + 160, &[1 << 56]);
    rig.aex(None);
    let inside = rig.enclu(ERESUME, [TCS, AEP, 0]).unwrap();
    assert_eq!((inside.rip, inside.rax, cssa(&rig)), (DATA, 1, 1));

    // The handler's own frame has not asked, so it is resumed.
    rig.aex(None);
    assert_eq!(cssa(&rig), 2);
    assert_eq!((rig.enclu(ERESUME, [TCS, AEP, 0]).unwrap().rip, cssa(&rig)), (0, 1));

    rig.enclu(EDECCSSA, [0; 3]).unwrap();
    assert_eq!(cssa(&rig), 0);
    rig.put(GPR, &[42]);
    rig.aex(None);
    assert_eq!((cssa(&rig), rig.word(GPR)), (1, 0), "the exit fills the first frame again");
}

#[test]
fn a_notification_needs_a_free_frame() {
    let mut rig = rig(Attributes::AEX_NOTIFY, 2);
    rig.put(CSSA, &[1 | 1 << 32]);
    rig.put(GPR + 160, &[1 << 56]);
    assert_eq!(rig.enclu(ERESUME, [TCS, AEP, 0]), GP);
}
