//! What the program `on_mapping` reads from Linux's SGX driver, and what it reports.

/// A field of a kernel struct, whose place differs between kernels.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    TaskProcess,
    MappingStart,
    MappingPrivate,
    EnclaveBase,
    EnclaveSize,
    EnclaveAttributes,
    EnclavePages,
    EnclaveResidentPages,
}

/// In bytes, for each [`Field`].
pub type Offsets = [u32; Field::COUNT];

impl Field {
    pub const COUNT: usize = Self::EnclaveResidentPages as usize + 1;

    /// Each one's struct and name, in order.
    pub const NAMES: [(&str, &str); Self::COUNT] = [
        ("task_struct", "tgid"),
        ("vm_area_struct", "vm_start"),
        ("vm_area_struct", "vm_private_data"),
        ("sgx_encl", "base"),
        ("sgx_encl", "size"),
        ("sgx_encl", "attributes"),
        ("sgx_encl", "page_cnt"),
        ("sgx_encl", "secs_child_cnt"),
    ];
}

/// One mapping of an enclave.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MappedEnclave {
    pub kernel_pid: u64,
    pub mapped_at: u64,
    pub base: u64,
    pub size: u64,
    /// The low half of SECS.ATTRIBUTES.
    pub attributes: u64,
    /// All that have been added, and the SECS.
    pub pages: u64,
    /// Those in the EPC, without the SECS.
    pub resident_pages: u64,
}
