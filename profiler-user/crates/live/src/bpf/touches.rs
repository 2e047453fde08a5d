//! Loads and attaches the program that notes each enclave page that is touched.

use std::fs;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use aya::programs::{KProbe, RawTracePoint};
use sgxprof_ebpf::footprint::{Footprint, Group, MAX_FOOTPRINTS, MAX_GROUPS, PageBits};
use sgxprof_ebpf::kernel::{Field, MappedEnclave, Offsets};

use super::offsets::{self, KernelLayout};
use super::tracers::{attach_loaded_kprobe, load};
use super::{EbpfPrograms, KernelMemory, driver};

pub const NO_DRIVER: &str = "Linux's own SGX driver is not running";

pub(super) const MAP_LENGTHS: [(&str, u32); 2] =
    [("FOOTPRINTS", MAX_FOOTPRINTS), ("TOUCHED", MAX_GROUPS)];

/// The keys and values are the bytes of a [`Footprint`] and a [`Group`].
pub struct TouchMaps {
    pub footprints: HashMap<MapData, u64, [u8; size_of::<Footprint>()]>,
    pub touched: HashMap<MapData, [u8; size_of::<Group>()], PageBits>,
}

pub struct TouchProbe {
    pub maps: TouchMaps,
    pub kernel: KernelMemory,
    pub offsets: Offsets,
}

/// The number of Linux's own SGX device, as an inode has it.
pub(super) fn sgx_device() -> Option<u64> {
    let numbers = fs::read_to_string("/sys/class/misc/sgx_enclave/dev").ok()?;
    let (major, minor) = numbers.trim().split_once(':')?;
    Some(major.parse::<u64>().ok()? << 20 | minor.parse::<u64>().ok()?)
}

/// It must come before the maps of the counters are taken.
pub(super) fn load_programs(ebpf: &mut Ebpf, layout: &Result<KernelLayout>) -> Result<TouchProbe> {
    sgx_device().context(NO_DRIVER)?;
    let layout = layout.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?;
    layout.check(Field::OF_DRIVER)?;
    layout.check(Field::OF_FOOTPRINTS)?;
    load!(ebpf, KProbe, "on_touch");
    let on_copy = load!(ebpf, RawTracePoint, "on_copy").fd()?.try_clone()?;
    let mut map = |name| ebpf.take_map(name).context(name);
    let maps = TouchMaps {
        footprints: map("FOOTPRINTS")?.try_into()?,
        touched: map("TOUCHED")?.try_into()?,
    };
    Ok(TouchProbe {
        maps,
        kernel: KernelMemory::new(on_copy, map("COPY")?)?,
        offsets: layout.offsets,
    })
}

impl EbpfPrograms {
    /// Touches are noted from now on. It can be called once.
    pub fn probe_touches(&mut self) -> Result<TouchProbe> {
        let probe = self.touches.take().context("the probe is set already")??;
        attach_loaded_kprobe(&mut self.ebpf, "on_touch", "vmf_insert_pfn")?;
        Ok(probe)
    }

    /// Returns all processes' mappings of the SGX device.
    pub fn mapped_enclaves(&mut self) -> Result<Vec<MappedEnclave>> {
        let mut all = Vec::new();
        driver::load_iterator(&mut self.ebpf, offsets::read_btf)?;
        driver::iterate(&mut self.ebpf, |mapped| {
            all.extend((mapped.serial != 0).then_some(mapped))
        })?;
        Ok(all)
    }
}
