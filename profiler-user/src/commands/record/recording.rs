//! Takes each capture through its last stages: a chain, the file, and the counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use serde::Serialize;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::image::Identity;
use sgxprof_core::label::Value;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::sampler::{Boundary, Capture, CaptureHeader, Generation};
use sgxprof_core::unwind::Pc;
use sgxprof_live::events::{Described, Reports, Sampled};
use sgxprof_live::pipeline::chain::{CodeFinder, raw_stacks};
use sgxprof_live::pipeline::collector::Sink;
use sgxprof_live::pipeline::interpreter::{Finder, Interpreter, image_at};
use sgxprof_live::pipeline::labels::{LabelSummary, Labeller};
use sgxprof_live::processes::{Process, Table};
use sgxprof_os::kernel::Kernel;
use sgxprof_profile::perf_data::{BuildIdCache, Format, Map, NewSample, Stamp, Writer};

use super::announce::Announcer;
use super::label_names::Names;
use super::series::{Disk, Files, Output};
use super::tally::{Tally, TopFunction, UNKNOWN};

const TOP_FUNCTIONS: usize = 20;

/// Records are written out after each round, or when this many bytes wait.
const MAX_PENDING_BYTES: usize = 1 << 20;

pub struct Recording {
    output: Output,
    writer: Writer,
    disk: Disk,
    call_graph: CallGraph,
    interpreter: Interpreter,
    announcer: Announcer,
    labeller: Option<Labeller>,
    label_names: Option<Names>,
    kernel: Option<Kernel>,
    user_frames: Vec<Addr>,
    notes: Vec<u8>,
    latest: Time,
    events: EventSet,
    tally: Tally,
    sampled: Sampled,
    pub progress: Arc<Progress>,
}

/// The samples so far, for another thread to show.
#[derive(Default)]
pub struct Progress {
    pub all: AtomicU64,
    pub in_enclaves: AtomicU64,
}

/// The JSON object in a sample's record.
#[derive(Clone, Copy, Serialize)]
struct Notes<'a> {
    #[serde(flatten)]
    described: Option<&'a Described>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<Value>,
}

/// A finished recording.
pub struct Outcome {
    pub files: Files,
    pub tally: Tally,
    pub top: Vec<TopFunction>,
    pub events: Reports,
    pub labels: Option<LabelSummary>,
    pub notices: Vec<String>,
}

impl Recording {
    pub fn new(
        output: Output,
        mut writer: Writer,
        Format { call_graph, events, .. }: Format,
        interpreter: Interpreter,
        cache: BuildIdCache,
        labeller: Option<Labeller>,
    ) -> Self {
        let kernel = Kernel::running();
        if let Some(kernel) = &kernel {
            writer.map(Stamp::KERNEL, &Map::of_kernel(kernel));
        }
        Self {
            output,
            writer,
            disk: Disk::default(),
            call_graph,
            interpreter,
            announcer: Announcer::new(cache, call_graph),
            label_names: labeller.as_ref().map(|it| Names::new(it.symbol())),
            labeller,
            kernel,
            user_frames: Vec::new(),
            notes: Vec::new(),
            latest: Time::default(),
            events,
            tally: Tally::default(),
            sampled: Sampled::default(),
            progress: Arc::default(),
        }
    }

    /// Writes the chain, as a tick or as the event that the notes describe.
    fn write(
        &mut self,
        capture: &Capture,
        process: &mut Process,
        stamp: Stamp,
        notes @ Notes { described, .. }: Notes,
    ) {
        let chain = self.interpreter.chain();
        // perf unwinds a raw stack itself. Our own walk of it has only found the images.
        let is_raw = matches!(self.call_graph, CallGraph::Dwarf(_)) && !chain.is_the_profilers();
        let raw = raw_stacks(capture).next().filter(|_| is_raw);
        let kept = if raw.is_some() { chain.leading_markers } else { chain.user.len() };
        self.user_frames.clear();
        for name in described.iter().flat_map(|it| it.frames()) {
            self.user_frames.push(self.announcer.marker(&mut self.writer, stamp, process, &name));
        }
        // perf names each address as it stands, and a return address may begin the next function.
        self.user_frames.extend(chain.user[..kept].iter().map(|pc| pc.for_lookup()));
        let (kernel, user) = (&chain.kernel[..], &self.user_frames[..]);
        self.tally.deepest =
            self.tally.deepest.max(kernel.len() + user.len() + chain.user.len() - kept);

        let (event, period) = described
            .map_or((Event::Cpu, nanos(capture.header.period)), |it| (it.event, it.period()));
        self.notes.clear();
        serde_json::to_writer(&mut self.notes, &notes).expect("it has no map");
        let notes = &self.notes;
        self.writer.sample(&NewSample { stamp, event, period, notes, kernel, user, raw });
    }

    fn count_tick(&mut self, header: &CaptureHeader, process: &Process) {
        let chain = self.interpreter.chain();
        let leaf = chain.user.first().map(|pc| pc.addr());
        let place = self.interpreter.place(header, process);
        self.tally.count(place, chain.flaw, header.period);
        let is_crossing =
            matches!(header.boundary, Boundary::Exiting | Boundary::Inside { entering: true, .. });
        if is_crossing && place == Place::Enclave {
            self.tally.transitions += header.period;
        }
        if let Some(leaf) = chain.kernel.first() {
            self.tally.charge_kernel(*leaf, header.period);
        } else if let Some(leaf) = leaf {
            let image = image_at(leaf, process, &self.announcer.markers);
            self.tally.charge(place, image, leaf, header.period);
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.writer.end_round();
        if self.disk.flush(&mut self.writer)? {
            self.tally.settle();
        }
        Ok(())
    }

    /// Begins the next file, if what happens at `time` belongs there.
    fn switch_if_due(&mut self, time: Time) -> Result<()> {
        let end = |writer: &mut Writer| {
            self.label_names.iter_mut().for_each(|it| it.end_file(writer, self.latest));
            let id = self.kernel.as_ref().and_then(|kernel| kernel.build_id.clone());
            if let Some(id) = id.filter(|_| self.tally.samples_in(Place::Kernel) > 0) {
                self.announcer.cache.keep_kernel(id, None);
            }
            self.announcer.cache.end_file()
        };
        if self.output.switch_if_due(time, &mut self.writer, &mut self.disk, end)? {
            self.tally.settle();
            self.announcer.file += 1;
            self.kernel
                .iter()
                .for_each(|kernel| self.writer.map(Stamp::KERNEL, &Map::of_kernel(kernel)));
        }
        Ok(())
    }

    pub fn finish(mut self, ended: Time) -> Result<Outcome> {
        self.flush()?;
        self.tally.lose_unsettled(self.writer.discard());
        self.label_names.iter_mut().for_each(|it| it.end_file(&mut self.writer, self.latest));
        let events = self
            .interpreter
            .watcher
            .map(|it| Reports::new(it, self.sampled, ended))
            .unwrap_or_default();
        let Self {
            output,
            writer,
            disk,
            announcer: Announcer { cache, .. },
            labeller,
            kernel,
            tally,
            ..
        } = self;
        let mut notices = Vec::new();
        let has_kernel_time = tally.samples_in(Place::Kernel) > 0;
        if has_kernel_time && kernel.is_none() {
            notices.push(
                "Kernel frames have no names, because their addresses are hidden. They take \
                 CAP_SYSLOG, and kernel.kptr_restrict below 2."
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
        notices.extend(cache.close().unwrap_or_else(|error| {
            Some(format!(
                "perf will not name frames such as [enclave]: {error:#}. PERF_BUILDID_DIR names another folder."
            ))
        }));
        let labels = labeller.map(Labeller::finish);
        notices.extend(labels.iter().flat_map(LabelSummary::notices));
        let mut files = output.finish(writer)?;
        files.shortage = disk.first_refusal.or(files.shortage);
        Ok(Outcome { files, tally, top, events, labels, notices })
    }
}

impl Sink for Recording {
    fn interpreter(&mut self) -> &mut Interpreter {
        &mut self.interpreter
    }

    fn add(
        &mut self,
        capture: &mut Capture,
        process: &mut Process,
        generation: &mut Generation,
    ) -> Result<()> {
        self.switch_if_due(capture.header.time)?;
        self.interpreter.assemble(capture, process, generation);
        let (capture, header) = (&*capture, &capture.header);
        let Interpreter { discovery, assembler, watcher, .. } = &mut self.interpreter;
        let chain = &mut assembler.chain;
        let (callee, is_wanted) = match (header.event, watcher) {
            (Some(it), Some(watcher)) => {
                (watcher.callee(&it.key, process, discovery), watcher.wants(&it.key, process))
            }
            // Without `cpu`, the timer only finds processes and images.
            _ => (None, self.events.has(Event::Cpu)),
        };
        if !is_wanted {
            return Ok(());
        }
        let described = Described::all(capture, callee, chain, process);
        if !self.disk.has_room(&mut self.writer)? {
            self.tally.without_room += described.len() as u64 + u64::from(header.event.is_none());
            self.tally.time_without_room += header.period;
            return Ok(());
        }
        if let Some(handler) = described.first().and_then(|it| it.handler) {
            Finder { discovery, header, generation }.resolve(process, handler);
            chain.end_in(handler);
        }

        // Readers of the file drop a sample that is older than a finished round.
        self.latest = self.latest.max(header.time);
        let stamp = Stamp { task: header.task, time: self.latest, cpu: header.cpu };
        let new_images = self.announcer.announce(&mut self.writer, stamp, process, &chain.user);
        self.tally.note_enclave(header, process, &new_images);
        let label = self.labeller.as_mut().and_then(|labeller| {
            let label = labeller.label(header, chain, process, discovery, generation);
            self.label_names.as_mut()?.announce(&mut self.writer, stamp, process, label);
            label
        });
        if header.event.is_none() {
            self.write(capture, process, stamp, Notes { described: None, label });
            self.count_tick(header, process);
        }
        for sample in described {
            self.write(capture, process, stamp, Notes { described: Some(&sample), label });
            let (chain, markers) = (self.interpreter.chain(), &self.announcer.markers);
            let name = |pc: &Pc| {
                let placed = image_at(pc.for_lookup(), process, markers);
                let identity = placed.and_then(|it| it.identity_at(pc.for_lookup()));
                identity.unwrap_or_else(|| Identity::named(UNKNOWN))
            };
            self.sampled.add(sample, capture, chain.flaw, chain.user.iter().map(name));
        }
        if self.writer.pending_bytes() > MAX_PENDING_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn lost_changes(&mut self) {
        self.tally.changes_lost += 1;
    }

    fn end_round(&mut self, until: Time, _: &mut Table) -> Result<()> {
        self.flush()?;
        self.progress.all.store(self.tally.total() + self.sampled.total(), Ordering::Relaxed);
        self.progress.in_enclaves.store(self.tally.samples_in(Place::Enclave), Ordering::Relaxed);
        self.switch_if_due(until)
    }
}
