//! The table of functions.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;
use sgxprof_core::place::Place;
use sgxprof_core::text::percent;

use super::section::{Column, Section};
use crate::aggregate::{
    Blame, CalleeFacts, NativePart, PART_SHARE, SHOWN_PARTS, SelfAndTotal, source_words,
};
use crate::model::{EventProfile, Frame, FrameId, Function, FunctionId, Stacks, Unit, Weight};

/// A function, or one line of it.
#[derive(Debug, Serialize)]
pub struct FunctionRow<'a> {
    pub name: &'a str,
    place: Place,
    pub image: &'a str,
    /// Whether the compiler has copied it into its caller.
    inlined: bool,
    /// Whether it is a function of an interpreted application.
    pub application: bool,
    /// This and the next give its hottest line.
    file: Option<&'a str>,
    pub line: Option<u32>,
    #[serde(rename = "self")]
    pub own: Weight,
    pub total: Weight,
    /// The inlined functions that have some of its own weight.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parts: Vec<Self>,
    /// The native code below it that has some of its own weight.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    native: Vec<NativePart>,
}

impl<'a> FunctionRow<'a> {
    pub fn new(stacks: &'a Stacks, frame: FrameId, sum: SelfAndTotal) -> Self {
        let Frame { function, ref source, is_inlined: inlined } = stacks[frame];
        let Function { ref name, place, ref image, is_application, ref identity, .. } =
            stacks[function];
        let (file, line) = source.as_ref().map(|source| (&*source.file, source.line)).unzip();
        let file = file.or(identity.file.as_deref().filter(|_| is_application));
        let (SelfAndTotal { own, total, .. }, application) = (sum, is_application);
        let (parts, native) = Default::default();
        Self { name, place, image, inlined, application, file, line, own, total, parts, native }
    }

    /// The functions by their own weight, in which inlined native code counts, and the callees that
    /// they are blamed for.
    pub fn top(sampled: &EventProfile, stacks: &'a Stacks) -> Vec<Self> {
        let mut by_frame = vec![SelfAndTotal::default(); stacks.frames().len()];
        let mut by_function = vec![SelfAndTotal::default(); stacks.functions().len()];
        // Each pair of a holder and an inlined function has a sum, and an own weight for each line.
        let mut parts = FxHashMap::<_, (SelfAndTotal, FxHashMap<FrameId, u64>)>::default();
        let mut callees = FxHashMap::<(FunctionId, FunctionId, CalleeFacts), Weight>::default();
        for (index, cell) in sampled.cells.iter().enumerate() {
            let Some(Blame { owner, callee, .. }) = stacks.blame(cell.stack) else { continue };
            for shown in stacks.shown(cell.stack).filter(|shown| shown.has_own_row()) {
                let is_own = shown.depth == owner.depth;
                by_frame[shown.id.index()].add(index, cell.weight, is_own);
                by_function[shown.frame.function.index()].add(index, cell.weight, is_own);
            }
            let holder = owner.frame.function;
            if let Some((callee, facts)) = callee {
                *callees.entry((holder, callee.frame.function, facts)).or_default() += cell.weight;
                continue;
            }
            let inlined = stacks.before_markers(cell.stack).take_while(|it| it.depth < owner.depth);
            let inlined = inlined.map(|shown| shown.id);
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
        let entry = |(best, sum): (Option<(u64, u64, FrameId)>, SelfAndTotal)| {
            // An event's own markers only repeat its rows.
            let frame = best?.2;
            let is_listed =
                sum.own.samples > 0 || !stacks[stacks[frame].function].is_event_marker();
            is_listed.then(|| Self { inlined: false, ..Self::new(stacks, frame, sum) })
        };
        let mut entries = Vec::from_iter(hottest.into_iter().zip(by_function).map(entry));
        parts.retain(|_, (sum, _)| sum.own.samples > 0);
        for ((holder, _), (sum, lines)) in parts {
            let hottest = lines.into_iter().max_by_key(|&(frame, value)| (value, frame));
            if let (Some(entry), Some((frame, _))) = (&mut entries[holder.index()], hottest) {
                entry.parts.push(Self::new(stacks, frame, sum));
            }
        }
        let callees = callees
            .into_iter()
            .map(|((owner, callee, facts), weight)| (owner, (&stacks[callee], facts, weight)));
        for (owner, callees) in callees.into_group_map() {
            if let Some(entry) = &mut entries[owner.index()] {
                entry.native = NativePart::of(callees, entry.own);
            }
        }
        let rank = |row: &Self| {
            (Reverse((row.own.value, row.application, row.total.value)), row.name, row.image)
        };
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
        match (self.file, self.line) {
            (None, _) => self.image.into(),
            (Some(file), Some(line)) if has_folder => format!("{file}:{line}"),
            (Some(file), line) => source_words(file, line),
        }
    }

    pub fn section(title: String, entries: &[Self], sampled: &EventProfile) -> Section {
        let (unit, whole) = (sampled.unit, sampled.total.value);
        let amount = match unit {
            Unit::Nanoseconds => "time",
            Unit::Count => "count",
            Unit::Bytes => "memory",
        };
        let texts = [Column::text("place"), Column::text("function"), Column::extra("source")];
        let mut section = Section::with_figures(title, &["self", amount, "total"], &texts);
        let mut add = |own: Weight, texts: [String; 4]| {
            let figures = [percent(own.value, whole), unit.text(own.value)];
            section.rows.push(figures.into_iter().chain(texts).collect());
        };
        let is_large = |part: &&Self| part.own.value as f64 >= PART_SHARE * whole as f64;
        for entry in entries {
            let (total, place) = (percent(entry.total.value, whole), entry.place.name().into());
            add(entry.own, [total, place, entry.shown_name(), entry.source(false)]);
            for part in entry.parts.iter().take(SHOWN_PARTS).filter(is_large) {
                let name = format!("└ {}", part.shown_name());
                add(part.own, ["".into(), "".into(), name, part.source(false)]);
            }
            for part in NativePart::shown(&entry.native, whole) {
                add(part.own, ["".into(), "".into(), format!("└ {}", part.words()), "".into()]);
            }
        }
        section
    }
}
