//! The table of functions.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;
use sgxprof_core::place::Place;
use sgxprof_core::text::{grouped, percent, time};

use super::section::{Column, Section};
use crate::aggregate::SelfAndTotal;
use crate::model::{EventProfile, FrameId, FunctionId, SourceLine, Stacks, Unit, Weight};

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
    pub fn new(stacks: &'a Stacks, frame: FrameId, own: Weight, total: Weight) -> Self {
        let (frame, function) = (&stacks[frame], &stacks[stacks[frame].function]);
        let (file, line) =
            frame.source.as_ref().map(|SourceLine { file, line }| (&**file, *line)).unzip();
        let (name, image) = (&*function.name, &*function.image);
        Self {
            name,
            place: function.place,
            image,
            inlined: frame.is_inlined,
            file,
            line,
            own,
            total,
            parts: Vec::new(),
        }
    }

    /// The functions that were not inlined, by their own weight, in which inlined code counts.
    pub fn top(sampled: &EventProfile, stacks: &'a Stacks) -> Vec<Self> {
        let mut by_frame = vec![SelfAndTotal::default(); stacks.frames().len()];
        let mut by_function = vec![SelfAndTotal::default(); stacks.functions().len()];
        let mut parts: FxHashMap<
            (FunctionId, FunctionId),
            (SelfAndTotal, FxHashMap<FrameId, u64>),
        > = FxHashMap::default();
        for (index, cell) in sampled.cells.iter().enumerate() {
            let mut called =
                stacks.walk(cell.stack).filter(|frame| !stacks[*frame].is_inlined).peekable();
            let Some(holder) = called.peek().map(|frame| stacks[*frame].function) else { continue };
            for (depth, frame) in called.enumerate() {
                by_frame[frame.index()].add(index, cell.weight, depth == 0);
                by_function[stacks[frame].function.index()].add(index, cell.weight, depth == 0);
            }
            for (depth, frame) in
                stacks.walk(cell.stack).take_while(|frame| stacks[*frame].is_inlined).enumerate()
            {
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
            Some(Self::new(stacks, best?.2, sum.own, sum.total))
        };
        let mut entries = Vec::from_iter(hottest.into_iter().zip(by_function).map(entry));
        for ((holder, _), (sampled, lines)) in
            parts.into_iter().filter(|(_, (sum, _))| sum.own.samples > 0)
        {
            let frame =
                lines.into_iter().max_by_key(|(frame, value)| (*value, *frame)).map(|line| line.0);
            let part = frame.map(|frame| Self::new(stacks, frame, sampled.own, sampled.total));
            if let Some(entry) = &mut entries[holder.index()] {
                entry.parts.extend(part);
            }
        }
        let rank = |row: &Self| (Reverse((row.own.value, row.total.value)), row.name, row.image);
        let mut entries = Vec::from_iter(entries.into_iter().flatten());
        for entry in &mut entries {
            entry.parts.sort_by_key(rank);
        }
        entries.sort_by_key(rank);
        entries
    }

    pub fn without_line(self) -> Self {
        Self { file: None, line: None, ..self }
    }

    pub fn shown_name(&self) -> String {
        format!("{}{}", self.name, if self.inlined { " (inlined)" } else { "" })
    }

    pub fn source(&self, has_folder: bool) -> String {
        let Some((file, line)) = self.file.zip(self.line) else { return self.image.into() };
        format!(
            "{}:{line}",
            if has_folder { file } else { file.rsplit('/').next().unwrap_or(file) }
        )
    }

    pub fn section(title: String, entries: &[Self], sampled: &EventProfile) -> Section {
        let amount = Column::figure(if sampled.unit == Unit::Count { "count" } else { "time" });
        let [own, total] = ["self", "total"].map(Column::figure);
        let columns = [
            own,
            amount,
            total,
            Column::text("place"),
            Column::text("function"),
            Column::extra("source"),
        ];
        let row = |entry: &Self| {
            let [own, total] =
                [entry.own, entry.total].map(|weight| percent(weight.value, sampled.total.value));
            let place = format!("{:?}", entry.place).to_lowercase();
            vec![
                own,
                value(sampled.unit, entry.own.value),
                total,
                place,
                entry.shown_name(),
                entry.source(false),
            ]
        };
        let with_parts = |entry: &Self| {
            let parts =
                entry.parts.iter().take(SHOWN_PARTS).filter(|part| {
                    part.own.value as f64 >= PART_SHARE * sampled.total.value as f64
                });
            let parts = parts.map(|part| {
                let mut cells = row(part);
                (cells[2], cells[3], cells[4]) =
                    (String::new(), String::new(), format!("└ {}", cells[4]));
                cells
            });
            Vec::from_iter([row(entry)].into_iter().chain(parts))
        };
        Section {
            rows: entries.iter().flat_map(with_parts).collect(),
            ..Section::new(title, &columns)
        }
    }
}

pub fn value(unit: Unit, value: u64) -> String {
    if unit == Unit::Count { grouped(value) } else { time(value) }
}
