//! Reports what Linux's SGX driver knows of each enclave. This program alone reads kernel memory,
//! at offsets that user space has taken from BTF.

use core::ffi::c_void;

use aya_ebpf::Global;
use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::helpers::generated::bpf_seq_write;
use sgxprof_ebpf::driver::{Field, MappedEnclave, Offsets};

#[unsafe(no_mangle)]
static OFFSETS: Global<Offsets> = Global::new([0; Field::COUNT]);

/// `struct bpf_iter__task_vma`. The first word of `meta` is the file that is being read.
#[repr(C)]
struct Visit {
    meta: *const *mut c_void,
    task: u64,
    vma: u64,
}

/// Runs for every mapping of every process.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_vma")]
fn on_mapping(visit: *const Visit) -> u32 {
    // SAFETY: the kernel passes a valid context, whose `meta` is never null.
    let (output, task, vma) = unsafe { (*(*visit).meta, (*visit).task, (*visit).vma) };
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
    let private: u64 = read(vma, Field::MappingPrivate).filter(|it| *it != 0)?;
    let enclave = MappedEnclave {
        kernel_pid: read::<u32>(task, Field::TaskProcess)?.into(),
        mapped_at: read(vma, Field::MappingStart)?,
        base: read(private, Field::EnclaveBase)?,
        size: read(private, Field::EnclaveSize)?,
        attributes: read(private, Field::EnclaveAttributes)?,
        pages: read::<u32>(private, Field::EnclavePages)?.into(),
        resident_pages: read::<u32>(private, Field::EnclaveResidentPages)?.into(),
    };
    (enclave.mapped_at.wrapping_sub(enclave.base) < enclave.size).then_some(enclave)
}

#[inline(always)]
fn read<T>(object: u64, field: Field) -> Option<T> {
    let at = object.wrapping_add(OFFSETS.load()[field as usize].into());
    // SAFETY: the helper fails on a bad address, and every caller asks for an integer.
    unsafe { bpf_probe_read_kernel(at as *const T) }.ok()
}
