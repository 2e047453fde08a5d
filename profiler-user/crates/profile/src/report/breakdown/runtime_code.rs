//! The files and functions by which a library OS and the code of transitions are known.
//!
//! Gramine and Occlum have files of their own. The Intel SGX SDK, Open Enclave and Fortanix EDP are
//! linked into the enclave's one image.

use sgxprof_core::place::Place;

use crate::aggregate::{is_runtime_image, lists};
use crate::model::{Function, Profile};

/// How the names of their files begin.
const LIBRARY_OS_IMAGES: [&str; 4] =
    ["libsysdb.so", "libpal.so", "libocclum-libos", "[vdso_libos]"];
/// The same for the host's side of Occlum.
const OCCLUM_HOST: &str = "libocclum-pal";
/// Gramine's program in the host.
const GRAMINE_HOST: &str = "loader";
const LIBRARY_OS_RUNTIMES: [&str; 2] = ["gramine", "occlum"];

/// EGo loads a Go program into an image of its own, which has Open Enclave in it.
pub(super) const EGO_RUNTIME: &str = "ego-enclave";

/// An image with one of these has a runtime linked into it.
const ENTRY_POINTS: &str = "enclave_entry enter_enclave oe_enter __oe_handle_main sgx_entry";

/// In an enclave, these save and restore registers, switch stacks, and dispatch or make a call.
const INNER_TRANSITIONS: &str = "_EEXIT _SE3 __ct_mitigation_ret \
    constant_time_apply_sgxstep_mitigation_and_continue_execution \
    __morestack __oe_handle_main __restore_xregs __save_xregs \
    _exit_enclave _handle_ecall _handle_exit _restore_sgx_context asm_oret continue_execution \
    do_ecall do_ocall do_oret enclave_entry enter_enclave oe_asm_exit oe_continue_execution oe_enter \
    oe_exit_enclave oe_ocall restore_xregs save_and_clean_xfeature_regs restore_xfeature_regs \
    save_xregs second_phase sgx_entry sgx_ocall trts_ecall update_ocall_lastsp usercall usercall_ret";

/// The same in the host's part of a runtime.
const OUTER_TRANSITIONS: &str = "CEnclave::ecall CEnclave::ocall __morestack \
    __vdso_sgx_enter_enclave _sgx_ecall async_exit_pointer async_exit_pointer_end do_ecall \
    enter_enclave eresume_pointer sgx_ecall sgx_raise sgx_urts_vdso_handler stack_sticker \
    vdso_sgx_enter_enclave_wrapper";

/// Open Enclave's host is a static library.
const OPEN_ENCLAVE_HOST: &str = ".aep OE_AEP __oe_dispatch_ocall __oe_host_stack_bridge _do_eenter \
    _enter_impl _enter_sim_impl oe_ecall oe_enter oe_enter_sim oe_vdso_enter oe_vdso_user_handler";

/// A function's name without a symbol version, and without what a compiler adds to a copy of it.
pub(super) fn plain_name(function: &Function) -> &str {
    function.identity.name.split(['.', '@']).next().unwrap_or_default()
}

pub(crate) fn is_library_os(function: &Function) -> bool {
    LIBRARY_OS_IMAGES.iter().any(|start| function.image.starts_with(start))
}

pub(super) fn is_library_os_host(function: &Function) -> bool {
    function.place == Place::Host
        && (&*function.image == GRAMINE_HOST || function.image.starts_with(OCCLUM_HOST))
}

pub(super) fn is_entry_point(function: &Function) -> bool {
    function.place == Place::Enclave
        && !is_library_os(function)
        && lists(ENTRY_POINTS, plain_name(function))
}

/// `has_runtime` says whether a runtime is linked into the function's image.
pub(super) fn is_transition(function: &Function, has_runtime: bool) -> bool {
    let name = plain_name(function);
    if function.place == Place::Enclave {
        // The SDKs' assembly for entries and exits is the only code whose labels begin with a dot.
        let is_it = lists(INNER_TRANSITIONS, name) || function.identity.name.starts_with('.');
        return is_it && (has_runtime || is_library_os(function));
    }
    lists(OPEN_ENCLAVE_HOST, &function.identity.name)
        || lists(OPEN_ENCLAVE_HOST, name)
        || is_runtime_image(&function.image, function.place) && lists(OUTER_TRANSITIONS, name)
}

/// What the sampled processes run.
#[derive(Clone, Copy)]
pub(super) struct Runtimes {
    pub has_enclave: bool,
    pub has_library_os: bool,
}

impl Runtimes {
    pub fn of(profile: &Profile) -> Self {
        let functions = profile.stacks.functions();
        let listed = profile.totals.iter().flat_map(|totals| &totals.enclaves);
        let mut enclaves =
            listed.filter(|enclave| profile.threads.iter().any(|it| it.pid == enclave.pid));
        let mut names = enclaves.clone().filter_map(|enclave| enclave.runtime.as_deref());
        let has_enclave =
            functions.iter().any(|it| it.place == Place::Enclave || is_library_os(it))
                || enclaves.next().is_some();
        // Of a production enclave only the host's part is seen.
        let has_library_os = has_enclave
            && (functions.iter().any(|it| is_library_os(it) || is_library_os_host(it))
                || names.any(|name| LIBRARY_OS_RUNTIMES.contains(&name)));
        Self { has_enclave, has_library_os }
    }
}
