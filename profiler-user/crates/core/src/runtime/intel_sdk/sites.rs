//! Where the uRTS enters an enclave, and where the switchless library serves calls.

use std::path::Path;

use iced_x86::{Instruction, Mnemonic};

use super::names::ocall_tables;
use crate::addr::{Addr, ElfAddr};
use crate::image::MappedImage;
use crate::runtime::boundary::{
    BoundarySites, CallKind, Convention, Match, Operand, Role, SwitchlessSites, instructions,
    loaded_label,
};
use crate::runtime::edl::code::SegmentBytes;
use crate::runtime::edl::{LinkedFile, VDSO_ENTRY, code};
use crate::runtime::{HostProcess, edl};
use crate::unwind::Register;

/// rdi is an index of the EDL, or one of the SDK's negative commands.
pub const CONVENTION: Convention = Convention {
    resumes: Match::int(-2),
    returns: Match::int(-1),
    handles: Match::int(-3),
    ..Convention::UNKNOWN
};

/// These bytes are `mov rax, EENTER`. A `lea rcx` of as many bytes comes before them, with the AEP.
const LEAF: [u8; 7] = [0x48, 0xc7, 0xc0, 2, 0, 0, 0];

/// The simulator's ENCLU is under 50 bytes.
const ENTRY_BYTES: u64 = 80;
const MAX_CANDIDATES: usize = 256;

pub const SWITCHLESS_ECALL: &str = "sgx_ecall_switchless";

/// A switchless ECALL has no TCS, so its number is made of its index and its EDL's OCALL table.
const TABLE_SCALE: u8 = 128;

pub fn switchless_number(table: Addr, index: u64) -> u64 {
    table.0.wrapping_mul(TABLE_SCALE.into()).wrapping_add(index)
}

/// Finds the sites of a process whose uRTS is `urts`.
pub fn boundary_sites(
    host: &HostProcess,
    urts: &MappedImage,
    is_urts: impl Fn(&Path) -> bool,
) -> Option<BoundarySites> {
    let bytes = SegmentBytes::of_all(&urts.image);
    let own = own_sites(urts, &bytes)?;
    // The simulator has the name too, and no ENCLU.
    let is_real = bytes.find(&[&LEAF[..], &[0x0f, 0x01, 0xd7]].concat()).len() == 1;
    let uses_vdso =
        is_real && !bytes.find(VDSO_ENTRY.as_bytes()).is_empty() && edl::vdso_can_enter(host);
    let own = if uses_vdso { Vec::new() } else { own };
    let switchless = switchless(host, urts, is_urts);
    Some(BoundarySites { uses_vdso, own, switchless, ..BoundarySites::new(CONVENTION) })
}

/// Under AEX-Notify a signal handler turns the AEP's ERESUME into an EENTER, from which the thread
/// goes on inside. So that is a resumption too.
pub fn own_sites(urts: &MappedImage, bytes: &SegmentBytes) -> Option<Vec<(Addr, Role)>> {
    bytes.find_all(&LEAF).take(MAX_CANDIDATES).find_map(|leaf| {
        let start = ElfAddr(leaf.0.checked_sub(LEAF.len() as u64)?);
        let code = instructions(&urts.image, &(start..start.plus(ENTRY_BYTES)), urts.bias());
        let [aep, _, enters @ ..] = &code[..] else { return None };
        let crosses = |instruction: &&Instruction| {
            instruction.mnemonic() == Mnemonic::Enclu || instruction.is_call_near()
        };
        let exit = enters.iter().find(crosses)?.next_ip();
        let aep = loaded_label(aep, iced_x86::Register::RCX)?;
        Some(vec![
            (Addr(enters[0].ip()), Role::Enter),
            (Addr(exit), Role::Exit),
            (aep, Role::Resume),
        ])
    })
}

/// The switchless library is linked into the program. Ordinary ECALLs return where switchless ones
/// do, so a process that makes none of those gets no probe there.
fn switchless(
    host: &HostProcess,
    urts: &MappedImage,
    is_urts: impl Fn(&Path) -> bool,
) -> Vec<SwitchlessSites> {
    let workers = edl::users_of(host, "sgx_set_switchless_itf", &is_urts).into_iter();
    let workers = workers.filter_map(|worker| code::function(&worker, "process_switchless_call"));
    let ocalls = workers.filter_map(|worker| worker.iter().find_map(SwitchlessSites::served_by));

    let callers = edl::users_of(host, SWITCHLESS_ECALL, &is_urts);
    let in_urts = callers.first().and_then(|_| code::start_and_returns(urts, SWITCHLESS_ECALL));
    let ecalls = in_urts.map(|(start, ends)| {
        let [base, index] = [Register::RSI, Register::RDX].map(|register| register.index() as u8);
        let by_index = Operand::register(base);
        let (begins, number) = match sole_handover(&callers) {
            Some((handover, _)) => (handover, by_index),
            None => (start, Operand { index, scale: TABLE_SCALE, ..by_index }),
        };
        SwitchlessSites { kind: CallKind::SwitchlessEcall, begins, number, ends }
    });
    ocalls.chain(ecalls).collect()
}

/// Where the library takes an ECALL over, and the table of its EDL, if `callers` have only one.
///
/// That place knows only the call's index. But an enclave's first ECALL has started the workers by
/// then, with an entry that would make it look like an ordinary one.
pub fn sole_handover(callers: &[MappedImage]) -> Option<(Addr, Addr)> {
    let [caller] = callers else { return None };
    let handover = caller.address_of("sl_uswitchless_do_switchless_ecall")?;
    let file = LinkedFile::read(&caller.image)?;
    let [table] = &Vec::from_iter(ocall_tables(&file))[..] else { return None };
    Some((handover, caller.bias().apply(table.range.start)))
}
