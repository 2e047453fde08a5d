//! Makes an enclave's ordinary loads, stores and jumps obey the EPCM.
//!
//! QEMU checks those against the page tables alone. With SGX1 that is enough, since Linux never
//! maps a page with more rights than it was added with. With SGX2 a page may be pending, trimmed or
//! restricted while its mapping allows all. So the model withholds the excess in the kernel's page
//! table entry, and gives the fault that follows the SGX bit.
//!
//! An entry is checked when a thread comes in after the EPCM changed, or after that thread faulted
//! on the page, which is when Linux writes entries.

use super::enclave::EnclaveId;
use super::{Sgx, Thread};
use crate::arch::{AddressSpace, Exception, Linear, PageEntry, Rights};

impl Sgx {
    /// Rises whenever an entry loses a right. A CPU must then flush its TLB before it enters.
    pub fn tlb_generation(&self) -> u64 {
        self.tlb_generation
    }

    /// Completes a page fault that is about to take `thread` out of its enclave.
    pub fn attribute_fault(
        &mut self,
        thread: &Thread,
        space: &AddressSpace,
        fault: &mut Exception,
    ) {
        let (Some(address), Some(code)) = (fault.address, fault.error_code) else { return };
        self.epc.enclave_mut(thread.enclave).note_fault(thread.tcs_address, address.page());
        if let Some((_, entry)) = space.page_entry(address)
            && let Some(limit) = self.limit(thread.enclave, address, entry)
            && entry.original().rights().cover(code)
            && !limit.cover(code)
        {
            *fault = fault.blamed_on_sgx();
        }
    }

    pub(super) fn guard_on_entry(&mut self, thread: &Thread, space: &AddressSpace) {
        for page in self.epc.enclave_mut(thread.enclave).take_unguarded(thread.tcs_address) {
            self.guard(thread.enclave, space, page);
        }
    }

    /// Brings the page table entry of `page` in line with the EPCM.
    pub(super) fn guard(&mut self, enclave: EnclaveId, space: &AddressSpace, page: Linear) {
        // The exchange fails if another CPU changes the entry meanwhile.
        while let Some((slot, entry)) = space.page_entry(page)
            && let Some(limit) = self.limit(enclave, page, entry)
            && let wanted = entry.limited_to(limit)
            && wanted != entry
        {
            self.tlb_generation += u64::from(wanted.is_stricter_than(entry));
            if space.memory.replace_word(slot, entry.0, wanted.0) {
                break;
            }
        }
    }

    /// What the EPCM allows, if `entry` maps the enclave's own page for `address`.
    fn limit(&self, enclave: EnclaveId, address: Linear, entry: PageEntry) -> Option<Rights> {
        let page = self.epc.page(entry.frame())?;
        ((page.enclave, page.address) == (enclave, address.page())).then(|| page.info.usable())
    }
}
