//! The lines that the screen and the batch output share.

use std::cmp::Reverse;

use sgxprof_core::ids::Pid;
use sgxprof_core::place::Place;
use sgxprof_core::text::{counted, memory_size, printable};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::columns::{Column, NOT_MEASURED, Order};
use super::snapshot::{FunctionShare, HotFunctions, Mode, Row, Snapshot};

/// The width of a figure's column at least, so that the table stands still while they change.
const FIGURE_WIDTH: usize = 5;

/// A process's name is cut to this before a figure is left out.
const SHORT_NAME_WIDTH: usize = 15;

const IMAGE_WIDTH: usize = 24;

/// The most processes that a reason names.
const MAX_NAMED: usize = 4;

pub const NO_ENCLAVE: &str = "No enclave has been found. Each will show here as it starts.";

pub fn title(snapshot: &Snapshot) -> String {
    let seconds = snapshot.elapsed.as_secs();
    let clock = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    let enclaves = snapshot.rows.iter().map(|row| row.parts.len().max(1) as u64).sum();
    let enclaves = counted(enclaves, "enclave");
    let epc = snapshot.epc_bytes.map_or(NOT_MEASURED.into(), memory_size);
    format!("sgxprof top  {clock}  {enclaves}  EPC {epc}  {} Hz", snapshot.frequency)
}

/// The columns that fit, with their widths.
pub struct Table {
    pub columns: Vec<(Column, usize)>,
    gap: usize,
}

impl Table {
    /// The column that the rows are `sorted_by` stays.
    pub fn new(rows: &[&Row], sorted_by: Column, width: usize) -> Self {
        let natural = |column: Column| {
            let cells = rows.iter().map(|row| column.cell(row).width());
            let least = if column.is_text() { 0 } else { FIGURE_WIDTH };
            (column, cells.fold(column.heading().len().max(least), usize::max))
        };
        let columns = Column::all_for(rows).into_iter().map(natural).collect();
        let mut table = Self { columns, gap: 2 };
        if table.width() > width {
            table.gap = 1;
            let names = table.columns.iter_mut().filter(|(column, _)| *column == Column::Process);
            for (_, width) in names {
                *width = SHORT_NAME_WIDTH.min(*width);
            }
        }
        for column in Column::EXPENDABLE.into_iter().filter(|column| *column != sorted_by) {
            if table.width() > width {
                table.columns.retain(|(shown, _)| *shown != column);
            }
        }
        table
    }

    fn width(&self) -> usize {
        self.columns.iter().map(|(_, width)| width + self.gap).sum::<usize>() - self.gap
    }

    pub fn line(&self, text: impl Fn(Column) -> String) -> String {
        let cells = self.columns.iter().map(|&(column, width)| match column.is_text() {
            true => fit(&text(column), width),
            false => format!("{:>width$}", text(column)),
        });
        Vec::from_iter(cells).join(&" ".repeat(self.gap)).trim_end().to_owned()
    }

    /// Why the table has each of its dashes, in the order of `rows`.
    pub fn reasons(&self, rows: &[&Row]) -> Vec<String> {
        let mut groups: Vec<(&str, Vec<&str>, Vec<Pid>)> = Vec::new();
        for row in rows {
            let why = |column: Column| column.figure(row)?.as_ref().err().map(String::as_str);
            let columns = self.columns.iter().map(|(column, _)| *column);
            for reason in columns.clone().filter_map(why) {
                let same = columns.clone().filter(|column| why(*column) == Some(reason));
                let headings = Vec::from_iter(same.map(Column::heading));
                match groups.iter_mut().find(|group| group.0 == reason && group.1 == headings) {
                    Some((.., pids)) if pids.contains(&row.id.pid) => {}
                    Some((.., pids)) => pids.push(row.id.pid),
                    None => groups.push((reason, headings, vec![row.id.pid])),
                }
            }
        }
        let line = |(reason, headings, pids): (&str, Vec<&str>, Vec<Pid>)| {
            let mut named = Vec::from_iter(pids.iter().take(MAX_NAMED).map(Pid::to_string));
            named.extend((pids.len() > MAX_NAMED).then(|| "...".into()));
            format!("{NOT_MEASURED} {} of {}: {reason}", headings.join(", "), named.join(", "))
        };
        groups.into_iter().map(line).collect()
    }
}

/// The reasons for the dashes of `rows` and of the title, and the snapshot's notices.
pub fn notes(snapshot: &Snapshot, table: &Table, rows: &[&Row]) -> Vec<String> {
    let epc =
        snapshot.epc_bytes.is_none().then(|| format!("{NOT_MEASURED} EPC: this CPU has no SGX"));
    let notices = snapshot.notices.iter().map(|notice| format!("Note: {notice}"));
    table.reasons(rows).into_iter().chain(epc).chain(notices).map(|note| printable(&note)).collect()
}

/// The line above a row's functions.
pub fn caption(row: &Row) -> String {
    let HotFunctions { span, samples, .. } = row.hot;
    let when = format!("in the last {} s", span.as_secs());
    match (row.mode, row.id.part, samples) {
        (Mode::Production, Some(_), _) => "A production enclave's functions cannot be read.".into(),
        (_, _, 0) => format!("No sample {when}."),
        (Mode::Production, ..) => format!(
            "{} {when}. A production enclave shows only as [enclave].",
            counted(samples, "sample")
        ),
        _ => format!("{} {when}.", counted(samples, "sample")),
    }
}

/// Sorts the functions, the hottest first.
pub fn ranked(hot: &HotFunctions, by_total: bool) -> Vec<&FunctionShare> {
    let mut shares = Vec::from_iter(&hot.functions);
    shares.sort_by_key(|share| {
        // The bits of floats that are not negative rise as they do.
        let [own, total] = [share.own, share.total].map(f64::to_bits);
        let [first, second] = if by_total { [total, own] } else { [own, total] };
        (Reverse((first, share.function.is_application, second)), &share.function)
    });
    shares
}

/// The heading, and a line for each of `shares`.
pub fn functions(shares: &[&FunctionShare], width: usize) -> Vec<String> {
    let cells = |share: &&FunctionShare| {
        let place = match share.function.place {
            Place::Profiler => "sgxprof",
            place => place.name(),
        };
        let start = format!("{:6.1} {:6.1}  {place:7}  ", share.own, share.total);
        [start, printable(&share.function.name), printable(&share.source)]
    };
    let has_lines = shares.iter().any(|share| share.function.is_application);
    let last = if has_lines { "SOURCE" } else { "IMAGE" };
    let heading = [" SELF% TOTAL%  WHERE    ", "FUNCTION", last].map(String::from);
    let lines = Vec::from_iter([heading].into_iter().chain(shares.iter().map(cells)));
    let [start, names, images] =
        [0, 1, 2].map(|cell| lines.iter().map(|line| line[cell].width()).max().unwrap_or(0));
    // Names come first: images get what those leave, or else a quarter of a wide screen.
    let room = width.saturating_sub(start);
    let images = if names + 2 + images <= room { images } else { images.min(IMAGE_WIDTH) };
    let has_images = names + 2 + images <= room || room >= 4 * IMAGE_WIDTH;
    let names = names.min(if has_images { room - 2 - images } else { room });
    let left = room.saturating_sub(names + 2 + images + 2);
    let parts = [None].into_iter().chain(shares.iter().map(|share| share.part.as_deref()));
    let line = |([start, name, image], part): (&[String; 3], Option<&str>)| {
        let image = if has_images { fit(image, images) } else { String::new() };
        let part = printable(part.filter(|_| left >= IMAGE_WIDTH).unwrap_or_default());
        let part = fit(&part, left.min(part.width()));
        format!("{start}{}  {image}  {part}", fit(name, names)).trim_end().to_owned()
    };
    lines.iter().zip(parts).map(line).collect()
}

/// One refresh as plain text, with up to `most_functions` for each row.
pub fn batch(snapshot: &Snapshot, order: Order, most_functions: usize) -> String {
    let rows = order.apply(snapshot);
    let table = Table::new(&rows, order.column, usize::MAX);
    let mut lines = vec![title(snapshot)];
    if !rows.is_empty() {
        lines.push(table.line(|column| column.heading().into()));
    }
    lines.extend(rows.iter().map(|row| table.line(|column| column.cell(row))));
    lines.extend(notes(snapshot, &table, &rows));
    for row in rows.iter().filter(|_| most_functions > 0) {
        let name = Column::Process.cell(row);
        lines.push(format!("\n{} {}: {}", row.id.pid, name.trim_start(), caption(row)));
        let mut shares = ranked(&row.hot, false);
        shares.truncate(most_functions);
        if !shares.is_empty() {
            lines.extend(functions(&shares, usize::MAX));
        }
    }
    lines.join("\n") + "\n\n"
}

/// Pads or cuts to `width` cells of a terminal.
fn fit(text: &str, width: usize) -> String {
    let mut text = text.to_owned();
    if text.width() > width {
        let mut used = 0;
        let fits = |c: &char| {
            used += c.width().unwrap_or(0);
            used < width
        };
        text = text.chars().take_while(fits).chain((width > 0).then_some('~')).collect();
    }
    let padding = width.saturating_sub(text.width());
    text + &" ".repeat(padding)
}

/// Breaks at spaces, and indents the later lines.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= width => line.extend([" ", word]),
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word.into()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::top::snapshot::example;

    #[test]
    fn a_batch_has_every_column_and_says_why_a_figure_is_missing() {
        let mut snapshot = example::snapshot();
        snapshot.rows.remove(1);
        let expected = r"sgxprof top  0:01:15  2 enclaves  EPC 93 MiB  499 Hz
  PID  PROCESS    RUNTIME  MODE    CPU%  ENCL%  EXIT/s  OCALL/s  ECALL/s  PGIN/s   SIZE   IN EPC
  300  python3    gramine  debug  180.0  135.0     250   12,346      0.5       0  1 GiB  1.5 MiB
    7  idle\u{7}  ?        prod     0.0    0.0       0        -        -       0  1 GiB  1.5 MiB
- OCALL/s, ECALL/s of 7: the runtime is unknown

300 python3: 4,990 samples in the last 10 s.
 SELF% TOTAL%  WHERE    FUNCTION        IMAGE
  75.0   75.0  enclave  seal            enclave.so
  25.0   25.0  host     write\u{1b}[2J  libc.so.6

7 idle\u{7}: No sample in the last 10 s.

";
        assert_eq!(batch(&snapshot, Order::default(), 2), expected);
    }

    #[test]
    fn eighty_columns_hold_the_main_figures_of_a_large_process() {
        let row = Row {
            container: Some("c0ffee".repeat(10)),
            ocalls: Ok(999_999.0),
            size: Ok(512e9),
            resident: Ok(512e6),
            ..example::row(4_000_000, "fifteen-letters", 6400.0)
        };
        let table = Table::new(&[&row], Column::Cpu, 80);
        let headings = table.line(|column| column.heading().into());
        for heading in ["CPU%", "EXIT/s", "OCALL/s", "PGIN/s", "SIZE", "IN EPC"] {
            assert!(headings.contains(heading) && headings.len() <= 80, "{headings}");
        }
        let narrow = Table::new(&[&row], Column::Ecalls, 20);
        assert!(narrow.columns.iter().any(|(column, _)| *column == Column::Ecalls));
    }

    #[test]
    fn wide_characters_count_as_two_cells() {
        assert_eq!([5, 4, 3, 0].map(|width| fit("封印", width)), ["封印 ", "封印", "封~", ""]);
    }
}
