//! Finds out what an enclave had touched before the probe was set.
//!
//! A page stays mapped from its first touch until it is evicted. So the page tables tell exactly, unless
//! some of the enclave's pages are evicted.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::Pid;
use sgxprof_core::memory::Memory;
use sgxprof_core::text::memory_size;
use sgxprof_ebpf::footprint::Footprint;
use sgxprof_ebpf::kernel::MappedEnclave;

use super::page_tables::{PageSet, PageTables};
use crate::bpf::{EbpfPrograms, KernelMemory, kernel_addresses};

pub struct EarlierEnclave {
    pub footprint: Footprint,
    pub mapped: PageSet,
    /// Why more pages may have been touched.
    pub doubt: Option<String>,
}

pub fn unseen(why: &str) -> String {
    format!("the enclave ran before sgxprof did, and {why}")
}

/// Returns the enclaves of some processes, by their serials.
pub fn find(
    programs: &mut EbpfPrograms,
    kernel: &KernelMemory,
    processes: &[Pid],
) -> Result<BTreeMap<u64, EarlierEnclave>> {
    let mut mappings = programs.mapped_enclaves()?;
    mappings.retain(|mapping| processes.contains(&Pid(mapping.pid as u32)));
    let mut enclaves = BTreeMap::new();
    if mappings.is_empty() {
        return Ok(enclaves);
    }
    let mut tables = direct_map(kernel).map(|direct_map| PageTables::new(kernel, direct_map));
    for mapping in &mappings {
        let MappedEnclave { pid, in_kernel, base, size, resident_pages, .. } = *mapping;
        let enclave = enclaves.entry(mapping.serial).or_insert_with(|| EarlierEnclave {
            footprint: Footprint {
                pid,
                in_kernel,
                base,
                size,
                resident_pages,
                ..Footprint::default()
            },
            mapped: PageSet::new(),
            doubt: evictions(mapping),
        });
        let range = Addr(mapping.mapped_at)..Addr(mapping.mapped_until);
        let walked = tables
            .as_mut()
            .map(|tables| tables.add_mapped(Addr(mapping.page_table), range, &mut enclave.mapped));
        match walked {
            Ok(Some(())) => {}
            Ok(None) => enclave.forget("its page tables could not be read"),
            Err(error) => enclave.forget(&error.to_string()),
        }
    }

    let place = |mapping: &MappedEnclave| (mapping.serial, mapping.pid, mapping.page_table);
    let later =
        BTreeMap::from_iter(programs.mapped_enclaves()?.into_iter().map(|it| (place(&it), it)));
    for mapping in &mappings {
        let Some(enclave) = enclaves.get_mut(&mapping.serial) else { continue };
        match later.get(&place(mapping)) {
            Some(now) => enclave.doubt = enclave.doubt.take().or_else(|| evictions(now)),
            None => enclave.forget("it was unmapped just as its page tables were read"),
        }
    }
    Ok(enclaves)
}

impl EarlierEnclave {
    fn forget(&mut self, why: &str) {
        (self.mapped, self.doubt) = (PageSet::new(), Some(unseen(why)));
    }
}

fn evictions(mapping: &MappedEnclave) -> Option<String> {
    // The driver counts the SECS among the pages.
    let evicted = mapping.pages.saturating_sub(1 + mapping.resident_pages);
    let size = memory_size(evicted * PAGE);
    (evicted > 0).then(|| {
        unseen(&format!("nothing tells whether it had touched the {size} that were evicted then"))
    })
}

fn direct_map(kernel: &impl Memory) -> Result<Range<Addr>> {
    let [start, end] = kernel_addresses(["page_offset_base", "high_memory"])
        .map(|variable| kernel.word(variable?).ok().map(Addr));
    let why = "its page tables are found only with CAP_SYSLOG, kernel.kptr_restrict below 2 and CONFIG_KALLSYMS_ALL";
    start.zip(end).map(|(start, end)| start..end).context(why)
}
