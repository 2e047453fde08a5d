//! What the gate has found, for a person.

use super::{Check, Gate, Outcome, Subject};
use crate::diff::basis::Basis;
use crate::diff::noise::{Change, Verdict};
use crate::diff::words::ABSENT;
use crate::model::Unit;
use crate::report::section::{Column, Section};

/// A sentence names so many failures.
const NAMED: usize = 3;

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
        Change { old: Some(self.old), new: Some(self.new), verdict: Some(Verdict::Grew) }.words()
    }

    fn callees(&self) -> Option<String> {
        let with_all =
            (self.kind == Subject::FunctionWithCallees).then(|| "with its callees".into());
        self.new_callee.as_ref().map(|name| format!("mostly in the new {name}")).or(with_all)
    }

    fn words(&self) -> String {
        let of = self.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let callees = self.callees().map(|words| format!(", {words}")).unwrap_or_default();
        format!("{}{of} ({}{callees})", self.measure(), self.growth())
    }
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
