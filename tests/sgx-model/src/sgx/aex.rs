//! The asynchronous exit (SDM vol. 3D, "Enclave Exiting Events").

use guest_init::Counter;

use super::enclu::ERESUME;
use super::{Sgx, Thread};
use crate::arch::structures::{MISC_EXINFO, Tcs};
use crate::arch::{Exception, Fields, FxState, Linear, Memory, Registers, Vector, flags, ssa};

/// The exceptions that every enclave is told of.
const ALWAYS_REPORTED: [Vector; 8] = [
    Vector::DIVIDE,
    Vector::DEBUG,
    Vector::BREAKPOINT,
    Vector::BOUND,
    Vector::INVALID_OPCODE,
    Vector::X87,
    Vector::ALIGNMENT,
    Vector::SIMD,
];
const REPORTED_WITH_EXINFO: [Vector; 2] = [Vector::PROTECTION, Vector::PAGE_FAULT];

impl Sgx {
    /// Saves the enclave's state in its SSA, and replaces `registers`, `state` and `exception` by
    /// what the kernel is to see. An interrupt is no exception.
    pub fn aex(
        &mut self,
        thread: Thread,
        registers: &mut Registers,
        state: &mut FxState,
        exception: &mut Option<Exception>,
        memory: &dyn Memory,
    ) {
        let wants_details = self.epc.enclave(thread.enclave).secs.misc_select & MISC_EXINFO != 0;
        let detailed =
            exception.filter(|e| wants_details && REPORTED_WITH_EXINFO.contains(&e.vector));
        let reported = exception.filter(|e| ALWAYS_REPORTED.contains(&e.vector)).or(detailed);

        let mut gpr = memory.array(thread.gpr);
        let saved = Registers { rflags: registers.rflags & !flags::TRAP, ..*registers };
        ssa::save(&mut gpr, &saved, reported.map(|exception| exception.vector));
        memory.write(thread.gpr, &gpr);
        if let Some(exception) = detailed {
            memory.write(thread.gpr - ssa::EXINFO_SIZE as u64, &ssa::exinfo(&exception));
        }
        let mut header = [0; 24];
        header.put_words(0, &[FxState::COMPONENTS]);
        memory.write(thread.xsave, &state.0);
        memory.write(thread.xsave + FxState::XSAVE_HEADER as u64, &header);
        memory.write(thread.tcs + Tcs::CSSA, &(thread.frame + 1).to_le_bytes());

        *registers = Registers {
            rax: ERESUME.into(),
            rbx: thread.tcs_address.0,
            rcx: thread.aep.0,
            rip: thread.aep.0,
            rsp: gpr.u64(ssa::URSP),
            rbp: gpr.u64(ssa::URSP + 8),
            rflags: registers.rflags & !(flags::ARITHMETIC | flags::RESUME),
            ..Registers::default()
        };
        *state = FxState::synthetic(exception.map(|exception| exception.vector));
        if let Some(Exception { address: Some(address), .. }) = exception {
            *address = Linear::page(*address);
            self.count(Counter::AexPageFaults);
        }
        self.leave(&thread, registers, memory);
        self.count(Counter::Aex);
    }
}
