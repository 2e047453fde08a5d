//! The state that `do_ocall` leaves on the enclave's stack: an `ocall_context_t`.

use crate::addr::Addr;
use crate::memory::Memory;
use crate::runtime::boundary::{HostFrame, Suspended};
use crate::runtime::edl::Thread;
use crate::unwind::{Frame, Pc, Register, Slot};

/// "OCID"
const MARKER: u64 = 0x4f43_4944;

const MARKER_AT: u64 = 32;
const R12_AT: u64 = 80;
const RBP_AT: u64 = 88;
const RBX_AT: u64 = 112;

pub fn suspended(tcs: Addr, memory: &impl Memory) -> Option<Suspended> {
    let thread = Thread::of(tcs, memory)?;
    let [own, context, stack_top] = memory.words(thread.data).ok()?.map(Addr);
    if own != thread.data || context >= stack_top {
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

    let [rbp, rip] = memory.words(pointer).ok()?;
    let frame = Frame::new(Pc::Return(Addr(rip))).with(Register::RBP, rbp);
    let mut frame = frame.with(Register::RSP, pointer.plus(16).0);
    frame.set(Register::RBX, Slot::SavedAt(context.plus(RBX_AT)));
    for (register, index) in Register::numbered().skip(4).zip(0..) {
        frame.set(register, Slot::SavedAt(context.plus(R12_AT - 8 * index)));
    }
    Some(Suspended {
        frame,
        entry: thread.entry,
        fs_base: Some(thread.fs_base),
        entered_from: HostFrame::WithFramePointer(host_pointer),
    })
}
