//! Reads what Linux's SGX driver knows of one enclave now.
//!
//! The driver may free its struct at any moment. So each answer is given only if the struct is still
//! that enclave's afterwards.

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::memory::Memory;
use sgxprof_ebpf::footprint::Footprint;
use sgxprof_ebpf::kernel::{Field, Offsets};

/// The driver keeps the pages in an XArray, by their numbers. An entry with these low bits points to
/// a node of that tree, and each node has this many slots.
const NODE_TAG: u64 = 2;
const SLOTS: u64 = 64;
const MAX_DEPTH: u32 = 11;

pub struct DriverState<'a, M> {
    pub kernel: &'a M,
    pub offsets: &'a Offsets,
    pub serial: u64,
    pub footprint: &'a Footprint,
}

impl<M: Memory> DriverState<'_, M> {
    fn address(&self, object: u64, field: Field) -> Addr {
        Addr(object).plus(self.offsets[field as usize].into())
    }

    fn field<T: bytemuck::Pod>(&self, object: u64, field: Field) -> Option<T> {
        let mut value = T::zeroed();
        self.kernel.read(self.address(object, field), bytemuck::bytes_of_mut(&mut value)).ok()?;
        Some(value)
    }

    fn own<T: bytemuck::Pod>(&self, field: Field) -> Option<T> {
        self.field(self.footprint.in_kernel, field)
    }

    /// No pointer is followed in a struct that has been given to another use.
    fn is_alive(&self) -> bool {
        let inode = || self.field(self.own(Field::EnclaveBacking)?, Field::FileInode);
        self.own(Field::EnclaveBase) == Some(self.footprint.base)
            && self.own(Field::EnclaveSize) == Some(self.footprint.size)
            && self.own::<u32>(Field::EnclaveReferences).is_some_and(|count| count > 0)
            && inode().and_then(|inode| self.field(inode, Field::InodeNumber)) == Some(self.serial)
    }

    /// A read that fails proves nothing, since freed structs stay readable.
    pub fn has_ended(&self) -> bool {
        !self.is_alive() && self.own::<u64>(Field::EnclaveBase).is_some()
    }

    /// The number of its pages that are in the EPC, or `None` if it has ended.
    pub fn resident_pages(&self) -> Option<u64> {
        self.own::<u32>(Field::EnclaveResidentPages).filter(|_| self.is_alive()).map(u64::from)
    }

    /// Whether the page is in the EPC, or `None` if the enclave has ended.
    pub fn is_resident(&self, at: Addr) -> Option<bool> {
        self.is_alive().then_some(())?;
        let in_epc = match self.page(at.0 / PAGE)? {
            0 => 0,
            page => self.field::<u64>(page, Field::PageInEpc)?,
        };
        self.is_alive().then_some(in_epc != 0)
    }

    /// Returns the address of the driver's struct for a page, or 0 if the enclave has no such page.
    fn page(&self, number: u64) -> Option<u64> {
        let (mut entry, mut rest): (u64, _) = (self.own(Field::EnclavePageTree)?, number);
        for _ in 0..MAX_DEPTH {
            if entry & 3 != NODE_TAG {
                return Some(if rest == 0 { entry } else { 0 });
            }
            let node = entry - NODE_TAG;
            let shift = self.field::<u8>(node, Field::NodeShift).filter(|shift| *shift < 64)?;
            if rest >> shift >= SLOTS {
                return Some(0);
            }
            let slot = self.address(node, Field::NodeSlots).plus(8 * (rest >> shift));
            (entry, rest) = (self.kernel.word(slot).ok()?, rest & ((1 << shift) - 1));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::memory::CopiedMemory;

    use super::*;

    /// Each struct has a page of its own, in which each field has the word of its number.
    const ENCLAVE: u64 = PAGE;
    const SLOTS_AT: u64 = 8 * Field::COUNT as u64;

    fn ask<T>(changes: &[(u64, u64)], question: impl Fn(&DriverState<CopiedMemory>) -> T) -> T {
        let [file, inode, top, leaf, resident, evicted] =
            [2, 3, 4, 5, 6, 7].map(|page| page * PAGE);
        let words = [
            (at(ENCLAVE, Field::EnclaveBase), 0x40000),
            (at(ENCLAVE, Field::EnclaveSize), 0x40000),
            (at(ENCLAVE, Field::EnclaveReferences), 2),
            (at(ENCLAVE, Field::EnclaveResidentPages), 1),
            (at(ENCLAVE, Field::EnclaveBacking), file),
            (at(ENCLAVE, Field::EnclavePageTree), top + NODE_TAG),
            (at(file, Field::FileInode), inode),
            (at(inode, Field::InodeNumber), 77),
            (at(top, Field::NodeShift), 6),
            (top + SLOTS_AT + 8, leaf + NODE_TAG),
            (leaf + SLOTS_AT, resident),
            (leaf + SLOTS_AT + 8, evicted),
            (at(resident, Field::PageInEpc), 0x1234),
        ];
        let mut memory = vec![0u64; 8 * 512];
        for (at, word) in words.iter().chain(changes) {
            memory[*at as usize / 8] = *word;
        }
        let mut offsets = std::array::from_fn(|field| 8 * field as u32);
        offsets[Field::NodeSlots as usize] = SLOTS_AT as u32;
        let kernel = &CopiedMemory { start: Addr(0), bytes: bytemuck::cast_slice(&memory) };
        let footprint =
            &Footprint { in_kernel: ENCLAVE, base: 0x40000, size: 0x40000, ..Footprint::default() };
        question(&DriverState { kernel, offsets: &offsets, serial: 77, footprint })
    }

    fn at(object: u64, field: Field) -> u64 {
        object + 8 * field as u64
    }

    #[test]
    fn only_a_page_that_is_in_the_epc_is_resident() {
        let pages = [0x40, 0x41, 0x42, 0, 0x1040];
        let answers =
            ask(&[], |state| pages.map(|page| state.is_resident(Addr(page * PAGE + 5)).unwrap()));
        assert_eq!(answers, [true, false, false, false, false]);
        assert_eq!(ask(&[], |state| (state.resident_pages(), state.has_ended())), (Some(1), false));
    }

    #[test]
    fn a_struct_that_was_freed_or_is_another_enclaves_gives_no_answer() {
        let freed = (at(ENCLAVE, Field::EnclaveReferences), 0);
        let successor = (at(3 * PAGE, Field::InodeNumber), 78);
        for change in [freed, successor, (at(ENCLAVE, Field::EnclaveBase), 1)] {
            let answers =
                ask(&[change], |state| (state.resident_pages(), state.is_resident(Addr(0x40000))));
            assert_eq!(answers, (None, None));
            assert!(ask(&[change], |state| state.has_ended()));
        }
    }
}
