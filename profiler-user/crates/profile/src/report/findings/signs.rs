//! Which kinds of a runtime's work each stack passes through.

use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use crate::model::{Function, Profile, StackId, gramine_function};

#[derive(Clone, Copy)]
pub enum Sign {
    /// Delivering or handling an exception.
    Exception,
    /// Adding pages to a running enclave, changing their rights or removing them.
    Growth,
    Shrinking,
    /// Copying a parent's memory, on either side.
    Fork,
    /// Loading a program and the libraries that it is linked with.
    Loading,
    /// Loading the library OS.
    LoadingGramine,
    /// Its outer frames are missing.
    Cut,
    /// The program reads from a file.
    Reading,
    /// Hashing the whole of a trusted file.
    Opening,
    /// Writing to an encrypted file.
    Writing,
    /// The host looks or waits for a free thread slot.
    SlotSearch,
    /// The next three are Open Enclave's, in the host.
    Ecall,
    Entered,
    Logging,
}

pub struct Signs(Vec<u16>);

impl Signs {
    pub fn of(profile: &Profile) -> Self {
        let stacks = &profile.stacks;
        let mut enclaves = profile.totals.iter().flat_map(|totals| &totals.enclaves);
        let has_sdk = enclaves.any(|it| it.runtime.as_deref() == Some("intel-sgx-sdk"));
        let bits = |function| {
            signs_of(function, has_sdk).iter().fold(0, |bits, sign| bits | 1 << *sign as u16)
        };
        let own: Vec<u16> = stacks.functions().iter().map(bits).collect();
        let mut all = Vec::with_capacity(stacks.len());
        for id in (0..stacks.len() as u32).map(StackId) {
            let bits: Option<u16> = (stacks.split(id))
                .map(|(callers, leaf)| all[callers.index()] | own[stacks[leaf].function.index()]);
            all.push(bits.unwrap_or(0));
        }
        Self(all)
    }

    /// Open Enclave's search is quick, but it logs each ECALL that fails.
    pub fn lacks_slot(&self, stack: StackId) -> bool {
        let has = |sign| self.has(stack, sign);
        has(Sign::SlotSearch) || has(Sign::Ecall) && has(Sign::Logging) && !has(Sign::Entered)
    }

    pub fn has(&self, stack: StackId, sign: Sign) -> bool {
        self.0[stack.index()] & 1 << sign as u16 != 0
    }
}

fn signs_of(function: &Function, has_sdk: bool) -> &'static [Sign] {
    if let Some(name) = gramine_function(function) {
        return match name {
            "handle_sync_signal" | "_PalExceptionHandler" => &[Sign::Exception],
            "sgx_edmm_remove_pages" | "edmm_remove_pages" | "edmm_modify_pages_type" => {
                &[Sign::Growth, Sign::Shrinking]
            }
            "commit_lazy_alloc_pages" | "edmm_restrict_pages_perm" => &[Sign::Growth],
            _ if name.starts_with("sgx_edmm_") => &[Sign::Growth],
            "create_process_and_send_checkpoint" | "receive_checkpoint_and_restore" => {
                &[Sign::Fork]
            }
            "load_entrypoint" => &[Sign::Loading, Sign::LoadingGramine],
            "init_elf_objects" | "libos_syscall_execve" => &[Sign::Loading],
            "libos_syscall_read" | "libos_syscall_pread64" | "libos_syscall_sendfile" => {
                &[Sign::Reading]
            }
            "load_trusted_file" => &[Sign::Opening],
            "pf_write" | "pf_flush" | "pf_close" | "ipf_internal_flush" => &[Sign::Writing],
            _ => &[],
        };
    }
    match (function.place, &*function.identity.name) {
        (Place::Kernel, "asm_exc_invalid_op" | "exc_invalid_op")
        | (Place::Kernel, "asm_exc_general_protection" | "exc_general_protection")
        | (Place::Kernel, "arch_do_signal_or_restart" | "restore_sigcontext")
        | (Place::Enclave, "trts_handle_exception" | "internal_handle_exception")
        | (Place::Enclave, "oe_real_exception_dispatcher" | "oe_virtual_exception_dispatcher") => {
            &[Sign::Exception]
        }
        (Place::Kernel, "sgx_encl_eaug_page" | "sgx_enclave_restrict_permissions") => {
            &[Sign::Growth]
        }
        (Place::Kernel, "sgx_enclave_modify_types" | "sgx_encl_remove_pages") => {
            &[Sign::Growth, Sign::Shrinking]
        }
        (_, name) if name == Marker::Cut.name() => &[Sign::Cut],
        (Place::Enclave, "mm_commit") if has_sdk => &[Sign::Growth],
        (Place::Enclave, "mm_uncommit") if has_sdk => &[Sign::Growth, Sign::Shrinking],
        (Place::Enclave, "_dl_start" | "_dl_sysdep_start" | "dl_main" | "_dlstart") => {
            &[Sign::Loading]
        }
        (Place::Host, "oe_call_enclave_function" | "oe_ecall") => &[Sign::Ecall],
        (Place::Host, "oe_enter" | "__oe_dispatch_ocall") => &[Sign::Entered],
        (Place::Host, "oe_log_message") => &[Sign::Logging],
        (Place::Host, "CTrustThreadPool::acquire_thread" | "_assign_tcs") => &[Sign::SlotSearch],
        _ => &[],
    }
}
