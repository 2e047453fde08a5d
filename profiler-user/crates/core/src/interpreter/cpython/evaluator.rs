//! Tells the native frames of `_PyEval_EvalFrameDefault` from all others.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl};

use crate::addr::{Addr, ElfAddr};
use crate::image::{Image, MappedImage};
use crate::unwind::NativeFrame;

/// The function has up to 100 KiB.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// It jumps to a dozen other functions or so.
const MAX_JUMP_TARGETS: usize = 256;
/// Its frame has some hundred bytes, and a few thousand without optimisation.
const MAX_FRAME_BYTES: u64 = 64 << 10;

pub struct Evaluator {
    pub code: Vec<Range<Addr>>,
    /// In a file without any symbol, all the code stands in for it.
    pub is_exact: bool,
}

impl Evaluator {
    pub fn find(mapped: &MappedImage) -> Self {
        let image = &*mapped.image;
        let parts = image.symbol("_PyEval_EvalFrameDefault").map(|main| parts(image, main));
        let is_exact = parts.is_some();
        let all = || image.headers.code().map(|code| code.addresses()).collect();
        let code = parts.unwrap_or_else(all);
        Self { code: code.iter().map(|part| mapped.bias().apply_range(part)).collect(), is_exact }
    }

    fn runs(&self, frame: &NativeFrame) -> bool {
        self.code.iter().any(|part| part.contains(&frame.pc.for_lookup()))
    }

    /// The indices of its frames.
    pub fn frames(&self, native: &[NativeFrame]) -> impl Iterator<Item = usize> {
        (0..native.len()).filter(|index| self.runs(&native[*index]))
    }

    /// The index, from `from` on, of its frame whose part of the stack holds `at`.
    pub fn holding(&self, at: Addr, native: &[NativeFrame], from: usize) -> Option<usize> {
        (from..native.len().saturating_sub(1)).find(|&index| {
            let (frame, caller) = (&native[index], &native[index + 1]);
            (frame.sp..caller.sp).contains(&at)
                && caller.sp <= frame.sp.plus(MAX_FRAME_BYTES)
                && self.runs(frame)
        })
    }
}

/// A compiler moves the rare paths out of the function, and they have no symbol in a stripped file.
/// They are the functions that it jumps to, and that jump back into its middle.
fn parts(image: &Image, main: Range<ElfAddr>) -> Vec<Range<ElfAddr>> {
    let outside = jump_targets(image, &main).into_iter().filter(|target| !main.contains(target));
    let functions = outside.filter_map(|target| image.rules.function_at(target));
    let functions = BTreeSet::from_iter(functions.map(|function| (function.start, function.end)));
    let jumps_back = |part: &Range<ElfAddr>| {
        jump_targets(image, part).iter().any(|target| main.start < *target && *target < main.end)
    };
    let others = functions.into_iter().take(MAX_JUMP_TARGETS).map(|(start, end)| start..end);
    std::iter::once(main.clone()).chain(others.filter(jumps_back)).collect()
}

fn jump_targets(image: &Image, function: &Range<ElfAddr>) -> Vec<ElfAddr> {
    let len = function.end.above(function.start).unwrap_or(0).min(MAX_FUNCTION_BYTES);
    let code = image.bytes(function.start, len).unwrap_or_default();
    let decoder = Decoder::with_ip(64, &code, function.start.0, DecoderOptions::NONE);
    let jumps = decoder.into_iter().filter(|instruction| {
        use FlowControl::{ConditionalBranch, UnconditionalBranch};
        matches!(instruction.flow_control(), ConditionalBranch | UnconditionalBranch)
    });
    jumps.map(|jump| ElfAddr(jump.near_branch_target())).collect()
}
