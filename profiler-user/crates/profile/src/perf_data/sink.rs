//! Writes finished samples into a perf.data, each after the names and mappings that it needs.
//!
//! This is the only place where markers and interpreted frames become addresses.

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use sgxprof_core::addr::Addr;
use sgxprof_core::address_map::AddressMap;
use sgxprof_core::event::{Event, EventSample};
use sgxprof_core::file::{MissingFile, path_text};
use sgxprof_core::generated_code::{CodeNames, NamedCode};
use sgxprof_core::ids::{Task, Time, nanos};
use sgxprof_core::image::{BuildId, MappedImage};
use sgxprof_core::label::LabelValue;
use sgxprof_core::sample::{Code, Frame, Program, ProgramId, Sample, Trigger};
use sgxprof_os::kernel::{Kernel, KernelSymbols};

use super::mappings::{MappingWriter, ProgramState};
use super::markers::{self, NamedFrames};
use super::modules::{SampledModules, files_of_modules};
use super::names::NamesWriter;
use super::thread_names::ThreadNames;
use super::{BuildIdCache, Map, NewSample, PendingStores, Stamp, Writer};

pub struct PerfDataSink {
    /// The owner decides when to flush it.
    pub writer: Writer,
    cache: BuildIdCache,
    kernel: Option<Kernel>,
    label_symbol: Option<String>,
    marker_image: MappedImage,
    code_names: FxHashMap<ProgramId, CodeNames>,
    stored_modules: FxHashSet<BuildId>,
    /// The files of names of each file that has ended, and for how many files they are kept.
    earlier_names: Option<(VecDeque<NamesAndIds>, NonZeroUsize)>,
    file: FileState,
    deepest_stack: usize,
    // These are the buffers of the current sample.
    addresses: Vec<Addr>,
    notes: Vec<u8>,
    new_enclave_images: Vec<MappedImage>,
}

type NamesAndIds = Vec<(PathBuf, BuildId)>;

/// What the open file has been given.
#[derive(Default)]
struct FileState {
    programs: FxHashMap<ProgramId, ProgramState>,
    thread_names: ThreadNames,
    event_markers: NamedFrames,
    names: NamesWriter,
    modules: SampledModules,
    has_kernel_frames: bool,
    latest: Time,
    latest_of_previous_round: Time,
}

/// The JSON object in a sample's record.
#[derive(Serialize)]
struct NotesToWrite<'a> {
    #[serde(flatten)]
    event: Option<&'a EventSample>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<LabelValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    no_file: Option<MissingFile>,
}

impl PerfDataSink {
    /// Without a `kernel`, its frames get no names. `label_symbol` is the variable of `--label`.
    pub fn new(
        writer: Writer,
        cache: BuildIdCache,
        kernel: Option<Kernel>,
        label_symbol: Option<String>,
    ) -> Self {
        let (file, deepest_stack, addresses, notes, new_enclave_images) = Default::default();
        let mut sink = Self {
            writer,
            cache,
            kernel,
            label_symbol,
            marker_image: markers::marker_image(),
            code_names: FxHashMap::default(),
            stored_modules: FxHashSet::default(),
            earlier_names: None,
            file,
            deepest_stack,
            addresses,
            notes,
            new_enclave_images,
        };
        sink.map_kernel();
        sink
    }

    /// The series keeps only this many files, so the cache needs the names of no more.
    pub fn keeping_latest(self, files: Option<NonZeroUsize>) -> Self {
        Self { earlier_names: files.map(|files| (VecDeque::new(), files)), ..self }
    }

    fn map_kernel(&mut self) {
        if let Some(kernel) = &self.kernel {
            self.writer.map(Stamp::KERNEL, &Map::of_kernel(kernel));
        }
    }

    /// Returns the images of enclaves that are new to the file. The samples of one process must come
    /// in the order of their times.
    pub fn add(&mut self, sample: &Sample) -> &[MappedImage] {
        let stamp = Stamp { task: sample.task, time: sample.time, cpu: sample.cpu };
        let label = sample.label.and_then(Result::ok);
        let (event, period, details) = match sample.trigger {
            Trigger::Tick { period, .. } => (Event::Cpu, nanos(period), None),
            Trigger::Event(details) => (details.event, details.period(), Some(details)),
        };
        self.new_enclave_images.clear();
        self.prepare(sample, stamp, label, details);

        let kernel = sample.kernel_frames;
        if let Some(running) = &self.kernel {
            self.file.modules.map_for(kernel, running, sample.time, &mut self.writer, &self.cache);
        }
        self.deepest_stack = self.deepest_stack.max(kernel.len() + self.addresses.len());
        // perf unwinds a raw stack itself. Our own walk of it has only found the images.
        if let Some(for_perf) = sample.for_perf {
            let unwound = sample.frames.len().saturating_sub(for_perf.frames_before);
            self.addresses.truncate(self.addresses.len() - unwound);
        }
        self.notes.clear();
        if details.is_some() || label.is_some() || sample.file.is_some() {
            let file = sample.file.and_then(Result::ok).map(path_text);
            let no_file = sample.file.and_then(Result::err);
            let notes = NotesToWrite { event: details, label, file, no_file };
            serde_json::to_writer(&mut self.notes, &notes).expect("all its keys are strings");
        }
        let (notes, user) = (&self.notes, &self.addresses);
        let raw = sample.for_perf.map(|for_perf| for_perf.stack);
        self.writer.sample(&NewSample { stamp, event, period, notes, kernel, user, raw });
        self.file.has_kernel_frames |= !kernel.is_empty();
        self.file.latest = self.file.latest.max(sample.time);
        &self.new_enclave_images
    }

    /// Writes the names and mappings that the file lacks, and gives each frame its address.
    fn prepare(
        &mut self,
        sample: &Sample,
        stamp: Stamp,
        label: Option<LabelValue>,
        event: Option<&EventSample>,
    ) {
        let FileState { programs, thread_names, event_markers, names, .. } = &mut self.file;
        let mut out = MappingWriter { writer: &mut self.writer, cache: &mut self.cache, stamp };
        let id = sample.program.id;
        let (program, code_names) = (programs.entry(id).or_default(), self.code_names.get(&id));
        if program.name.as_ref() != Some(sample.process_name) {
            let task = Task { tid: sample.task.pid.main_thread(), ..sample.task };
            thread_names.update(out.writer, Stamp { task, ..stamp }, id, sample.process_name, None);
            if program.name.replace(sample.process_name.clone()).is_none() {
                out.image(&self.marker_image, None, false);
            }
        }
        if let Some(name) = sample.thread_name {
            let label = self.label_symbol.as_deref().zip(label);
            thread_names.update(out.writer, stamp, id, name, label);
        }

        self.addresses.clear();
        for name in event.into_iter().flat_map(EventSample::frames) {
            self.addresses.push(out.named_frame(program, event_markers.get(&name)));
        }
        let mut previous: Option<&Code> = None;
        self.addresses.extend(sample.frames.iter().map(|frame| {
            match *frame {
                Frame::Native { at, code: None } => at,
                Frame::Native { at, code: Some(code @ Code { image: None, .. }) } => {
                    out.without_image((at, code), sample.program, program, code_names, names);
                    at
                }
                Frame::Native { at, code: Some(code) } => {
                    // Most frames lie in the same code as the one before.
                    if previous.replace(code).is_none_or(|previous| !std::ptr::eq(previous, code))
                        && program.code.get(at).is_none_or(|(_, since)| *since != code.since)
                    {
                        program.code.insert(code.range.clone(), code.since);
                        out.code(code, &mut self.new_enclave_images);
                    }
                    at
                }
                Frame::Interpreted(frame) => {
                    let language = frame.function.language;
                    if !program.languages.contains(&language) {
                        program.languages.push(language);
                        names.map_language(language, out.writer, out.cache, stamp);
                    }
                    names.address_of(frame)
                }
                Frame::Marker(marker) => markers::address_of(marker),
            }
        }));
        names.write_new(&mut self.writer, stamp);
    }

    /// Takes new entries of a program's perf maps. The file gets those that its samples need.
    pub fn name_code(&mut self, program: &Program, entries: &[Arc<NamedCode>]) {
        let FileState { programs, names, latest, .. } = &mut self.file;
        let (all, mut state) =
            (self.code_names.entry(program.id).or_default(), programs.get_mut(&program.id));
        if let Some(state) = state.as_mut().filter(|_| all.is_empty()) {
            // From now on its generated code is mapped from our own file of names.
            state.code = AddressMap::default();
        }
        let mut sampled = state.and_then(|state| state.sampled.as_mut());
        for entry in entries {
            all.add(entry);
            if sampled.as_mut().is_some_and(|sampled| sampled.needs(entry)) {
                names.add_code(program.id, entry);
            }
        }
        let task = Task { pid: program.pid, tid: program.pid.main_thread() };
        names.write_new(&mut self.writer, Stamp { task, time: *latest, ..Stamp::default() });
    }

    /// All entries that it has been given for the program.
    pub fn code_names(&self, program: ProgramId) -> Option<&CodeNames> {
        self.code_names.get(&program)
    }

    /// Every sample up to `until` must have been added. Later ones may have been too.
    ///
    /// At the end of a round, perf releases all records up to the latest time that it had seen when
    /// the round before ended. So a round may end only once all samples up to that time are in.
    pub fn end_round(&mut self, until: Time) {
        self.file.names.update_cache_if_due(&self.cache, until);
        if self.file.latest_of_previous_round <= until {
            self.writer.end_round();
            self.file.latest_of_previous_round = self.file.latest;
        }
    }

    /// Frees what was kept for a program that will have no more samples.
    pub fn forget(&mut self, program: ProgramId) {
        self.file.programs.remove(&program);
        self.code_names.remove(&program);
    }

    /// The most frames of any sample so far.
    pub fn deepest_stack(&self) -> usize {
        self.deepest_stack
    }

    pub fn knows_kernel(&self) -> bool {
        self.kernel.is_some()
    }

    /// Goes on in the file of `next`, which will stand alone. Returns the writer of the file that has
    /// ended, and a way to wait until the cache has that file's names.
    pub fn switch_file(&mut self, next: Writer) -> (Writer, PendingStores) {
        self.end_file(None);
        let ended = mem::replace(&mut self.writer, next);
        self.map_kernel();
        (ended, self.cache.end_file())
    }

    /// Ends the last file. The caller must still finish the writer and close the cache. The kernel's
    /// `symbols` save reading them again, if the caller has them.
    pub fn finish(mut self, symbols: Option<KernelSymbols>) -> (Writer, BuildIdCache) {
        self.end_file(symbols);
        (self.writer, self.cache)
    }

    fn end_file(&mut self, symbols: Option<KernelSymbols>) {
        let mut file = mem::take(&mut self.file);
        file.names.update_cache(&self.cache);
        if let Some((earlier, most)) =
            self.earlier_names.as_mut().filter(|_| self.writer.samples() > 0)
        {
            earlier.push_back(file.names.images());
            if earlier.len() > most.get() {
                self.cache.remove_names(earlier.pop_front().unwrap_or_default());
            }
        }
        file.thread_names.end_file(&mut self.writer, file.latest);
        let kernel = self.kernel.as_ref().filter(|_| file.has_kernel_frames);
        if let Some(id) = kernel.and_then(|kernel| kernel.build_id.clone()) {
            self.cache.keep_kernel(id, symbols.as_ref().map(|all| all.without_modules().0));
        }
        let mut mapped = file.modules.mapped;
        mapped.retain(|id, _| self.stored_modules.insert(id.clone()));
        if !mapped.is_empty() {
            self.cache.keep_names(move || {
                files_of_modules(mapped.iter().map(|(id, path)| (id, &**path)), symbols)
            });
        }
    }
}
