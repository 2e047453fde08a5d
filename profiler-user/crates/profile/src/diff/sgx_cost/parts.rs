//! Divides a recording's CPU time into the parts of what SGX costs. Each stack has exactly one.

use rustc_hash::FxHashSet;
use serde::Serialize;
use sgxprof_core::place::Place;

use crate::diff::matching::{MatchedStacks, is_runtimes};
use crate::model::{Cell, Profile, StackId, starting_stacks};
use crate::report::breakdown::{Layer, Layers};
use crate::report::time::{is_paging, sees_paging};

/// The kernel's way into any page fault, from Linux 5.8 on.
const PAGE_FAULT: &str = "asm_exc_page_fault";
/// A fault that reaches one of these was for a page outside the enclave.
const ORDINARY_FAULTS: [&str; 7] = [
    "do_anonymous_page",
    "do_huge_pmd_anonymous_page",
    "do_swap_page",
    "do_wp_page",
    "filemap_fault",
    "filemap_map_pages",
    "shmem_fault",
];
/// glibc's dynamic linker runs these before `main`.
const LINKING: [&str; 2] = ["_dl_start", "_dl_start_user"];

/// Tables have them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Transitions,
    Paging,
    /// Functions of the program whose extra time their own page faults can explain.
    CodeThatPages,
    Runtime,
    SameCode,
    /// The runtime and the program together, where samples cannot tell them apart.
    Unsplit,
    Startup,
    /// A host's code, outside its runtime, that the other run does not have.
    Host,
    Kernel,
    Profiler,
}

pub struct Parts<'a> {
    profile: &'a Profile,
    matched: &'a MatchedStacks<'a>,
    layers: Layers<'a>,
    is_starting: Vec<bool>,
    /// Whether any sample is in the driver's fault handler.
    has_paging: bool,
    other_names: FxHashSet<&'a str>,
}

impl<'a> Parts<'a> {
    pub fn new(
        profile: &'a Profile,
        cells: &[Cell],
        matched: &'a MatchedStacks<'a>,
        other: &'a MatchedStacks<'a>,
    ) -> Self {
        let stacks = &profile.stacks;
        let of_other = other.labels().iter().filter(|label| label.place != Place::Kernel);
        Self {
            profile,
            matched,
            layers: Layers::new(profile),
            is_starting: starting_stacks(stacks),
            has_paging: sees_paging(profile) && cells.iter().any(|cell| is_paging(stacks, cell)),
            other_names: of_other.map(|label| &*label.text).collect(),
        }
    }

    /// Transitions and paging count as such during the start-up too.
    pub fn of(&self, cell: &Cell) -> Part {
        let (stacks, layer) = (&self.profile.stacks, self.layers.of(cell.stack));
        let is_linking =
            || stacks.calls(cell.stack).any(|id| LINKING.contains(&&*stacks[id].identity.name));
        match (layer, stacks.calls(cell.stack).next()) {
            (Layer::Profiler, _) => Part::Profiler,
            (Layer::Transitions, _) => Part::Transitions,
            (Layer::Kernel, _)
                if self.has_paging
                    && (is_paging(stacks, cell) || self.is_enclaves_fault(cell.stack)) =>
            {
                Part::Paging
            }
            _ if self.is_starting[cell.stack.index()] || is_linking() => Part::Startup,
            (Layer::Kernel, _) => Part::Kernel,
            (Layer::Unsplit, _) => Part::Unsplit,
            (_, Some(leaf)) if is_runtimes(&self.layers, &stacks[leaf], layer) => Part::Runtime,
            (Layer::Host, Some(leaf))
                if !self.other_names.contains(&*self.matched.label(leaf).text) =>
            {
                Part::Host
            }
            _ => Part::SameCode,
        }
    }

    /// The kernel's way to the driver and back belongs to the cost of paging too.
    fn is_enclaves_fault(&self, stack: StackId) -> bool {
        let stacks = &self.profile.stacks;
        let mut entry = None;
        for function in stacks.calls(stack).map(|id| &stacks[id]) {
            let name = &*function.identity.name;
            match function.place {
                Place::Kernel if ORDINARY_FAULTS.contains(&name) => return false,
                Place::Kernel => entry = Some(name),
                place => return place == Place::Enclave && entry == Some(PAGE_FAULT),
            }
        }
        false
    }
}
