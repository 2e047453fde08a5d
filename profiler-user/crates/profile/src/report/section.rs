//! The parts of a report as words and tables, for the terminal and for the page alike.

use std::fmt::Write;

use itertools::Itertools;
use serde::Serialize;
use sgxprof_core::text::printable;
use sgxprof_os::terminal::Screen;
use unicode_width::UnicodeWidthStr;

use crate::text_width::{shortened, wrapped};

/// A column of text is cut to no less than this.
const MIN_TEXT_WIDTH: usize = 16;
const INDENT: &str = "  ";

/// Every string is plain text, and may hold any character.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Section {
    pub title: String,
    pub columns: Vec<Column>,
    /// Each row has a cell for each column.
    pub rows: Vec<Vec<String>>,
    /// Sentences that follow the table.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Column {
    pub heading: &'static str,
    pub kind: ColumnKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnKind {
    /// It is set flush right, and never cut.
    Figure,
    Text,
    /// Text that a narrow terminal goes without.
    Extra,
}

impl Column {
    pub const fn figure(heading: &'static str) -> Self {
        Self { heading, kind: ColumnKind::Figure }
    }

    pub const fn text(heading: &'static str) -> Self {
        Self { heading, kind: ColumnKind::Text }
    }

    pub const fn extra(heading: &'static str) -> Self {
        Self { heading, kind: ColumnKind::Extra }
    }
}

impl Section {
    pub fn new(title: impl Into<String>, columns: &[Column]) -> Self {
        Self { title: title.into(), columns: columns.into(), ..Self::default() }
    }

    /// A table whose first columns are figures.
    pub fn with_figures(
        title: impl Into<String>,
        figures: &[&'static str],
        rest: &[Column],
    ) -> Self {
        let figures = Vec::from_iter(figures.iter().copied().map(Column::figure));
        Self::new(title, &[&figures, rest].concat())
    }

    pub fn without_empty_columns(mut self) -> Self {
        for at in (0..self.columns.len()).rev() {
            if self.rows.iter().all(|row| row[at].is_empty()) {
                self.columns.remove(at);
                self.rows.iter_mut().for_each(|row| drop(row.remove(at)));
            }
        }
        self
    }

    /// The sections one below the other, within the screen's width.
    pub fn text(sections: &[Self], screen: Screen) -> String {
        sections.iter().map(|section| section.own_text(screen)).join("\n")
    }

    fn own_text(&self, screen: Screen) -> String {
        let mut out = String::new();
        for line in wrapped(&printable(&self.title), screen.width) {
            let _ = writeln!(out, "{}", screen.bold(&line));
        }
        let inner = screen.width.saturating_sub(INDENT.len());
        for (index, line) in self.table(inner).iter().enumerate() {
            let line = if index == 0 { screen.dim(line) } else { line.clone() };
            let _ = writeln!(out, "{INDENT}{line}");
        }
        for note in &self.notes {
            let lines = wrapped(&printable(note), inner.saturating_sub(INDENT.len()));
            let _ = writeln!(out, "{INDENT}{}", lines.join(&format!("\n{INDENT}{INDENT}")));
        }
        out
    }

    fn table(&self, room: usize) -> Vec<String> {
        if self.rows.is_empty() {
            return Vec::new();
        }
        let headings = self.columns.iter().map(|column| column.heading.to_owned()).collect();
        let rows = self.rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect());
        let rows: Vec<Vec<_>> = [headings].into_iter().chain(rows).collect();
        let widths = self.widths(&rows, room);
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&self.columns).zip(&widths).filter(|(_, width)| **width > 0);
            let mut cells = cells.map(|((cell, column), width)| {
                let cell = shortened(cell, *width);
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if column.kind == ColumnKind::Figure { padding + &cell } else { cell + &padding }
            });
            cells.join(INDENT).trim_end().to_owned()
        };
        rows.iter().map(line).collect()
    }

    /// A column that is empty or has no room gets 0.
    fn widths(&self, rows: &[Vec<String>], room: usize) -> Vec<usize> {
        let widest = |rows: &[Vec<String>], at: usize| {
            rows.iter().map(|row| row[at].width()).fold(0, usize::max)
        };
        let is_used = |at: usize| widest(&rows[1..], at) > 0;
        let natural = |at: usize| if is_used(at) { widest(rows, at) } else { 0 };
        let mut widths = Vec::from_iter((0..self.columns.len()).map(natural));
        let excess = |widths: &[usize]| {
            let used: usize =
                widths.iter().filter(|width| **width > 0).map(|width| width + INDENT.len()).sum();
            used.saturating_sub(INDENT.len()).saturating_sub(room)
        };
        let of_kind =
            |kind| (0..self.columns.len()).rev().filter(move |at| self.columns[*at].kind == kind);
        let narrow = |widths: &mut Vec<usize>, kind, least: usize| {
            for at in of_kind(kind) {
                widths[at] -= excess(widths).min(widths[at].saturating_sub(least));
            }
        };
        // Names matter more than extras, but a very long one must not drive them all out.
        narrow(&mut widths, ColumnKind::Extra, 2 * MIN_TEXT_WIDTH);
        narrow(&mut widths, ColumnKind::Text, 3 * MIN_TEXT_WIDTH);
        for at in of_kind(ColumnKind::Extra) {
            widths[at] *= usize::from(excess(&widths) == 0);
        }
        narrow(&mut widths, ColumnKind::Text, MIN_TEXT_WIDTH);
        for at in of_kind(ColumnKind::Figure) {
            widths[at] *= usize::from(excess(&widths) == 0);
        }
        widths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_fits_any_width_and_keeps_names_as_text() {
        let columns = [Column::figure("self"), Column::text("function"), Column::extra("source")];
        let mut section = Section::new("Top functions", &columns);
        let name = format!("head::{}::tail\x1b[2J", "長い".repeat(40));
        section.rows.push(vec!["12.5%".into(), name, "src/main.rs:1".into()]);
        section.notes.push("word ".repeat(50));
        for width in 20..250 {
            let text = section.own_text(Screen { width, has_colour: false });
            assert!(text.lines().all(|line| line.width() <= width), "{width}:\n{text}");
            assert!(!text.contains('\x1b'));
            assert!(width < 80 || text.contains("12.5%  head::") && text.contains("main.rs:1"));
        }
    }
}
