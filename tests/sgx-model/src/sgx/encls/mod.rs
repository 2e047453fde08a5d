//! ENCLS, the kernel's instruction.

mod build;
mod debug;
mod dynamic;
mod paging;

use super::Sgx;
use crate::arch::{AddressSpace, Exception, Registers};

impl Sgx {
    /// Runs the leaf that eax names.
    pub fn encls(
        &mut self,
        registers: &mut Registers,
        space: &AddressSpace,
    ) -> Result<(), Exception> {
        let Registers { rbx, rcx, rdx, .. } = *registers;
        let status = match registers.rax as u32 {
            0x0 => return self.ecreate(space, rbx, rcx),
            0x1 => return self.eadd(space, rbx, rcx),
            0x2 => self.einit(space, rbx, rcx, rdx)?,
            0x3 => self.eremove(space, rcx)?,
            0x4 => self.edbgrd(space, rcx, &mut registers.rbx)?,
            0x5 => self.edbgwr(space, rcx, rbx)?,
            0x6 => return self.eextend(space, rbx, rcx),
            0x7 => self.eldb(space, rbx, rcx, rdx)?,
            0x8 => self.eldu(space, rbx, rcx, rdx)?,
            0x9 => self.eblock(space, rcx)?,
            0xa => return self.epa(space, rbx, rcx),
            0xb => self.ewb(space, rbx, rcx, rdx)?,
            0xc => self.etrack(space, rcx)?,
            0xd => return self.eaug(space, rbx, rcx),
            0xe => self.emodpr(space, rbx, rcx)?,
            0xf => self.emodt(space, rbx, rcx)?,
            _ => return Err(Exception::PROTECTION),
        };
        status.report(registers);
        Ok(())
    }
}
