//! The workers' part of interpreted frames: finds a process's interpreter among its images, and
//! puts that interpreter's frames into each stack.

use std::collections::HashSet;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::MappedImage;
use sgxprof_core::interpreter::{
    self, Candidate, Detection, Interpreter, MissingFrames, SampledStack,
};
use sgxprof_core::mapping::Backing;
use sgxprof_core::place::Place;
use sgxprof_core::sampler::{Capture, Generation, InterpreterView};
use sgxprof_core::unwind::RulesId;

use crate::images::ProcessCode;
use crate::stacks::CallStack;
use crate::tuning::INTERPRETER_RETRY;

/// An image at one place in a process.
type ImageKey = (RulesId, Addr);

fn key_of(mapped: &MappedImage) -> ImageKey {
    (mapped.image.rules.id, mapped.start())
}

struct Found {
    interpreter: Box<dyn Interpreter>,
    view: InterpreterView,
    image: ImageKey,
}

/// Of several interpreters in one process, only the first that is found gets its frames.
#[derive(Default)]
pub struct ProcessInterpreter {
    found: Option<Found>,
    /// The loaded images that are no interpreter which we know.
    others: HashSet<ImageKey>,
    /// The generation of the images that have been looked at. A forked child begins with
    /// images, though it has resolved none.
    searched: Option<Generation>,
    /// When to ask again, if an interpreter was still starting.
    retry_at: Option<Time>,
}

impl ProcessInterpreter {
    pub fn view(&self) -> Option<&InterpreterView> {
        self.found.as_ref().map(|found| &found.view)
    }

    /// Looks at the images that are new. `notify` gets the notice on an unknown version.
    #[inline]
    pub fn update(&mut self, process: &mut ProcessCode, notify: impl Fn(String)) {
        if self.searched != Some(process.last_resolved)
            || self.retry_at.is_some_and(|time| time <= process.machine.now())
        {
            self.search(process, &notify);
        }
    }

    #[cold]
    fn search(&mut self, process: &mut ProcessCode, notify: &dyn Fn(String)) {
        (self.searched, self.retry_at) = (Some(process.last_resolved), None);
        let loaded = HashSet::<_>::from_iter(process.regions.images().map(key_of));
        self.others.retain(|image| loaded.contains(image));
        if self.found.take_if(|found| !loaded.contains(&found.image)).is_some() {
            process.generation.advance();
        }
        let Some(memory) = process.memory.as_deref() else { return };
        for (_, region) in process.regions.iter() {
            let is_new = |image: &&MappedImage| !self.others.contains(&key_of(image));
            let Some(image) = region.image().filter(is_new).filter(|_| self.found.is_none()) else {
                continue;
            };
            let in_enclave = region.backing.is_enclave();
            match interpreter::detect(&Candidate { image, memory, in_enclave }) {
                Detection::Found(interpreter) => {
                    let is_real = region.backing == Backing::Enclave;
                    let place = if is_real { Place::Enclave } else { Place::Host };
                    let since = process.generation.advance();
                    let view = InterpreterView { reader: interpreter.reader(), place, since };
                    self.found = Some(Found { interpreter, view, image: key_of(image) });
                }
                Detection::NotYet => {
                    self.retry_at = Some(process.machine.now().plus(INTERPRETER_RETRY));
                }
                detection => {
                    if let Detection::Unsupported(notice) = detection {
                        notify(notice);
                    }
                    self.others.insert(key_of(image));
                }
            }
        }
    }

    /// Names the frames in the stack's notes, and puts them among the native ones.
    pub fn add_frames(&mut self, capture: &Capture, stack: &mut CallStack, process: &ProcessCode) {
        let Some(Found { interpreter, view, .. }) = &mut self.found else { return };
        let header = &capture.header;
        let read = header.interpreter.filter(|_| header.generation >= view.since);
        let native = stack.native_frames();
        let sample = SampledStack {
            time: header.time,
            now: process.machine.now(),
            native: &native,
            is_whole: stack.flaw.is_none(),
            notes: &stack.notes,
            parked_notes: if read.is_some() { capture.interpreted.frames.len() } else { 0 },
            read: read.unwrap_or(Err(MissingFrames::NotReady)),
        };
        let mut named = Vec::new();
        let result = interpreter.name_frames(&sample, &process.memory.as_deref(), &mut named);
        stack.insert_interpreted(named, |at| view.reader.has_generated(at));
        if let Err(missing) = result {
            stack.flaw.get_or_insert(missing.into());
        }
    }
}
