//! Reads the state of a thread that is in an OCALL.
//!
//! `oe_ocall` saves the registers in a `setjmp` buffer. The thread's record at its GS base points
//! at that buffer, and says whether the thread has left.

use crate::addr::{Addr, PAGE};
use crate::enclave::Tcs;
use crate::memory::Memory;
use crate::runtime::boundary::{HostFrame, SuspendedThread};
use crate::unwind::{FrameState, Pc, Register};

const MAGIC: u64 = 0xc90a_fe90_6c5d_19a3;

/// These are offsets into the thread's record. The first has the magic number and the depth of
/// ECALLs, the second the buffer and whether it is simulated, and the third its state and the one
/// before.
const MAGIC_AT: u64 = 168;
const BUFFER_AT: u64 = 240;
const STATE_AT: u64 = 296;

const FIRST_HANDLER: u64 = 3;
const SECOND_HANDLER: u64 = 4;
const EXITED: u64 = 5;

const CSSA_AT: u64 = 24;

/// The host's function pushes up to 40 bytes on its way in, and its frame has over 112.
const INTO_HOST_FRAME: u64 = 64;

pub fn suspended(tcs: Addr, memory: &impl Memory) -> Option<SuspendedThread> {
    let thread = Tcs::read(tcs, memory).ok()?.located_by_ssa(tcs);
    // A nested ECALL is refused before it can make an OCALL.
    let [MAGIC, 1] = memory.words(thread.gs_base.plus(MAGIC_AT)).ok()? else { return None };
    let [buffer, simulated] = memory.words(thread.gs_base.plus(BUFFER_AT)).ok()?;
    let has_left = match memory.words(thread.gs_base.plus(STATE_AT)).ok()? {
        [EXITED, _] => true,
        // An exit leaves these states alone. A thread that is outside after no AEX has made one.
        [SECOND_HANDLER, _] | [_, FIRST_HANDLER] => {
            simulated == 0 && memory.word(tcs.plus(CSSA_AT)).ok()? as u32 == 0
        }
        _ => false,
    };
    // The entry has pushed a zero and the host's rsp on the stack, which ends a page below the TCS.
    // The ECALL context will not do, since a refused ECALL leaves its own in the thread's data.
    let [host_sp, 0] = has_left.then(|| memory.words(tcs.minus(PAGE + 16)).ok())?? else {
        return None;
    };

    let [rsp, rbp, rip] = memory.words(Addr(buffer)).ok()?;
    let [rbx, _, r12, r13, r14, r15] = Register::callee_saved();
    let frame = FrameState::new(Pc::Return(Addr(rip)))
        .with(Register::RSP, rsp)
        .with(Register::RBP, rbp)
        .with_saved([rbx, r12, r13, r14, r15], Addr(buffer).plus(24));
    Some(SuspendedThread {
        frame,
        entry: thread.entry,
        fs_base: Some(thread.fs_base),
        entered_from: HostFrame::Holding(Addr(host_sp).plus(INTO_HOST_FRAME)),
    })
}
