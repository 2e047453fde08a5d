//! The layer of software whose code was running.
//!
//! The end of a stack decides, so a stack that is cut further out has its layer all the same. Only an
//! interpreter's time follows a caller: the function that it was running.

use std::collections::{BTreeMap, BTreeSet};

use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::text::percent;

use super::linked_code::{is_bridge, is_linked_runtime, service_layer};
use super::runtime_code::{
    EGO_RUNTIME, Runtimes, is_entry_point, is_library_os, is_transition, plain_name,
};
use super::{Breakdown, BreakdownRow};
use crate::aggregate::{CodeOrigin, StackFrame, blame};
use crate::model::{Function, FunctionId, Profile, StackId, Stacks, Weight, Weighting};
use crate::perf_data::Producer;
use crate::report::library_code::{is_open_enclaves, is_standard_library, open_enclave_images};

/// Tables have them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Layer {
    /// The program's own file, its script, and generated code.
    Application,
    /// Shared libraries, standard libraries and a script's packages.
    Libraries,
    /// Gramine or Occlum, or the runtime that an SDK links into an enclave.
    LibraryOs,
    /// The code that enters and leaves an enclave, on both sides.
    Transitions,
    /// Enclave code that could not be read or has no names, and so may be any of those above.
    Unsplit,
    /// Code outside the enclaves. A recording without an enclave has none.
    Host,
    Kernel,
    /// This and the next are in a virtual machine.
    GuestUser,
    GuestKernel,
    Profiler,
    Unknown,
}

impl Layer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Application => "application",
            Self::Libraries => "libraries",
            Self::LibraryOs => "library OS",
            Self::Transitions => "transitions",
            Self::Unsplit => "enclave, not split",
            Self::Host => "host",
            Self::Kernel => "kernel",
            Self::GuestUser => "guest user",
            Self::GuestKernel => "guest kernel",
            Self::Profiler => "profiler",
            Self::Unknown => "unknown",
        }
    }
}

pub struct Layers<'a> {
    stacks: &'a Stacks,
    runtimes: Runtimes,
    /// The enclave images that have a runtime linked into them.
    with_runtime: BTreeSet<&'a str>,
    open_enclave: BTreeSet<&'a str>,
    by_function: Vec<Layer>,
    /// For each of an SDK's functions that never calls the program, its layer.
    services: Vec<Option<Layer>>,
    has_interpreter: bool,
}

impl<'a> Layers<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let (functions, runtimes) = (profile.stacks.functions(), Runtimes::of(profile));
        // Without a library OS nothing loads libraries, whatever the enclave's file is called.
        let has_runtime = |function: &&Function| match runtimes.has_library_os {
            true => is_entry_point(function),
            false => function.place == Place::Enclave && !function.image.is_empty(),
        };
        let mut layers = Self {
            stacks: &profile.stacks,
            runtimes,
            with_runtime: functions.iter().filter(has_runtime).map(|it| &*it.image).collect(),
            open_enclave: open_enclave_images(&profile.stacks),
            by_function: Vec::new(),
            services: Vec::new(),
            has_interpreter: functions.iter().any(|function| function.is_application),
        };
        let service = |it| layers.has_runtime(it).then(|| service_layer(it)).flatten();
        layers.services = functions.iter().map(service).collect();
        let layer =
            |(it, service): (_, &Option<_>)| service.unwrap_or_else(|| layers.of_function(it));
        layers.by_function = functions.iter().zip(&layers.services).map(layer).collect();
        layers
    }

    pub fn of(&self, stack: StackId) -> Layer {
        let Some(leaf) = self.stacks.code_ids(stack).next() else { return Layer::Unknown };
        let own = match self.of_id(leaf) {
            Layer::Application if self.has_runtime(&self.stacks[leaf]) => {
                self.of_linked(leaf, stack).unwrap_or(Layer::Application)
            }
            own => own,
        };
        match own {
            Layer::Application | Layer::Libraries if self.has_interpreter => {
                self.of_interpreted(stack).unwrap_or(own)
            }
            own => own,
        }
    }

    /// The layer of a function's own code, whoever has called it.
    pub fn of_id(&self, function: FunctionId) -> Layer {
        self.by_function[function.index()]
    }

    pub fn has_library_os(&self) -> bool {
        self.runtimes.has_library_os
    }

    fn has_runtime(&self, function: &Function) -> bool {
        function.place == Place::Enclave && self.with_runtime.contains(&*function.image)
    }

    fn of_function(&self, function: &Function) -> Layer {
        let is = |marker: Marker| function.is_marker && *function.identity.name == *marker.name();
        let (in_enclave, has_runtime) =
            (function.place == Place::Enclave, self.has_runtime(function));
        match function.place {
            Place::Kernel => Layer::Kernel,
            Place::GuestUser => Layer::GuestUser,
            Place::GuestKernel => Layer::GuestKernel,
            Place::Profiler => Layer::Profiler,
            _ if is(Marker::Cut) => Layer::Unknown,
            _ if is(Marker::Eenter) || is(Marker::Eexit) => Layer::Transitions,
            _ if self.runtimes.has_enclave && is_transition(function, has_runtime) => {
                Layer::Transitions
            }
            _ if is_library_os(function) || &*function.image == EGO_RUNTIME => Layer::LibraryOs,
            _ if self.runtimes.has_enclave && !in_enclave => Layer::Host,
            _ if function.is_application => of_origin(function),
            _ if is(Marker::Jit) => Layer::Application,
            _ if function.image.is_empty() && !in_enclave => Layer::Unknown,
            _ if function.image.is_empty() || has_runtime && function.is_nameless() => {
                Layer::Unsplit
            }
            _ if has_runtime && is_linked_runtime(function) => Layer::LibraryOs,
            _ if self.open_enclave.contains(&*function.image)
                && is_open_enclaves(plain_name(function)) =>
            {
                Layer::LibraryOs
            }
            _ if !has_runtime && is_shared_library(&function.image) => Layer::Libraries,
            _ if is_standard_library(function) => Layer::Libraries,
            _ => Layer::Application,
        }
    }

    /// The layer of a function that is on no list, if its callers show that it is an SDK's.
    fn of_linked(&self, leaf: FunctionId, stack: StackId) -> Option<Layer> {
        let mut callers = self.stacks.code_ids(stack).skip(1).peekable();
        if is_bridge(&self.stacks[leaf], &self.stacks[*callers.peek()?]) {
            return Some(Layer::Transitions);
        }
        let known = callers.find(|id| self.of_id(*id) != Layer::Application)?;
        self.services[known.index()]
    }

    /// The layer of the function that an interpreter was running, if the stack ends in one.
    fn of_interpreted(&self, stack: StackId) -> Option<Layer> {
        let blame = blame(self.stacks.code(stack))?;
        blame.callee?.1.is_interpreter.then(|| of_origin(blame.owner))
    }
}

fn of_origin(Function { identity, .. }: &Function) -> Layer {
    match CodeOrigin::of(&identity.name, identity.file.as_deref()) {
        CodeOrigin::Own => Layer::Application,
        CodeOrigin::InstalledPackage | CodeOrigin::StandardLibrary => Layer::Libraries,
    }
}

/// An image in brackets is the vDSO, or the stubs of a JIT.
fn is_shared_library(image: &str) -> bool {
    let mut endings = image.split('.').skip(1);
    image.starts_with('[') || endings.any(|ending| matches!(ending, "so" | "node"))
}

pub(super) fn fill(breakdown: &mut Breakdown, profile: &Profile, weighting: Weighting) {
    let layers = Layers::new(profile);
    let mut sums = BTreeMap::<Layer, Weight>::new();
    for cell in &profile.events[&breakdown.event].cells {
        *sums.entry(layers.of(cell.stack)).or_default() += weighting.of(cell);
    }
    let unsplit = sums.get(&Layer::Unsplit).copied();
    // A layer without samples gets a row only if its samples would have been recognised.
    let (has_enclave, sees_all) =
        (layers.runtimes.has_enclave, profile.origin.producer == Producer::Sgxprof);
    let sees_inside = unsplit.is_none() || sums.range(..=Layer::LibraryOs).next().is_some();
    let expected = [
        (Layer::Application, sees_inside),
        (Layer::Libraries, sees_inside),
        (Layer::LibraryOs, sees_inside && has_enclave),
        (Layer::Transitions, sees_all && has_enclave),
        (Layer::Host, sees_all && has_enclave),
        (Layer::Kernel, sees_all),
    ];
    if !sums.is_empty() {
        for (layer, _) in expected.into_iter().filter(|(_, is_expected)| *is_expected) {
            sums.entry(layer).or_default();
        }
    }
    breakdown.rows.extend(sums.iter().map(|(layer, sum)| BreakdownRow::new(layer.name(), *sum)));

    if let Some(unsplit) = unsplit {
        let enclaves = profile.totals.iter().flat_map(|totals| &totals.enclaves);
        let why = match enclaves.clone().any(|enclave| !enclave.debug) {
            true => "nobody can read a production enclave. Sign and start it as a debug enclave",
            false => {
                "its code could not be read, or has no names. The report's losses and notes say why"
            }
        };
        breakdown.notes.push(format!(
            "{} was in an enclave, but cannot be split into application, libraries and library OS: \
             {why}.",
            percent(unsplit.value, breakdown.total.value)
        ));
    }
    if !layers.with_runtime.is_empty() {
        breakdown.notes.push(
            "This enclave is one image, so names decide. `library OS` is the SDK's runtime, and \
             `libraries` are its standard libraries and cryptography. Other libraries that you have \
             linked count as `application`."
                .into(),
        );
    }
    if profile.origin.producer == Producer::Gramine {
        breakdown.notes.push("Gramine's profiler does not see the host or the kernel.".into());
    }
    if profile.origin.producer == Producer::Perf {
        breakdown.notes.push(
            "perf cannot see into an enclave, whose time counts for the code that entered it."
                .into(),
        );
    }
}
