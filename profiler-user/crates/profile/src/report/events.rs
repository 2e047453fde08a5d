//! Each event's figures, and the table of every one but `cpu`.

use std::collections::HashMap;

use serde::Serialize;
use sgxprof_core::addr::Addr;
use sgxprof_core::event;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;
use sgxprof_core::text::{counted, grouped, percent, time};

use super::attribution::Attribution;
use super::event_remarks::remarks;
use super::functions::{FunctionRow, value};
use super::section::{Column, Section};
use super::{Order, TableOptions, attribution};
use crate::model::{EventProfile, Profile, Row, Thread, Unit, Weight};
use crate::schema::{EventTotals, PagedEnclave, Paging};

/// Beyond the rows with the most time, the commonest are shown too.
const BY_COUNT: usize = 3;

#[derive(Debug, Serialize)]
pub struct EventReport<'a> {
    #[serde(skip)]
    event: Event,
    #[serde(skip)]
    pub profile: &'a EventProfile,
    #[serde(skip)]
    totals: Option<&'a EventTotals>,
    measured: bool,
    not_measured: &'a [String],
    unit: Unit,
    total: Option<Weight>,
    exact: bool,
    count: Option<u64>,
    nanos: Option<u64>,
    rows: Vec<AttributedRow<'a>>,
    pub functions: Vec<FunctionRow<'a>>,
    threads: Vec<ThreadShare<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paging: Option<ReportedPaging>,
}

#[derive(Debug, Serialize)]
struct AttributedRow<'a> {
    #[serde(flatten)]
    row: &'a Row,
    top_function: Option<&'a str>,
    top_function_share: Option<f64>,
    #[serde(skip)]
    mostly_in: Option<String>,
}

#[derive(Debug, Serialize)]
struct ThreadShare<'a> {
    #[serde(flatten)]
    thread: &'a Thread,
    total: Weight,
}

/// The part of the recorder's counts of paging that a report repeats in its JSON.
#[derive(Debug, Serialize)]
struct ReportedPaging {
    epc_bytes: Option<u64>,
    ksgxd_nanos: Option<u64>,
    enclaves: Vec<FaultedPages>,
}

#[derive(Debug, Serialize)]
struct FaultedPages {
    pid: Pid,
    base: Addr,
    distinct_pages: u64,
    repeated_pages: u64,
}

impl ReportedPaging {
    fn of(paging: &Paging) -> Self {
        let pages = |&PagedEnclave { pid, base, distinct_pages, repeated_pages, .. }: &_| {
            FaultedPages { pid, base, distinct_pages, repeated_pages }
        };
        let enclaves = paging.enclaves.iter().map(pages).collect();
        Self { epc_bytes: paging.epc_bytes, ksgxd_nanos: paging.ksgxd_nanos, enclaves }
    }
}

impl<'a> EventReport<'a> {
    pub fn new(
        event: Event,
        profile: &'a Profile,
        attribution: &Attribution<'a>,
        options: TableOptions,
    ) -> Self {
        let (sampled, stacks) = (&profile.events[&event], &profile.stacks);
        let totals = profile.totals.as_ref().and_then(|totals| totals.events.get(&event));
        let has_rows = event != Event::Cpu && !sampled.is_unmeasured;
        let (count, nanos) = has_rows.then(|| Row::total(event, &sampled.rows)).unzip();
        let cells =
            if has_rows { attribution::by_leaf(stacks, &sampled.cells) } else { HashMap::new() };
        let attributed = |row: &'a Row| {
            let cells =
                cells.get(&*format!("[{}]", row.title(event))).into_iter().flatten().copied();
            let top = attribution.top_caller(cells, &row.name);
            AttributedRow {
                row,
                top_function: top.map(|top| &*top.function.name),
                top_function_share: top.map(|top| (top.share * 1e3).round() / 1e3),
                mostly_in: (top.filter(|top| top.has_most()))
                    .map(|top| format!("{} ({:.0}%)", top.function.name, top.share * 100.0)),
            }
        };
        let mut functions = FunctionRow::top(sampled, stacks);
        if options.order == Order::Total {
            functions.sort_by_key(|function| std::cmp::Reverse(function.total.value));
        }
        functions.truncate(options.rows);
        let share = |(id, total): (&crate::model::ThreadId, &Weight)| ThreadShare {
            thread: &profile.threads[id.0 as usize],
            total: *total,
        };
        let mut threads = Vec::from_iter(sampled.by_thread.iter().map(share));
        threads.sort_by_key(|thread| std::cmp::Reverse(thread.total.value));
        Self {
            event,
            profile: sampled,
            totals,
            measured: !sampled.is_unmeasured,
            not_measured: &sampled.not_measured,
            unit: sampled.unit,
            total: (!sampled.is_unmeasured).then_some(sampled.total),
            exact: sampled.is_exact,
            count,
            nanos: nanos.flatten(),
            rows: sampled.rows.iter().map(attributed).collect(),
            functions,
            threads,
            paging: (totals.filter(|_| sampled.is_exact))
                .and_then(|totals| totals.paging.as_ref().map(ReportedPaging::of)),
        }
    }

    pub fn section(&self, most: usize) -> Section {
        let (event, name) = (self.event, event::name(self.event));
        let Some(count) = self.count else {
            let notes = self.not_measured.iter().map(|why| format!("Why: {why}.")).collect();
            return Section { notes, ..Section::new(format!("{name}: not measured"), &[]) };
        };
        let total = self.nanos.map_or(String::new(), |nanos| format!(" in {}", time(nanos)));
        let count = counted(count, event::noun(event));
        let title = match self.exact {
            true => format!("{name}: {count}{total}"),
            false => format!(
                "{name}: about {count}{total}, from {}",
                counted(self.profile.total.samples, "sample")
            ),
        };
        let figures = ["count", "total", "own", "p50", "p99", "max"].map(Column::figure);
        let mut section = Section::new(
            title,
            &[&figures[..], &[Column::text("name"), Column::extra("mostly in")]].concat(),
        );
        let mut counts = Vec::from_iter(self.rows.iter().map(|attributed| attributed.row.count));
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let common = counts.get(BY_COUNT).copied().unwrap_or(0);
        let shown = self.rows.iter().enumerate().filter(|(rank, AttributedRow { row, .. })| {
            *rank < most || row.count > common || row.kind.is_apart()
        });
        section.rows.extend(shown.map(|(_, AttributedRow { row, mostly_in, .. })| {
            let times = [row.nanos, row.own_nanos, row.p50_nanos, row.p99_nanos, row.max_nanos];
            let times = times.map(|nanos| nanos.map(time).unwrap_or_default());
            [grouped(row.count)]
                .into_iter()
                .chain(times)
                .chain([row.short_title(event), mostly_in.clone().unwrap_or_default()])
                .collect()
        }));
        let more = self.rows.len() - section.rows.len();
        section.notes.extend(
            (more > 0).then(|| format!("And {more} more, which `sgxprof report -n 0` lists.")),
        );
        section
            .notes
            .extend(self.totals.iter().flat_map(|totals| remarks(event, totals, self.profile)));
        section.notes.extend(self.not_measured.iter().map(|why| format!("Not measured: {why}.")));
        section
    }

    /// The table by label if there are labels, and else by thread. A single row makes no table.
    pub fn threads_or_labels(&self, most: usize) -> Option<Section> {
        let has_labels = self.threads.iter().any(|share| share.thread.label.is_some());
        let mut sums: HashMap<[String; 3], Weight> = HashMap::new();
        for ThreadShare { thread, total } in &self.threads {
            let key = match has_labels {
                true => {
                    [String::new(), String::new(), thread.label.clone().unwrap_or("(none)".into())]
                }
                false => [thread.pid.to_string(), thread.tid.to_string(), thread.name.clone()],
            };
            *sums.entry(key).or_default() += *total;
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by(|a, b| b.1.value.cmp(&a.1.value).then_with(|| a.0.cmp(&b.0)));
        let (title, name) = if has_labels { ("Labels", "label") } else { ("Threads", "name") };
        let figures = ["share", "total", "pid", "tid"].map(Column::figure);
        let mut section = Section::new(title, &[&figures[..], &[Column::text(name)]].concat());
        section.notes.extend(
            (sums.len() > most)
                .then(|| format!("And {} more.", grouped((sums.len() - most) as u64))),
        );
        let has_several = sums.len() > 1;
        section.rows.extend(sums.into_iter().take(most).map(|(key, weight)| {
            [percent(weight.value, self.profile.total.value), value(self.unit, weight.value)]
                .into_iter()
                .chain(key)
                .collect()
        }));
        has_several.then_some(section)
    }
}
