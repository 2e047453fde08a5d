//! Reports what Linux's SGX driver knows of each enclave.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_seq_write;
use sgxprof_ebpf::kernel::{Field, MappedEnclave};

use crate::paging::owner;
use crate::task::field;
use crate::{namespace, touches};

/// This is `struct bpf_iter__task_vma`. The first word of `meta` is the file that is being read.
#[repr(C)]
struct IteratorContext {
    meta: *const *mut c_void,
    task: u64,
    vma: u64,
}

/// Runs for every mapping of every process.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_vma")]
fn on_mapping(context: *const IteratorContext) -> u32 {
    // SAFETY: the kernel passes a valid context, whose `meta` is never null.
    let (output, task, vma) = unsafe { (*(*context).meta, (*context).task, (*context).vma) };
    if task != 0
        && vma != 0
        && let Some(enclave) = enclave_of(task, vma)
    {
        let (bytes, len) = ((&raw const enclave).cast(), size_of::<MappedEnclave>() as u32);
        // SAFETY: the bytes are those of a live struct without padding.
        unsafe { bpf_seq_write(output.cast(), bytes, len) };
    }
    0
}

/// Other drivers' private data can look like an enclave's. User space sorts those out.
#[inline(always)]
fn enclave_of(task: u64, vma: u64) -> Option<MappedEnclave> {
    let private: u64 = field(vma, Field::MappingPrivate).filter(|address| *address != 0)?;
    let mut enclave = MappedEnclave {
        pid: field::<u32>(task, Field::TaskProcess)?.into(),
        mapped_at: field(vma, Field::MappingStart)?,
        base: field(private, Field::EnclaveBase)?,
        size: field(private, Field::EnclaveSize)?,
        attributes: field(private, Field::EnclaveAttributes)?,
        pages: field::<u32>(private, Field::EnclavePages)?.into(),
        resident_pages: field::<u32>(private, Field::EnclaveResidentPages)?.into(),
        serial: 0,
        mapped_until: 0,
        in_kernel: private,
        page_table: 0,
    };
    if enclave.mapped_at.wrapping_sub(enclave.base) >= enclave.size {
        return None;
    }
    if namespace::is_nested() {
        enclave.pid = namespace::process_id(task).into();
    }
    if let Some((_, serial)) = touches::enclave_of(vma) {
        enclave.serial = serial;
        enclave.mapped_until = field(vma, Field::MappingEnd)?;
        enclave.page_table = field(field(vma, Field::MappingSpace)?, Field::SpacePageTable)?;
    }
    // An eviction does not show which process owns the enclave, so that is noted here.
    if let Some(owner) = owner(private) {
        owner.pid = enclave.pid as u32;
    }
    Some(enclave)
}
