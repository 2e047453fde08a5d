//! Makes a chain of each capture, and keeps the images and probes of its process up to date.

use sgxprof_core::addr::Addr;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::MappedImage;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::sampler::{Boundary, Capture, CaptureHeader, Generation};
use sgxprof_os::kernel::Kernel;

use super::chain::{Assembler, Chain, CodeFinder};
use super::probe_time::ProbeCode;
use crate::events::Watcher;
use crate::images::{Discovery, is_still_loaded};
use crate::processes::Process;

pub struct Interpreter {
    pub discovery: Discovery,
    pub assembler: Assembler,
    /// Absent if no event but `cpu` is measured.
    pub watcher: Option<Watcher>,
    probe_code: ProbeCode,
}

/// Discovery, for one sample.
pub struct Finder<'a> {
    pub discovery: &'a mut Discovery,
    pub header: &'a CaptureHeader,
    pub generation: &'a mut Generation,
}

impl CodeFinder for Finder<'_> {
    fn resolve(&mut self, process: &mut Process, at: Addr) {
        let floor = match self.header.boundary {
            Boundary::Inside { geometry, .. } => geometry.base,
            _ => Addr(0),
        };
        self.discovery.resolve(process, at, floor, self.header.time, self.generation);
    }

    fn is_still_loaded(&mut self, process: &mut Process, at: Addr) -> bool {
        is_still_loaded(process, at, self.header.time, self.generation)
    }
}

impl Interpreter {
    pub fn new(call_graph: CallGraph, discovery: Discovery, watcher: Option<Watcher>) -> Self {
        // Reading the kernel's symbols takes some 50 ms.
        let is_needed = watcher.as_ref().is_some_and(|it| it.events.has(Event::Cpu));
        let probe_code =
            if is_needed { ProbeCode::new(&Kernel::symbols()) } else { ProbeCode::default() };
        Self { discovery, assembler: Assembler::new(call_graph), watcher, probe_code }
    }

    /// Fills [`Self::chain`].
    pub fn assemble(
        &mut self,
        capture: &mut Capture,
        process: &mut Process,
        generation: &mut Generation,
    ) {
        // Until `exec` returns, the user registers are those of a program that is gone.
        process.in_exec &=
            capture.caller_of_kernel().is_some_and(|at| process.space.at(at).is_none());
        if process.in_exec {
            capture.drop_user_parts();
        }
        let header = &capture.header;
        if let (Some(watcher), Some(aep)) = (&mut self.watcher, header.aep) {
            watcher.saw_aep(process, aep);
        }
        self.watcher.iter_mut().for_each(|it| it.count_switches(header));
        let mut code = Finder { discovery: &mut self.discovery, header, generation };
        self.assembler.assemble(capture, process, &mut code);
        let chain = &mut self.assembler.chain;
        if self.watcher.as_ref().is_some_and(|it| self.probe_code.has(header, &chain.kernel, it)) {
            chain.give_to_profiler();
        }
    }

    /// That of the latest capture.
    pub fn chain(&self) -> &Chain {
        &self.assembler.chain
    }

    /// Whose code the latest capture was running.
    pub fn place(&self, header: &CaptureHeader, process: &Process) -> Place {
        let is_simulated = self.chain().user.first().map(|pc| pc.addr()).is_some_and(|leaf| {
            leaf == Marker::Jit.address()
                || process.space.at(leaf).is_some_and(|it| it.backing.is_enclave())
        });
        match (self.chain().kernel.first(), header.boundary) {
            (Some(_), _) => Place::Kernel,
            (None, _) if self.chain().is_the_profilers() => Place::Profiler,
            (None, Boundary::Outside | Boundary::InOcall(_)) if !is_simulated => Place::Host,
            (None, _) => Place::Enclave,
        }
    }

    /// Must be told of each change to a process, and of its end.
    pub fn follow(&mut self, pid: Pid, process: Option<&mut Process>) {
        if let Some(watcher) = &mut self.watcher {
            watcher.update(pid, process, &self.discovery);
        }
    }
}

/// The image of a chain's frame. `markers` is [`Marker::image`].
pub fn image_at<'a>(
    at: Addr,
    process: &'a Process,
    markers: &'a MappedImage,
) -> Option<&'a MappedImage> {
    if Marker::is_at(at) { Some(markers) } else { process.space.image_at(at) }
}
