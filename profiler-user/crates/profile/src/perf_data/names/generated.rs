//! What a file gets of the perf maps and jitdumps of one program.
//!
//! Generated code keeps its addresses, since its names may come later. The file gets those entries
//! that a sample may have been in. For perf, each sampled block of code is mapped from a part of its
//! own in one ELF file, which has the names that are beyond doubt.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::generated_code::{CodeNames, EntryId, NamedCode};
use sgxprof_core::ids::Time;
use sgxprof_core::marker::Marker;

use super::elf::Symbol;

pub const BLOCK_BYTES: u64 = 256 << 10;

/// With more sampled addresses than this, a file gets all new entries.
const MAX_SAMPLED: usize = 1 << 20;

pub fn block_of(at: Addr) -> Addr {
    Addr(at.0 & !(BLOCK_BYTES - 1))
}

#[derive(Default)]
pub struct SampledCode {
    /// The time of the latest sample at each address.
    sampled: BTreeMap<Addr, Time>,
    stored: HashSet<EntryId>,
    /// Where the ELF file has each block.
    pub blocks: HashMap<Addr, ElfAddr>,
}

impl SampledCode {
    /// Returns the entries that the file lacks for a frame.
    pub fn sample<'a>(
        &mut self,
        at: Addr,
        time: Time,
        names: Option<&'a CodeNames>,
    ) -> Vec<&'a Arc<NamedCode>> {
        if self.sampled.len() < MAX_SAMPLED && self.sampled.insert(at, time) == Some(time) {
            return Vec::new();
        }
        let entries =
            names.into_iter().flat_map(|names| names.candidates(at, time..=time)).flatten();
        entries.filter(|entry| self.stored.insert(entry.id)).collect()
    }

    /// Whether the file needs an entry that has just been read, for the samples that it has already.
    pub fn needs(&mut self, entry: &NamedCode) -> bool {
        let mut times = self.sampled.range(entry.range.clone()).map(|(_, time)| *time);
        (self.sampled.len() >= MAX_SAMPLED || times.any(|time| time >= entry.earliest))
            && self.stored.insert(entry.id)
    }
}

/// The symbols for the blocks of one program. perf knows no times, so an address that has had two
/// names gets none.
pub fn symbols(entries: &[Arc<NamedCode>], blocks: &[(Addr, ElfAddr)]) -> Vec<Symbol> {
    let (mut names, mut borders) = (CodeNames::default(), BTreeSet::new());
    // The latest of equal entries gives the lines.
    let (with_lines, without): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| !entry.lines.is_empty());
    for (index, entry) in (0..).zip(without.into_iter().chain(with_lines)) {
        let (id, earliest, latest) = (EntryId { file: 0, index }, Time(0), Time::FOREVER);
        names.add(&Arc::new(NamedCode { id, earliest, latest, ..NamedCode::clone(entry) }));
        let lines =
            entry.lines.iter().map(|(distance, _)| entry.range.start.plus((*distance).into()));
        borders.extend(lines.chain([entry.range.start, entry.range.end]));
    }
    let (mut symbols, nameless) = (Vec::<Symbol>::new(), Arc::from(Marker::Jit.name()));
    for &(block, place) in blocks {
        let (end, mut previous) = (block.plus(BLOCK_BYTES), None);
        let inner = borders.range(block.plus(1)..end).copied();
        for (from, to) in [block].into_iter().chain(inner.clone()).zip(inner.chain([end])) {
            let range = place.plus(from.0 - block.0)..place.plus(to.0 - block.0);
            let frame = names.frame_at(from, Time(0)..=Time(0), false);
            let line = (range.start, frame.as_ref().and_then(|frame| frame.line));
            let function = frame.map(|frame| frame.function);
            match symbols.last_mut().filter(|_| previous.as_ref() == Some(&function)) {
                Some(symbol) => {
                    symbol.range.end = range.end;
                    symbol.lines.push(line);
                }
                None => symbols.push(Symbol {
                    name: Arc::clone(function.as_ref().map_or(&nameless, |own| &own.name)),
                    file: function.as_ref().and_then(|own| own.file.clone()),
                    range,
                    lines: vec![line],
                }),
            }
            previous = Some(function);
        }
    }
    symbols
}
