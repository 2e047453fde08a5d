//! Divides the code that has neither rules nor symbols, as in a stripped program on musl, at the
//! targets of its calls.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions};

use super::{ImageCode, MAX_PIECE_BYTES};
use crate::addr::{ElfAddr, find_in_ranges};
use crate::unwind::EhFrame;
use crate::unwind::flow::{Flow, is_padding};

/// No more than this much of one image is looked at.
const MAX_BYTES: u64 = 16 << 20;
const MAX_CODE_RANGES: usize = 64;

/// Functions begin at multiples of this, so less than that before one with rules is only padding.
const ALIGNMENT: u64 = 16;

/// The pieces are sorted. `named` are the functions that have symbols, and must be sorted too.
pub fn pieces(
    code: &dyn ImageCode,
    stated: &EhFrame,
    named: &[Range<ElfAddr>],
) -> Vec<Range<ElfAddr>> {
    let mut left = MAX_BYTES;
    let (mut stretches, mut starts) = (Vec::new(), BTreeSet::new());
    for stretch in stretches_of(code, stated, named) {
        let Some(rest) = left.checked_sub(stretch.end.0 - stretch.start.0) else { continue };
        let mut bytes = vec![0; (left - rest) as usize];
        left = rest;
        if code.read_code(stretch.start, &mut bytes).is_some()
            && find_starts(&bytes, stretch.start, &mut starts)
        {
            stretches.push(stretch);
        }
    }
    let mut pieces = Vec::new();
    for Range { mut start, end } in stretches {
        for &next in starts.range(start.plus(1)..end).chain([&end]) {
            pieces.push(std::mem::replace(&mut start, next)..next);
        }
    }
    pieces
}

fn stretches_of(
    code: &dyn ImageCode,
    stated: &EhFrame,
    named: &[Range<ElfAddr>],
) -> Vec<Range<ElfAddr>> {
    let mut ranges = code.code_ranges();
    ranges.truncate(MAX_CODE_RANGES);
    ranges.sort_unstable_by_key(|range| range.start);
    let (mut stretches, mut at) = (Vec::new(), ElfAddr(0));
    for range in ranges {
        at = at.max(range.start);
        while at < range.end {
            let covered = find_in_ranges(named, at, Range::clone).cloned();
            if let Some(function) = covered.or_else(|| stated.function_at(at)) {
                at = function.end;
                continue;
            }
            let next_named = named.get(named.partition_point(|function| function.start <= at));
            let next_stated = stated.gap_at(at).end;
            let end = next_named.map_or(range.end, |next| next.start.min(range.end));
            let end = end.min(next_stated).max(at.plus(1));
            if end != next_stated || end.0 - at.0 >= ALIGNMENT {
                stretches.push(at..end);
            }
            at = end;
        }
    }
    stretches
}

/// Adds the targets of the calls in `code`. Returns whether it is more than padding.
fn find_starts(code: &[u8], start: ElfAddr, starts: &mut BTreeSet<ElfAddr>) -> bool {
    let (mut has_code, mut after_block, mut divided) = (false, false, start.0);
    for instruction in Decoder::with_ip(64, code, start.0, DecoderOptions::NONE) {
        if is_padding(&instruction) {
            continue;
        }
        // Code that is only ever reached through pointers would make too long a piece.
        let at = instruction.ip();
        if after_block && at.is_multiple_of(ALIGNMENT) && at - divided > MAX_PIECE_BYTES / 4 {
            starts.insert(ElfAddr(at));
            divided = at;
        }
        if starts.contains(&ElfAddr(at)) {
            divided = at;
        }
        let flow = Flow::of(&instruction);
        if let Flow::Call(Some(target)) = flow {
            starts.insert(ElfAddr(target));
        }
        (has_code, after_block) = (true, flow.ends_block());
    }
    has_code
}
