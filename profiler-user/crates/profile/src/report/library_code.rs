//! Which functions belong to a runtime or a standard library, and not to the program.
//!
//! An image of their own settles it. Where they are linked into the program, only whole names and
//! namespaces do, since a program may call its functions `memcached_get` or `_parse`.

use std::collections::BTreeSet;

use crate::aggregate::{is_runtime_image, lists};
use crate::model::{Function, Stacks, UNKNOWN};

/// The C library's functions, without the underscores that its own aliases begin with.
const C_FUNCTIONS: &str = "aligned_alloc bcmp bzero calloc clock_gettime clock_nanosleep dlcalloc \
    dlfree dlmalloc dlmemalign dlrealloc errno_location fflush fprintf fputs fread free fwrite \
    fwritex gettimeofday lll_lock_wait lll_lock_wake malloc memalign memccpy memchr memcmp memcpy \
    memcpy_s memmem memmove memmove_s mempcpy memrchr memset memset_s nanosleep posix_memalign pread \
    pread64 printf pthread_barrier_wait pthread_cond_broadcast pthread_cond_clockwait \
    pthread_cond_signal pthread_cond_timedwait pthread_cond_wait pthread_create pthread_join \
    pthread_mutex_lock pthread_mutex_timedlock pthread_mutex_trylock pthread_mutex_unlock \
    pthread_once pthread_rwlock_rdlock pthread_rwlock_unlock pthread_rwlock_wrlock pthread_spin_lock \
    puts pwrite pwrite64 read realloc recv send stdio_read stdio_write stdout_write strchr strcmp \
    strcpy strlen strncmp strncpy syscall syscall_cancel syscall_cancel_arch syscall_cp vfprintf write";
/// glibc has a version of a string function for each kind of CPU, such as `__memcpy_avx_unaligned`.
const VERSIONS: [&str; 9] =
    ["avx", "avx2", "avx512", "chk", "erms", "evex", "sse2", "sse42", "ssse3"];
/// What glibc keeps for its internal names.
const GLIBC_PREFIXES: [&str; 3] = ["__GI_", "__libc_", "_IO_"];

/// The functions of the Intel SGX SDK and of Fortanix EDP that are linked into an enclave.
const RUNTIME_FUNCTIONS: &str = "__morestack _intel_fast_memcmp _intel_fast_memcpy _intel_fast_memset \
    asm_oret continue_execution do_ecall do_ocall do_oret enclave_entry enter_enclave memcpy_verw \
    memset_verw sgx_cpuid sgx_cpuidex sgx_entry sgx_is_outside_enclave sgx_is_within_enclave \
    sgx_ocall sgx_ocall_switchless sgx_ocalloc sgx_ocfree sgx_spin_lock sgx_thread_cond_broadcast \
    sgx_thread_cond_signal sgx_thread_cond_wait sgx_thread_mutex_lock sgx_thread_mutex_unlock \
    sgx_thread_rwlock_rdlock sgx_thread_rwlock_rdunlock sgx_thread_rwlock_unlock \
    sgx_thread_rwlock_wrlock sgx_thread_rwlock_wrunlock sgx_thread_set_multiple_untrusted_events_ocall \
    sgx_thread_set_untrusted_event_ocall sgx_thread_setwait_untrusted_events_ocall \
    sgx_thread_wait_untrusted_event_ocall trts_ecall usercall usercall_ret";

/// An image that has one of these holds Open Enclave, whose modules have the prefixes below.
const OPEN_ENCLAVE_ENTRIES: [&str; 4] = ["oe_enter", "oe_ecall", "oe_ocall", "__oe_handle_main"];
const OPEN_ENCLAVE_PREFIXES: [&str; 8] =
    ["td_", "oe_", "_oe_", "__oe_", "_consolefs_", "_hostfs_", "_hostresolver_", "_hostsock_"];
const OPEN_ENCLAVE_FUNCTIONS: &str = "_dispatch_oe_syscall _do_eenter _exit_enclave _handle_ecall \
    _handle_exit _handle_ocall _thread_wait _thread_wake _thread_wake_wait";

const CPP_NAMESPACES: [&str; 3] = ["std", "__gnu_cxx", "__cxxabiv1"];
/// GCC gives no namespace to a template of these headers that was instantiated for a local type.
const CPP_HEADERS: &str = "/include/c++/";
const RUST_CRATES: [&str; 3] = ["std", "core", "alloc"];
const GO_PACKAGES: [&str; 5] = ["runtime", "syscall", "sync", "sync/atomic", "time"];

/// For each function of `stacks`, whether it is no part of the program itself.
pub fn library_functions(stacks: &Stacks) -> Vec<bool> {
    let open_enclave = open_enclave_images(stacks);
    let is_library = |function: &Function| {
        let name = &*function.identity.name;
        function.is_marker
            || name == UNKNOWN
            || is_runtime_image(&function.image, function.place)
            || is_standard_library(function)
            || is_runtime_function(name)
            || open_enclave.contains(&*function.image) && is_open_enclaves(name)
    };
    stacks.functions().iter().map(is_library).collect()
}

pub fn open_enclave_images(stacks: &Stacks) -> BTreeSet<&str> {
    let is_entry = |function: &&Function| OPEN_ENCLAVE_ENTRIES.contains(&&*function.identity.name);
    stacks.functions().iter().filter(is_entry).map(|function| &*function.image).collect()
}

/// Whether it is a function of the standard library of C, C++, Rust or Go.
pub fn is_standard_library(Function { identity, .. }: &Function) -> bool {
    is_c_librarys(&identity.name)
        || is_standard(&identity.name, identity.is_cpp())
        || identity.file.as_ref().is_some_and(|file| file.contains(CPP_HEADERS))
}

pub fn is_runtime_function(name: &str) -> bool {
    lists(RUNTIME_FUNCTIONS, name)
}

fn is_c_librarys(name: &str) -> bool {
    let is_version = |name: &str| {
        let mut parts = name.split('_');
        parts.next().is_some_and(|part| lists(C_FUNCTIONS, part))
            && parts.next().is_some_and(|part| VERSIONS.contains(&part))
    };
    lists(C_FUNCTIONS, name.trim_start_matches('_'))
        || name.strip_prefix("__").is_some_and(is_version)
        || GLIBC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

pub fn is_open_enclaves(name: &str) -> bool {
    lists(OPEN_ENCLAVE_FUNCTIONS, name)
        || OPEN_ENCLAVE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether the standard library of C++, Rust or Go has it.
fn is_standard(name: &str, is_cpp: bool) -> bool {
    // Rust names a trait's method `<Type as Trait>::method`. For a type with no path, the trait decides.
    let path = name.trim_start_matches(['<', '&']).trim_start_matches("mut ");
    match path.split_once("::").and_then(|(first, _)| first.rsplit([' ', '[', '(']).next()) {
        Some(root) if is_cpp => CPP_NAMESPACES.contains(&root),
        Some(root) => RUST_CRATES.contains(&root),
        None => name.split_once('.').is_some_and(|(package, _)| {
            GO_PACKAGES.contains(&package) || package.starts_with("internal/")
        }),
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::image::Identity;
    use sgxprof_core::place::Place;

    use super::*;

    /// Picks the library code from the symbols of one image in an enclave.
    fn found<'a>(image: &str, symbols: &[&'a str]) -> Vec<&'a str> {
        let mut stacks = Stacks::default();
        for symbol in symbols {
            stacks.function(Function::new(
                Identity::of_symbol(symbol),
                Place::Enclave,
                image.into(),
            ));
        }
        symbols
            .iter()
            .zip(library_functions(&stacks))
            .filter(|pair| pair.1)
            .map(|pair| *pair.0)
            .collect()
    }

    #[test]
    fn a_programs_own_names_are_never_glue_whatever_they_begin_with() {
        let own = [
            "memcached+0x1f00",
            "memory_allocate",
            "memcpy_rows",
            "_PyEval_EvalFrameDefault",
            "__pyx_f_sum",
            "sgx_main",
            "ocall_count_up",
            "oe_table",
            "pthread_pool_run",
            "timer.cold",
            "_ZN4core6Engine3runEv",
            "<shop::Till as core::fmt::Display>::fmt",
        ];
        for image in ["memcached", "loader", "libcrypto.so.3", "libsgx_wallet.so", "ld-tool"] {
            assert_eq!(found(image, &own), [""; 0], "{image}");
        }
    }

    #[test]
    fn libraries_and_runtimes_are_glue_in_their_own_images_and_in_the_programs() {
        for image in ["libc.so.6", "libc-2.31.so", "ld-linux-x86-64.so.2", "libsysdb.so", "[vdso]"]
        {
            assert_eq!(found(image, &["anything"]), ["anything"], "{image}");
        }
        let linked = [
            "memcpy",
            "__memmove_avx_unaligned_erms",
            "__libc_write",
            "sgx_thread_mutex_lock",
            "_ZNSt6vectorIiSaIiEE9push_backERKi",
            "<&std::fs::File as std::io::Write>::write",
            "<&T as core::fmt::Debug>::fmt",
            "runtime.mallocgc",
            "oe_ocall",
            "_hostfs_write",
        ];
        assert_eq!(found("enclave.so", &linked), linked);
    }
}
