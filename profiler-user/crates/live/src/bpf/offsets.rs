//! Where the running kernel has the fields that our programs read.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use sgxprof_ebpf::kernel::{Field, MISSING, Offsets};

use super::btf::BtfIndex;

const BTF: &str = "/sys/kernel/btf/vmlinux";

pub fn read_btf() -> Result<Vec<u8>> {
    fs::read(BTF).context("the kernel has no BTF")
}

pub fn check_lockdown() -> Result<()> {
    ensure!(
        aya::features().bpf_probe_read_kernel(),
        "under the kernel's confidentiality lockdown, eBPF may read no memory"
    );
    Ok(())
}

pub struct KernelLayout(pub Offsets);

impl KernelLayout {
    pub const UNKNOWN: Self = Self([MISSING; _]);

    pub fn of(btf: &[u8]) -> Result<Self> {
        check_lockdown()?;
        let btf = BtfIndex::parse(btf).with_context(|| format!("cannot parse {BTF}"))?;
        Ok(Self(Field::NAMES.map(|(of, name)| btf.offset(of, name).unwrap_or(MISSING))))
    }

    /// Fails unless the programs can read the SGX driver's structs.
    pub fn check_driver(&self) -> Result<()> {
        self.check(Field::OF_DRIVER)
    }

    /// Fails unless the programs can find a task's ids in our PID namespace.
    pub fn check_namespaces(&self) -> Result<()> {
        self.check(Field::OF_NAMESPACES)
    }

    /// Fails unless the programs can read the scheduler's account of CPU time.
    pub fn check_usage(&self) -> Result<()> {
        self.check(Field::OF_USAGE)
    }

    fn check(&self, mut fields: Range<usize>) -> Result<()> {
        match fields.find(|field| self.0[*field] == MISSING) {
            Some(field) => {
                let (of, name) = Field::NAMES[field];
                bail!("the kernel's BTF has no {of}.{name}")
            }
            None => Ok(()),
        }
    }
}
