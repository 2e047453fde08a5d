//! Asks Linux's SGX driver for its enclaves. It has no interface for that, so an eBPF iterator
//! reads its structs.

use std::io::{BufReader, ErrorKind, Read};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::Iter;
use aya::{Btf, Ebpf, EbpfLoader, Endianness};
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::Pid;
use sgxprof_ebpf::kernel::{Field, MappedEnclave};
use sgxprof_os::procfs::Namespace;

use super::offsets::KernelLayout;
use super::{OBJECT, Privileges, Refusal};

const ATTRIBUTE_DEBUG: u64 = 1 << 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverEnclave {
    pub base: Addr,
    pub size: u64,
    pub debug: bool,
    /// The bytes of all its pages.
    pub committed: u64,
    /// The bytes of the pages that are in the EPC now.
    pub resident: u64,
}

/// The loaded iterator. Loading takes far longer than asking.
pub struct Driver(Ebpf);

impl Driver {
    pub fn load() -> Result<Self> {
        if let Some(refusal) = Refusal::of_identity(&Privileges::read()) {
            bail!(refusal);
        }
        let layout = KernelLayout::read()?;
        layout.check(Field::OF_DRIVER)?;
        let namespace = Namespace::Pid.inode_unless_initial();
        namespace.map(|_| layout.check(Field::OF_NAMESPACES)).transpose()?;
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("OFFSETS", &layout.offsets, true)
            .override_global("PID_NAMESPACE", &namespace.unwrap_or(0), true)
            .load(OBJECT)?;
        load_iterator(&mut ebpf, || Ok(layout.btf))?;
        Ok(Self(ebpf))
    }

    /// Calls `visit` with the start of each mapping that may be an enclave's. It is one only if the
    /// process has the SGX device mapped there.
    pub fn for_each_mapped_enclave(
        &mut self,
        mut visit: impl FnMut(Pid, Addr, DriverEnclave),
    ) -> Result<()> {
        iterate(&mut self.0, |mapped| {
            let enclave = DriverEnclave {
                base: Addr(mapped.base),
                size: mapped.size,
                debug: mapped.attributes & ATTRIBUTE_DEBUG != 0,
                committed: mapped.pages.saturating_sub(1) * PAGE,
                resident: mapped.resident_pages * PAGE,
            };
            visit(Pid(mapped.pid as u32), Addr(mapped.mapped_at), enclave);
        })
    }
}

/// Runs the iterator once, which tells the other programs which process owns each enclave.
pub(super) fn register_owners(ebpf: &mut Ebpf, btf: Vec<u8>) -> Result<()> {
    load_iterator(ebpf, || Ok(btf))?;
    iterate(ebpf, |_| {})
}

fn iterator(ebpf: &mut Ebpf) -> Result<&mut Iter> {
    Ok(ebpf.program_mut("on_mapping").context("on_mapping")?.try_into()?)
}

/// It does nothing if the iterator is loaded already.
pub(super) fn load_iterator(ebpf: &mut Ebpf, btf: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
    let program = iterator(ebpf)?;
    if program.fd().is_ok() {
        return Ok(());
    }
    program.load("task_vma", &Btf::parse(&btf()?, Endianness::default())?).map_err(|error| {
        log::info!("on_mapping: {error}");
        anyhow!("asking the SGX driver needs Linux 5.12 or later, without confidentiality lockdown")
    })
}

pub(super) fn iterate(ebpf: &mut Ebpf, mut visit: impl FnMut(MappedEnclave)) -> Result<()> {
    let program = iterator(ebpf)?;
    let link = program.attach()?;
    let mut output = BufReader::new(program.take_link(link)?.into_file()?);
    loop {
        let mut bytes = [0; size_of::<MappedEnclave>()];
        match output.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            other => other?,
        }
        visit(bytemuck::must_cast(bytes));
    }
}
