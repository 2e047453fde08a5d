//! Where the running kernel has the fields that our programs read.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use sgxprof_ebpf::kernel::{Field, MISSING, Offsets};

use super::btf::BtfIndex;

const BTF: &str = "/sys/kernel/btf/vmlinux";

pub fn check_lockdown() -> Result<()> {
    ensure!(
        aya::features().bpf_probe_read_kernel(),
        "under the kernel's confidentiality lockdown, eBPF may read no memory"
    );
    Ok(())
}

pub fn read_btf() -> Result<Vec<u8>> {
    fs::read(BTF).context("the kernel has no BTF")
}

pub struct KernelLayout {
    pub btf: Vec<u8>,
    pub offsets: Offsets,
}

impl KernelLayout {
    pub fn read() -> Result<Self> {
        let btf = read_btf()?;
        check_lockdown()?;
        let index = BtfIndex::parse(&btf).with_context(|| format!("cannot parse {BTF}"))?;
        let offsets = Field::NAMES.map(|(of, name)| index.offset(of, name).unwrap_or(MISSING));
        Ok(Self { btf, offsets })
    }

    /// Fails unless the programs can read a group of fields, such as [`Field::OF_DRIVER`].
    pub fn check(&self, fields: Range<usize>) -> Result<()> {
        for field in fields {
            let (of, name) = Field::NAMES[field];
            ensure!(self.offsets[field] != MISSING, "the kernel's BTF has no {of}.{name}");
        }
        Ok(())
    }
}
