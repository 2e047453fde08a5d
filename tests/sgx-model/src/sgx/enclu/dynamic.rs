//! The leaves of SGX2 by which an enclave accepts a change, or widens a page's rights.
//!
//! Each takes a SECINFO in rbx and the page in rcx.

use crate::arch::structures::{PageType, SecInfo, Tcs};
use crate::arch::{
    Access, AddressSpace, Exception, Fields, Linear, PAGE_SIZE, Physical, Registers, require,
};
use crate::sgx::Sgx;
use crate::sgx::enclave::EnclaveId;
use crate::sgx::epc::Page;
use crate::sgx::status::Status;

type Contents = [u8; PAGE_SIZE as usize];

impl Sgx {
    pub(super) fn eaccept(
        &mut self,
        id: EnclaveId,
        registers: &Registers,
        space: &AddressSpace,
    ) -> Result<Status, Exception> {
        let (request, target) = self.request(id, registers, space)?;
        let (at, page) = self.epc.used_page(space, target, Access::Read, |page| {
            page.info.is_child() && (page.enclave, page.blocked) == (id, None)
        })?;
        require(request.names_a_change())?;
        if page.address != target || !page.info.matches(request) {
            return Ok(Status::PageAttributesMismatch);
        }
        if page.changed.is_some_and(|epoch| !self.epc.enclave(id).has_tracked(epoch)) {
            return Ok(Status::NotTracked);
        }
        if request.kind == PageType::Tcs {
            require(is_fresh_tcs(&space.memory.array(at)))?;
        }
        self.update(space, at, Page::new(page.info.accepted(), id, target));
        Ok(Status::Success)
    }

    /// The source is in rdx.
    pub(super) fn eacceptcopy(
        &mut self,
        id: EnclaveId,
        registers: &Registers,
        space: &AddressSpace,
    ) -> Result<Status, Exception> {
        let (request, target) = self.request(id, registers, space)?;
        require(request.kind == PageType::Regular && request.has_sound_rights())?;
        let (at, page) = self.epc.locate(space, target, Access::Write)?;
        let source = self.operand(id, space, registers.rdx, PAGE_SIZE, Access::Read)?;
        let found = page.map(|page| (page.info, page.enclave, page.address, page.blocked));
        if found != Some((SecInfo::AUGMENTED, id, target, None)) {
            return Ok(Status::PageAttributesMismatch);
        }
        let contents: Contents = space.memory.array(source);
        space.memory.write(at, &contents);
        self.update(space, at, Page::new(request.accepted(), id, target));
        Ok(Status::Success)
    }

    pub(super) fn emodpe(
        &mut self,
        id: EnclaveId,
        registers: &Registers,
        space: &AddressSpace,
    ) -> Result<(), Exception> {
        let (request, target) = self.request(id, registers, space)?;
        let (at, page) =
            self.epc.used_page(space, target, Access::Read, |page| page.is_data_of(id, target))?;
        let info = page.info.extended_by(request);
        require(info.has_sound_rights())?;
        self.update(space, at, Page { info, ..page });
        Ok(())
    }

    fn request(
        &self,
        id: EnclaveId,
        registers: &Registers,
        space: &AddressSpace,
    ) -> Result<(SecInfo, Linear), Exception> {
        let target = Linear::aligned(registers.rcx, PAGE_SIZE)?;
        require(self.epc.enclave(id).secs.offset_of(target).is_some())?;
        let at = self.operand(id, space, registers.rbx, SecInfo::SIZE as u64, Access::Read)?;
        Ok((SecInfo::parse(&space.memory.array(at))?, target))
    }

    fn update(&mut self, space: &AddressSpace, at: Physical, page: Page) {
        self.epc.set(at, Some(page));
        self.guard(page.enclave, space, page.address);
    }
}

/// EADD clears the fields that the CPU owns. Here the enclave must have done it.
fn is_fresh_tcs(page: &Contents) -> bool {
    let tcs = Tcs::parse(page);
    tcs.flags & !Tcs::AEX_NOTIFY == 0
        && tcs.current_ssa < tcs.ssa_count
        && [Tcs::STATE, Tcs::AEP].iter().all(|&field| page.u64(field as usize) == 0)
        && page[Tcs::SIZE..].is_zero()
}
