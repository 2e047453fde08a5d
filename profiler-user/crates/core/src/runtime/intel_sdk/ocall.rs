//! Reads the state of a thread that is in an OCALL.
//!
//! `do_ocall` saves the registers in an `ocall_context_t` on the enclave's stack. The thread's
//! record at its GS base points at that context, and each context points at the one before.

use crate::addr::Addr;
use crate::enclave::Tcs;
use crate::memory::Memory;
use crate::runtime::boundary::{HostFrame, SuspendedThread};
use crate::unwind::{FrameState, Pc, Register};

/// This is "OCID" in ASCII.
const MARKER: u64 = 0x4f43_4944;

const MARKER_AT: u64 = 32;
/// r15 comes first, and r14 to r12 follow.
const R15_AT: u64 = 56;
const RBP_AT: u64 = 88;
const RBX_AT: u64 = 112;

pub fn suspended(tcs: Addr, memory: &impl Memory) -> Option<SuspendedThread> {
    let thread = Tcs::read(tcs, memory).ok()?.located_by_ssa(tcs);
    let [own, context, stack_top] = memory.words(thread.gs_base).ok()?.map(Addr);
    if own != thread.gs_base || context >= stack_top {
        return None;
    }
    let [marker, _, previous] = memory.words(context.plus(MARKER_AT)).ok()?;
    let (pointer, previous) = (Addr(memory.word(context.plus(RBP_AT)).ok()?), Addr(previous));
    if marker != MARKER || ![context, pointer, previous, stack_top].is_sorted() {
        return None;
    }
    // The ECALL's entry has pushed the host's rip and rbp below the previous context. The SSA's
    // URBP will not do, since a nested ECALL leaves its own there.
    let host_pointer = Addr(memory.word(previous.minus(16)).ok()?);

    let [rbx, _, r12, r13, r14, r15] = Register::callee_saved();
    let [rbp, rip] = memory.words(pointer).ok()?;
    let frame = FrameState::new(Pc::Return(Addr(rip))).with(Register::RBP, rbp);
    let frame = frame
        .with(Register::RSP, pointer.plus(16).0)
        .with_saved([rbx], context.plus(RBX_AT))
        .with_saved([r15, r14, r13, r12], context.plus(R15_AT));
    Some(SuspendedThread {
        frame,
        entry: thread.entry,
        fs_base: Some(thread.fs_base),
        entered_from: HostFrame::WithFramePointer(host_pointer),
    })
}
