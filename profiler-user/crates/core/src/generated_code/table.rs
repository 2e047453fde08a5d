//! Finds the entries that hold an address at a time.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::NamedCode;
use crate::addr::Addr;
use crate::ids::Time;
use crate::interpreted::InterpretedFrame;
use crate::sample::{CodeLocation, Frame};

/// An address has no name if it takes a look at more entries than this.
const MAX_STEPS: usize = 1024;

/// The entries of one process.
#[derive(Clone, Debug, Default)]
pub struct CodeNames {
    /// For each file and each power of 16, the entries up to that size, by the blocks of that size
    /// that they touch. Each list is in the file's order.
    files: BTreeMap<u16, BTreeMap<u32, Blocks>>,
}

type Blocks = HashMap<u64, Vec<Arc<NamedCode>>>;

impl CodeNames {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The entries of one file must come in their order.
    pub fn add(&mut self, entry: &Arc<NamedCode>) {
        let Some(len @ 1..) = entry.range.end.above(entry.range.start) else { return };
        let bits = (len.ilog2() + 1).next_multiple_of(4).clamp(8, 63);
        let blocks = self.files.entry(entry.id.file).or_default().entry(bits).or_default();
        for block in entry.range.start.0 >> bits..=(entry.range.end.0 - 1) >> bits {
            blocks.entry(block).or_default().push(Arc::clone(entry));
        }
    }

    /// For each file, the entries that `at` may have belonged to at some time within `span`.
    pub fn candidates(
        &self,
        at: Addr,
        span: RangeInclusive<Time>,
    ) -> impl Iterator<Item = Vec<&Arc<NamedCode>>> {
        let (from, to) = span.into_inner();
        self.files.values().filter_map(move |sizes| {
            let (mut found, mut oldest) = (Vec::new(), 0);
            for list in sizes.iter().filter_map(|(bits, blocks)| blocks.get(&(at.0 >> bits))) {
                let made = &list[..list.partition_point(|entry| entry.earliest <= to)];
                for (step, entry) in made.iter().rev().enumerate() {
                    if step == MAX_STEPS {
                        return None;
                    }
                    if entry.range.contains(&at) && entry.earliest <= to {
                        found.push(entry);
                        // It was there for sure, so all before it were gone.
                        if entry.latest <= from {
                            oldest = entry.id.index.max(oldest);
                            break;
                        }
                    }
                }
            }
            found.retain(|entry| entry.id.index >= oldest);
            Some(found)
        })
    }

    /// Returns `None` if there is no name, or a doubt. A file that has a doubt leaves it to the others.
    pub fn frame_at(
        &self,
        at: Addr,
        span: RangeInclusive<Time>,
        in_enclave: bool,
    ) -> Option<InterpretedFrame> {
        let mut best: Option<&NamedCode> = None;
        for entries in self.candidates(at, span) {
            let Some((first, others)) = entries.split_first() else { continue };
            let is_same = |other: &NamedCode| other.function == first.function;
            if others.iter().any(|other| !is_same(other)) {
                continue;
            }
            if best.is_some_and(|best| !is_same(best)) {
                return None;
            }
            if best.is_none_or(|best| best.lines.is_empty()) {
                best = Some(first);
            }
        }
        best?.frame_at(at, in_enclave)
    }

    /// Calls `then` with the frames, in which those of generated code are named where they can be.
    pub fn with_named<T>(
        &self,
        frames: &[Frame],
        span: RangeInclusive<Time>,
        then: impl FnOnce(&[Frame]) -> T,
    ) -> T {
        let name = |frame: &Frame| {
            let (at, code) = frame.without_image()?;
            self.frame_at(at, span.clone(), code.location == CodeLocation::Enclave)
        };
        let names = Vec::from_iter(frames.iter().map(name));
        let named = names.iter().zip(frames);
        then(&Vec::from_iter(
            named.map(|(name, frame)| name.as_ref().map_or(*frame, Frame::Interpreted)),
        ))
    }
}
