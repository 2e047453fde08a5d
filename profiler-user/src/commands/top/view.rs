//! What the user has chosen to see, and how keys and snapshots change that.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::columns::{Column, Order};
use super::snapshot::{Row, RowId, Snapshot};

#[derive(Default)]
pub struct View {
    /// It is absent until the first interval has passed.
    pub snapshot: Option<Snapshot>,
    pub order: Order,
    /// It is absent until the user moves, so that the cursor stays on top while the order changes.
    selected: Option<RowId>,
    pub opened: Option<OpenedRow>,
    pub shows_help: bool,
    /// The first row on the screen, and how many there is room for. Drawing keeps both up to date.
    pub first_row: usize,
    pub page: usize,
}

/// The row whose functions are shown.
pub struct OpenedRow {
    /// If the process has ended, this is its last row.
    pub row: Row,
    pub has_ended: bool,
    pub by_total: bool,
    pub first_function: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Response {
    Draw,
    /// Draw all of the screen again, since something else may have written to it.
    Repaint,
    Quit,
}

impl View {
    pub fn new(column: Column) -> Self {
        Self { order: Order { column, is_reversed: false }, ..Self::default() }
    }

    pub fn rows(&self) -> Vec<&Row> {
        self.snapshot.as_ref().map(|snapshot| self.order.apply(snapshot)).unwrap_or_default()
    }

    /// An index of [`Self::rows`], if there are any.
    pub fn cursor(&self) -> usize {
        self.rows().iter().position(|row| Some(row.id) == self.selected).unwrap_or(0)
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        let cursor = self.cursor();
        let rows = self.order.apply(&snapshot);
        let find = |id| rows.iter().find(|row| row.id == id);
        let neighbour = rows.get(cursor).or(rows.last());
        self.selected = self.selected.and_then(|id| find(id).or(neighbour)).map(|row| row.id);
        if let Some(opened) = &mut self.opened {
            let now = find(opened.row.id);
            opened.has_ended = now.is_none();
            if let Some(row) = now {
                opened.row = Row::clone(row);
            }
        }
        self.snapshot = Some(snapshot);
    }

    pub fn press(&mut self, key: KeyEvent) -> Response {
        use KeyCode::*;
        let page = self.page.max(1) as isize;
        match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (Char('q' | 'Q'), false) | (Char('c'), true) => return Response::Quit,
            (Char('l'), true) => return Response::Repaint,
            (_, true) => {}
            _ if self.shows_help => self.shows_help = false,
            (Char('?' | 'h') | F(1), _) => self.shows_help = true,
            (Up | Char('k'), _) => self.step(-1),
            (Down | Char('j'), _) => self.step(1),
            (PageUp, _) => self.step(-page),
            (PageDown, _) => self.step(page),
            (Home | Char('g'), _) => self.step(isize::MIN),
            (End | Char('G'), _) => self.step(isize::MAX),
            (Esc | Left | Backspace, _) => self.opened = None,
            (code, _) => match (&mut self.opened, code) {
                (Some(opened), Char('s' | '<' | '>')) => {
                    (opened.by_total, opened.first_function) = (!opened.by_total, 0);
                }
                (None, Enter | Right) => self.pick(),
                (None, Char(letter)) => self.sort(letter),
                _ => {}
            },
        }
        Response::Draw
    }

    fn step(&mut self, by: isize) {
        let moved = |from: usize, len: usize| from.saturating_add_signed(by).min(len.max(1) - 1);
        match &mut self.opened {
            Some(opened) => {
                opened.first_function = moved(opened.first_function, opened.row.hot.functions.len())
            }
            None => {
                let rows = self.rows();
                self.selected = rows.get(moved(self.cursor(), rows.len())).map(|row| row.id);
            }
        }
    }

    fn pick(&mut self) {
        let Some(row) = self.rows().get(self.cursor()).copied().cloned() else { return };
        self.selected = Some(row.id);
        self.opened = Some(OpenedRow { row, has_ended: false, by_total: false, first_function: 0 });
    }

    fn sort(&mut self, letter: char) {
        let all = Column::all_for(&self.rows());
        let now = all.iter().position(|column| *column == self.order.column).unwrap_or(0);
        let column = match letter {
            'r' => return self.order.is_reversed ^= true,
            '<' => all[(now + all.len() - 1) % all.len()],
            '>' | 's' => all[(now + 1) % all.len()],
            'c' => Column::Cpu,
            'x' => Column::Exits,
            'o' => Column::Ocalls,
            'i' => Column::PageIns,
            'm' => Column::Epc,
            'p' => Column::Pid,
            _ => return,
        };
        self.order = Order { column, is_reversed: false };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::top::snapshot::example;

    fn after(keys: &[KeyCode]) -> View {
        let mut view = View::default();
        view.update(example::snapshot());
        for key in keys {
            assert_eq!(view.press((*key).into()), Response::Draw);
        }
        view
    }

    fn at_cursor(view: &View) -> u32 {
        view.rows()[view.cursor()].id.pid.0
    }

    #[test]
    fn the_cursor_stays_in_the_table_and_with_its_enclave() {
        assert_eq!(at_cursor(&after(&[KeyCode::Up])), 300);
        assert_eq!(at_cursor(&after(&[KeyCode::End, KeyCode::Down])), 7);
        let mut view = after(&[KeyCode::Char('j')]);
        let mut snapshot = example::snapshot();
        snapshot.rows[1].cpu = Ok(900.0);
        view.update(snapshot.clone());
        assert_eq!((view.cursor(), at_cursor(&view)), (0, 20));
        snapshot.rows.remove(1);
        view.update(snapshot);
        assert_eq!(at_cursor(&view), 300);
    }

    #[test]
    fn a_picked_enclave_stays_after_its_end_until_esc() {
        let mut view = after(&[KeyCode::Down, KeyCode::Enter]);
        view.update(Snapshot { rows: Vec::new(), ..example::snapshot() });
        assert!(
            view.opened
                .as_ref()
                .is_some_and(|opened| opened.has_ended && opened.row.process == "redis")
        );
        for key in [KeyCode::Esc, KeyCode::Down, KeyCode::Enter] {
            view.press(key.into());
        }
        assert!(view.opened.is_none());
    }

    #[test]
    fn keys_choose_the_order() {
        let order = |keys: &str| {
            let order = after(&Vec::from_iter(keys.chars().map(KeyCode::Char))).order;
            (order.column, order.is_reversed)
        };
        assert_eq!(order(">r"), (Column::Inside, true));
        assert_eq!(order("rp<"), (Column::Epc, false));
        assert_eq!(order("?o"), (Column::Cpu, false));
    }

    #[test]
    fn ctrl_c_quits_from_anywhere_and_ctrl_z_does_nothing() {
        let control = |letter| KeyEvent::new(KeyCode::Char(letter), KeyModifiers::CONTROL);
        let mut view = after(&[KeyCode::Enter, KeyCode::Char('?')]);
        assert_eq!((view.press(control('z')), view.shows_help), (Response::Draw, true));
        assert_eq!(view.press(control('c')), Response::Quit);
    }
}
