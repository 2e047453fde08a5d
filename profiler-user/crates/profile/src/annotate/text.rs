//! An annotation as tables.

use std::path::Path;

use itertools::Itertools;
use sgxprof_core::text::{counted, percent};

use super::listing::{Instruction, Listing};
use super::samples::Sampled;
use super::{Annotation, Line};
use crate::report::section::{Column, Section};

const HOT_LINES: usize = 10;
/// A listing of more instructions leaves out those that are far from any sample.
const SHORT_LISTING: usize = 60;
const CONTEXT: usize = 4;
const NO_LINE: &str = "(no line)";

impl Annotation<'_> {
    pub fn sections(&self, shows_all: bool) -> Vec<Section> {
        let mut sections = vec![self.hot_lines(shows_all)];
        sections.extend(self.listings.iter().map(|listing| self.listing(listing, shows_all)));
        if !self.notes.is_empty() {
            sections.push(Section { notes: self.notes.clone(), ..Section::new("Notes", &[]) });
        }
        sections
    }

    /// The columns `self` and `callees`. The first is a share of `whole`, with perf's two decimals.
    fn figures(&self, part: Sampled, whole: Sampled) -> [String; 2] {
        let share =
            || format!("{:.2}%", 100.0 * part.own.value as f64 / whole.own.value.max(1) as f64);
        [
            (part.own.samples > 0).then(share),
            (part.callees.samples > 0).then(|| self.unit.text(part.callees.value)),
        ]
        .map(Option::unwrap_or_default)
    }

    fn hot_lines(&self, shows_all: bool) -> Section {
        let Sampled { own, callees } = self.sampled;
        let mut title = format!(
            "{}: self {} ({} of {}, {})",
            self.function,
            self.unit.text(own.value),
            percent(own.value, self.event_total.value),
            self.event,
            counted(own.samples, "sample"),
        );
        if callees.samples > 0 {
            title += &format!(", and {} in its callees", self.unit.text(callees.value));
        }
        let heaviest =
            |line: &&Line| std::cmp::Reverse(line.sampled.own.value + line.sampled.callees.value);
        let most = if shows_all || self.listings.is_empty() { usize::MAX } else { HOT_LINES };
        let row = |line: &Line| {
            let [own, callees] = self.figures(line.sampled, self.sampled);
            vec![
                own,
                callees,
                place(line.file.as_deref(), line.line).unwrap_or(NO_LINE.into()),
                line.source.clone().unwrap_or_default(),
            ]
        };
        let columns = [Column::text("hottest lines"), Column::text("")];
        Section {
            rows: self.lines.iter().sorted_by_key(heaviest).take(most).map(row).collect(),
            ..Section::with_figures(title, &["self", "callees"], &columns)
        }
    }

    fn listing(&self, listing: &Listing, shows_all: bool) -> Section {
        let Listing { function, image, place, sampled, instructions } = listing;
        let title = format!(
            "Instructions in {function} ({image}, {}): self {}",
            place.name(),
            self.unit.text(sampled.own.value)
        );
        let is_shown = |at: usize| {
            let near =
                &instructions[at.saturating_sub(CONTEXT)..instructions.len().min(at + CONTEXT + 1)];
            shows_all
                || instructions.len() <= SHORT_LISTING
                || near.iter().any(|it| !it.sampled.is_empty())
        };
        let remark = |text: String| vec![String::new(), String::new(), String::new(), text];
        let mut rows = Vec::new();
        for (is_shown, run) in &(0..instructions.len()).chunk_by(|at| is_shown(*at)) {
            if !is_shown {
                let count = counted(run.count() as u64, "instruction");
                rows.push(remark(format!("    ({count} without samples)")));
                continue;
            }
            let mut latest = None;
            for instruction in run.map(|at| &instructions[at]) {
                let heading = source_heading(instruction);
                if heading != latest {
                    rows.push(remark(heading.clone().unwrap_or(NO_LINE.into())));
                    latest = heading;
                }
                let [own, callees] = self.figures(instruction.sampled, *sampled);
                let address = format!("{:x}", instruction.address.0);
                rows.push(vec![own, callees, address, format!("    {}", instruction.text)]);
            }
        }
        Section {
            rows,
            ..Section::with_figures(title, &["self", "callees", "address"], &[Column::text("code")])
        }
    }
}

fn place(file: Option<&str>, line: Option<u32>) -> Option<String> {
    Some(format!("{}:{}", Path::new(file?).file_name()?.display(), line?))
}

fn source_heading(instruction: &Instruction) -> Option<String> {
    let at = place(instruction.file.as_deref(), instruction.line)?;
    let inlined = instruction.inlined.as_ref().map(|name| format!("(in {name})"));
    Some([Some(at), instruction.source.clone(), inlined].into_iter().flatten().join("  "))
}
