//! Finds the pages of a process that the SGX driver has mapped.
//!
//! `smaps`, `pagemap` and `mincore` show none of them, since they skip memory that has no `struct
//! page`. So this reads the page tables themselves (Intel SDM vol. 3A, "4-Level Paging and 5-Level
//! Paging").

use std::collections::BTreeMap;
use std::ops::Range;

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::memory::Memory;
use sgxprof_ebpf::footprint::{GROUP_PAGES, PageBits};

const PRESENT: u64 = 1;
const HUGE: u64 = 1 << 7;
/// Linux sets this in place of [`PRESENT`] while `mprotect` allows no access.
const WITHOUT_ACCESS: u64 = 1 << 8;
const FRAME: u64 = (1 << 52) - PAGE;

/// With four levels, the kernel's addresses begin here. With five, its view of all memory is lower.
const KERNEL_HALF: Addr = Addr(0xffff_8000_0000_0000);

/// The most tables that one walk reads. They map 512 GiB.
const MAX_TABLES: u32 = 1 << 18;

/// Pages by the number of their group.
pub type PageSet = BTreeMap<u64, PageBits>;

pub struct PageTables<'a, M> {
    kernel: &'a M,
    /// Where the kernel sees all ordinary memory, from physical address 0 on. Nothing else is read.
    direct_map: Range<Addr>,
    tables_left: u32,
}

impl<'a, M: Memory> PageTables<'a, M> {
    pub fn new(kernel: &'a M, direct_map: Range<Addr>) -> Self {
        Self { kernel, direct_map, tables_left: MAX_TABLES }
    }

    /// Adds the pages of `range` that are mapped below the topmost table `root`. It fails if a table
    /// cannot be read. The result means nothing unless the range is still mapped afterwards.
    pub fn add_mapped(
        &mut self,
        root: Addr,
        range: Range<Addr>,
        pages: &mut PageSet,
    ) -> Option<()> {
        let levels = if self.direct_map.start < KERNEL_HALF { 5 } else { 4 };
        self.walk(root, levels, range.start.0 / PAGE..range.end.0 / PAGE, pages)
    }

    /// `wanted` are numbers of pages, all of which lie below this table.
    fn walk(
        &mut self,
        table: Addr,
        level: u32,
        wanted: Range<u64>,
        pages: &mut PageSet,
    ) -> Option<()> {
        self.tables_left =
            self.tables_left.checked_sub(1).filter(|_| self.direct_map.contains(&table))?;
        let mut entries = [0u64; GROUP_PAGES as usize];
        self.kernel.read(table, bytemuck::cast_slice_mut(&mut entries)).ok()?;
        let (span, mut page) = (GROUP_PAGES.pow(level - 1), wanted.start);
        while page < wanted.end {
            let (index, next) = ((page / span % GROUP_PAGES) as usize, (page / span + 1) * span);
            let entry = entries[index];
            if level == 1 && entry & (PRESENT | WITHOUT_ACCESS) != 0 {
                pages.entry(page / GROUP_PAGES).or_default()[index / 64] |= 1 << (index % 64);
            } else if level > 1 && entry & (PRESENT | HUGE) == PRESENT {
                let below = self.direct_map.start.plus(entry & FRAME);
                self.walk(below, level - 1, page..next.min(wanted.end), pages)?;
            }
            page = next;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::memory::CopiedMemory;

    use super::*;

    /// The addresses of the pages of one group, in order.
    fn addresses(group: u64, bits: PageBits) -> impl Iterator<Item = Addr> {
        let set =
            (0..GROUP_PAGES).filter(move |page| bits[*page as usize / 64] >> (page % 64) & 1 != 0);
        set.map(move |page| Addr((group * GROUP_PAGES + page) * PAGE))
    }

    /// Physical memory that holds nothing but page tables. The first is the topmost.
    fn tables(levels: u32, entries: &[(u64, u64)]) -> Vec<u64> {
        let mut memory = vec![0; 512];
        for (address, entry) in entries {
            let index = |level: u32| (address >> (3 + 9 * level) & 511) as usize;
            let last = (2..=levels).rev().fold(0, |table, level| {
                if memory[table + index(level)] == 0 {
                    memory[table + index(level)] = (memory.len() as u64 * 8) | 0x67;
                    memory.extend([0; 512]);
                }
                (memory[table + index(level)] & FRAME) as usize / 8
            });
            memory[last + index(1)] = *entry;
        }
        memory
    }

    fn mapped(start: Addr, memory: &[u64], range: Range<u64>) -> Option<Vec<u64>> {
        let kernel = CopiedMemory { start, bytes: bytemuck::cast_slice(memory) };
        let (direct_map, mut pages) =
            (start..start.plus(kernel.bytes.len() as u64), PageSet::new());
        PageTables::new(&kernel, direct_map).add_mapped(
            start,
            Addr(range.start)..Addr(range.end),
            &mut pages,
        )?;
        Some(
            pages
                .into_iter()
                .flat_map(|(group, bits)| addresses(group, bits))
                .map(|at| at.0)
                .collect(),
        )
    }

    #[test]
    fn the_pages_within_a_range_are_found_across_tables_of_four_and_five_levels() {
        const EDGE: u64 = 0x7f80_0000_0000;
        let inside = [EDGE - (1 << 30), EDGE - PAGE, EDGE, EDGE + (2 << 20) + 65 * PAGE];
        let range = inside[0]..inside[3] + PAGE;
        let mut entries = Vec::from_iter(inside.map(|at| (at, 0x8000_0000_7000_0227)));
        entries[2].1 = 0x000f_ffff_8fff_f320;
        entries.extend([(range.start - PAGE, 0x227), (range.end, 0x227), (EDGE + PAGE, 0)]);
        for (levels, start) in [(4, 0xffff_9a40_0000_0000), (5, 0xff11_0000_0000_0000)] {
            let found = mapped(Addr(start), &tables(levels, &entries), range.clone());
            assert_eq!(found.unwrap(), inside, "{levels}");
        }
    }

    #[test]
    fn tables_that_were_freed_and_used_again_end_the_walk_within_its_limits() {
        let (start, mut random) = (Addr(0xffff_8880_0000_0000), fastrand::Rng::with_seed(5));
        let wild = Vec::from_iter((0..2048).map(|_| random.u64(..) & !HUGE | PRESENT));
        assert_eq!(mapped(start, &wild, 0..1 << 47), None);

        let circular = CopiedMemory { start, bytes: bytemuck::cast_slice(&[PRESENT; 512]) };
        let mut tables =
            PageTables { tables_left: 50, ..PageTables::new(&circular, start..start.plus(PAGE)) };
        assert_eq!(tables.add_mapped(start, Addr(0)..Addr(1 << 47), &mut PageSet::new()), None);
    }
}
