//! The leaves of SGX2 by which the kernel proposes a change to a running enclave.

use crate::arch::structures::{PageInfo, PageType, SecInfo};
use crate::arch::{Access, AddressSpace, Exception, Linear, PAGE_SIZE, Physical, require};
use crate::sgx::Sgx;
use crate::sgx::epc::Page;
use crate::sgx::status::Status;

impl Sgx {
    pub(super) fn eaug(
        &mut self,
        space: &AddressSpace,
        page_info: u64,
        target: u64,
    ) -> Result<(), Exception> {
        let operands = PageInfo::read(space, page_info, SecInfo::SIZE as u64)?;
        require(operands.contents.0 == 0 && operands.metadata.0 == 0)?;
        let at = self.epc.free_page(space, target)?;
        let id = self.epc.secs(space, operands.secs.0)?;
        let enclave = self.epc.enclave_mut(id);
        require(enclave.identity.is_some() && enclave.secs.offset_of(operands.address).is_some())?;
        enclave.note_change(operands.address);
        space.memory.write(at, &[0; PAGE_SIZE as usize]);
        self.epc.set(at, Some(Page::new(SecInfo::AUGMENTED, id, operands.address)));
        Ok(())
    }

    /// Linux also uses it to learn whether a trimmed page was accepted: only then does it fault.
    pub(super) fn emodpr(
        &mut self,
        space: &AddressSpace,
        secinfo: u64,
        target: u64,
    ) -> Result<Status, Exception> {
        let (request, target) = operands(space, secinfo, target)?;
        require(request.has_sound_rights())?;
        let (at, page) = self.epc.used_page(space, target, Access::Write, |page| {
            page.info.awaits_acceptance() || page.info.kind == PageType::Regular
        })?;
        self.propose(at, page, page.info.restricted_to(request))
    }

    pub(super) fn emodt(
        &mut self,
        space: &AddressSpace,
        secinfo: u64,
        target: u64,
    ) -> Result<Status, Exception> {
        let (request, target) = operands(space, secinfo, target)?;
        require(matches!(request.kind, PageType::Tcs | PageType::Trimmed))?;
        let (at, page) = self.epc.used_page(space, target, Access::Write, |page| {
            matches!(
                (page.info.kind, request.kind),
                (PageType::Regular, _) | (PageType::Tcs, PageType::Trimmed)
            )
        })?;
        self.propose(at, page, SecInfo::modified_to(request.kind))
    }

    fn propose(&mut self, at: Physical, page: Page, info: SecInfo) -> Result<Status, Exception> {
        if page.info.awaits_acceptance() {
            return Ok(Status::PageNotModifiable);
        }
        let enclave = self.epc.enclave_mut(page.enclave);
        require(enclave.identity.is_some())?;
        enclave.note_change(page.address);
        let changed = Some(enclave.epoch());
        self.epc.set(at, Some(Page { info, changed, ..page }));
        Ok(Status::Success)
    }
}

fn operands(
    space: &AddressSpace,
    secinfo: u64,
    target: u64,
) -> Result<(SecInfo, Linear), Exception> {
    let secinfo = Linear::aligned(secinfo, SecInfo::SIZE as u64)?;
    let target = Linear::aligned(target, PAGE_SIZE)?;
    Ok((SecInfo::parse(&space.read(secinfo)?)?, target))
}
