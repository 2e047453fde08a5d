//! Draws a view.

use ratatui::Frame;
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use sgxprof_core::place::Place;

use super::columns::Column;
use super::snapshot::{Row, Snapshot};
use super::text;
use super::text::Table;
use super::view::{OpenedRow, View};

const TABLE_KEYS: &str = "q quit  ? help  Enter functions  j/k move  </> sort  r reverse";
const FUNCTION_KEYS: &str = "q quit  ? help  Esc back  j/k scroll  s by self or total";

const HELP: &str = "\
Up Down j k   move; also PgUp, PgDn, Home and End
Enter, Esc    show the hottest functions, and go back
< >           sort by the previous or next column; r reverses
c x o i m p   sort by CPU, exits, OCALLs, page-ins, EPC or PID
s             sort functions by their own or their total time
q, Ctrl-C     quit

CPU%          the process's time, in percent of one CPU
ENCL%         its time in enclave code, in percent of one CPU
EXIT/s        exits for interrupts and faults (AEX), without sgxprof's own
OCALL/s       calls out of the enclave; ECALL/s are those into it
PGIN/s        evicted pages that had to be loaded into the EPC again
SIZE          the size of the enclave's address range
IN EPC        its memory that is in the EPC now, and not paged out
SELF% TOTAL%  the time in a function, and with all that it calls
-             not measured, for the reason below the table";

/// On a lower screen, the title and the keys make room for rows.
const FULL_HEIGHT: usize = 6;

const BOLD: Style = Style::new().bold();
const MARKED: Style = Style::new().reversed();

struct Canvas {
    width: usize,
    height: usize,
    has_colour: bool,
}

pub fn draw(frame: &mut Frame, view: &mut View, has_colour: bool) {
    let area = frame.area();
    let is_full = usize::from(area.height) >= FULL_HEIGHT;
    let height = usize::from(area.height) - if is_full { 2 } else { 0 };
    let canvas = Canvas { width: area.width.into(), height, has_colour };
    let (mut lines, keys) = match (&view.snapshot, &mut view.opened) {
        _ if view.shows_help => (HELP.lines().map(Line::from).collect(), "q quit  any key back"),
        (None, _) => (vec!["Measuring...".into()], TABLE_KEYS),
        (Some(snapshot), Some(opened)) => {
            (canvas.functions(snapshot, opened, &mut view.page), FUNCTION_KEYS)
        }
        (Some(_), None) => (canvas.enclaves(view), TABLE_KEYS),
    };
    lines.resize(height, Line::default());
    if is_full {
        let title = view.snapshot.as_ref().map_or("sgxprof top".into(), text::title);
        lines.insert(0, Line::styled(title, BOLD));
        lines.push(Line::styled(keys, canvas.coloured(Color::Cyan)));
    }
    for (line, row) in lines.into_iter().zip(area.rows()) {
        frame.render_widget(line, row);
    }
}

impl Canvas {
    fn coloured(&self, colour: Color) -> Style {
        if self.has_colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn enclaves(&self, view: &mut View) -> Vec<Line<'static>> {
        let Some(snapshot) = &view.snapshot else { return Vec::new() };
        let (rows, cursor) = (view.order.apply(snapshot), view.cursor());
        let table = Table::new(&rows, view.order.column, self.width);
        // There may be room only for the reasons of the row at the cursor.
        let from_cursor = [&rows[cursor..], &rows[..cursor]].concat();
        let notes = self.notes(snapshot, &table, &from_cursor, rows.len() + 1);
        view.page = self.height.saturating_sub(1 + notes.len());
        let lowest = (cursor + 1).saturating_sub(view.page.max(1));
        view.first_row =
            view.first_row.min(rows.len().saturating_sub(view.page)).clamp(lowest, cursor);

        let headings = table.line(|column| column.heading().into());
        let mut lines = vec![self.headings(&headings, view.order.column.heading())];
        for (index, row) in rows.iter().enumerate().skip(view.first_row).take(view.page) {
            let style = if index == cursor { MARKED } else { Style::new() };
            lines.push(Line::styled(table.line(|column| column.cell(row)), style));
        }
        if rows.is_empty() {
            lines = text::wrap(text::NO_ENCLAVE, self.width).into_iter().map(Line::from).collect();
        }
        lines.resize(self.height - notes.len(), Line::default());
        [lines, notes].concat()
    }

    /// Marks the heading `sorted_by` in a line of headings.
    fn headings(&self, line: &str, sorted_by: &'static str) -> Line<'static> {
        let bold = |text: &str| Span::styled(text.to_owned(), BOLD);
        let Some((before, after)) = line.split_once(sorted_by) else { return bold(line).into() };
        let marked = Span::styled(sorted_by, self.coloured(Color::Cyan).bold().underlined());
        Line::from_iter([bold(before), marked, bold(after)])
    }

    /// They get the lines that `others` leave, and at least a third.
    fn notes(
        &self,
        snapshot: &Snapshot,
        table: &Table,
        rows: &[&Row],
        others: usize,
    ) -> Vec<Line<'static>> {
        let room = self.height.saturating_sub(others).max(self.height / 3);
        let notes = text::notes(snapshot, table, rows);
        let lines = notes.iter().flat_map(|note| text::wrap(note, self.width)).take(room);
        lines.map(|line| Line::styled(line, self.coloured(Color::Yellow))).collect()
    }

    fn functions(
        &self,
        snapshot: &Snapshot,
        opened: &mut OpenedRow,
        page: &mut usize,
    ) -> Vec<Line<'static>> {
        let row = &opened.row;
        let table = Table::new(&[row], Column::Cpu, self.width);
        let (mut lines, mut notes) = (Vec::new(), Vec::new());
        if opened.has_ended {
            let name = Column::Process.cell(row);
            let end =
                format!("Ended: {} {}. These were its last samples.", row.id.pid, name.trim());
            lines.push(Line::styled(end, self.coloured(Color::Yellow).bold()));
        } else if self.height >= FULL_HEIGHT {
            lines.push(Span::styled(table.line(|column| column.heading().into()), BOLD).into());
            lines.push(table.line(|column| column.cell(row)).into());
            notes = self.notes(snapshot, &table, &[row], self.height);
        }
        if self.height >= 2 * FULL_HEIGHT {
            lines.push(Line::default());
        }
        if self.height >= FULL_HEIGHT || row.hot.samples == 0 {
            lines.push(text::caption(row).into());
        }

        let shares = text::ranked(&row.hot, opened.by_total);
        *page = self.height.saturating_sub(lines.len() + 1 + notes.len());
        opened.first_function = opened.first_function.min(shares.len().saturating_sub(*page));
        let shown = Vec::from_iter(shares.into_iter().skip(opened.first_function).take(*page));
        let mut texts = text::functions(&shown, self.width).into_iter();
        if let Some(heading) = texts.next().filter(|_| !shown.is_empty()) {
            lines.push(self.headings(&heading, if opened.by_total { "TOTAL%" } else { "SELF%" }));
        }
        lines.extend(texts.zip(shown).map(|(text, share)| match share.function.place {
            Place::Enclave => Line::styled(text, self.coloured(Color::Green)),
            Place::Kernel => Line::styled(text, self.coloured(Color::Magenta)),
            _ => Line::from(text),
        }));
        lines.resize(self.height - notes.len(), Line::default());
        [lines, notes].concat()
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::buffer::Buffer;
    use ratatui::crossterm::event::KeyCode;
    use ratatui::style::Modifier;

    use super::*;
    use crate::commands::top::snapshot::example;
    use crate::commands::top::view::Response;

    fn view(snapshot: Snapshot, keys: &[KeyCode]) -> View {
        let mut view = View::default();
        view.update(snapshot);
        for key in keys {
            assert_eq!(view.press((*key).into()), Response::Draw);
        }
        view
    }

    fn drawn(view: &mut View, width: u16, height: u16, has_colour: bool) -> Buffer {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| draw(frame, view, has_colour)).unwrap().buffer.clone()
    }

    fn lines(buffer: &Buffer) -> Vec<String> {
        let rows = buffer.content.chunks(buffer.area.width.into());
        rows.map(|row| String::from_iter(row.iter().map(|cell| cell.symbol())).trim_end().into())
            .collect()
    }

    #[test]
    fn the_table_marks_the_cursor_and_explains_its_dashes() {
        let screen = drawn(&mut view(example::snapshot(), &[KeyCode::Down]), 72, 8, true);
        let expected = [
            "sgxprof top  0:01:15  3 enclaves  EPC 93 MiB  499 Hz",
            "  PID PROCESS   MODE   CPU% ENCL% EXIT/s OCALL/s PGIN/s  SIZE  IN EPC",
            "  300 python3   debug 180.0 135.0    250  12,346      0 1 GiB 1.5 MiB",
            "   20 redis     debug  40.0  30.0    250  12,346      0 1 GiB 1.5 MiB",
            r"    7 idle\u{7} prod    0.0   0.0      0       -      0 1 GiB 1.5 MiB",
            "",
            "- OCALL/s of 7: the runtime is unknown",
            TABLE_KEYS,
        ];
        assert_eq!(lines(&screen), expected);
        let marked = (0..8).filter(|y| screen[(0, *y)].modifier.contains(Modifier::REVERSED));
        assert_eq!(Vec::from_iter(marked), [3]);
        let underlined =
            screen.content.iter().filter(|cell| cell.modifier.contains(Modifier::UNDERLINED));
        assert_eq!(String::from_iter(underlined.map(|cell| cell.symbol())), "CPU%");
    }

    #[test]
    fn functions_go_by_their_own_or_their_total_time() {
        let mut view = view(example::snapshot(), &[KeyCode::Enter]);
        let expected = [
            "4,990 samples in the last 10 s.",
            " SELF% TOTAL%  WHERE    FUNCTION        IMAGE",
            "  75.0   75.0  enclave  seal            enclave.so",
            r"  25.0   25.0  host     write\u{1b}[2J  libc.so.6",
            "   0.0  100.0  host     main            app",
        ];
        assert_eq!(lines(&drawn(&mut view, 60, 9, true))[3..8], expected);
        view.press(KeyCode::Char('s').into());
        assert_eq!(lines(&drawn(&mut view, 30, 2, true))[1], "   0.0  100.0  host     main");
    }

    #[test]
    fn a_long_table_scrolls_with_the_cursor() {
        let rows = (1..=100).map(|pid| example::row(pid, "app", 0.0)).collect();
        let mut view = view(Snapshot { rows, ..example::snapshot() }, &[KeyCode::End]);
        let pids = |view: &mut View| {
            let lines = lines(&drawn(view, 80, 6, true));
            Vec::from_iter(lines[2..5].iter().map(|line| line[..5].trim().parse::<u32>().unwrap()))
        };
        assert_eq!(pids(&mut view), [98, 99, 100]);
        view.press(KeyCode::PageUp.into());
        assert_eq!(pids(&mut view), [97, 98, 99]);
    }

    #[test]
    fn every_page_shows_something_at_any_size_and_can_do_without_colour() {
        let empty = Snapshot { rows: Vec::new(), epc_bytes: None, ..example::snapshot() };
        let pages = [
            View::default(),
            view(empty, &[]),
            view(example::snapshot(), &[KeyCode::End]),
            view(example::snapshot(), &[KeyCode::Enter, KeyCode::End]),
            view(example::snapshot(), &[KeyCode::End, KeyCode::Enter]),
            view(example::snapshot(), &[KeyCode::Char('?')]),
        ];
        for mut page in pages {
            let small = [0, 1, 2, 25, 80].into_iter().flat_map(|x| (0..16).map(move |y| (x, y)));
            for (width, height) in small.chain([(1000, 300)]) {
                let screen = drawn(&mut page, width, height, false);
                assert!(screen.content.iter().all(|cell| cell.fg == Color::Reset));
                let is_blank = screen.content.iter().all(|cell| cell.symbol() == " ");
                assert!(!is_blank || width < 25 || height < 2, "{width} by {height}");
            }
        }
    }
}
