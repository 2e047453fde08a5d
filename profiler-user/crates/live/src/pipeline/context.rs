//! What the merging thread and all workers share.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use anyhow::{Error, Result};
use parking_lot::Mutex;
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::Pid;
use sgxprof_core::label::LabelSpec;
use sgxprof_core::place::CallGraph;

use super::perf_maps::AllPerfMaps;
use super::spare_captures::SpareCaptures;
use super::{Notices, Sink};
use crate::enclave_memory::Residence;
use crate::events::{EventProbes, ProbeCode};
use crate::footprint::Footprints;
use crate::images::ImageFinder;
use crate::readers::Views;
use crate::usage::AllUsage;

/// What a capture is made into.
#[derive(Clone, Debug)]
pub struct SampleSettings {
    pub events: EventSet,
    pub call_graph: CallGraph,
    pub label: Option<LabelSpec>,
    /// Whether the sink will ask for the images' fingerprints. The workers then read the files
    /// for that beforehand.
    pub wants_fingerprints: bool,
}

/// How the enclaves' memory is measured.
pub(super) struct MemoryMeasuring {
    pub footprints: Result<Arc<Footprints>>,
    /// Whether no read for any other purpose may page an enclave in either.
    pub spares_enclaves: bool,
}

pub(super) struct Context<S> {
    pub settings: SampleSettings,
    pub finder: Arc<ImageFinder>,
    pub notices: Notices,
    pub perf_maps: AllPerfMaps,
    pub views: Arc<Views>,
    /// It is absent if no event but `cpu` is measured.
    pub probes: Option<Arc<EventProbes>>,
    pub probe_code: ProbeCode,
    /// If memory is measured, this is set before any worker runs.
    pub memory: OnceLock<MemoryMeasuring>,
    pub peaks: AllUsage,
    /// It is absent before the start, after the end, and once it has failed.
    pub sink: Mutex<Option<S>>,
    pub failure: Mutex<Option<Error>>,
    /// The processes in which a worker has found an enclave, for the table to follow.
    pub with_new_enclave: Mutex<Vec<Pid>>,
    pub histories: super::histories::Histories,
    /// The memory that the captures of all backlogs hold.
    pub backlog_bytes: AtomicUsize,
    pub spare_captures: Mutex<SpareCaptures>,
    /// Makes the merging thread begin its next round now.
    pub wake_merger: Box<dyn Fn() + Send + Sync>,
}

impl<S> Context<S> {
    /// Whether a process that has just got its probes has entered an enclave without them. Only a
    /// pipeline whose whole result is its counts asks.
    pub fn has_missed_an_entry(&self, pid: Pid) -> bool {
        let footprints =
            self.footprints().filter(|_| self.memory.get().is_some_and(|own| own.spares_enclaves));
        footprints.is_some_and(|all| all.has_entered_new_enclave(pid, self.finder.machine.now()))
    }

    pub fn footprints(&self) -> Option<&Arc<Footprints>> {
        self.memory.get()?.footprints.as_ref().ok()
    }

    /// Without footprints, no page is known to be resident.
    pub fn residence(&self, pid: Pid) -> Residence {
        let all = self.footprints().cloned();
        Arc::new(move |at| all.as_ref().and_then(|all| all.is_resident(pid, at)) == Some(true))
    }
}

impl<S: Sink> Context<S> {
    pub fn with_sink(&self, call: impl FnOnce(&mut S) -> Result<()>) {
        let mut sink = self.sink.lock();
        if let Some(Err(error)) = sink.as_mut().map(call) {
            *sink = None;
            self.fail(error);
        }
    }

    pub fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
        (self.wake_merger)();
    }
}
