//! What the programs read from the kernel's structs, and what `on_mapping` reports.

use core::ops::Range;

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
    EpcPageOwner,
    PageEnclave,
    TaskFiles,
    FilesTable,
    TableLength,
    TableFiles,
    FileInode,
    InodeMode,
    TaskLeader,
    TaskId,
    IdLevel,
    IdNumbers,
    NumberValue,
    NumberNamespace,
    NamespaceInode,
    TaskThread,
    TaskCpuTime,
    TaskVoluntarySwitches,
    TaskForcedSwitches,
    TaskSignals,
    SignalsCpuTime,
    /// From Linux 6.12, this is set while the fair server runs the thread ahead of real-time ones.
    TaskDeadlineServer,
    MappingEnd,
    MappingFile,
    MappingSpace,
    SpacePageTable,
    InodeDevice,
    InodeNumber,
    EnclaveBacking,
    EnclaveReferences,
    EnclavePageTree,
    NodeShift,
    NodeSlots,
    PageInEpc,
}

/// The offset of each [`Field`] in bytes.
pub type Offsets = [u32; Field::COUNT];

/// The offset of a field that is not to be read. The verifier then skips the read, so the program
/// loads where reading is forbidden.
pub const MISSING: u32 = u32::MAX;

impl Field {
    pub const COUNT: usize = Self::PageInEpc as usize + 1;

    /// Each field's struct and name, in the order of the variants.
    pub const NAMES: [(&str, &str); Self::COUNT] = [
        ("task_struct", "tgid"),
        ("vm_area_struct", "vm_start"),
        ("vm_area_struct", "vm_private_data"),
        ("sgx_encl", "base"),
        ("sgx_encl", "size"),
        ("sgx_encl", "attributes"),
        ("sgx_encl", "page_cnt"),
        ("sgx_encl", "secs_child_cnt"),
        ("sgx_epc_page", "owner"),
        ("sgx_encl_page", "encl"),
        ("task_struct", "files"),
        ("files_struct", "fdt"),
        ("fdtable", "max_fds"),
        ("fdtable", "fd"),
        ("file", "f_inode"),
        ("inode", "i_mode"),
        ("task_struct", "group_leader"),
        ("task_struct", "thread_pid"),
        ("pid", "level"),
        ("pid", "numbers"),
        ("upid", "nr"),
        ("upid", "ns"),
        ("pid_namespace", "ns.inum"),
        ("task_struct", "pid"),
        ("task_struct", "se.sum_exec_runtime"),
        ("task_struct", "nvcsw"),
        ("task_struct", "nivcsw"),
        ("task_struct", "signal"),
        ("signal_struct", "sum_sched_runtime"),
        ("task_struct", "dl_server"),
        ("vm_area_struct", "vm_end"),
        ("vm_area_struct", "vm_file"),
        ("vm_area_struct", "vm_mm"),
        ("mm_struct", "pgd"),
        ("inode", "i_rdev"),
        ("inode", "i_ino"),
        ("sgx_encl", "backing"),
        ("sgx_encl", "refcount"),
        ("sgx_encl", "page_array.xa_head"),
        ("xa_node", "shift"),
        ("xa_node", "slots"),
        ("sgx_encl_page", "epc_page"),
    ];

    /// These fields are needed for the SGX driver. The next ones lead to a descriptor's kind.
    pub const OF_DRIVER: Range<usize> = 0..Self::TaskFiles as usize;

    /// These fields lead to a task's ids in a PID namespace.
    pub const OF_NAMESPACES: Range<usize> = Self::TaskLeader as usize..Self::TaskThread as usize;

    /// These fields hold the scheduler's account of CPU time.
    pub const OF_USAGE: Range<usize> = Self::TaskThread as usize..Self::TaskDeadlineServer as usize;

    /// With those of the driver, these fields tell which of an enclave's pages are in use.
    pub const OF_FOOTPRINTS: Range<usize> = Self::MappingEnd as usize..Self::COUNT;
}

/// One mapping of an enclave.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct MappedEnclave {
    pub pid: u64,
    pub mapped_at: u64,
    pub base: u64,
    pub size: u64,
    /// The low half of SECS.ATTRIBUTES.
    pub attributes: u64,
    /// The number of pages that have been added, plus one for the SECS.
    pub pages: u64,
    /// The number of pages in the EPC, without the SECS.
    pub resident_pages: u64,
    /// This is 0 unless the mapping is known to be of the SGX device. The rest is then valid too.
    pub serial: u64,
    pub mapped_until: u64,
    /// The addresses of the driver's `struct sgx_encl`, and of the process's topmost page table.
    pub in_kernel: u64,
    pub page_table: u64,
}
