//! Keeps the ticks in generated code out of the summary's sums until their names have been read.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use sgxprof_core::addr::Addr;
use sgxprof_core::generated_code::CodeNames;
use sgxprof_core::ids::{ThreadName, Time};
use sgxprof_core::interpreted::InterpretedFrame;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Code, Frame, Program, ProgramId, Sample, Trigger};
use sgxprof_profile::aggregate::{FunctionSums, Weight};

/// The function that gets a tick's time is taken to be among this many frames of generated code.
const GENERATED_FRAMES: usize = 6;

/// Beyond this, a program's ticks with one stack are merged. One that then spans the reuse of an
/// address gets no name.
const MAX_TICKS: usize = 100_000;

/// Beyond this, a program's ticks are added with the names that are known by then.
const MAX_FRAMES: usize = 200_000;

#[derive(Clone, PartialEq, Eq, Hash)]
enum KeptFrame {
    Native(Addr),
    Interpreted(InterpretedFrame),
    Marker(Marker),
}

#[derive(PartialEq, Eq, Hash)]
struct KeptStack {
    place: Place,
    kernel: Vec<Addr>,
    frames: Vec<KeptFrame>,
}

struct Ticks {
    /// The code of each frame.
    code: Vec<Option<Code>>,
    weights: Vec<(RangeInclusive<Time>, Weight)>,
}

#[derive(Default)]
struct ProgramTicks {
    stacks: HashMap<KeptStack, Ticks>,
    ticks: usize,
    frames: usize,
}

#[derive(Default)]
pub struct HeldTicks(HashMap<ProgramId, ProgramTicks>);

impl HeldTicks {
    /// Returns whether it has taken the tick. It does so if a name could change who gets the time.
    pub fn hold(&mut self, sample: &Sample, weight: Weight) -> bool {
        let is_application =
            |frame: &Frame| matches!(frame, Frame::Interpreted(own) if own.function.is_application);
        let is_generated = |frame: &Frame| frame.without_image().is_some();
        let first_generated = sample.frames.iter().position(is_generated);
        if first_generated.is_none_or(|at| sample.frames[..at].iter().any(is_application)) {
            return false;
        }
        // The next frame in an image tells which is the runtime.
        let mut generated =
            sample.frames.iter().enumerate().filter(|(_, frame)| is_generated(frame));
        let len = generated.nth(GENERATED_FRAMES).map_or(sample.frames.len(), |(index, _)| index);
        let (inner, outer) = sample.frames.split_at(len);
        let frames = inner.iter().chain(outer.iter().find(|frame| !is_generated(frame)));
        let keep = |frame: &Frame| match *frame {
            Frame::Native { at, .. } => KeptFrame::Native(at),
            Frame::Interpreted(frame) => KeptFrame::Interpreted(frame.clone()),
            Frame::Marker(marker) => KeptFrame::Marker(marker),
        };
        let kernel = sample.kernel_frames.to_vec();
        let stack =
            KeptStack { place: sample.place, kernel, frames: frames.clone().map(keep).collect() };
        let program = self.0.entry(sample.program.id).or_default();
        let ticks = program.stacks.entry(stack).or_insert_with_key(|stack| {
            program.frames += stack.kernel.len() + stack.frames.len();
            let code = |frame: &Frame| {
                if let Frame::Native { code, .. } = frame { code.cloned() } else { None }
            };
            Ticks { code: frames.map(code).collect(), weights: Vec::new() }
        });
        ticks.weights.push((sample.time..=sample.time, weight));
        program.ticks += 1;
        true
    }

    /// Keeps the ticks of a program within their limits.
    pub fn limit(&mut self, id: ProgramId, names: Option<&CodeNames>, sums: &mut FunctionSums) {
        let Some(program) = self.0.get_mut(&id) else { return };
        if program.frames > MAX_FRAMES
            || (program.ticks > MAX_TICKS && names.is_some_and(|names| !names.is_empty()))
        {
            self.release(id, names, sums);
        } else if program.ticks > MAX_TICKS {
            for Ticks { weights, .. } in program.stacks.values_mut() {
                let span = *weights[0].0.start()..=*weights[weights.len() - 1].0.end();
                *weights = vec![(span, weights.iter().map(|(_, weight)| *weight).sum())];
            }
            program.ticks = 0;
        }
    }

    pub fn programs(&self) -> Vec<ProgramId> {
        self.0.keys().copied().collect()
    }

    pub fn release(&mut self, id: ProgramId, names: Option<&CodeNames>, sums: &mut FunctionSums) {
        let (program, name) = (Program { id, ..Program::default() }, ThreadName::new(b""));
        let no_names = CodeNames::default();
        let names = names.unwrap_or(&no_names);
        for (stack, Ticks { code, weights }) in self.0.remove(&id).unwrap_or_default().stacks {
            let frames = stack.frames.iter().zip(&code).map(|(frame, code)| match frame {
                KeptFrame::Native(at) => Frame::Native { at: *at, code: code.as_ref() },
                KeptFrame::Interpreted(frame) => Frame::Interpreted(frame),
                KeptFrame::Marker(marker) => Frame::Marker(*marker),
            });
            let frames = Vec::from_iter(frames);
            for (span, weight) in weights {
                let time = *span.start();
                names.with_named(&frames, span, |frames| {
                    let sample = Sample {
                        time,
                        cpu: Default::default(),
                        task: Default::default(),
                        program: &program,
                        process_name: &name,
                        thread_name: None,
                        trigger: Trigger::Tick { period: Default::default(), is_transition: false },
                        place: stack.place,
                        enclave: None,
                        kernel_frames: &stack.kernel,
                        frames,
                        flaw: None,
                        label: None,
                        file: None,
                        for_perf: None,
                    };
                    sums.add_leaf((), &sample, weight);
                });
            }
        }
    }
}
