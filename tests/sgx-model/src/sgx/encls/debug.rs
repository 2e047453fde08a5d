//! The leaves by which a debugger reads and writes a debug enclave.

use guest_init::Counter;

use crate::arch::structures::{PageType, Tcs};
use crate::arch::{Access, AddressSpace, Exception, Linear, require};
use crate::sgx::Sgx;
use crate::sgx::epc::Page;
use crate::sgx::status::Status;

impl Sgx {
    pub(super) fn edbgrd(
        &self,
        space: &AddressSpace,
        address: u64,
        value: &mut u64,
    ) -> Result<Status, Exception> {
        let address = Linear::aligned(address, 8)?;
        let readable = |page: &Page| !matches!(page.info.kind, PageType::Secs | PageType::Trimmed);
        let (at, page) = self.epc.used_page(space, address, Access::Read, readable)?;
        if page.info.awaits_acceptance() {
            return Ok(Status::PageNotDebuggable);
        }
        *value = space.memory.word(at);
        if page.info.kind == PageType::VersionArray {
            // It shows only whether the slot is taken.
            *value = if *value == 0 { 0 } else { u64::MAX };
        } else {
            require(
                page.info.kind != PageType::Tcs || address.offset_in_page() < Tcs::SIZE as u64,
            )?;
            require(self.epc.enclave(page.enclave).is_debug())?;
        }
        self.count(Counter::Edbgrd);
        Ok(Status::Success)
    }

    pub(super) fn edbgwr(
        &self,
        space: &AddressSpace,
        address: u64,
        value: u64,
    ) -> Result<Status, Exception> {
        let address = Linear::aligned(address, 8)?;
        let writable = |page: &Page| matches!(page.info.kind, PageType::Regular | PageType::Tcs);
        let (at, page) = self.epc.used_page(space, address, Access::Write, writable)?;
        if page.info.awaits_acceptance() {
            return Ok(Status::PageNotDebuggable);
        }
        require(page.info.kind != PageType::Tcs || address.offset_in_page() == Tcs::FLAGS)?;
        require(self.epc.enclave(page.enclave).is_debug())?;
        space.memory.set_word(at, value);
        Ok(Status::Success)
    }
}
