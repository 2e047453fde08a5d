//! Finishes the samples of one program in one process, and keeps its images, probes and view up
//! to date. All of this can wait for the target, so it runs on a worker.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sgxprof_core::enclave::StateError;
use sgxprof_core::event::{Event, EventSample};
use sgxprof_core::ids::{Pid, ThreadName, Time};
use sgxprof_core::label::LabelLocator;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::runtime::Hints;
use sgxprof_core::sample::{
    Code, CodeLocation, Frame, Program, ProgramId, Sample, SampledEnclave, StackForPerf, Trigger,
};
use sgxprof_core::sampler::{Boundary, Capture, CaptureHeader, Generation, WhyUnread};
use sgxprof_core::unwind::UnwindMethod;

use super::Sink;
use super::context::{Context, SampleSettings};
use super::notices::Topic;
use super::perf_maps::{KnownCode, PerfMaps};
use super::spare_captures::SpareCaptures;
use super::unsampled::add_unsampled;
use crate::bpf::Uprobes;
use crate::events::{ProcessProbes, describe};
use crate::images::ProcessCode;
use crate::interpreters::ProcessInterpreter;
use crate::labels::ProcessLabels;
use crate::library_os::ProcessLibraryOs;
use crate::processes::SampledThread;
use crate::readers::View;
use crate::stacks::StackBuilder;
use crate::usage::ProcessUsage;

/// A capture, with what only the merging thread knows of it.
#[derive(Default)]
pub(super) struct MergedCapture {
    pub capture: Capture,
    pub thread: SampledThread,
    pub has_cpu_to_itself: bool,
}

/// What a worker keeps from one process to the next.
pub(super) struct Tools {
    builder: StackBuilder,
    pub finished: SpareCaptures,
    variables: Option<LabelLocator>,
}

impl Tools {
    pub fn new(settings: &SampleSettings) -> Self {
        let variables = settings.label.clone().map(LabelLocator::new);
        Self {
            builder: StackBuilder::new(settings.call_graph),
            finished: SpareCaptures::default(),
            variables,
        }
    }
}

pub(super) struct ProgramState {
    pub code: ProcessCode,
    program: Program,
    probes: Option<ProcessProbes>,
    labels: Option<ProcessLabels>,
    library_os: ProcessLibraryOs,
    interpreter: ProcessInterpreter,
    perf_maps: PerfMaps,
    /// It is absent unless memory is measured.
    usage: Option<ProcessUsage>,
    /// The process's name at its latest sample of `memory`.
    name_at_touch: ThreadName,
    /// The generation of the readers' view.
    published: Option<Generation>,
    /// Whether it has called `exec` and may not have returned to user mode since.
    pub in_exec: bool,
}

impl ProgramState {
    /// `uprobes` are those that the process's previous program has left.
    pub fn new<S: Sink>(
        mut code: ProcessCode,
        perf_maps: PerfMaps,
        uprobes: Uprobes,
        context: &Context<S>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, pid) = (ProgramId(NEXT_ID.fetch_add(1, Relaxed)), code.pid);
        if let Some(memory) = &code.memory
            && context.memory.get().is_some_and(|measuring| measuring.spares_enclaves)
        {
            memory.spare_evicted_pages(context.residence(pid));
        }
        Self {
            program: Program { id, pid, container: code.machine.container(pid), runtime: None },
            probes: context.probes.as_ref().map(|all| ProcessProbes::new(all, pid, uprobes)),
            labels: context.settings.label.is_some().then(|| ProcessLabels::new(&mut code)),
            library_os: ProcessLibraryOs::default(),
            interpreter: ProcessInterpreter::default(),
            perf_maps,
            usage: context.memory.get().map(|_| ProcessUsage::new(&code, context.residence(pid))),
            code,
            name_at_touch: ThreadName::default(),
            published: None,
            in_exec: false,
        }
    }

    pub fn for_child<S>(&mut self, child: Pid, context: &Context<S>) -> (ProcessCode, KnownCode) {
        (self.code.for_child(child), self.perf_maps.for_child(&self.code, context))
    }

    pub fn read_perf_maps<S: Sink>(&mut self, has_ended: bool, context: &Context<S>) {
        self.perf_maps.finish((&self.program, &self.code), has_ended, context);
    }

    /// Says that the process will have no more samples, of this program or another.
    pub fn end_samples<S: Sink>(&self, time: Time, context: &Context<S>) {
        if let Some(pages @ 1..) = self.probes.as_ref().map(ProcessProbes::take_unsampled_pages) {
            add_unsampled(pages, (&self.program, &self.name_at_touch), time, context);
        }
    }

    /// Reads its enclaves' peaks if that is due, and returns when it will be next.
    pub fn update_peaks<S>(&mut self, context: &Context<S>) -> Option<Time> {
        let usage = self.usage.as_mut()?;
        usage.update(&self.code, &context.finder, &context.peaks);
        Some(usage.due())
    }

    pub fn finish_peaks<S>(&mut self, context: &Context<S>) {
        if let Some(usage) = self.usage.take() {
            usage.finish(&self.code, &context.finder, &context.peaks);
        }
    }

    /// Takes its probes off, except for those that it returns. Its view stays until the caller has
    /// replaced or removed it.
    pub fn end<S: Sink>(mut self, context: &Context<S>) -> Uprobes {
        self.finish_peaks(context);
        self.read_perf_maps(true, context);
        let (id, uprobes) = (self.program.id, self.probes.take().map(ProcessProbes::into_uprobes));
        drop(self);
        context.with_sink(|sink| {
            sink.forget(id);
            Ok(())
        });
        uprobes.unwrap_or_default()
    }

    /// Tells the readers and the probes what has changed.
    pub fn publish<S: Sink>(&mut self, context: &Context<S>) {
        if context.settings.call_graph == CallGraph::Unwind(UnwindMethod::Auto) {
            let notify = |text| context.notices.post(Topic::UnknownInterpreter, text);
            self.interpreter.update(&mut self.code, notify);
        }
        self.library_os.update(&mut self.code, &context.finder, &context.views);
        // The readers come first, since without the new rules each of their samples costs a copy.
        while self.published != Some(self.code.generation) {
            self.published = Some(self.code.generation);
            let view = self.code.memory.clone().map(|memory| View {
                generation: self.code.generation,
                runtime: self.code.hints.as_ref().and_then(Hints::module),
                code: self.code.regions.for_reader(),
                label: self.labels.as_ref().map(|labels| labels.plan.clone()).unwrap_or_default(),
                library_os: self.library_os.view().cloned(),
                interpreter: self.interpreter.view().cloned(),
                memory,
            });
            context.views.publish(self.code.pid, view);
            if let Some(probes) = &mut self.probes {
                probes.update(&mut self.code, &context.finder);
                if probes.are_new() && context.has_missed_an_entry(self.code.pid) {
                    probes.note_late_start();
                }
            }
        }
    }

    /// Loads images until `deadline`, so that the first samples need no copies of stacks.
    pub fn preload<S: Sink>(&mut self, deadline: Time, context: &Context<S>) {
        if context.memory.get().is_some_and(|memory| memory.spares_enclaves) {
            return;
        }
        context.finder.preload(&mut self.code, deadline);
        self.publish(context);
        for mapped in self.code.regions.images().filter(|_| context.settings.wants_fingerprints) {
            if self.code.machine.now() < deadline {
                mapped.image.fingerprint();
            }
        }
    }

    pub fn add<S: Sink>(
        &mut self,
        merged: &mut MergedCapture,
        tools: &mut Tools,
        context: &Context<S>,
    ) {
        let MergedCapture { capture, thread, has_cpu_to_itself } = merged;
        let (settings, finder) = (&context.settings, &*context.finder);
        self.library_os.note((capture, thread), &mut self.code, finder, &context.views);
        self.publish(context);
        // The images of its frames could not be looked at.
        if self.code.memory.as_ref().is_some_and(|memory| memory.enclave_reads_could_hang()) {
            capture.hide_enclave(WhyUnread::State(StateError::Paging));
        }
        // Until `exec` returns, the user registers are those of a program that is gone.
        self.in_exec = self.in_exec
            && capture.caller_of_kernel().is_some_and(|at| self.code.regions.at(at).is_none());
        if self.in_exec {
            capture.drop_user_parts();
        }
        let header = &capture.header;
        if let Some(probes) = &mut self.probes {
            probes.note(header, *has_cpu_to_itself, &self.code);
        }

        let (interpreter, os) = (self.interpreter.view(), self.library_os.view().map(|os| &**os));
        let stack = tools.builder.build(capture, &mut self.code, finder, interpreter, os);
        let is_ours = self.probes.as_ref().is_some_and(|own| own.is_trapped(header))
            || context.probe_code.has(header, &stack.kernel);
        if is_ours {
            stack.give_to_profiler();
        }
        let callee = (header.event.as_ref().zip(self.probes.as_mut()))
            .and_then(|(event, probes)| probes.callee(&event.key, &self.code, finder));
        let events = describe(capture, callee.as_ref(), stack, &self.code);
        // Without `cpu`, the timer only finds processes and images.
        let is_wanted_tick = header.event.is_none() && settings.events.has(Event::Cpu);
        if !is_wanted_tick && events.is_empty() {
            return;
        }
        if let (Some(touch @ EventSample { event: Event::Memory, .. }), Some(probes)) =
            (events.first(), &self.probes)
        {
            probes.note_sampled_pages(touch.weight);
            self.name_at_touch.clone_from(&thread.process_name);
        }
        if let Some(handler) = callee.and_then(|callee| callee.handler) {
            let floor = header.enclave_base().unwrap_or_default();
            finder.resolve(&mut self.code, handler, floor, header.time);
            stack.add_leaf(handler);
        }
        let label =
            (self.labels.as_mut().zip(tools.variables.as_mut())).map(|(labels, variables)| {
                labels.label((header, stack), &mut self.code, finder, variables)
            });
        self.publish(context);
        if !is_ours {
            self.interpreter.add_frames(capture, stack, &self.code);
        }

        self.program.runtime = self.code.runtime();
        let mut has_generated_code = false;
        let frames = stack.frames(&self.code, |code| match &code.image {
            Some(mapped) if settings.wants_fingerprints => _ = mapped.image.fingerprint(),
            Some(_) => {}
            None => has_generated_code = true,
        });
        let place = if is_ours { Place::Profiler } else { place(header, &stack.kernel, &frames) };
        let helper = self.library_os.helper(header.task.tid, &frames, stack.flaw.is_none());
        // perf unwinds a raw stack itself. Our own walk of it has only found the images.
        let is_raw = matches!(settings.call_graph, CallGraph::Dwarf(_)) && !is_ours;
        let raw_stack = is_raw.then(|| capture.raw_stacks().next()).flatten();
        let tick = Sample {
            time: header.time,
            cpu: header.cpu,
            task: header.task,
            program: &self.program,
            process_name: &thread.process_name,
            thread_name: helper.as_ref().or(thread.name.as_ref()),
            trigger: Trigger::Tick {
                period: header.period,
                is_transition: header.boundary.is_transition() && place == Place::Enclave,
            },
            place,
            enclave: enclave(header, &frames, &self.code),
            kernel_frames: &stack.kernel,
            frames: &frames,
            flaw: stack.flaw,
            label,
            file: self.library_os.file(capture, &frames),
            for_perf: raw_stack
                .map(|raw| StackForPerf { stack: raw, frames_before: stack.added_leaves }),
        };
        let deliver = |named: Option<&[Frame]>| {
            let add = |sink: &mut S, sample: Sample| match named {
                Some(named) => sink.add_named(&Sample { frames: named, ..sample }, &frames),
                None => sink.add(&sample),
            };
            context.with_sink(|sink| match is_wanted_tick {
                true => add(sink, tick),
                false => (events.iter()).try_for_each(|event| {
                    add(sink, Sample { trigger: Trigger::Event(event), ..tick })
                }),
            });
        };
        if !has_generated_code {
            return deliver(None);
        }
        self.perf_maps.catch_up(header.time, (&self.program, &self.code), context);
        if !self.perf_maps.names.is_empty() {
            let span = header.time..=header.time;
            return self.perf_maps.names.with_named(&frames, span, |named| deliver(Some(named)));
        }
        if frames[0].without_image().is_some() && self.interpreter.view().is_none() {
            self.perf_maps.note_nameless(context);
        }
        deliver(None);
    }
}

fn enclave_code<'a>(frame: &Frame<'a>) -> Option<&'a Code> {
    let Frame::Native { code, .. } = frame else { return None };
    code.filter(|code| code.location == CodeLocation::Enclave)
}

/// Whose code the thread was running.
fn place(
    header: &CaptureHeader,
    kernel_frames: &[sgxprof_core::addr::Addr],
    frames: &[Frame],
) -> Place {
    let is_simulated = || {
        (frames.first()).is_some_and(|leaf| match leaf {
            Frame::Interpreted(frame) => frame.in_enclave,
            _ => enclave_code(leaf).is_some(),
        })
    };
    match header.boundary {
        _ if !kernel_frames.is_empty() => Place::Kernel,
        boundary if boundary.is_transition() => Place::Enclave,
        Boundary::Outside | Boundary::InOcall(_) if !is_simulated() => Place::Host,
        _ => Place::Enclave,
    }
}

fn enclave(
    header: &CaptureHeader,
    frames: &[Frame],
    process: &ProcessCode,
) -> Option<SampledEnclave> {
    let (base, ssa_frame_size, is_simulated) = match header.boundary {
        Boundary::Inside { geometry, .. } => {
            (Some(geometry.base), Some(geometry.frame_size), false)
        }
        Boundary::Unread(WhyUnread::State(StateError::Production)) => (None, None, false),
        _ => {
            let start =
                frames.iter().find_map(|frame| enclave_code(frame)?.image.as_ref())?.start();
            let listed = process.hints.iter().flat_map(|hints| &hints.enclaves);
            let base = listed.map(|enclave| enclave.base).filter(|base| *base <= start).max();
            // A runtime that lists no enclave has one image, at its base.
            let is_simulated = process.is_simulated();
            (base.or((!is_simulated).then_some(start)), None, is_simulated)
        }
    };
    Some(SampledEnclave { base, ssa_frame_size, is_simulated })
}
