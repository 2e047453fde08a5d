//! The callers, callees and lines of one function.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::aggregate::SelfAndTotal;
use anyhow::{Result, bail};
use serde::Serialize;
use sgxprof_core::text::percent;

use super::functions::{Entry, value};
use super::section::{Column, Section};
use crate::model::{
    EventProfile, FrameId, Function, FunctionId, SourceLine, Stacks, Usage, Weight,
};

const SUGGESTIONS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum View {
    Callers,
    Callees,
    Lines,
}

/// One function from one side.
#[derive(Debug, Serialize)]
pub struct Focus<'a> {
    view: View,
    function: &'a str,
    total: Weight,
    entries: Vec<Entry<'a>>,
}

/// The function that a user means: by its name, its last part, or any part that only one has.
fn find<'a>(wanted: &str, it: &EventProfile, stacks: &'a Stacks) -> Result<&'a str> {
    let given = wanted.trim().trim_end_matches(" (inlined)");
    let wanted = given.trim_end_matches("()");
    let mut usage = Usage::of(it, stacks);
    usage.sort_by_key(|it| Reverse(it.total.value));
    let functions = usage.iter().map(|it| &stacks[it.function]);
    let ends_in =
        |name: &str, end| name.strip_suffix(end).is_some_and(|it| it.ends_with([':', '.']));
    let tests: [&dyn Fn(&Function) -> bool; 5] = [
        &|it| &*it.name == given,
        &|it| &*it.identity.name == wanted,
        &|it| ends_in(&it.name, given),
        &|it| ends_in(&it.identity.name, wanted),
        &|it| it.name.to_lowercase().contains(&wanted.to_lowercase()),
    ];
    for test in tests {
        let mut seen = BTreeSet::new();
        let names = functions.clone().filter(|it| test(it)).map(|it| &*it.name);
        match Vec::from_iter(names.filter(|name| seen.insert(*name)))[..] {
            [] => {}
            [only] => return Ok(only),
            ref several => bail!(
                "{} functions match `{wanted}`; name one, such as {}",
                several.len(),
                several[..several.len().min(SUGGESTIONS)].join(", ")
            ),
        }
    }
    bail!("no sample has a function like `{wanted}`; `sgxprof report -n 100` lists more of them")
}

impl<'a> Focus<'a> {
    pub fn new(
        view: View,
        wanted: &str,
        it: &EventProfile,
        stacks: &'a Stacks,
        most: usize,
    ) -> Result<Self> {
        let function = find(wanted, it, stacks)?;
        let is_it = Vec::from_iter(stacks.functions().iter().map(|it| &*it.name == function));
        // Callers go by the line of their call, and callees by their names.
        type Key<'b> = (FunctionId, Option<&'b SourceLine>);
        let mut sums: BTreeMap<Key, (FrameId, SelfAndTotal)> = BTreeMap::new();
        let (mut total, mut frames) = (Weight::default(), Vec::new());
        for (index, cell) in it.cells.iter().enumerate() {
            frames.clear();
            frames.extend(stacks.walk(cell.stack));
            let depths =
                (0..frames.len()).filter(|depth| is_it[stacks[frames[*depth]].function.index()]);
            depths.clone().take(1).for_each(|_| total += cell.weight);
            // As in the top functions, inlined code is also the own work of the function that holds it.
            let holder = frames.iter().position(|it| !stacks[*it].is_inlined);
            for depth in depths {
                let shown = match view {
                    View::Callers => Some(depth + 1),
                    View::Callees => depth.checked_sub(1),
                    View::Lines => Some(depth),
                };
                let Some(&frame) = shown.and_then(|it| frames.get(it)) else { continue };
                let line = stacks[frame].source.as_ref().filter(|_| view != View::Callees);
                let (_, sum) = sums
                    .entry((stacks[frame].function, line))
                    .or_insert((frame, SelfAndTotal::default()));
                let inner = shown.min(Some(depth));
                sum.add(index, cell.weight, inner == Some(0) || inner == holder);
            }
        }
        let entry = |(frame, SelfAndTotal { own, total, .. })| match (
            view,
            Entry::new(stacks, frame, own, total),
        ) {
            (View::Callees, entry) => entry.without_line(),
            (_, entry) => entry,
        };
        let mut entries = Vec::from_iter(sums.into_values().map(entry));
        entries.sort_by_key(|it| Reverse(it.total.value));
        entries.truncate(most);
        Ok(Self { view, function, total, entries })
    }

    pub fn section(&self, it: &EventProfile) -> Section {
        let (side, last) = match self.view {
            View::Callers => ("Callers", [Column::text("caller"), Column::extra("call")]),
            View::Callees => ("Callees", [Column::text("callee"), Column::extra("image")]),
            View::Lines => ("Hot lines", [Column::text("line"), Column::extra("")]),
        };
        let whole = self.total.value;
        let title = format!(
            "{side} of {}, which has {} ({})",
            self.function,
            value(it.unit, whole),
            percent(whole, it.total.value)
        );
        let figures = ["share", "total", "self"].map(Column::figure);
        let row = |entry: &Entry| {
            let [total, own] = [entry.total, entry.own].map(|weight| value(it.unit, weight.value));
            let [first, second] = match self.view {
                View::Lines if entry.line.is_none() => ["(no line)".into(), entry.image.into()],
                View::Lines => [entry.source(true), String::new()],
                _ => [entry.shown_name(), entry.source(false)],
            };
            vec![percent(entry.total.value, whole), total, own, first, second]
        };
        let note = match self.view {
            View::Lines if self.entries.iter().all(|it| it.line.is_none()) => Some(
                "No line is known. Build with -g, or name the file with its DWARF with --image.",
            ),
            _ if self.entries.is_empty() => Some("No sample has one."),
            _ => None,
        };
        Section {
            rows: self.entries.iter().map(row).collect(),
            notes: note.into_iter().map(String::from).collect(),
            ..Section::new(title, &[&figures[..], &last].concat())
        }
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::event::Event;

    use super::*;
    use crate::model::Profile;

    fn seen(view: View, wanted: &str) -> Result<Vec<(String, u64, u64)>> {
        let profile = Profile::example(
            Event::Cpu,
            &[
                (&["main", "e:app::sort", "e:app::sort", "e:compare"], 6),
                (&["main", "e:app::sort", "e:app::sort", "e:app::sort"], 3),
                (&["main", "e:resort"], 1),
            ],
        );
        let focus = Focus::new(view, wanted, &profile.events[&Event::Cpu], &profile.stacks, 10)?;
        Ok(focus
            .entries
            .iter()
            .map(|it| (it.name.into(), it.own.samples, it.total.samples))
            .collect())
    }

    #[test]
    fn recursion_counts_once() {
        let rows = |view| seen(view, "sort").unwrap();
        assert_eq!(rows(View::Callers), [("main".into(), 0, 9), ("app::sort".into(), 3, 9)]);
        assert_eq!(rows(View::Callees), [("app::sort".into(), 3, 9), ("compare".into(), 6, 6)]);
        assert_eq!(rows(View::Lines), [("app::sort".into(), 3, 9)]);
    }

    #[test]
    fn a_name_must_mean_one_function() {
        assert!(seen(View::Callers, "COMP()").is_ok());
        assert!(seen(View::Callers, "or").unwrap_err().to_string().contains("app::sort, resort"));
        assert!(seen(View::Callers, "absent").is_err());
    }
}
