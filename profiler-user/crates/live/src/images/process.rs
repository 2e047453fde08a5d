//! What is known of the code of one process.

use std::sync::Arc;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::image::MappedImage;
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::memory::{Memory, ReadError};
use sgxprof_core::runtime::{Hints, suggests_simulation};
use sgxprof_core::sampler::Generation;
use sgxprof_core::unwind::NativeFrame;
use sgxprof_os::target_fs::{FileRights, Root};

use super::cpu_budget::CpuBudget;
use super::files::LayoutIndex;
use super::regions::Regions;
use super::search::Searches;
use crate::enclave_memory::ProcessMemory;
use crate::machine::Machine;

/// The most entries of [`ProcessCode::new_enclave_code`].
const MAX_NEW_CODE: usize = 256;

/// It lasts from the process's start or `exec` to its end or its next `exec`.
pub struct ProcessCode {
    pub pid: Pid,
    pub machine: Arc<dyn Machine>,
    /// It is absent if the process was gone before we could open it.
    pub memory: Option<Arc<ProcessMemory>>,
    /// Its rights, if it was last seen in our own root. Its files are then found after its end too.
    pub rights_here: Option<FileRights>,
    pub regions: Regions,
    /// It advances with each change that the readers have to hear of.
    pub generation: Generation,
    /// Until this generation, a reader may have had the view of another program with its id.
    opened: Generation,
    /// The generation at which a region was last resolved.
    pub last_resolved: Generation,
    /// The runtime's latest answer.
    pub hints: Option<Hints>,
    /// Whether one of its mappings suggests a simulated enclave.
    pub may_simulate: bool,
    /// Where code has been mapped that may be a new enclave's, since the probes last took this.
    pub new_enclave_code: Vec<Addr>,
    /// How many such mappings it has made in all.
    pub enclave_mappings: u64,
    /// The frame in the vDSO through which a thread has been seen to enter an enclave.
    pub(crate) vdso_entry: Option<NativeFrame>,
    pub(super) runtime_asked: Option<Time>,
    pub(super) searches: Searches,
    pub(super) layouts: LayoutIndex,
    /// It limits the work on the code in its enclaves, which it can change as often as it likes.
    pub(super) budget: CpuBudget,
}

fn code_mappings(machine: &dyn Machine, pid: Pid) -> impl Iterator<Item = Mapping> + use<> {
    let mappings = machine.mappings(pid).into_iter();
    mappings.filter(|(_, permissions)| permissions.executable).map(|(mapping, _)| mapping)
}

impl ProcessCode {
    /// A process that has nothing mapped, and is not open yet. `rights_here` are those of its
    /// parent or of its earlier program, in case it is gone already.
    pub fn new(machine: &Arc<dyn Machine>, pid: Pid, rights_here: Option<FileRights>) -> Self {
        Self {
            pid,
            machine: Arc::clone(machine),
            memory: None,
            rights_here,
            regions: Regions::default(),
            generation: Generation::default(),
            opened: Generation::default().advance(),
            last_resolved: Generation::default(),
            hints: None,
            may_simulate: false,
            new_enclave_code: Vec::new(),
            enclave_mappings: 0,
            vdso_entry: None,
            runtime_asked: None,
            searches: Searches::default(),
            layouts: LayoutIndex::default(),
            budget: CpuBudget::default(),
        }
    }

    /// The process as the machine shows it now.
    pub fn running(machine: &Arc<dyn Machine>, pid: Pid) -> Self {
        let mut process = Self::new(machine, pid, None).open();
        process.refresh(Time::default());
        process
    }

    /// What a forked child begins with. It is not open yet.
    pub fn for_child(&self, pid: Pid) -> Self {
        let module = self.hints.as_ref().and_then(Hints::module);
        let is_shared = module.is_none_or(|module| module.shares_enclave_with_children());
        let mut enclaves =
            self.regions.iter().filter(|(_, region)| is_shared && region.backing.is_enclave());
        Self {
            regions: self.regions.clone(),
            // The child may be sampled in its parent's simulation before its runtime is asked.
            hints: self.hints.clone().filter(|hints| hints.simulated),
            may_simulate: self.may_simulate,
            new_enclave_code: Vec::from_iter(enclaves.next().map(|(range, _)| range.start)),
            budget: self.budget,
            ..Self::new(&self.machine, pid, self.rights_here.clone())
        }
    }

    /// Opens its memory, and notes its rights.
    pub fn open(mut self) -> Self {
        self.memory = self.machine.open_memory(self.pid);
        if let Ok(root) = self.machine.root(self.pid) {
            self.rights_here = Root::rights_in_ours(root);
        }
        // Until now, a reader may have taken it for an earlier process with its id.
        self.opened = self.generation.advance();
        self.regions.renew(self.opened);
        for (range, region) in self.regions.iter() {
            self.note_enclave_code(&Mapping {
                range: range.clone(),
                backing: region.backing.clone(),
            });
        }
        self
    }

    /// Samples from before `not_before` get no frames from it.
    pub fn map(&mut self, mapping: Mapping, not_before: Time) {
        let suggests = suggests_simulation(&mapping);
        self.may_simulate |= suggests;
        let may_be_enclave = mapping.backing == Backing::Enclave
            || suggests
            || (self.may_simulate && mapping.backing.is_anonymous());
        self.enclave_mappings += u64::from(may_be_enclave);
        if may_be_enclave && self.new_enclave_code.len() < MAX_NEW_CODE {
            self.new_enclave_code.push(mapping.range.start);
        }
        self.note_enclave_code(&mapping);
        self.searches.forget(&mapping.range);
        self.regions.map(mapping, not_before, [self.opened, self.generation.advance()]);
    }

    fn note_enclave_code(&self, mapping: &Mapping) {
        if let (Backing::Enclave, Some(memory)) = (&mapping.backing, &self.memory) {
            memory.note_enclave_code(&mapping.range);
        }
    }

    /// Adds the mappings that we have not been told of, and keeps all that is still true.
    pub fn refresh(&mut self, not_before: Time) {
        for mapping in code_mappings(&*self.machine, self.pid) {
            if self.regions.has(&mapping) {
                // Another enclave may have come to an earlier one's address.
                self.note_enclave_code(&mapping);
            } else {
                self.map(mapping, not_before);
            }
        }
    }

    pub fn runtime(&self) -> Option<&'static str> {
        self.hints.as_ref().map(|hints| hints.runtime)
    }

    pub fn is_simulated(&self) -> bool {
        self.hints.as_ref().is_some_and(|hints| hints.simulated)
    }
}

/// Machine code, from the images' files, which outlast the process, or else from its memory.
impl Memory for ProcessCode {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let from_file = |mapped: &MappedImage| mapped.image.read(mapped.bias().remove(at), into);
        match self.regions.image_at(at).and_then(from_file) {
            Some(()) => Ok(()),
            None => self.memory.as_deref().read(at, into),
        }
    }
}
