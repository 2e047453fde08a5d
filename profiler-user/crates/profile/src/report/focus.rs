//! The callers, callees and lines of one function.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, bail};
use itertools::Itertools;
use serde::Serialize;
use sgxprof_core::text::percent;

use super::functions::FunctionRow;
use super::section::{Column, Section};
use crate::aggregate::{SelfAndTotal, StackFrame};
use crate::model::{EventProfile, FrameId, Function, FunctionId, SourceLine, Stacks, Weight};

const SUGGESTIONS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FocusView {
    Callers,
    Callees,
    Lines,
}

/// The callers, the callees or the lines of one function.
#[derive(Debug, Serialize)]
pub struct Focus<'a> {
    view: FocusView,
    function: &'a str,
    total: Weight,
    entries: Vec<FunctionRow<'a>>,
}

/// The functions that occur, by their total weight and then by their own.
fn by_weight<'a>(sampled: &EventProfile, stacks: &'a Stacks) -> Vec<&'a Function> {
    let mut sums = vec![SelfAndTotal::default(); stacks.functions().len()];
    for (number, cell) in sampled.cells.iter().enumerate() {
        for shown in stacks.shown(cell.stack) {
            sums[shown.frame.function.index()].add(number, cell.weight, shown.depth == 0);
        }
    }
    let used = sums.iter().zip(stacks.functions()).filter(|(sum, _)| sum.total.samples > 0);
    let ranked = used.map(|(sum, function)| (Reverse((sum.total.value, sum.own.value)), function));
    ranked.sorted().map(|(_, function)| function).collect()
}

/// The function that a user means: by its name, its last part, or any part that only one has. An
/// application's functions go before its interpreter's.
pub(crate) fn find_function<'a>(
    wanted: &str,
    sampled: &EventProfile,
    stacks: &'a Stacks,
) -> Result<&'a Function> {
    let given = wanted.trim().trim_end_matches(" (inlined)");
    let wanted = given.trim_end_matches("()");
    let functions = by_weight(sampled, stacks);
    let ends_in =
        |name: &str, end| name.strip_suffix(end).is_some_and(|rest| rest.ends_with([':', '.']));
    let tests: [&dyn Fn(&Function) -> bool; 5] = [
        &|function| &*function.name == given,
        &|function| &*function.identity.name == wanted,
        &|function| ends_in(&function.name, given),
        &|function| ends_in(&function.identity.name, wanted),
        &|function| function.name.to_lowercase().contains(&wanted.to_lowercase()),
    ];
    for test in tests {
        let mut found = functions.iter().copied().filter(|function| test(function)).collect_vec();
        if found.iter().any(|function| function.is_application) {
            found.retain(|function| function.is_application);
        }
        match found.iter().map(|function| &*function.name).unique().collect_vec()[..] {
            [] => {}
            [_] => return Ok(found[0]),
            ref several => bail!(
                "{} functions match `{wanted}`; name one, such as {}",
                several.len(),
                several[..several.len().min(SUGGESTIONS)].join(", ")
            ),
        }
    }
    bail!("no sample has a function like `{wanted}`; `sgxprof report -n 100` lists more of them")
}

/// The depth of the frame that counts as the caller of the one at `depth`, in a stack of `len` frames.
/// The interpreter's frames between two functions of an application tell nothing.
fn caller<'a>(depth: usize, len: usize, function_at: impl Fn(usize) -> &'a Function) -> usize {
    let mut callers = (depth + 1..len).filter(|_| function_at(depth).is_application);
    callers.find(|at| function_at(*at).is_application).unwrap_or(depth + 1)
}

/// The same for its callee. An application calls its own next function, or else the first one outside
/// the interpreter, or else the first that has a name.
fn callee<'a>(
    depth: usize,
    len: usize,
    function_at: impl Fn(usize) -> &'a Function,
) -> Option<usize> {
    let direct = depth.checked_sub(1)?;
    if !function_at(depth).is_application {
        return Some(direct);
    }
    let interpreter = (depth..len).map(&function_at).find(|function| !function.is_application);
    let is_outside = |function: &Function| interpreter.is_none_or(|it| it.image != function.image);
    let tests: [&dyn Fn(&Function) -> bool; 3] =
        [&|function| function.is_application, &is_outside, &|function| !function.is_nameless()];
    let first = |test: &&dyn Fn(&Function) -> bool| (0..depth).rfind(|at| test(function_at(*at)));
    tests.iter().find_map(first).or(Some(direct))
}

impl<'a> Focus<'a> {
    pub fn new(
        view: FocusView,
        wanted: &str,
        sampled: &EventProfile,
        stacks: &'a Stacks,
        most: usize,
    ) -> Result<Self> {
        let Function { name: function, is_application, .. } =
            find_function(wanted, sampled, stacks)?;
        let is_it =
            |known: &Function| (&known.name, &known.is_application) == (function, is_application);
        let is_it = Vec::from_iter(stacks.functions().iter().map(is_it));
        // Callers go by the line of their call, and callees by their names.
        type Key<'b> = (FunctionId, Option<&'b SourceLine>);
        let mut sums: BTreeMap<Key, (FrameId, SelfAndTotal)> = BTreeMap::new();
        let (mut total, mut frames) = (Weight::default(), Vec::new());
        for (index, cell) in sampled.cells.iter().enumerate() {
            frames.clear();
            frames.extend(stacks.shown(cell.stack).map(|shown| shown.id));
            let depths =
                (0..frames.len()).filter(|depth| is_it[stacks[frames[*depth]].function.index()]);
            if depths.clone().next().is_some() {
                total += cell.weight;
            }
            // As in the top functions, inlined code is also the own work of the function that holds it.
            let owner = stacks.blame(cell.stack).map(|blame| blame.owner.depth);
            let end = stacks.before_markers(cell.stack).next().map(|shown| shown.depth);
            for depth in depths {
                let function_at = |at: usize| &stacks[stacks[frames[at]].function];
                let shown = match view {
                    FocusView::Callers => Some(caller(depth, frames.len(), function_at)),
                    FocusView::Callees => callee(depth, frames.len(), function_at),
                    FocusView::Lines => Some(depth),
                };
                let Some(&frame) = shown.and_then(|at| frames.get(at)) else { continue };
                let line = stacks[frame].source.as_ref().filter(|_| view != FocusView::Callees);
                let key = (stacks[frame].function, line);
                let (_, sum) = sums.entry(key).or_insert((frame, SelfAndTotal::default()));
                let inner = shown.min(Some(depth));
                sum.add(index, cell.weight, inner == end || inner == owner);
            }
        }
        let entry = |(frame, sum)| {
            let row = FunctionRow::new(stacks, frame, sum);
            if view == FocusView::Callees { row.without_line() } else { row }
        };
        let entries = sums.into_values().map(entry).sorted_by_key(|row| Reverse(row.total.value));
        let entries = entries.take(most).collect();
        Ok(Self { view, function, total, entries })
    }

    pub fn section(&self, sampled: &EventProfile) -> Section {
        let (side, last) = match self.view {
            FocusView::Callers => ("Callers", [Column::text("caller"), Column::extra("call")]),
            FocusView::Callees => ("Callees", [Column::text("callee"), Column::extra("image")]),
            FocusView::Lines => ("Hot lines", [Column::text("line"), Column::extra("")]),
        };
        let whole = self.total.value;
        let (total, share) = (sampled.unit.text(whole), percent(whole, sampled.total.value));
        let title = format!("{side} of {}, whose total is {total} ({share})", self.function);
        let row = |entry: &FunctionRow| {
            let [total, own] =
                [entry.total, entry.own].map(|weight| sampled.unit.text(weight.value));
            let [first, second] = match self.view {
                FocusView::Lines if entry.line.is_none() => {
                    ["(no line)".into(), entry.image.into()]
                }
                FocusView::Lines => [entry.source(true), String::new()],
                _ => [entry.shown_name(), entry.source(false)],
            };
            vec![percent(entry.total.value, whole), total, own, first, second]
        };
        let note = match self.view {
            FocusView::Lines
                if self.entries.iter().all(|row| row.line.is_none() && !row.application) =>
            {
                Some(
                    "No line is known. Build with -g, or name the file with its DWARF with --image.",
                )
            }
            _ if self.entries.is_empty() => Some("The samples show none."),
            _ => None,
        };
        Section {
            rows: self.entries.iter().map(row).collect(),
            notes: note.into_iter().map(String::from).collect(),
            ..Section::with_figures(title, &["share", "total", "self"], &last)
        }
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::event::Event;

    use super::*;
    use crate::model::Profile;

    fn seen(view: FocusView, wanted: &str) -> Result<Vec<(String, u64, u64)>> {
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
            .map(|row| (row.name.into(), row.own.samples, row.total.samples))
            .collect())
    }

    #[test]
    fn recursion_counts_once() {
        let rows = |view| seen(view, "sort").unwrap();
        assert_eq!(rows(FocusView::Callers), [("main".into(), 0, 9), ("app::sort".into(), 3, 9)]);
        assert_eq!(
            rows(FocusView::Callees),
            [("app::sort".into(), 3, 9), ("compare".into(), 6, 6)]
        );
        assert_eq!(rows(FocusView::Lines), [("app::sort".into(), 3, 9)]);
    }

    #[test]
    fn a_name_must_mean_one_function() {
        assert!(seen(FocusView::Callers, "COMP()").is_ok());
        assert!(
            seen(FocusView::Callers, "or").unwrap_err().to_string().contains("app::sort, resort")
        );
        assert!(seen(FocusView::Callers, "absent").is_err());
    }
}
