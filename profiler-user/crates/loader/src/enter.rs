//! Enters an enclave, through the kernel's vDSO or by an ENCLU of our own.

use std::arch::naked_asm;

use anyhow::{Context, Result};
use goblin::elf::Elf;

use crate::Tcs;

const EEXIT: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Leaf {
    Enter = 2,
    Resume = 3,
}

/// The registers that the enclave's entry point is given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arguments {
    pub rdi: u64,
    pub rsi: u64,
    pub rdx: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The enclave ran EEXIT.
    Left,
    /// An exception that the kernel could not resolve, in the enclave or in ENCLU itself.
    Exception { vector: u16, error_code: u16, address: u64 },
}

/// A function that enters enclaves.
#[derive(Clone, Copy)]
pub struct EntryFunction(unsafe extern "C" fn());

/// This is the kernel's `struct sgx_enclave_run`.
#[derive(Default)]
#[repr(C)]
struct Run {
    tcs: u64,
    last_leaf: u32,
    vector: u16,
    error_code: u16,
    address: u64,
    handler_and_reserved: [u64; 29],
}
const _: () = assert!(size_of::<Run>() == 256);

impl EntryFunction {
    /// The vDSO's `__vdso_sgx_enter_enclave`, which reports exceptions to its caller.
    pub fn vdso() -> Result<Self> {
        let function = in_vdso("__vdso_sgx_enter_enclave")
            .context("the vDSO cannot enter enclaves; that takes Linux 5.11 built with SGX")?;
        // SAFETY: the symbol is a function, and only `call_door` calls it.
        Ok(Self(unsafe { std::mem::transmute::<*const u8, unsafe extern "C" fn()>(function) }))
    }

    /// An ENCLU in this program, which is also the AEP. An exception becomes a signal.
    pub fn own_enclu() -> Self {
        Self(own_enclu)
    }

    /// Runs the enclave until it leaves.
    ///
    /// # Safety
    /// The enclave can write all of this process's memory, so it must be sound with these arguments.
    /// It must leave for the address that EENTER gave it, with the rbp and rsp that it was entered with.
    #[inline(always)]
    pub unsafe fn enter(self, tcs: Tcs, leaf: Leaf, arguments: Arguments) -> Exit {
        let mut run = Run { tcs: tcs.0, ..Run::default() };
        // SAFETY: `run` outlives the call, and the caller answers for the enclave.
        let status = unsafe {
            call_door(arguments.rdi, arguments.rsi, arguments.rdx, leaf, self.0, &mut run)
        };
        assert_eq!(status, 0, "the vDSO refused a well-formed request");
        match run.last_leaf {
            EEXIT => Exit::Left,
            _ => Exit::Exception {
                vector: run.vector,
                error_code: run.error_code,
                address: run.address,
            },
        }
    }
}

/// Finds a function without `dlopen`, which a static program lacks.
fn in_vdso(name: &str) -> Option<*const u8> {
    // SAFETY: the call takes no pointer.
    let start = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as *const u8;
    // SAFETY: the address is null, or that of the vDSO's ELF header.
    let header = unsafe { start.cast::<libc::Elf64_Ehdr>().as_ref() }?;
    let table = usize::from(header.e_shnum) * usize::from(header.e_shentsize);
    // SAFETY: the kernel maps the whole file, which ends with its section table and never changes.
    let file = unsafe { std::slice::from_raw_parts(start, header.e_shoff as usize + table) };
    let elf = Elf::parse(file).ok()?;
    let symbol =
        elf.dynsyms.iter().find(|symbol| elf.dynstrtab.get_at(symbol.st_name) == Some(name))?;
    // It is linked at address 0.
    file.get(symbol.st_value as usize..).map(<[u8]>::as_ptr)
}

/// Calls an entry function with `run` as its seventh argument, and saves r12 to r15, which that
/// function does not.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn call_door(
    rdi: u64,
    rsi: u64,
    rdx: u64,
    leaf: Leaf,
    entry_function: unsafe extern "C" fn(),
    run: *mut Run,
) -> i32 {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push r12",
        ".cfi_offset r12, -24",
        "push r13",
        ".cfi_offset r13, -32",
        "push r14",
        ".cfi_offset r14, -40",
        "push r15",
        ".cfi_offset r15, -48",
        "push r9",
        "push r9",
        "call r8",
        "add rsp, 16",
        "pop r15",
        "pop r14",
        "pop r13",
        "pop r12",
        "pop rbp",
        ".cfi_def_cfa rsp, 8",
        ".cfi_restore rbp",
        "ret",
        ".cfi_endproc",
    )
}

/// Takes the same arguments as the vDSO's function.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn own_enclu() {
    naked_asm!(
        ".cfi_startproc",
        "push rbx",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbx, -16",
        "mov eax, ecx",
        "mov rbx, [rsp + 16]",
        "mov rbx, [rbx]",
        "lea rcx, [rip + 2f]",
        "2: enclu",
        "mov rbx, [rsp + 16]",
        "mov dword ptr [rbx + 8], {eexit}",
        "xor eax, eax",
        "pop rbx",
        ".cfi_def_cfa_offset 8",
        ".cfi_restore rbx",
        "ret",
        ".cfi_endproc",
        eexit = const EEXIT,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_of_the_vdso_is_where_the_dynamic_linker_finds_it() {
        // SAFETY: both names end in a zero, and RTLD_NOLOAD runs no new code.
        let linked = unsafe {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
            libc::dlsym(libc::dlopen(c"linux-vdso.so.1".as_ptr(), flags), c"__vdso_time".as_ptr())
        };
        assert_eq!(in_vdso("__vdso_time"), Some(linked.cast_const().cast()));
        assert_eq!(in_vdso("__vdso_nothing"), None);
    }
}
