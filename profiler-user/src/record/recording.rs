//! Takes each capture through its last stages: a chain, the file, and the counts.

use anyhow::Result;

use super::announce::Announcer;
use super::chain::{Assembler, CodeFinder, raw_stacks};
use super::series::{Files, Output};
use super::tally::{Tally, TopFunction};
use crate::addr::Addr;
use crate::capture::{Boundary, CallGraph, Capture, Generation, Head, Place};
use crate::discovery::{Discovery, is_still_loaded};
use crate::ids::Time;
use crate::perf_data::{BuildIdCache, Kernel, Marker, Sample, Stamp, Writer};
use crate::process::Process;

const TOP_FUNCTIONS: usize = 20;

/// Records are written out after each round, or when this many bytes wait.
const MAX_PENDING_BYTES: usize = 1 << 20;

pub struct Recording {
    output: Output,
    writer: Writer,
    call_graph: CallGraph,
    discovery: Discovery,
    assembler: Assembler,
    announcer: Announcer,
    kernel: Option<Kernel>,
    user_frames: Vec<Addr>,
    latest: Time,
    pub tally: Tally,
}

/// Discovery, for one sample.
struct Finder<'a> {
    discovery: &'a mut Discovery,
    head: &'a Head,
    generation: &'a mut Generation,
}

impl CodeFinder for Finder<'_> {
    fn resolve(&mut self, process: &mut Process, at: Addr) {
        let floor = match self.head.boundary {
            Boundary::Inside { geometry, .. } => geometry.base,
            _ => Addr(0),
        };
        self.discovery.resolve(process, at, floor, self.head.time, self.generation);
    }

    fn is_still_loaded(&mut self, process: &mut Process, at: Addr) -> bool {
        is_still_loaded(process, at, self.head.time, self.generation)
    }
}

/// A finished recording.
pub struct Outcome {
    pub files: Files,
    pub tally: Tally,
    pub top: Vec<TopFunction>,
    pub notices: Vec<String>,
}

impl Recording {
    pub fn new(
        output: Output,
        mut writer: Writer,
        call_graph: CallGraph,
        discovery: Discovery,
        cache: BuildIdCache,
    ) -> Self {
        let kernel = Kernel::running();
        if let Some(kernel) = &kernel {
            writer.map(Stamp::KERNEL, &kernel.map());
        }
        Self {
            output,
            writer,
            call_graph,
            discovery,
            assembler: Assembler::new(call_graph),
            announcer: Announcer::new(cache, call_graph),
            kernel,
            user_frames: Vec::new(),
            latest: Time::default(),
            tally: Tally::default(),
        }
    }

    pub fn add(
        &mut self,
        capture: &mut Capture,
        process: &mut Process,
        generation: &mut Generation,
    ) -> Result<()> {
        self.switch_if_due(capture.head.time)?;
        // Until `exec` returns, the user registers are those of a program that is gone.
        process.in_exec &=
            capture.caller_of_kernel().is_some_and(|at| process.space.at(at).is_none());
        if process.in_exec {
            capture.truncate(1);
        }
        let head = &capture.head;
        let mut code = Finder { discovery: &mut self.discovery, head, generation };
        self.assembler.assemble(capture, process, &mut code);
        let chain = &self.assembler.chain;

        // Readers of the file drop a sample that is older than a finished round.
        self.latest = self.latest.max(head.time);
        let stamp = Stamp { task: head.task, time: self.latest, cpu: head.cpu };
        let new_images = self.announcer.announce(&mut self.writer, stamp, process, &chain.user);
        self.tally.note_enclave(head, process, &new_images);

        // perf unwinds a raw stack itself. Our own walk of it has only found the images.
        let raw =
            raw_stacks(capture).next().filter(|_| matches!(self.call_graph, CallGraph::Dwarf(_)));
        let kept = if raw.is_some() { chain.leading_markers } else { chain.user.len() };
        self.user_frames.clear();
        // perf names each address as it stands, and a return address may begin the next function.
        self.user_frames.extend(chain.user[..kept].iter().map(|pc| pc.for_lookup()));
        let (period, kernel, user) = (head.period, &chain.kernel[..], &self.user_frames[..]);
        self.writer.sample(&Sample { stamp, period, kernel, user, raw });

        let leaf = chain.user.first().map(|pc| pc.addr());
        let is_simulated =
            leaf.and_then(|it| process.space.at(it)).is_some_and(|it| it.backing.is_enclave());
        let place = match (kernel.first(), head.boundary) {
            (Some(_), _) => Place::Kernel,
            (None, Boundary::Outside) if !is_simulated => Place::Host,
            (None, _) => Place::Enclave,
        };
        self.tally.count(place, kernel.len() + chain.user.len(), chain.flaw);
        if let Some(leaf) = kernel.first() {
            self.tally.charge_kernel(*leaf, period);
        } else if let Some(leaf) = leaf {
            let marker = Marker::is_at(leaf).then_some(&self.announcer.markers);
            self.tally.charge(place, marker.or_else(|| process.space.image_at(leaf)), leaf, period);
        }
        if self.writer.pending_bytes() > MAX_PENDING_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Begins the next file, if what happens at `time` belongs there.
    pub fn switch_if_due(&mut self, time: Time) -> Result<()> {
        let store = || {
            let id = self.kernel.as_ref().and_then(|kernel| kernel.build_id.clone());
            if let Some(id) = id.filter(|_| self.tally.samples_in(Place::Kernel) > 0) {
                self.announcer.cache.keep_kernel(id, None);
            }
            self.announcer.cache.end_file()
        };
        if self.output.switch_if_due(time, &mut self.writer, store)? {
            self.announcer.file += 1;
            self.kernel.iter().for_each(|kernel| self.writer.map(Stamp::KERNEL, &kernel.map()));
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }

    pub fn finish(self) -> Result<Outcome> {
        let Self { output, writer, announcer: Announcer { cache, .. }, kernel, tally, .. } = self;
        let mut notices = Vec::new();
        let has_kernel_time = tally.samples_in(Place::Kernel) > 0;
        if has_kernel_time && kernel.is_none() {
            notices.push(
                "Kernel frames have no names, because kernel.kptr_restrict hides their addresses."
                    .into(),
            );
        }
        let symbols = kernel
            .as_ref()
            .filter(|_| has_kernel_time)
            .map(|_| Kernel::symbols())
            .unwrap_or_default();
        let top = tally.top(symbols.names(tally.kernel_addresses()), TOP_FUNCTIONS);
        if let Some(id) = kernel.and_then(|kernel| kernel.build_id).filter(|_| has_kernel_time) {
            cache.keep_kernel(id, Some(symbols.0));
        }
        if let Err(error) = cache.close() {
            notices.push(format!(
                "perf will not name frames such as [enclave]: {error:#}. PERF_BUILDID_DIR names another folder."
            ));
        }
        Ok(Outcome { files: output.finish(writer)?, tally, top, notices })
    }
}
