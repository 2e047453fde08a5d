//! The leaves that evict pages and load them back.
//!
//! An evicted page is not encrypted, but it is bound to its enclave, address, rights and version as
//! on hardware: a changed or replayed page does not load.

use guest_init::Counter;
use sha2::{Digest, Sha256};

use crate::arch::structures::{PageInfo, PageType, SecInfo};
use crate::arch::{Access, AddressSpace, Exception, Fields, Linear, PAGE_SIZE, Physical, require};
use crate::sgx::Sgx;
use crate::sgx::enclave::EnclaveId;
use crate::sgx::epc::Page;
use crate::sgx::status::Status;

/// The metadata of an evicted page: its SECINFO, then these.
const PCMD_SIZE: usize = 128;
const PCMD_ENCLAVE: usize = 64;
const PCMD_MAC: usize = 112;

type Contents = [u8; PAGE_SIZE as usize];

impl Sgx {
    pub(super) fn epa(
        &mut self,
        space: &AddressSpace,
        kind: u64,
        target: u64,
    ) -> Result<(), Exception> {
        require(kind == PageType::VersionArray as u64)?;
        let at = self.epc.free_page(space, target)?;
        space.memory.write(at, &[0; PAGE_SIZE as usize]);
        self.epc.set(at, Some(Page::unmapped(PageType::VersionArray, EnclaveId::default())));
        Ok(())
    }

    pub(super) fn eblock(
        &mut self,
        space: &AddressSpace,
        target: u64,
    ) -> Result<Status, Exception> {
        let target = Linear::aligned(target, PAGE_SIZE)?;
        let (at, Some(page)) = self.epc.locate(space, target, Access::Write)? else {
            return Ok(Status::PageInvalid);
        };
        Ok(match page.info.kind {
            PageType::Secs => Status::PageIsSecs,
            PageType::VersionArray => Status::NotBlockable,
            _ if page.blocked.is_some() => Status::AlreadyBlocked,
            _ => {
                let blocked = Some(self.epc.enclave(page.enclave).epoch());
                self.epc.set(at, Some(Page { blocked, ..page }));
                Status::Success
            }
        })
    }

    pub(super) fn etrack(&mut self, space: &AddressSpace, secs: u64) -> Result<Status, Exception> {
        let enclave = self.epc.secs(space, secs)?;
        Ok(match self.epc.enclave_mut(enclave).track() {
            true => Status::Success,
            false => Status::TrackingIncomplete,
        })
    }

    pub(super) fn ewb(
        &mut self,
        space: &AddressSpace,
        page_info: u64,
        source: u64,
        slot: u64,
    ) -> Result<Status, Exception> {
        let operands = PageInfo::read(space, page_info, PCMD_SIZE as u64)?;
        require(operands.address.0 == 0 && operands.secs.0 == 0)?;
        let source = Linear::aligned(source, PAGE_SIZE)?;
        require(Linear(slot).page() != source)?;
        let (at, page) = self.epc.used_page(space, source, Access::Write, |_| true)?;
        let slot = self.version_slot(space, slot)?;
        if let Some(refusal) = self.refusal_to_evict(&page) {
            return Ok(refusal);
        }

        let (contents, version) = (space.memory.array(at), self.epc.unique_number());
        let mut pcmd = [0; PCMD_SIZE];
        pcmd.put(0, &page.info.to_bytes());
        pcmd.put_words(PCMD_ENCLAVE, &[page.enclave.0]);
        pcmd.put(PCMD_MAC, &mac(&page, version, &contents));
        space.write(operands.contents, &contents)?;
        space.write(operands.metadata, &pcmd)?;
        space.write(Linear(page_info), &page.address.0.to_le_bytes())?;

        let was_free = space.memory.word(slot) == 0;
        space.memory.set_word(slot, version);
        self.epc.set(at, None);
        self.count(Counter::Evictions);
        Ok(if was_free { Status::Success } else { Status::SlotOccupied })
    }

    pub(super) fn eldu(
        &mut self,
        space: &AddressSpace,
        page_info: u64,
        target: u64,
        slot: u64,
    ) -> Result<Status, Exception> {
        let operands = PageInfo::read(space, page_info, PCMD_SIZE as u64)?;
        let at = self.epc.free_page(space, target)?;
        let slot = self.version_slot(space, slot)?;
        let pcmd: [u8; PCMD_SIZE] = space.read(operands.metadata)?;
        let info = SecInfo::parse(&pcmd.array(0))?;
        let page = if info.is_child() {
            Page::new(info, self.epc.secs(space, operands.secs.0)?, operands.address)
        } else {
            require(operands.secs.0 == 0)?;
            Page::new(info, EnclaveId(pcmd.u64(PCMD_ENCLAVE)), Linear::default())
        };
        let contents = space.read(operands.contents)?;
        if mac(&page, space.memory.word(slot), &contents) != pcmd.array(PCMD_MAC) {
            return Ok(Status::MacMismatch);
        }
        space.memory.set_word(slot, 0);
        space.memory.write(at, &contents);
        self.epc.set(at, Some(page));
        self.count(Counter::PageIns);
        Ok(Status::Success)
    }

    /// ELDU, but a page that can be blocked is.
    pub(super) fn eldb(
        &mut self,
        space: &AddressSpace,
        page_info: u64,
        target: u64,
        slot: u64,
    ) -> Result<Status, Exception> {
        let status = self.eldu(space, page_info, target, slot)?;
        if status == Status::Success {
            self.eblock(space, target)?;
        }
        Ok(status)
    }

    fn version_slot(&self, space: &AddressSpace, address: u64) -> Result<Physical, Exception> {
        let is_array = |page: &Page| page.info.kind == PageType::VersionArray;
        Ok(self.epc.used_page(space, Linear::aligned(address, 8)?, Access::Write, is_array)?.0)
    }

    fn refusal_to_evict(&self, page: &Page) -> Option<Status> {
        let enclave = || self.epc.enclave(page.enclave);
        match (page.info.kind, page.blocked) {
            (PageType::VersionArray, _) => None,
            (PageType::Secs, _) => (enclave().children > 0).then_some(Status::ChildPresent),
            (_, None) => Some(Status::PageNotBlocked),
            (_, Some(epoch)) => (!enclave().has_tracked(epoch)).then_some(Status::NotTracked),
        }
    }
}

fn mac(page: &Page, version: u64, contents: &Contents) -> [u8; 16] {
    let mut header = [0; 24];
    header.put_words(0, &[page.enclave.0, page.address.0, version]);
    let hash = Sha256::new_with_prefix(header).chain_update(page.info.to_bytes());
    hash.chain_update(contents).finalize().array(0)
}
