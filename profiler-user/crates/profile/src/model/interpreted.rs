//! Names the frames that the recording itself defines.

use std::num::NonZeroU32;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::interpreted::InterpretedFrame;

use super::{Frame, FrameId, Function, SourceLine, StackId, Stacks};
use crate::perf_data::names::{StoredNames, is_interpreted};

#[derive(Default)]
pub struct InterpretedNamer {
    pub names: StoredNames,
    /// As for native code, there are then neither inlined functions nor lines.
    no_inline: bool,
    named: FxHashMap<Addr, Option<FrameId>>,
    /// The frames of perf maps, by the addresses of their functions, which last as long as this.
    generated: FxHashMap<(usize, Option<NonZeroU32>, bool), Option<FrameId>>,
}

impl InterpretedNamer {
    pub fn new(no_inline: bool) -> Self {
        Self { no_inline, ..Self::default() }
    }

    /// Each file defines its own addresses.
    pub fn begin_file(&mut self) {
        *self = Self::new(self.no_inline);
    }

    /// Puts a frame on top of a stack, if the recording defines one at this address.
    #[inline]
    pub fn push(&mut self, stack: StackId, at: Addr, stacks: &mut Stacks) -> Option<StackId> {
        if !is_interpreted(at) {
            return None;
        }
        let frame = self.named.get(&at).copied().or_else(|| {
            let frame = frame_of(self.names.frame_at(at)?, self.no_inline, stacks);
            self.named.insert(at, frame);
            Some(frame)
        })?;
        Some(frame.map_or(stack, |frame| stacks.push(stack, frame)))
    }

    pub fn push_generated(
        &mut self,
        stack: StackId,
        frame: &InterpretedFrame,
        stacks: &mut Stacks,
    ) -> StackId {
        let key = (Arc::as_ptr(&frame.function).addr(), frame.line, frame.in_enclave);
        let frame =
            self.generated.entry(key).or_insert_with(|| frame_of(frame, self.no_inline, stacks));
        frame.map_or(stack, |frame| stacks.push(stack, frame))
    }
}

fn frame_of(frame: &InterpretedFrame, no_inline: bool, stacks: &mut Stacks) -> Option<FrameId> {
    let is_inlined = frame.is_inlined;
    if is_inlined && no_inline {
        return None;
    }
    let source = frame.function.file.clone().zip(frame.line).filter(|_| !no_inline);
    let source = source.map(|(file, line)| SourceLine { file, line: line.get() });
    let function = stacks.function(Function::of_interpreted(frame));
    Some(stacks.frame(Frame { function, source, is_inlined }))
}
