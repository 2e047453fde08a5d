//! CPython 3.8 to 3.15.
//!
//! The global `_PyRuntime` lists the interpreters of a process, and each of those lists its thread
//! states. A thread state points to its innermost Python frame, whether or not it holds the GIL.
//! Each frame points to its caller, to its *code object* and to its current instruction. The code
//! object has the function's name, its file, and a table from instructions to lines.
//!
//! Python frames are run by the C function `_PyEval_EvalFrameDefault`, here called the *evaluator*.
//! Up to 3.10 each has a native frame of the evaluator to itself. From 3.11 one native frame runs a
//! whole stretch of them, and keeps a record on the native stack that marks the stretch's end. The
//! address of that record tells both which native frame it is and which thread.
//!
//! CPython reuses the memory of a freed code object at once, so an address alone never stands for a
//! name. `code.rs` and `functions.rs` say what does.

mod atomic_set;
mod code;
mod detect;
mod evaluator;
mod frames;
mod functions;
mod layout;
mod lines;
#[cfg(test)]
mod tests;
mod threads;

use std::sync::Arc;

pub(super) use detect::detect;

use self::code::CodeReader;
use self::evaluator::Evaluator;
use self::functions::Functions;
use self::layout::{FrameKind, Layout};
use self::threads::Threads;
use super::{
    FrameNotes, FrameReader, Interpreter, MissingFrames, ParkedThread, PlacedFrame, RawFrame,
    SampledStack,
};
use crate::memory::Memory;

/// All that readers know of one CPython.
struct Reader {
    layout: Layout,
    evaluator: Evaluator,
    threads: Threads,
    code: CodeReader,
}

impl FrameReader for Reader {
    fn read_thread(
        &self,
        thread: &ParkedThread,
        memory: &dyn Memory,
        notes: &mut FrameNotes,
    ) -> Result<(), MissingFrames> {
        let Self { layout, evaluator, .. } = self;
        if thread.is_whole && evaluator.frames(thread.native).next().is_none() {
            return Ok(());
        }
        let walk = frames::Walk { layout, evaluator, thread, memory };
        let found = self.threads.read_frames(&walk, notes);
        if found.is_err_and(|missing| missing != MissingFrames::TooDeep) {
            notes.clear();
        }
        self.code.identify(layout, memory, notes);
        found
    }

    fn note_sent(&self, notes: &FrameNotes) {
        self.code.note_sent(notes);
    }
}

struct CPython {
    reader: Arc<Reader>,
    functions: Functions,
    in_enclave: bool,
}

impl Interpreter for CPython {
    fn reader(&self) -> Arc<dyn FrameReader> {
        Arc::clone(&self.reader) as _
    }

    fn name_frames(
        &mut self,
        sample: &SampledStack,
        memory: &dyn Memory,
        named: &mut Vec<PlacedFrame>,
    ) -> Result<(), MissingFrames> {
        let (reader, raw) = (&*self.reader, &sample.notes.frames);
        if raw.is_empty() {
            let is_in_python = reader.evaluator.frames(sample.native).next().is_some();
            return sample.read.or_else(|missing| if is_in_python { Err(missing) } else { Ok(()) });
        }
        let mut result = sample.read;
        let places = places(reader, sample).ok_or(MissingFrames::Inconsistent)?;
        self.functions.notice_exec(reader, sample, memory);
        for (frame, native) in raw.iter().zip(places) {
            let frame = match self.functions.get(reader, frame, sample, memory) {
                Ok(code) if code.is_shim => continue,
                Ok(code) => code.frame_at(frame.position, self.in_enclave),
                Err(missing) => {
                    result = result.and(Err(missing));
                    code::unknown_frame(self.in_enclave)
                }
            };
            named.push(PlacedFrame { native, frame });
        }
        if sample.read == Err(MissingFrames::TooDeep) {
            let native = named.last().and_then(|outermost| outermost.native);
            named.push(PlacedFrame { native, frame: code::unknown_frame(self.in_enclave) });
        }
        result
    }
}

/// The native frame that runs each Python frame, or `None` for one beyond a cut. It fails if the
/// two stacks do not fit.
fn places(reader: &Reader, sample: &SampledStack) -> Option<Vec<Option<usize>>> {
    let (raw, evaluator) = (&sample.notes.frames, &reader.evaluator);
    let places: Vec<_> = if reader.layout.frame.kind == FrameKind::Object {
        // The innermost native frame may not have begun its Python frame yet, or have ended it.
        let evaluating = || evaluator.frames(sample.native);
        let is_one_ahead = sample.is_whole && evaluating().count() == raw.len() + 1;
        let mut evaluating = evaluating().skip(is_one_ahead.into());
        raw.iter().map(|_| evaluating.next()).collect()
    } else {
        let mut from = 0;
        let place = |frame: &RawFrame| {
            evaluator.holding(frame.anchor, sample.native, from).inspect(|found| from = *found)
        };
        raw.iter().map(place).collect()
    };
    let mut beyond_cut = places.iter().skip_while(|place| place.is_some()).peekable();
    let may_be_cut = !sample.is_whole || sample.read == Err(MissingFrames::TooDeep);
    (beyond_cut.peek().is_none() || (may_be_cut && beyond_cut.all(Option::is_none)))
        .then_some(places)
}
