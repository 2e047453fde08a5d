//! What the gate has found, for a person.

use sgxprof_core::event::Event;

use super::{Check, Gate, Limit, Outcome, Subject};
use crate::diff::Diff;
use crate::diff::basis::{Basis, BasisKind};
use crate::diff::noise::{Change, Verdict};
use crate::diff::words::ABSENT;
use crate::model::Unit;
use crate::report::section::{Column, Section};

/// A sentence names so many failures.
const NAMED: usize = 3;
/// A total that has fallen below this share of what it was gets a warning.
const SUSPECT_SHARE: f64 = 0.1;

impl Check {
    fn measure(&self) -> String {
        match (&*self.event, self.unit) {
            ("off-cpu", _) => "sleeping time".into(),
            ("aex", _) => "aex count by faults and exceptions".into(),
            (event, Unit::Nanoseconds) => format!("{event} time"),
            (event, _) => format!("{event} count"),
        }
    }

    fn growth(&self) -> String {
        if self.old == 0.0 && self.new_callee.is_some() {
            return "grew".into();
        }
        Change { old: Some(self.old), new: Some(self.new), verdict: Some(Verdict::Grew) }.words()
    }

    fn callees(&self) -> Option<String> {
        let with_all =
            (self.kind == Subject::FunctionWithCallees).then(|| "with its callees".into());
        self.new_callee.as_ref().map(|name| format!("mostly in its new callee {name}")).or(with_all)
    }

    fn words(&self) -> String {
        let of = self.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let callees = self.callees().map(|words| format!(", {words}")).unwrap_or_default();
        format!("{}{of} ({}{callees})", self.measure(), self.growth())
    }
}

/// Returns the sentences on what could have kept a regression from showing.
pub(super) fn warnings(diff: &Diff, limit: Limit, checks: &[Check]) -> Vec<String> {
    let per_second = (diff.basis.kind == BasisKind::PerSecond).then(|| {
        "Figures are per second, in which a program that is always busy cannot grow. For such a \
         program, record whole runs, or give the work of each with --per."
            .into()
    });
    let of_cpu = checks
        .iter()
        .filter(|it| !it.failed && it.event == diff.profiles[0].event_name(Event::Cpu));
    let of_cpu = of_cpu.filter_map(|check| match check.words() {
        words if limit.is_exceeded_by_total([check.old, check.new]) => Some(format!(
            "The {words} is above the limit, but within noise. Longer runs can show less growth."
        )),
        words if check.new < SUSPECT_SHARE * check.old => Some(format!(
            "The {words} has nearly vanished. Check that the new run did all its work."
        )),
        _ => None,
    });
    per_second.into_iter().chain(of_cpu).collect()
}

impl Gate {
    /// One sentence with the outcome and its causes.
    pub fn sentence(&self) -> String {
        let failed = self.checks.iter().filter(|check| check.failed);
        let mut causes = Vec::from_iter(failed.clone().take(NAMED).map(Check::words));
        causes.extend(failed.count().checked_sub(NAMED + 1).map(|n| format!("{} more", n + 1)));
        if self.outcome == Outcome::Undecided {
            let deciding =
                self.not_judged.iter().filter(|it| it.required || self.checks.is_empty());
            causes.extend(deciding.map(|it| format!("{}: {}", it.event, it.reason)));
        }
        match causes.is_empty() {
            true => format!("{}.", self.title()),
            false => format!("{}: {}.", self.title(), causes.join("; ")),
        }
    }

    /// The sentences on what a pass does not cover.
    pub fn caveats(&self) -> Vec<String> {
        let not_judged = self.not_judged.iter();
        let not_judged = not_judged.map(|it| format!("{} is not judged: {}.", it.event, it.reason));
        not_judged.chain(self.warnings.iter().cloned()).collect()
    }

    fn title(&self) -> String {
        let limit = self.limit.0;
        match self.outcome {
            Outcome::Passed => format!("Passed: nothing grew by more than {limit}%, beyond noise"),
            Outcome::Failed => format!("Failed, for growth of more than {limit}% beyond noise"),
            Outcome::Undecided => "Undecided, for lack of figures to compare".into(),
        }
    }

    /// All totals are shown, and up to `most` of the other failures.
    pub(in crate::diff) fn section(&self, basis: &Basis, most: usize) -> Section {
        let mut columns = vec![Column::text("result")];
        columns.extend(["old", "new", "change", "noise"].map(Column::figure));
        columns.extend([Column::text("figure"), Column::text("name"), Column::text("")]);
        let mut section = Section::new(self.title(), &columns);
        let mut parts = 0;
        for check in &self.checks {
            parts += usize::from(check.kind != Subject::Total);
            if check.kind != Subject::Total && parts > most {
                continue;
            }
            section.rows.push(vec![
                if check.failed { "FAILED" } else { "ok" }.into(),
                basis.figure(Some(check.old), check.unit),
                basis.figure(Some(check.new), check.unit),
                check.growth().trim_start_matches('~').into(),
                check.noise_percent.map_or(ABSENT.into(), |percent| format!("{percent:.0}%")),
                check.measure(),
                check.name.clone().unwrap_or_default(),
                check.callees().unwrap_or_default(),
            ]);
        }
        if parts > most {
            section.notes.push(format!("{} more failed; -n 0 shows all.", parts - most));
        }
        if !self.checks.is_empty() {
            section.notes.push(format!(
                "Figures are {}. Unchanged runs can differ by the noise, so less growth passes \
                 whatever the limit.",
                basis.words
            ));
        }
        section.notes.extend(self.caveats());
        section
    }
}
