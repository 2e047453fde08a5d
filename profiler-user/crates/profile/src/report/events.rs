//! Each event's figures, and the table of every one but `cpu`.

use std::collections::HashMap;

use serde::Serialize;
use sgxprof_core::addr::PAGE;
use sgxprof_core::event;
use sgxprof_core::event::Event;
use sgxprof_core::text::{counted, grouped, memory_size, percent, time};

use super::blame::Blame;
use super::functions::{Entry, value};
use super::section::{Column, Section};
use super::{Order, TableOptions, blame};
use crate::model::totals::{EventTotals, Paging};
use crate::model::{EventProfile, Profile, Row, Thread, Unit, Weight};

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
    rows: Vec<BlamedRow<'a>>,
    pub functions: Vec<Entry<'a>>,
    threads: Vec<ThreadShare<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paging: Option<&'a Paging>,
}

#[derive(Debug, Serialize)]
struct BlamedRow<'a> {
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

impl<'a> EventReport<'a> {
    pub fn new(
        event: Event,
        profile: &'a Profile,
        blame: &Blame<'a>,
        limits: TableOptions,
    ) -> Self {
        let (it, stacks) = (&profile.events[&event], &profile.stacks);
        let totals = profile.totals.as_ref().and_then(|it| it.events.get(event::name(event)));
        let has_rows = event != Event::Cpu && !it.is_unmeasured;
        let (count, nanos) = has_rows.then(|| Row::total(event, &it.rows)).unzip();
        let cells = if has_rows { blame::by_leaf(stacks, &it.cells) } else { HashMap::new() };
        let blamed = |row: &'a Row| {
            let cells =
                cells.get(&*format!("[{}]", row.title(event))).into_iter().flatten().copied();
            let top = blame.heaviest(cells, &row.name);
            BlamedRow {
                row,
                top_function: top.map(|it| &*it.function.name),
                top_function_share: top.map(|it| (it.share * 1e3).round() / 1e3),
                mostly_in: (top.filter(|it| it.has_most()))
                    .map(|it| format!("{} ({:.0}%)", it.function.name, it.share * 100.0)),
            }
        };
        let mut functions = Entry::top(it, stacks);
        if limits.order == Order::Total {
            functions.sort_by_key(|it| std::cmp::Reverse(it.total.value));
        }
        functions.truncate(limits.rows);
        let share = |(id, total): (&crate::model::ThreadId, &Weight)| ThreadShare {
            thread: &profile.threads[id.0 as usize],
            total: *total,
        };
        let mut threads = Vec::from_iter(it.by_thread.iter().map(share));
        threads.sort_by_key(|it| std::cmp::Reverse(it.total.value));
        Self {
            event,
            profile: it,
            totals,
            measured: !it.is_unmeasured,
            not_measured: &it.not_measured,
            unit: it.unit,
            total: (!it.is_unmeasured).then_some(it.total),
            exact: it.is_exact,
            count,
            nanos: nanos.flatten(),
            rows: it.rows.iter().map(blamed).collect(),
            functions,
            threads,
            paging: totals.and_then(|it| it.paging.as_ref()).filter(|_| it.is_exact),
        }
    }

    pub fn section(&self, most: usize) -> Section {
        let (event, name) = (self.event, event::name(self.event));
        let Some(count) = self.count else {
            let notes = self.not_measured.iter().map(|why| format!("Why: {why}.")).collect();
            return Section { notes, ..Section::new(format!("{name}: not measured"), &[]) };
        };
        let total = self.nanos.map_or(String::new(), |it| format!(" in {}", time(it)));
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
        let mut counts = Vec::from_iter(self.rows.iter().map(|it| it.row.count));
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let common = counts.get(BY_COUNT).copied().unwrap_or(0);
        let shown =
            self.rows.iter().enumerate().filter(|(rank, it)| *rank < most || it.row.count > common);
        section.rows.extend(shown.map(|(_, BlamedRow { row, mostly_in, .. })| {
            let times = [row.nanos, row.own_nanos, row.p50_nanos, row.p99_nanos, row.max_nanos];
            let times = times.map(|it| it.map(time).unwrap_or_default());
            [grouped(row.count)]
                .into_iter()
                .chain(times)
                .chain([row.short_title(event), mostly_in.clone().unwrap_or_default()])
                .collect()
        }));
        let more = self.rows.len() - section.rows.len();
        section.notes.extend((more > 0).then(|| format!("And {more} more, which -n shows.")));
        section.notes.extend(self.remarks());
        section
    }

    fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(Paging { epc_bytes, ksgxd_nanos, enclaves }) = self.paging {
            let size = |pages: u64| memory_size(pages.saturating_mul(PAGE));
            let mut enclaves = Vec::from_iter(enclaves);
            enclaves.sort_by_key(|it| std::cmp::Reverse(it.repeated_pages));
            lines.extend(enclaves.iter().take(BY_COUNT).map(|it| {
                let (distinct, repeated) = (size(it.distinct_pages), size(it.repeated_pages));
                format!(
                    "Enclave {} of process {}: {distinct} faulted, {repeated} of it again.",
                    it.base, it.pid
                )
            }));
            let [epc, ksgxd] = [epc_bytes.map(memory_size), ksgxd_nanos.map(time)]
                .map(|it| it.unwrap_or("not measured".into()));
            lines.push(format!(
                "Size of the EPC: {epc}. CPU time of ksgxd, which evicts pages: {ksgxd}."
            ));
        }
        if let Some(it) = self.totals {
            lines.extend(
                it.probe_nanos.map(|it| format!("The probes add about {} to each.", time(it))),
            );
            let open = it
                .unfinished
                .map_or(0, |it| it.count)
                .saturating_add(it.begun_earlier.unwrap_or(0));
            let so_far = it
                .unfinished
                .and_then(|it| it.nanos)
                .map_or(String::new(), |it| format!(" ({})", time(it)));
            lines.extend((open > 0).then(|| {
                format!("Not counted: {}{so_far} that reached past the recording.", grouped(open))
            }));
        }
        lines.extend(self.not_measured.iter().map(|why| format!("Not measured: {why}.")));
        lines
    }

    /// By label if there are labels, and else by thread. `None` if there is only one.
    pub fn owners(&self, most: usize) -> Option<Section> {
        let has_labels = self.threads.iter().any(|it| it.thread.label.is_some());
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
        section.rows.extend(sums.into_iter().take(most).map(|(key, it)| {
            [percent(it.value, self.profile.total.value), value(self.unit, it.value)]
                .into_iter()
                .chain(key)
                .collect()
        }));
        has_several.then_some(section)
    }
}
