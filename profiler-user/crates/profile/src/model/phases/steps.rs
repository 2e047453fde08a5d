//! Tells from a stack which phase it belongs to.

use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use super::Phase;
use crate::aggregate::is_runtime_image;
use crate::model::{Function, StackId, Stacks, UNKNOWN};

/// The driver's functions that create an enclave. The compiler inlines some of them.
const DRIVER: [&str; 6] = [
    "sgx_ioc_enclave_create",
    "sgx_ioc_enclave_add_pages",
    "sgx_ioc_enclave_init",
    "sgx_encl_create",
    "sgx_encl_add_page",
    "sgx_encl_init",
];
/// The same of the Intel SGX SDK and Open Enclave, in the host.
const CREATORS: [&str; 6] = [
    "sgx_create_enclave",
    "sgx_create_enclave_ex",
    "sgx_create_enclave_from_buffer_ex",
    "sgx_create_encrypted_enclave",
    "oe_create_enclave",
    "oe_sgx_build_enclave",
];

/// Both call these in Intel's library. A deep stack may show no more than that.
const LOADERS: [&str; 3] = ["enclave_create_ex", "enclave_load_data", "enclave_initialize"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    #[default]
    Unknown,
    /// Its outer frames are missing, so a library's frame may be a constructor's or the program's.
    Cut,
    Starting(Phase),
    /// The C library runs the program's constructors, and then calls `main`.
    BeforeMain,
    Program,
    /// The parent's side of a fork.
    Forking(Phase),
    Ending,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StackFacts {
    pub step: Step,
    pub is_in_enclave: bool,
}

/// The name of a function of Gramine itself, without a compiler's suffix such as `.part.0`.
pub(crate) fn gramine_function(function: &Function) -> Option<&str> {
    let is_gramines = matches!(&*function.image, "libsysdb.so" | "libpal.so")
        || function.place == Place::Host && &*function.image == "loader";
    function.identity.name.split('.').next().filter(|_| is_gramines)
}

/// It looks at each stack once, as the stacks grow.
#[derive(Default)]
pub(super) struct Steps(Vec<StackFacts>);

impl Steps {
    pub fn of(&mut self, stack: StackId, stacks: &Stacks) -> StackFacts {
        while self.0.len() <= stack.index() {
            let facts = stacks.split(StackId(self.0.len() as u32)).map(|(callers, leaf)| {
                let (outer, function) = (self.0[callers.index()], &stacks[stacks[leaf].function]);
                let is_in_enclave = outer.is_in_enclave || function.place == Place::Enclave;
                StackFacts { step: next(outer.step, function), is_in_enclave }
            });
            self.0.push(facts.unwrap_or_default());
        }
        self.0[stack.index()]
    }
}

/// The step of a stack whose callers are at `step`.
fn next(step: Step, function: &Function) -> Step {
    use Step::{BeforeMain, Cut, Program, Starting, Unknown};
    if let Some(name) = gramine_function(function) {
        return in_gramine(step, name, &function.image);
    }
    let (name, image) = (&*function.identity.name, &*function.image);
    match (step, function.place) {
        (Unknown, _) if function.is_marker && name == Marker::Cut.name() => Cut,
        (Unknown | Cut, Place::Kernel) if name == "do_group_exit" => Step::Ending,
        (Unknown | Cut, Place::Kernel) if DRIVER.contains(&name) => Starting(Phase::Building),
        (Unknown | Cut, Place::Host) if CREATORS.contains(&name) => Starting(Phase::Building),
        (Unknown | Cut, Place::Host) if image.starts_with("libsgx_") && LOADERS.contains(&name) => {
            Starting(Phase::Building)
        }
        (Starting(Phase::Building), Place::Enclave) => Starting(Phase::Runtime),
        (Unknown, Place::Enclave) if image.starts_with("ld-") => Starting(Phase::Loading),
        (Unknown, Place::Enclave) if is_programs(function) => Program,
        (Program, Place::Enclave) if name.starts_with("__libc_start_main") => BeforeMain,
        (BeforeMain | Cut, Place::Enclave) if matches!(name, "__libc_start_call_main" | "main") => {
            Program
        }
        // Without its symbols, the C library's caller of `main` has no name.
        (BeforeMain, _) if image.starts_with("libc.") && name.starts_with(image) => Program,
        _ => step,
    }
}

fn is_programs(function: &Function) -> bool {
    !function.is_marker
        && &*function.name != UNKNOWN
        && !is_runtime_image(&function.image, function.place)
}

fn in_gramine(step: Step, name: &str, image: &str) -> Step {
    use Step::{BeforeMain, Cut, Forking, Program, Starting, Unknown};
    match (step, name) {
        (_, "create_process_and_send_checkpoint") => Forking(Phase::Collecting),
        (_, "PalProcessCreate" | "_PalProcessCreate" | "sgx_create_process") => {
            Forking(Phase::Connecting)
        }
        (Forking(Phase::Collecting), "write_exact" | "read_exact" | "PalStreamWrite")
        | (Forking(Phase::Collecting), "PalSendHandle") => Forking(Phase::Sending),
        (Unknown | Cut | Program, "libos_syscall_exit_group") => Step::Ending,
        (Program | Forking(_) | Step::Ending, _) => step,
        (Unknown | Cut, "libos_syscall_execve") => Program,
        (
            Starting(_) | BeforeMain,
            "load_trusted_file" | "read_and_verify_trusted_file" | "_PalValidateEntrypoint",
        ) => Starting(Phase::Hashing),
        (_, "toml_parse" | "parse_loader_config" | "read_text_file_to_cstr")
        | (_, "init_trusted_allowed_files" | "init_trusted_files" | "init_allowed_files") => {
            Starting(Phase::Manifest)
        }
        (_, "initialize_enclave" | "create_enclave" | "add_pages_to_enclave" | "init_enclave")
            if image == "loader" =>
        {
            Starting(Phase::Building)
        }
        (_, "init_child_process" | "sgx_init_child_process")
        | (Starting(_), "connect_to_process") => Starting(Phase::Connecting),
        (_, "receive_checkpoint_and_restore") => Starting(Phase::Receiving),
        (_, "load_entrypoint" | "init_elf_objects") => Starting(Phase::Loading),
        (Unknown | Cut, "pal_linux_main" | "pal_main" | "libos_init") => Starting(Phase::Runtime),
        _ => step,
    }
}

/// For each stack, whether it is a part of some enclave's start, a forked child's included.
pub fn starting_stacks(stacks: &Stacks) -> Vec<bool> {
    let mut steps = Steps::default();
    let is_starting =
        |id| matches!(steps.of(StackId(id), stacks).step, Step::Starting(_) | Step::BeforeMain);
    (0..stacks.len() as u32).map(is_starting).collect()
}
