//! The columns of the table of enclaves: their text, their order, and which of them fit.

use std::cmp::Ordering;

use sgxprof_core::text::{grouped, memory_size, printable};

use super::snapshot;
use super::snapshot::{Figure, Row, Snapshot};
use crate::container_id;

pub const NOT_MEASURED: &str = "-";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Column {
    Pid,
    Process,
    Container,
    Runtime,
    Mode,
    #[default]
    Cpu,
    Inside,
    Exits,
    Ocalls,
    Ecalls,
    PageIns,
    Size,
    Epc,
}

use Column::*;

impl Column {
    /// A narrow screen loses them in this order.
    pub const EXPENDABLE: [Self; 10] =
        [Container, Runtime, Ecalls, Inside, Mode, Size, Epc, PageIns, Ocalls, Exits];

    /// From left to right, without one that would be empty.
    pub fn all_for(rows: &[&Row]) -> Vec<Self> {
        let all = <Self as clap::ValueEnum>::value_variants().iter().copied();
        all.filter(|column| *column != Container || rows.iter().any(|row| row.container.is_some()))
            .collect()
    }

    pub fn heading(self) -> &'static str {
        match self {
            Pid => "PID",
            Process => "PROCESS",
            Container => "CONTAINER",
            Runtime => "RUNTIME",
            Mode => "MODE",
            Cpu => "CPU%",
            Inside => "ENCL%",
            Exits => "EXIT/s",
            Ocalls => "OCALL/s",
            Ecalls => "ECALL/s",
            PageIns => "PGIN/s",
            Size => "SIZE",
            Epc => "IN EPC",
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Process | Container | Runtime | Mode)
    }

    pub fn figure(self, row: &Row) -> Option<&Figure> {
        Some(match self {
            Pid | Process | Container | Runtime | Mode => return None,
            Cpu => &row.cpu,
            Inside => &row.inside,
            Exits => &row.exits,
            Ocalls => &row.ocalls,
            Ecalls => &row.ecalls,
            PageIns => &row.page_ins,
            Size => &row.size,
            Epc => &row.resident,
        })
    }

    pub fn cell(self, row: &Row) -> String {
        match (self, self.figure(row)) {
            (_, Some(Err(_))) => NOT_MEASURED.into(),
            (Cpu | Inside, Some(Ok(percent))) => format!("{percent:.1}"),
            (Size | Epc, Some(Ok(bytes))) => memory_size(*bytes as u64),
            (_, Some(Ok(per_second))) => rate(*per_second),
            (Pid, _) => row.id.pid.to_string(),
            (Process, _) => {
                row.id.part.map_or_else(|| printable(&row.process), |base| format!(" {base}"))
            }
            (Container, _) => row.container.as_deref().map(container_id::short).unwrap_or_default(),
            (Runtime, _) => row.runtime.unwrap_or("?").into(),
            (_, None) => mode(row.mode).into(),
        }
    }
}

fn mode(mode: snapshot::Mode) -> &'static str {
    match mode {
        snapshot::Mode::Debug => "debug",
        snapshot::Mode::Production => "prod",
        snapshot::Mode::Simulation => "sim",
        snapshot::Mode::Mixed => "mixed",
        snapshot::Mode::Unknown => "?",
    }
}

/// Only a rate of nothing shows as 0.
fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".into(),
        ..0.05 => "<0.1".into(),
        ..9.95 => format!("{per_second:.1}"),
        _ => grouped(per_second.round() as u64),
    }
}

/// Figures fall and names rise, unless it `is_reversed`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    pub column: Column,
    pub is_reversed: bool,
}

impl Order {
    /// Each process, followed by its enclaves if it has several.
    pub fn apply(self, snapshot: &Snapshot) -> Vec<&Row> {
        let processes = self.sorted(&snapshot.rows).into_iter();
        processes.flat_map(|row| [row].into_iter().chain(self.sorted(&row.parts))).collect()
    }

    fn sorted(self, rows: &[Row]) -> Vec<&Row> {
        let mut rows = Vec::from_iter(rows);
        rows.sort_by(|a, b| self.compare(a, b).then(a.id.cmp(&b.id)));
        rows
    }

    /// What is not measured comes last either way.
    fn compare(self, a: &Row, b: &Row) -> Ordering {
        let usual = match (self.column.figure(a), self.column.figure(b)) {
            (Some(Ok(a)), Some(Ok(b))) => b.total_cmp(a),
            (Some(a), Some(b)) => return a.is_err().cmp(&b.is_err()),
            _ if self.column == Pid => a.id.cmp(&b.id),
            _ => self.column.cell(a).cmp(&self.column.cell(b)),
        };
        if self.is_reversed { usual.reverse() } else { usual }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::top::snapshot::example;

    #[test]
    fn a_rare_event_does_not_round_to_none() {
        assert_eq!([0.0, 0.01, 0.26, 9.96, 1234.5].map(rate), ["0", "<0.1", "0.3", "10", "1,235"]);
    }

    #[test]
    fn what_is_not_measured_sorts_last_in_both_directions() {
        let mut snapshot = example::snapshot();
        snapshot.rows[1].ocalls = Ok(1.0);
        let pids = |column, is_reversed| {
            let rows = Order { column, is_reversed }.apply(&snapshot);
            Vec::from_iter(rows.iter().map(|row| row.id.pid.0))
        };
        assert_eq!([pids(Ocalls, false), pids(Ocalls, true)], [[300, 20, 7], [20, 300, 7]]);
        assert_eq!([pids(Pid, false), pids(Process, false)], [[7, 20, 300], [7, 300, 20]]);
    }
}
