//! The code that an SDK links into an enclave's one image, where only names tell it from the program's.
//!
//! An SDK has hundreds of small functions whose names a program may use too. So these lists hold only
//! those that are called from outside, and what runs below one of them counts as it does.

use super::Layer;
use super::runtime_code::plain_name;
use crate::aggregate::lists;
use crate::model::Function;
use crate::report::library_code::is_runtime_function;

/// The Intel SGX SDK's functions that may call the program: its constructors, handlers and threads.
const RUNTIME_CALLERS: &str = "_pthread_thread_run do_init_enclave do_uninit_enclave \
    init_global_object internal_handle_exception uninit_global_object";

/// Those that never do.
const RUNTIME_SERVICES: &str = "check_static_stack_canary do_add_thread do_eaccept do_emodpe \
    do_init_thread get_enclave_base get_enclave_state get_thread_data get_xfeature_state \
    init_enclave init_rts_emas is_dynamic_thread is_pkru_enabled is_stack_addr is_utility_thread \
    is_valid_sp sgx_apply_mitigations sgx_create_report sgx_get_key sgx_is_enclave_crashed \
    sgx_is_outside_enclave sgx_is_within_enclave sgx_ocalloc sgx_ocfree sgx_self_report \
    sgx_set_ssa_aexnotify sgx_spin_lock sgx_spin_unlock sgx_verify_report trts_handle_exception";
const RUNTIME_SERVICE_PREFIXES: &str = "sgx_mm_ sgx_thread_ _pthread_tls_";

/// How the names of the SDKs' cryptography, sealing, protected files, allocators and string functions
/// begin. None of them calls the program.
const LIBRARY_SERVICE_PREFIXES: &str = "__intel_ __memcpy _intel_fast_ _libc_ dlcalloc dlfree \
    dlmalloc dlmemalign dlrealloc ipps mbedtls_aes mbedtls_gcm_ mbedtls_sha memcpy_nochecks \
    memcpy_verw memmove_verw memset_verw sgx_aes_ sgx_cmac128_ sgx_ecc256_ sgx_ecdsa_ sgx_fclose \
    sgx_fflush sgx_fopen sgx_fread sgx_fwrite sgx_hmac sgx_read_rand sgx_rijndael128 sgx_rsa3072_ \
    sgx_seal_data sgx_sha256_ sgx_unseal_data";

/// An edger8r gives each ECALL a function that copies its arguments. These are how its name begins, and
/// the functions that call it.
const BRIDGES: [(&str, &str); 2] =
    [("sgx_", "do_ecall trts_ecall"), ("ecall_", "oe_handle_call_enclave_function")];

/// The layer of a function that never calls the program, and so of all below it.
pub(super) fn service_layer(function: &Function) -> Option<Layer> {
    let name = plain_name(function);
    let begins = |starts: &str| starts.split_ascii_whitespace().any(|it| name.starts_with(it));
    if begins(LIBRARY_SERVICE_PREFIXES) {
        return Some(Layer::Libraries);
    }
    (lists(RUNTIME_SERVICES, name) || begins(RUNTIME_SERVICE_PREFIXES)).then_some(Layer::LibraryOs)
}

pub(super) fn is_linked_runtime(function: &Function) -> bool {
    let name = plain_name(function);
    is_runtime_function(name) || lists(RUNTIME_CALLERS, name)
}

pub(super) fn is_bridge(function: &Function, caller: &Function) -> bool {
    let is_it = |(start, callers): &(&str, &str)| {
        function.identity.name.starts_with(start) && lists(callers, plain_name(caller))
    };
    BRIDGES.iter().any(is_it)
}
