//! Asks Linux's SGX driver for its enclaves. It has no interface for that, so an eBPF iterator
//! reads its structs.

use std::fs;
use std::io::{BufReader, ErrorKind, Read};

use anyhow::{Context, Result, anyhow, ensure};
use aya::programs::Iter;
use aya::{Btf, EbpfLoader, Endianness};
use btfparse::{Offset, Readable, TypeInformation};
use sgxprof_ebpf::driver::{Field, MappedEnclave, Offsets};

use super::OBJECT;
use crate::addr::{Addr, PAGE};
use crate::ids::Pid;
use crate::process::procfs;

const BTF: &str = "/sys/kernel/btf/vmlinux";
const ATTRIBUTE_DEBUG: u64 = 1 << 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverEnclave {
    pub base: Addr,
    pub size: u64,
    pub debug: bool,
    /// The bytes of all its pages, and of those that are in the EPC now.
    pub committed: u64,
    pub resident: u64,
}

/// Calls `visit` with the start of each mapping that may be an enclave's. It is one only if the
/// process has the SGX device mapped there.
pub fn for_each_mapped_enclave(mut visit: impl FnMut(Pid, Addr, DriverEnclave)) -> Result<()> {
    ensure!(procfs::in_initial_pid_namespace(), "sgxprof is not in the host's PID namespace");
    let btf = fs::read(BTF).context("the kernel has no BTF")?;
    let offsets = offsets(&btf)?;
    let mut ebpf =
        EbpfLoader::new().btf(None).override_global("OFFSETS", &offsets, true).load(OBJECT)?;
    let program: &mut Iter = ebpf.program_mut("on_mapping").context("on_mapping")?.try_into()?;
    program.load("task_vma", &Btf::parse(&btf, Endianness::default())?).map_err(|error| {
        log::info!("on_mapping: {error}");
        anyhow!("that takes Linux 5.12 or later, without confidentiality lockdown")
    })?;
    let link = program.attach()?;
    let mut output = BufReader::new(program.take_link(link)?.into_file()?);
    loop {
        let mut bytes = [0; size_of::<MappedEnclave>()];
        match output.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            other => other?,
        }
        // SAFETY: the struct is nothing but integers, so any bytes are one.
        let it: MappedEnclave = unsafe { std::mem::transmute(bytes) };
        let enclave = DriverEnclave {
            base: Addr(it.base),
            size: it.size,
            debug: it.attributes & ATTRIBUTE_DEBUG != 0,
            committed: it.pages.saturating_sub(1) * PAGE,
            resident: it.resident_pages * PAGE,
        };
        visit(Pid(it.kernel_pid as u32), Addr(it.mapped_at), enclave);
    }
}

fn offsets(btf: &[u8]) -> Result<Offsets> {
    let types = TypeInformation::new(&Bytes(btf))
        .map_err(|error| anyhow!("cannot parse {BTF}: {}", error.message()))?;
    let mut offsets = Offsets::default();
    for (offset, (of, name)) in offsets.iter_mut().zip(Field::NAMES) {
        *offset = match types.id_of(of).and_then(|id| types.offset_of(id, name).ok()) {
            Some((_, Offset::ByteOffset(bytes))) => bytes,
            _ => anyhow::bail!("the kernel's BTF has no {of}.{name}"),
        };
    }
    Ok(offsets)
}

struct Bytes<'a>(&'a [u8]);

impl Readable for Bytes<'_> {
    fn read(&self, offset: u64, into: &mut [u8]) -> btfparse::Result<()> {
        Ok(self.0.get(offset as usize..).unwrap_or_default().read_exact(into)?)
    }
}
