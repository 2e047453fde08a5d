//! The enclave page cache's map (EPCM), and the enclaves that its pages belong to.

use std::collections::BTreeMap;

use super::enclave::{Enclave, EnclaveId, Epoch};
use crate::arch::structures::{PageType, SecInfo, Secs};
use crate::arch::{Access, AddressSpace, Exception, Linear, PAGE_SIZE, Physical};

/// The map's entry for a page that is in use.
#[derive(Clone, Copy, Debug)]
pub struct Page {
    pub info: SecInfo,
    /// The default for a version array, which belongs to none.
    pub enclave: EnclaveId,
    /// Zero unless the page is a child.
    pub address: Linear,
    pub blocked: Option<Epoch>,
    /// When EMODPR or EMODT changed it, until that is accepted.
    pub changed: Option<Epoch>,
}

impl Page {
    /// A SECS or a version array.
    pub fn unmapped(kind: PageType, enclave: EnclaveId) -> Self {
        Self::new(SecInfo::without_rights(kind), enclave, Linear::default())
    }

    pub fn new(info: SecInfo, enclave: EnclaveId, address: Linear) -> Self {
        Self { info, enclave, address, blocked: None, changed: None }
    }

    /// Whether it is the regular page that `enclave` has in use at `address`.
    pub fn is_data_of(&self, enclave: EnclaveId, address: Linear) -> bool {
        (self.enclave, self.address, self.blocked) == (enclave, address.page(), None)
            && self.info.kind == PageType::Regular
            && !self.info.awaits_acceptance()
    }
}

pub struct Epc {
    start: Physical,
    pages: Vec<Option<Page>>,
    /// An enclave stays here while its SECS is evicted.
    enclaves: BTreeMap<EnclaveId, Enclave>,
    last_unique: u64,
}

impl Epc {
    pub fn new(start: Physical, size: u64) -> Self {
        Self {
            start,
            pages: vec![None; (size / PAGE_SIZE) as usize],
            enclaves: BTreeMap::new(),
            last_unique: 0,
        }
    }

    pub fn extent(&self) -> (Physical, u64) {
        (self.start, self.pages.len() as u64 * PAGE_SIZE)
    }

    /// A number above zero that was never given before.
    pub fn unique_number(&mut self) -> u64 {
        self.last_unique += 1;
        self.last_unique
    }

    /// The entry for `at`, if that lies in a page of the EPC that is in use.
    pub fn page(&self, at: Physical) -> Option<Page> {
        self.pages[self.index(at)?]
    }

    /// Resolves an operand that must lie in the EPC.
    pub fn locate(
        &self,
        space: &AddressSpace,
        address: Linear,
        access: Access,
    ) -> Result<(Physical, Option<Page>), Exception> {
        let at = space.translate(address, access)?;
        let page = self.index(at).ok_or(space.sgx_fault(address, access))?;
        Ok((at, self.pages[page]))
    }

    /// Resolves an operand that must be the start of a free page.
    pub fn free_page(&self, space: &AddressSpace, address: u64) -> Result<Physical, Exception> {
        let address = Linear::aligned(address, PAGE_SIZE)?;
        match self.locate(space, address, Access::Write)? {
            (at, None) => Ok(at),
            _ => Err(space.sgx_fault(address, Access::Write)),
        }
    }

    /// Resolves an operand that must lie in a page that is in use and `suits`.
    pub fn used_page(
        &self,
        space: &AddressSpace,
        address: Linear,
        access: Access,
        suits: impl FnOnce(&Page) -> bool,
    ) -> Result<(Physical, Page), Exception> {
        match self.locate(space, address, access)? {
            (at, Some(page)) if suits(&page) => Ok((at, page)),
            _ => Err(space.sgx_fault(address, access)),
        }
    }

    /// Resolves an operand that must be a SECS.
    pub fn secs(&self, space: &AddressSpace, address: u64) -> Result<EnclaveId, Exception> {
        let address = Linear::aligned(address, PAGE_SIZE)?;
        let is_secs = |page: &Page| page.info.kind == PageType::Secs;
        Ok(self.used_page(space, address, Access::Write, is_secs)?.1.enclave)
    }

    /// Resolves an address as code in `enclave` would reach it.
    pub fn enclave_memory(
        &self,
        space: &AddressSpace,
        enclave: EnclaveId,
        address: Linear,
        access: Access,
    ) -> Result<Physical, Exception> {
        let reachable = |page: &Page| page.is_data_of(enclave, address) && page.info.allows(access);
        Ok(self.used_page(space, address, access, reachable)?.0)
    }

    /// Changes the entry of a page that [`Self::locate`] found.
    pub fn set(&mut self, at: Physical, page: Option<Page>) {
        let index = self.index(at).expect("the page was located in the EPC");
        let old = std::mem::replace(&mut self.pages[index], page);
        let parent = |page: Option<Page>| Some(page.filter(|page| page.info.is_child())?.enclave);
        if let Some(enclave) = parent(page) {
            self.enclave_mut(enclave).children += 1;
        }
        if let Some(enclave) = parent(old) {
            self.enclave_mut(enclave).children -= 1;
        }
    }

    pub fn create_enclave(&mut self, secs: Secs) -> EnclaveId {
        let id = EnclaveId(self.unique_number());
        self.enclaves.insert(id, Enclave::new(secs));
        id
    }

    pub fn destroy_enclave(&mut self, id: EnclaveId) {
        self.enclaves.remove(&id);
    }

    pub fn enclave(&self, id: EnclaveId) -> &Enclave {
        self.enclaves.get(&id).expect("an enclave outlives its pages and threads")
    }

    pub fn enclave_mut(&mut self, id: EnclaveId) -> &mut Enclave {
        self.enclaves.get_mut(&id).expect("an enclave outlives its pages and threads")
    }

    fn index(&self, at: Physical) -> Option<usize> {
        let index = (at.0.checked_sub(self.start.0)? / PAGE_SIZE) as usize;
        (index < self.pages.len()).then_some(index)
    }
}
