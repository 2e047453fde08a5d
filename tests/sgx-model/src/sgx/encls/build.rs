//! The leaves that build an enclave and take it down.

use crate::arch::sigstruct::SigStruct;
use crate::arch::structures::{Attributes, PageInfo, PageType, SecInfo, Secs, Tcs};
use crate::arch::{Access, AddressSpace, Exception, Fields, Linear, PAGE_SIZE, require};
use crate::sgx::Sgx;
use crate::sgx::enclave::Identity;
use crate::sgx::epc::Page;
use crate::sgx::status::Status;

const MEASURED_CHUNK: usize = 256;

impl Sgx {
    pub(super) fn ecreate(
        &mut self,
        space: &AddressSpace,
        page_info: u64,
        target: u64,
    ) -> Result<(), Exception> {
        let operands = PageInfo::read(space, page_info, SecInfo::SIZE as u64)?;
        let at = self.epc.free_page(space, target)?;
        require(operands.address.0 == 0 && operands.secs.0 == 0)?;
        require(SecInfo::parse(&space.read(operands.metadata)?)?.kind == PageType::Secs)?;
        let contents = space.read(operands.contents)?;
        let enclave = self.epc.create_enclave(Secs::parse(&contents)?);
        space.memory.write(at, &contents);
        self.epc.set(at, Some(Page::unmapped(PageType::Secs, enclave)));
        Ok(())
    }

    pub(super) fn eadd(
        &mut self,
        space: &AddressSpace,
        page_info: u64,
        target: u64,
    ) -> Result<(), Exception> {
        let operands = PageInfo::read(space, page_info, SecInfo::SIZE as u64)?;
        let at = self.epc.free_page(space, target)?;
        let id = self.epc.secs(space, operands.secs.0)?;
        let mut info = SecInfo::parse(&space.read(operands.metadata)?)?;
        let mut contents: [u8; PAGE_SIZE as usize] = space.read(operands.contents)?;
        let enclave = self.epc.enclave_mut(id);
        require(matches!(info.kind, PageType::Regular | PageType::Tcs))?;
        require(info == info.accepted() && info.has_sound_rights() && enclave.identity.is_none())?;
        let offset = enclave.secs.offset_of(operands.address).ok_or(Exception::PROTECTION)?;
        if info.kind == PageType::Tcs {
            info = SecInfo::without_rights(PageType::Tcs);
            reset_tcs(&mut contents)?;
        }
        let fields = [&offset.to_le_bytes()[..], &info.to_bytes()[..48]].concat();
        enclave.measure(b"EADD\0\0\0\0", &fields, &[]);
        space.memory.write(at, &contents);
        self.epc.set(at, Some(Page::new(info, id, operands.address)));
        Ok(())
    }

    pub(super) fn eextend(
        &mut self,
        space: &AddressSpace,
        secs: u64,
        chunk: u64,
    ) -> Result<(), Exception> {
        let chunk = Linear::aligned(chunk, MEASURED_CHUNK as u64)?;
        let (at, page) =
            self.epc.used_page(space, chunk, Access::Read, |page| page.info.is_child())?;
        require(self.epc.secs(space, secs)? == page.enclave)?;
        let enclave = self.epc.enclave_mut(page.enclave);
        require(enclave.identity.is_none())?;
        let offset = page.address.0 - enclave.secs.base.0 + chunk.offset_in_page();
        let contents: [u8; MEASURED_CHUNK] = space.memory.array(at);
        enclave.measure(b"EEXTEND\0", &offset.to_le_bytes(), &contents);
        Ok(())
    }

    /// The launch token is not read: Linux makes each signer the launch authority before EINIT.
    pub(super) fn einit(
        &mut self,
        space: &AddressSpace,
        sigstruct: u64,
        secs: u64,
        token: u64,
    ) -> Result<Status, Exception> {
        Linear::aligned(token, 512)?;
        let signed = SigStruct(space.read(Linear::aligned(sigstruct, PAGE_SIZE)?)?);
        let enclave = self.epc.secs(space, secs)?;
        let enclave = self.epc.enclave_mut(enclave);
        if !signed.is_well_formed() {
            return Ok(Status::InvalidSigStruct);
        }
        if !signed.has_good_signature() {
            return Ok(Status::InvalidSignature);
        }
        require(enclave.identity.is_none())?;
        if signed.measurement() != enclave.measurement() {
            return Ok(Status::InvalidMeasurement);
        }
        if !signed.allows(&enclave.secs) {
            return Ok(Status::InvalidAttribute);
        }
        enclave.secs.attributes.0 |= Attributes::INIT.0;
        enclave.identity = Some(Identity {
            measurement: signed.measurement(),
            signer: signed.signer(),
            product: signed.product(),
            security_version: signed.security_version(),
        });
        Ok(Status::Success)
    }

    pub(super) fn eremove(
        &mut self,
        space: &AddressSpace,
        target: u64,
    ) -> Result<Status, Exception> {
        let target = Linear::aligned(target, PAGE_SIZE)?;
        let (at, Some(page)) = self.epc.locate(space, target, Access::Write)? else {
            return Ok(Status::Success);
        };
        match page.info.kind {
            PageType::Secs if self.epc.enclave(page.enclave).children > 0 => {
                return Ok(Status::ChildPresent);
            }
            PageType::Secs => self.epc.destroy_enclave(page.enclave),
            PageType::Trimmed if !page.info.awaits_acceptance() => {}
            _ if page.info.is_child() && self.epc.enclave(page.enclave).is_active() => {
                return Ok(Status::EnclaveActive);
            }
            _ => {}
        }
        self.epc.set(at, None);
        Ok(Status::Success)
    }
}

/// Checks a new TCS, and clears what the CPU owns before it is measured.
fn reset_tcs(page: &mut [u8]) -> Result<(), Exception> {
    let flags = Tcs::parse(page).flags;
    require(flags & Tcs::RESERVED_FLAGS == 0 && page[Tcs::SIZE..].is_zero())?;
    page.put_words(Tcs::FLAGS as usize, &[flags & !Tcs::DEBUG_OPT_IN]);
    for (field, size) in [(Tcs::STATE, 8), (Tcs::CSSA, 4), (Tcs::AEP, 8)] {
        page[field as usize..][..size].fill(0);
    }
    Ok(())
}
