//! Lists the enclaves of a running pipeline's targets, again and again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Pid;

use super::{Candidate, Listed, ask_driver};
use crate::bpf::Driver;
use crate::images::{ImageFinder, ProcessCode};
use crate::readers::Views;

pub struct Inventory {
    finder: Arc<ImageFinder>,
    views: Arc<Views>,
    driver: Result<Driver>,
    /// Each target, with its enclaves' bases at the time when its runtime was last asked.
    asked: HashMap<Pid, (ProcessCode, Vec<Addr>)>,
}

#[derive(Default)]
pub struct Enclaves {
    /// The targets that have an enclave now.
    pub by_process: BTreeMap<Pid, Vec<Listed>>,
    /// Why the driver could not be asked.
    pub no_driver: Option<String>,
}

impl Inventory {
    pub(crate) fn new(finder: Arc<ImageFinder>, views: Arc<Views>) -> Self {
        Self { finder, views, driver: Driver::load(), asked: HashMap::new() }
    }

    /// It reads the targets and can wait for them, so a sink must not call it.
    pub fn enclaves(&mut self) -> Enclaves {
        let pids = self.views.pids().into_iter();
        let mut candidates = BTreeMap::from_iter(pids.map(|pid| (pid, Candidate::new(pid))));
        let no_driver = match &mut self.driver {
            Ok(driver) => {
                ask_driver(driver, &mut candidates).err().map(|error| format!("{error:#}"))
            }
            Err(error) => Some(format!("{error:#}")),
        };
        let (mut earlier, mut by_process) = (std::mem::take(&mut self.asked), BTreeMap::new());
        for (pid, candidate) in candidates {
            // The pipeline's own way into the memory is used, so that no second mirror is needed.
            let Some(view) = self.views.get(pid) else { continue };
            let memory = Arc::clone(&view.memory);
            let bases = Vec::from_iter(candidate.bases());
            // A real enclave's runtime is asked only when the driver has news, since reads can
            // page. Nothing but its runtime tells of a simulation's enclaves.
            let known = earlier.remove(&pid).filter(|(process, _)| {
                process.memory.as_ref().is_some_and(|known| Arc::ptr_eq(known, &memory))
            });
            let has_news = known.as_ref().is_none_or(|(_, known)| *known != bases);
            let mut process = known
                .map_or_else(|| ProcessCode::new(&self.finder.machine, pid, None), |known| known.0);
            process.memory = Some(memory);
            if has_news || (bases.is_empty() && candidate.may_simulate) {
                self.finder.ask_runtime(&mut process);
            }
            if candidate.has_enclave(&process) {
                let program = view.library_os.as_ref().map(|os| os.name);
                by_process.insert(pid, candidate.enclaves(&process, program));
            }
            self.asked.insert(pid, (process, bases));
        }
        Enclaves { by_process, no_driver }
    }
}
