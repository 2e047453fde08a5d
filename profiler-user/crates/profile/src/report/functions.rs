//! The table of functions.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;
use sgxprof_core::place::Place;
use sgxprof_core::text::percent;

use super::section::{Column, Section};
use crate::aggregate::SelfAndTotal;
use crate::model::{EventProfile, Frame, FrameId, Function, Stacks, Unit, Weight};

/// A table shows so many inlined parts of a function, if each has this share of all weight.
const SHOWN_PARTS: usize = 3;
const PART_SHARE: f64 = 0.02;

/// A function, or one line of it.
#[derive(Debug, Serialize)]
pub struct FunctionRow<'a> {
    pub name: &'a str,
    place: Place,
    pub image: &'a str,
    /// Whether the compiler has copied it into its caller.
    inlined: bool,
    /// This and the next give its hottest line.
    file: Option<&'a str>,
    pub line: Option<u32>,
    #[serde(rename = "self")]
    pub own: Weight,
    pub total: Weight,
    /// The inlined functions that have some of its own weight.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parts: Vec<Self>,
}

impl<'a> FunctionRow<'a> {
    pub fn new(stacks: &'a Stacks, frame: FrameId, sum: SelfAndTotal) -> Self {
        let Frame { function, ref source, is_inlined: inlined } = stacks[frame];
        let Function { ref name, place, ref image, .. } = stacks[function];
        let (file, line) = source.as_ref().map(|source| (&*source.file, source.line)).unzip();
        let SelfAndTotal { own, total, .. } = sum;
        Self { name, place, image, inlined, file, line, own, total, parts: Vec::new() }
    }

    /// The functions that were not inlined, by their own weight, in which inlined code counts.
    pub fn top(sampled: &EventProfile, stacks: &'a Stacks) -> Vec<Self> {
        let mut by_frame = vec![SelfAndTotal::default(); stacks.frames().len()];
        let mut by_function = vec![SelfAndTotal::default(); stacks.functions().len()];
        // Each pair of a holder and an inlined function has a sum, and an own weight for each line.
        let mut parts = FxHashMap::<_, (SelfAndTotal, FxHashMap<FrameId, u64>)>::default();
        for (index, cell) in sampled.cells.iter().enumerate() {
            let mut called =
                stacks.walk(cell.stack).filter(|frame| !stacks[*frame].is_inlined).peekable();
            let Some(holder) = called.peek().map(|frame| stacks[*frame].function) else { continue };
            for (depth, frame) in called.enumerate() {
                by_frame[frame.index()].add(index, cell.weight, depth == 0);
                by_function[stacks[frame].function.index()].add(index, cell.weight, depth == 0);
            }
            let inlined = stacks.walk(cell.stack).take_while(|frame| stacks[*frame].is_inlined);
            for (depth, frame) in inlined.enumerate() {
                let (sum, lines) = parts.entry((holder, stacks[frame].function)).or_default();
                sum.add(index, cell.weight, depth == 0);
                let line = lines.entry(frame).or_default();
                *line = line.saturating_add(if depth == 0 { cell.weight.value } else { 0 });
            }
        }
        let mut hottest = vec![None; by_function.len()];
        for (id, sum) in (0..).map(FrameId).zip(by_frame).filter(|(_, sum)| sum.total.samples > 0) {
            let best = &mut hottest[stacks[id].function.index()];
            *best = (*best).max(Some((sum.own.value, sum.total.value, id)));
        }
        let entry =
            |(best, sum): (Option<(u64, u64, FrameId)>, _)| Some(Self::new(stacks, best?.2, sum));
        let mut entries = Vec::from_iter(hottest.into_iter().zip(by_function).map(entry));
        parts.retain(|_, (sum, _)| sum.own.samples > 0);
        for ((holder, _), (sum, lines)) in parts {
            let hottest = lines.into_iter().max_by_key(|&(frame, value)| (value, frame));
            if let (Some(entry), Some((frame, _))) = (&mut entries[holder.index()], hottest) {
                entry.parts.push(Self::new(stacks, frame, sum));
            }
        }
        let rank = |row: &Self| (Reverse((row.own.value, row.total.value)), row.name, row.image);
        entries.iter_mut().flatten().for_each(|entry| entry.parts.sort_by_key(rank));
        entries.into_iter().flatten().sorted_by_key(rank).collect()
    }

    pub fn without_line(self) -> Self {
        Self { file: None, line: None, ..self }
    }

    pub fn shown_name(&self) -> String {
        format!("{}{}", self.name, if self.inlined { " (inlined)" } else { "" })
    }

    pub fn source(&self, has_folder: bool) -> String {
        let Some((file, line)) = self.file.zip(self.line) else { return self.image.into() };
        let file = if has_folder { file } else { file.rsplit('/').next().unwrap_or(file) };
        format!("{file}:{line}")
    }

    pub fn section(title: String, entries: &[Self], sampled: &EventProfile) -> Section {
        let (unit, whole) = (sampled.unit, sampled.total.value);
        let amount = if unit == Unit::Count { "count" } else { "time" };
        let texts = [Column::text("place"), Column::text("function"), Column::extra("source")];
        let mut section = Section::with_figures(title, &["self", amount, "total"], &texts);
        let mut add = |entry: &Self, total: String, place: &str, name: String| {
            let (share, own) = (percent(entry.own.value, whole), unit.text(entry.own.value));
            section.rows.push(vec![share, own, total, place.into(), name, entry.source(false)]);
        };
        let is_large = |part: &&Self| part.own.value as f64 >= PART_SHARE * whole as f64;
        for entry in entries {
            let total = percent(entry.total.value, whole);
            add(entry, total, entry.place.name(), entry.shown_name());
            for part in entry.parts.iter().take(SHOWN_PARTS).filter(is_large) {
                add(part, String::new(), "", format!("└ {}", part.shown_name()));
            }
        }
        section
    }
}
