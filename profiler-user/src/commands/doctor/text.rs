//! The diagnosis as text. After a self-test, it leaves out most checks that are ok.

use sgxprof_core::text::{counted, printable};
use sgxprof_os::terminal::Screen;
use sgxprof_profile::text_width::wrapped;

use super::Diagnosis;
use super::check::{Check, Status};
use super::self_test::SelfTest;

const STATUS_WIDTH: usize = 13;
const NAME_WIDTH: usize = 18;
/// With less room than this beside its name, a finding goes below it.
const MIN_FINDING_WIDTH: usize = 40;
const NARROW_INDENT: usize = 2;

struct Page {
    screen: Screen,
    lines: Vec<String>,
}

pub fn of(diagnosis: &Diagnosis, screen: Screen) -> String {
    let mut page = Page { screen, lines: Vec::new() };
    page.paragraph(0, &format!("sgxprof {}", diagnosis.sgxprof));
    page.paragraph(0, &format!("CPU: {}", diagnosis.cpu));
    page.paragraph(0, &format!("Linux: {}", diagnosis.kernel));
    page.lines.push(String::new());
    let is_shown = |check: &&Check| {
        diagnosis.self_test.is_none() || check.status != Status::Ok || check.id == "sgx"
    };
    let checks = Vec::from_iter(diagnosis.checks.iter().filter(is_shown));
    for (index, check) in checks.iter().enumerate() {
        // A run of checks with one fix has it once, at its end.
        let is_last = checks.get(index + 1).is_none_or(|next| next.fix != check.fix);
        let fix = check.fix.as_deref().filter(|_| is_last);
        page.row(check.status, &check.id, &check.finding, fix);
    }
    for figure in diagnosis.self_test.iter().flat_map(|self_test| &self_test.figures) {
        page.row(figure.status, figure.id, &figure.text(), None);
    }
    page.lines.push(String::new());
    match &diagnosis.self_test {
        Some(self_test) => page.close_self_test(self_test),
        None => page.paragraph(0, &closing_counts(&diagnosis.checks)),
    }
    page.lines.join("\n") + "\n"
}

fn closing_counts(checks: &[Check]) -> String {
    let count = |status| checks.iter().filter(|check| check.status == status).count() as u64;
    let [ok, warnings, unchecked, failed] =
        [Status::Ok, Status::Warning, Status::NotChecked, Status::Failed].map(count);
    let warnings = counted(warnings, "warning");
    let next = if unchecked + failed == 0 { " Next: sudo sgxprof doctor --self-test" } else { "" };
    format!("{ok} ok, {warnings}, {failed} failed, {unchecked} not checked.{next}")
}

impl Page {
    fn paragraph(&mut self, indent: usize, text: &str) {
        let lines = wrapped(&printable(text), self.screen.width.saturating_sub(indent));
        self.lines.extend(lines.iter().map(|line| " ".repeat(indent) + line));
    }

    fn row(&mut self, status: Status, name: &str, finding: &str, fix: Option<&str>) {
        let (word, style) = match status {
            Status::Ok => ("ok", "32"),
            Status::Warning => ("warning", "33"),
            Status::NotChecked => ("not checked", "36"),
            Status::Failed => ("FAILED", "1;31"),
        };
        let head = self.screen.styled(style, word) + &" ".repeat(STATUS_WIDTH - word.len());
        let is_wide = self.screen.width >= STATUS_WIDTH + NAME_WIDTH + MIN_FINDING_WIDTH;
        let indent = if is_wide { STATUS_WIDTH + NAME_WIDTH } else { NARROW_INDENT };
        let first = self.lines.len();
        self.paragraph(indent, finding);
        match self.lines.get_mut(first).filter(|_| is_wide) {
            Some(line) => line.replace_range(..indent, &format!("{head}{name:NAME_WIDTH$}")),
            None => self.lines.insert(first, head + name),
        }
        if let Some(fix) = fix {
            self.paragraph(indent, &format!("Fix: {fix}"));
        }
    }

    fn close_self_test(&mut self, self_test: &SelfTest) {
        for note in &self_test.notes {
            self.paragraph(0, note);
        }
        let verdict = match self_test.status {
            Status::Ok | Status::Warning => "Self-test passed.",
            Status::Failed => "Self-test FAILED. Please paste all of this into a bug report.",
            Status::NotChecked if self_test.figures.is_empty() => "Self-test not run.",
            Status::NotChecked => "Self-test passed as far as it could run.",
        };
        self.paragraph(0, verdict);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::doctor::judge::tests::{checks, without_root};
    use crate::commands::doctor::machine::Machine;

    #[test]
    fn it_fits_the_screen_and_keeps_names_as_text() {
        let mut machine = Machine::default();
        machine.cpu.description = "Xeon\x1b[2J".into();
        let diagnosis = Diagnosis::new(&machine, checks(without_root), None);
        for width in 30..120 {
            let text = of(&diagnosis, Screen { width, has_colour: false });
            assert!(text.lines().all(|line| line.chars().count() <= width), "{width}:\n{text}");
            assert!(!text.contains('\x1b') && text.contains("not checked  event epc"), "{text}");
        }
        let coloured = of(&diagnosis, Screen { width: 80, has_colour: true });
        assert!(coloured.contains("\x1b[32mok\x1b[0m           sgx"), "{coloured}");
    }
}
