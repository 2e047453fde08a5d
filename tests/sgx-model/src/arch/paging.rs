//! Four-level paging, so that SGX instructions fault where the guest's page tables say.

use super::page_entry::{ACCESSED, FRAME, LARGE, PRESENT, USER, WRITABLE};
use super::{Exception, Linear, PAGE_SIZE, PageEntry, Physical, require};

/// The guest's RAM.
pub trait Memory {
    fn read(&self, at: Physical, into: &mut [u8]);

    fn write(&self, at: Physical, bytes: &[u8]);

    /// Replaces a word in one atomic step, unless another CPU has changed it from `old`.
    fn replace_word(&self, at: Physical, old: u64, new: u64) -> bool;
}

impl dyn Memory + '_ {
    pub fn array<const N: usize>(&self, at: Physical) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(at, &mut bytes);
        bytes
    }

    pub fn word(&self, at: Physical) -> u64 {
        u64::from_le_bytes(self.array(at))
    }

    pub fn set_word(&self, at: Physical, value: u64) {
        self.write(at, &value.to_le_bytes());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    Kernel,
    User,
}

/// Memory as an instruction sees it.
#[derive(Clone, Copy)]
pub struct AddressSpace<'a> {
    pub memory: &'a dyn Memory,
    pub cr3: u64,
    pub privilege: Privilege,
}

impl AddressSpace<'_> {
    pub fn top_table(&self) -> Physical {
        Physical(self.cr3 & FRAME)
    }

    pub fn translate(&self, address: Linear, access: Access) -> Result<Physical, Exception> {
        require(address.is_canonical())?;
        let needed = self.rights_for(access);
        let (mut table, mut shift, mut rights) = (self.top_table(), 39, needed);
        loop {
            let slot = table + (address.0 >> shift & 511) * 8;
            let entry = self.memory.word(slot);
            if entry & PRESENT == 0 {
                return Err(Exception::page_fault(address, needed as u32));
            }
            rights &= PageEntry(entry).original().0;
            if shift > 12 && entry & LARGE == 0 {
                (table, shift) = (Physical(entry & FRAME), shift - 9);
                continue;
            }
            if rights != needed {
                return Err(Exception::page_fault(address, (needed | PRESENT) as u32));
            }
            // Linux evicts the pages that lack this bit first, and only SGX itself touches a TCS.
            if entry & ACCESSED == 0 {
                self.memory.replace_word(slot, entry, entry | ACCESSED);
            }
            let within = (1 << shift) - 1;
            return Ok(Physical(entry & FRAME & !within | address.0 & within));
        }
    }

    /// Where the entry that maps `address` lies, and the entry, if that is present and for 4 KiB.
    pub fn page_entry(&self, address: Linear) -> Option<(Physical, PageEntry)> {
        let slot = |table: Physical, shift: u32| table + (address.0 >> shift & 511) * 8;
        let mut table = self.top_table();
        for shift in [39, 30, 21] {
            let entry = self.memory.word(slot(table, shift));
            table = (entry & (PRESENT | LARGE) == PRESENT).then_some(Physical(entry & FRAME))?;
        }
        let entry = self.memory.word(slot(table, 12));
        (entry & PRESENT != 0).then_some((slot(table, 12), PageEntry(entry)))
    }

    /// The fault for an address that is mapped, but not to the enclave page that it must be.
    pub fn sgx_fault(&self, address: Linear, access: Access) -> Exception {
        Exception::page_fault(address, self.rights_for(access) as u32).blamed_on_sgx()
    }

    pub fn read<const N: usize>(&self, at: Linear) -> Result<[u8; N], Exception> {
        let mut bytes = [0; N];
        let (first, rest) = bytes.split_at_mut(Self::in_first_page(at, N));
        self.memory.read(self.translate(at, Access::Read)?, first);
        if !rest.is_empty() {
            self.memory.read(self.translate(at.page() + PAGE_SIZE, Access::Read)?, rest);
        }
        Ok(bytes)
    }

    pub fn write(&self, at: Linear, bytes: &[u8]) -> Result<(), Exception> {
        let (first, rest) = bytes.split_at(Self::in_first_page(at, bytes.len()));
        let start = self.translate(at, Access::Write)?;
        if !rest.is_empty() {
            self.memory.write(self.translate(at.page() + PAGE_SIZE, Access::Write)?, rest);
        }
        self.memory.write(start, first);
        Ok(())
    }

    fn in_first_page(at: Linear, length: usize) -> usize {
        assert!(length as u64 <= PAGE_SIZE, "no operand is larger than a page");
        length.min((PAGE_SIZE - at.offset_in_page()) as usize)
    }

    /// A table entry and a fault's error code use the same bits for these.
    fn rights_for(&self, access: Access) -> u64 {
        let write = if access == Access::Write { WRITABLE } else { 0 };
        let user = if self.privilege == Privilege::User { USER } else { 0 };
        write | user
    }
}
