//! The leaves that enter and leave an enclave.

use guest_init::Counter;

use crate::arch::structures::{Attributes, PageType, Tcs};
use crate::arch::{
    Access, AddressSpace, Exception, FxState, Linear, Memory, PAGE_SIZE, Physical, Registers,
    flags, require, ssa,
};
use crate::sgx::Sgx;
use crate::sgx::enclave::EnclaveId;
use crate::sgx::epc::Page;

/// The flags that ERESUME takes from the SSA.
const RESTORED_FLAGS: u64 = flags::ARITHMETIC
    | flags::DIRECTION
    | flags::NESTED_TASK
    | flags::RESUME
    | flags::ALIGNMENT_CHECK
    | flags::ID;

/// What a CPU remembers while it is in an enclave. It holds physical addresses, so that an exit
/// cannot fault: those pages cannot be evicted until the thread has left.
#[derive(Debug)]
pub struct Thread {
    pub(in crate::sgx) enclave: EnclaveId,
    pub(in crate::sgx) tcs_address: Linear,
    pub(in crate::sgx) tcs: Physical,
    pub(in crate::sgx) aep: Linear,
    /// The SSA frame that an asynchronous exit fills: its number, and its two parts.
    pub(in crate::sgx) frame: u32,
    pub(in crate::sgx) xsave: Physical,
    pub(in crate::sgx) gpr: Physical,
    host_fs_base: u64,
    host_gs_base: u64,
    /// The host's rflags, if its trap flag is hidden from the enclave.
    hidden_flags: Option<u64>,
}

impl Sgx {
    pub(super) fn eenter(
        &mut self,
        registers: &mut Registers,
        space: &AddressSpace,
    ) -> Result<Thread, Exception> {
        let thread = self.enter_at_entry_point(registers, space)?;
        self.count(Counter::Eenter);
        Ok(thread)
    }

    /// It leaves the frame's bytes as they are, URSP and URBP included. If both the TCS and the
    /// frame ask for AEX-Notify, it does what EENTER does and loads no state.
    pub(super) fn eresume(
        &mut self,
        registers: &mut Registers,
        space: &AddressSpace,
    ) -> Result<(Thread, Option<FxState>), Exception> {
        let (thread, tcs) =
            self.prepare_entry(registers, space, |tcs| tcs.current_ssa.checked_sub(1))?;
        let gpr = space.memory.array(thread.gpr);
        let resumed = if tcs.flags & Tcs::AEX_NOTIFY != 0 && gpr[ssa::AEX_NOTIFY] & 1 != 0 {
            (self.enter_at_entry_point(registers, space)?, None)
        } else {
            let state = FxState::from_xsave(&space.memory.array(thread.xsave))?;
            let mut inside = ssa::load(&gpr);
            inside.set_flags(!RESTORED_FLAGS, registers.rflags);
            self.enter(&thread, inside, registers, space)?;
            space.memory.write(thread.tcs + Tcs::CSSA, &thread.frame.to_le_bytes());
            (thread, Some(state))
        };
        self.count(Counter::Eresume);
        Ok(resumed)
    }

    /// Drops to the frame below, so that the next asynchronous exit overwrites that one.
    pub(super) fn edeccssa(
        &self,
        thread: &mut Thread,
        space: &AddressSpace,
    ) -> Result<(), Exception> {
        let frame = thread.frame.checked_sub(1).ok_or(Exception::PROTECTION)?;
        let tcs = Tcs::parse(&space.memory.array::<{ Tcs::SIZE }>(thread.tcs));
        (thread.xsave, thread.gpr) = self.locate_frame(space, thread.enclave, &tcs, frame)?;
        thread.frame = frame;
        space.memory.write(thread.tcs + Tcs::CSSA, &frame.to_le_bytes());
        Ok(())
    }

    /// It leaves rsp and rbp to the enclave.
    pub(super) fn eexit(
        &mut self,
        thread: &Thread,
        registers: &mut Registers,
        memory: &dyn Memory,
    ) -> Result<(), Exception> {
        require(Linear(registers.rbx).is_canonical())?;
        registers.rip = registers.rbx;
        registers.rcx = thread.aep.0;
        self.leave(thread, registers, memory);
        self.count(Counter::Eexit);
        Ok(())
    }

    /// The part that EEXIT and an asynchronous exit share.
    pub(in crate::sgx) fn leave(
        &mut self,
        thread: &Thread,
        registers: &mut Registers,
        memory: &dyn Memory,
    ) {
        registers.fs_base = thread.host_fs_base;
        registers.gs_base = thread.host_gs_base;
        if let Some(host_flags) = thread.hidden_flags {
            registers.set_flags(flags::TRAP, host_flags);
        }
        memory.set_word(thread.tcs + Tcs::STATE, 0);
        self.epc.enclave_mut(thread.enclave).leave(thread.tcs);
    }

    fn enter_at_entry_point(
        &mut self,
        registers: &mut Registers,
        space: &AddressSpace,
    ) -> Result<Thread, Exception> {
        let free_frame = |tcs: &Tcs| Some(tcs.current_ssa).filter(|&frame| frame < tcs.ssa_count);
        let (thread, tcs) = self.prepare_entry(registers, space, free_frame)?;
        let base = self.epc.enclave(thread.enclave).secs.base;
        let inside = Registers {
            rax: thread.frame.into(),
            rcx: registers.rip,
            rip: (base + tcs.entry_offset).0,
            fs_base: (base + tcs.fs_offset).0,
            gs_base: (base + tcs.gs_offset).0,
            ..*registers
        };
        self.enter(&thread, inside, registers, space)?;
        let host_stack = [registers.rsp, registers.rbp].map(u64::to_le_bytes);
        space.memory.write(thread.gpr + ssa::URSP as u64, host_stack.as_flattened());
        Ok(thread)
    }

    /// Checks the TCS in rbx, the AEP in rcx, and the SSA frame that `pick_frame` chooses.
    fn prepare_entry(
        &self,
        registers: &Registers,
        space: &AddressSpace,
        pick_frame: impl FnOnce(&Tcs) -> Option<u32>,
    ) -> Result<(Thread, Tcs), Exception> {
        let (tcs_address, aep) =
            (Linear::aligned(registers.rbx, PAGE_SIZE)?, Linear(registers.rcx));
        let is_tcs = |page: &Page| {
            (page.info.kind, page.address, page.blocked) == (PageType::Tcs, tcs_address, None)
                && !page.info.awaits_acceptance()
        };
        let (at, page) = self.epc.used_page(space, tcs_address, Access::Write, is_tcs)?;
        let tcs = Tcs::parse(&space.memory.array::<{ Tcs::SIZE }>(at));
        let enclave = self.epc.enclave(page.enclave);
        require(aep.is_canonical() && enclave.identity.is_some() && !enclave.is_busy(at))?;
        require(tcs.flags & Tcs::RESERVED_FLAGS == 0)?;
        // Only a debugger may turn notification on or off against the enclave's attribute.
        let (opted_in, notified) =
            (tcs.flags & Tcs::DEBUG_OPT_IN != 0, tcs.flags & Tcs::AEX_NOTIFY != 0);
        require(opted_in || notified == enclave.secs.attributes.has(Attributes::AEX_NOTIFY))?;
        require((tcs.ssa_offset | tcs.fs_offset | tcs.gs_offset).is_multiple_of(PAGE_SIZE))?;

        let frame = pick_frame(&tcs).ok_or(Exception::PROTECTION)?;
        let (xsave, gpr) = self.locate_frame(space, page.enclave, &tcs, frame)?;
        let thread = Thread {
            enclave: page.enclave,
            tcs_address,
            tcs: at,
            aep,
            frame,
            xsave,
            gpr,
            host_fs_base: registers.fs_base,
            host_gs_base: registers.gs_base,
            hidden_flags: (!opted_in).then_some(registers.rflags),
        };
        Ok((thread, tcs))
    }

    /// The XSAVE image and the GPRSGX of an SSA frame, which must both be writable.
    fn locate_frame(
        &self,
        space: &AddressSpace,
        enclave: EnclaveId,
        tcs: &Tcs,
        frame: u32,
    ) -> Result<(Physical, Physical), Exception> {
        let secs = &self.epc.enclave(enclave).secs;
        let frame_size = u64::from(secs.ssa_frame_pages) * PAGE_SIZE;
        let start = secs.base + tcs.ssa_offset + frame_size.wrapping_mul(frame.into());
        let writable = |address| self.epc.enclave_memory(space, enclave, address, Access::Write);
        Ok((writable(start)?, writable(start + (frame_size - ssa::GPR_SIZE as u64))?))
    }

    /// Makes the last check, then takes the TCS and gives the CPU the registers of `inside`.
    fn enter(
        &mut self,
        thread: &Thread,
        inside: Registers,
        registers: &mut Registers,
        space: &AddressSpace,
    ) -> Result<(), Exception> {
        let addresses = [inside.rip, inside.fs_base, inside.gs_base];
        require(addresses.into_iter().all(|address| Linear(address).is_canonical()))?;
        *registers = inside;
        if thread.hidden_flags.is_some() {
            registers.set_flags(flags::TRAP, 0);
        }
        space.memory.set_word(thread.tcs + Tcs::STATE, 1);
        space.memory.set_word(thread.tcs + Tcs::AEP, thread.aep.0);
        self.epc.enclave_mut(thread.enclave).enter(thread.tcs);
        self.guard_on_entry(thread, space);
        Ok(())
    }
}
