//! Each event's figures, and the table of every one but `cpu`.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::{Itertools, chain};
use serde::Serialize;
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::event;
use sgxprof_core::event::{Event, Group};
use sgxprof_core::ids::Pid;
use sgxprof_core::text::{counted, grouped, memory_size, percent, time};

use super::attribution::Attribution;
use super::event_remarks::remarks;
use super::functions::FunctionRow;
use super::places::{PlaceShare, by_place};
use super::section::{Column, Section};
use super::{Order, TableOptions, attribution};
use crate::aggregate::IdleSigns;
use crate::model::{EventProfile, Profile, Row, Thread, Unit, Weight};
use crate::schema::{EventTotals, IdlePart, PagedEnclave, Paging};

/// Beyond the rows with the most time, the commonest are shown too.
const BY_COUNT: usize = 3;

/// What the waits of Gramine's helper threads are called, in either event.
const HELPERS_ROWS: [&str; 2] = ["poll", "ppoll"];
const HIDDEN_HELPERS: &str = "These polls have no stack from the enclave, so those of idle helper \
    threads cannot be told from the program's. Gramine has two in each process, which last as long as \
    it does. `sgxprof report --weight count` or `-t` keeps them from hiding the rest.";

#[derive(Debug, Serialize)]
pub struct EventReport<'a> {
    #[serde(skip)]
    event: Event,
    #[serde(skip)]
    pub profile: &'a EventProfile,
    #[serde(skip)]
    totals: Option<&'a EventTotals>,
    #[serde(skip)]
    hides_helpers: bool,
    measured: bool,
    not_measured: &'a [String],
    unit: Unit,
    total: Option<Weight>,
    exact: bool,
    count: Option<u64>,
    nanos: Option<u64>,
    rows: Vec<AttributedRow<'a>>,
    idle: Option<ReportedIdle<'a>>,
    places: Vec<PlaceShare>,
    pub functions: Vec<FunctionRow<'a>>,
    threads: Vec<ThreadShare<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paging: Option<ReportedPaging>,
}

#[derive(Debug, Serialize)]
struct AttributedRow<'a> {
    #[serde(flatten)]
    whole: &'a Row,
    /// It is absent if idle helpers have all of the row.
    #[serde(skip)]
    without_idle: Option<&'a Row>,
    top_function: Option<&'a str>,
    top_function_share: Option<f64>,
    /// This and the next are known of an interpreted function.
    top_function_file: Option<&'a str>,
    top_function_line: Option<u32>,
    #[serde(skip)]
    mostly_in: Option<String>,
}

/// The part of an event's `count`, `nanos` and `rows` that everything else leaves out.
#[derive(Debug, Serialize)]
struct ReportedIdle<'a> {
    count: u64,
    nanos: u64,
    samples: u64,
    rows: &'a [IdlePart],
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

fn hides_helpers(profile: &Profile, event: Event) -> bool {
    let mut enclaves = profile.totals.iter().flat_map(|totals| &totals.enclaves);
    let rows = &profile.events[&event].rows;
    // Another thread serves an exitless call, and its stack does not show whose call it is.
    let mut ocalls = profile.events.get(&Event::Ocall).into_iter().flat_map(|it| &it.rows);
    let is_poll = |row: &Row| HELPERS_ROWS.contains(&&*row.name);
    IdleSigns::can_show_in(event)
        && rows.iter().any(is_poll)
        && (enclaves.any(|enclave| !(enclave.debug && profile.origin.has_stacks))
            || ocalls.any(|row| row.kind == Group::Switchless && is_poll(row)))
}

impl<'a> EventReport<'a> {
    pub fn new(
        event: Event,
        sampled: &'a EventProfile,
        profile: &'a Profile,
        attribution: &Attribution<'a>,
        options: TableOptions,
    ) -> Self {
        let stacks = &profile.stacks;
        let totals = profile.totals_of(event);
        let has_rows = event != Event::Cpu && !sampled.is_unmeasured;
        let whole_rows = sampled.idle.as_ref().map_or(&sampled.rows, |idle| &idle.whole_rows);
        let (count, nanos) = has_rows.then(|| Row::total(event, whole_rows)).unzip();
        let ranks =
            sampled.rows.iter().enumerate().map(|(rank, row)| ((row.kind, &row.name), rank));
        let ranks = HashMap::<_, _>::from_iter(ranks);
        let rank_of = |row: &Row| ranks.get(&(row.kind, &row.name)).copied();
        let ranked = whole_rows.iter().sorted_by_key(|row| rank_of(row).unwrap_or(usize::MAX));
        let cells =
            if has_rows { attribution::by_leaf(stacks, &sampled.cells) } else { HashMap::new() };
        let attributed = |row: &'a Row| {
            let cells =
                cells.get(&*format!("[{}]", row.title(event))).into_iter().flatten().copied();
            let top = attribution.top_caller(cells, &row.name);
            let source = top.and_then(|top| top.source);
            AttributedRow {
                whole: row,
                without_idle: rank_of(row).map(|rank| &sampled.rows[rank]),
                top_function_file: source.map(|source| &*source.file),
                top_function_line: source.map(|source| source.line),
                top_function: top.map(|top| &*top.function.name),
                top_function_share: top.map(|top| (top.share * 1e3).round() / 1e3),
                mostly_in: (top.filter(|top| top.has_most()))
                    .map(|top| format!("{} ({:.0}%)", top.name(), top.share * 100.0)),
            }
        };
        let mut functions = FunctionRow::top(sampled, stacks);
        if options.order == Order::Total {
            functions.sort_by_key(|function| Reverse(function.total.value));
        }
        functions.truncate(options.rows);
        let threads = sampled.by_thread.iter().sorted_by_key(|(_, total)| Reverse(total.value));
        let threads = threads
            .map(|(id, &total)| ThreadShare { thread: &profile.threads[id.0 as usize], total });
        let paging = totals.filter(|_| sampled.is_exact).and_then(|totals| totals.paging.as_ref());
        Self {
            event,
            profile: sampled,
            totals,
            hides_helpers: hides_helpers(profile, event),
            measured: !sampled.is_unmeasured,
            not_measured: &sampled.not_measured,
            unit: sampled.unit,
            total: (!sampled.is_unmeasured).then_some(sampled.total),
            exact: sampled.is_exact,
            count,
            nanos: nanos.flatten(),
            rows: ranked.map(attributed).collect(),
            idle: sampled.idle.as_deref().map(|idle| ReportedIdle {
                count: idle.count(),
                nanos: idle.nanos(),
                samples: idle.samples.total.samples,
                rows: &idle.parts,
            }),
            places: by_place(sampled, stacks),
            functions,
            threads: threads.collect(),
            paging: paging.map(ReportedPaging::of),
        }
    }

    pub fn section(&self, most: usize) -> Section {
        let (event, name) = (self.event, event::name(self.event));
        if self.count.is_none() {
            let notes = self.not_measured.iter().map(|why| format!("Why: {why}.")).collect();
            return Section { notes, ..Section::new(format!("{name}: not measured"), &[]) };
        }
        let (count, nanos) = Row::total(event, &self.profile.rows);
        let total = nanos.map_or(String::new(), |nanos| format!(" in {}", time(nanos)));
        let total = match event {
            Event::Memory => {
                format!(" ({}) touched for the first time", memory_size(count.saturating_mul(PAGE)))
            }
            _ => total,
        };
        let count = counted(count, event::noun(event));
        let samples = counted(self.profile.total.samples, "sample");
        let title = match self.exact {
            true => format!("{name}: {count}{total}"),
            false => format!("{name}: about {count}{total}, from {samples}"),
        };
        let figures = ["count", "total", "own", "p50", "p99", "max"];
        let texts = [Column::text("name"), Column::extra("mostly in")];
        let mut section = Section::with_figures(title, &figures, &texts);
        let counts = self.profile.rows.iter().map(|row| row.count);
        let common = counts.sorted_unstable().nth_back(BY_COUNT).unwrap_or(0);
        let rows = self.rows.iter().filter_map(|it| Some((it.without_idle?, &it.mostly_in)));
        let shown = rows
            .enumerate()
            .filter(|(rank, (row, _))| *rank < most || row.count > common || row.kind.is_apart());
        section.rows.extend(shown.map(|(_, (row, mostly_in))| {
            let times = [row.nanos, row.own_nanos, row.p50_nanos, row.p99_nanos, row.max_nanos];
            let times = times.map(|nanos| nanos.map(time).unwrap_or_default());
            let texts = [row.short_title(event), mostly_in.clone().unwrap_or_default()];
            chain!([grouped(row.count)], times, texts).collect()
        }));
        if let more @ 1.. = self.profile.rows.len() - section.rows.len() {
            section.notes.push(format!("And {more} more, which `sgxprof report -n 0` lists."));
        }
        section.notes.extend(self.profile.idle_note(event));
        section.notes.extend(self.hides_helpers.then(|| HIDDEN_HELPERS.into()));
        let remarks = self.totals.iter().flat_map(|totals| remarks(event, totals, self.profile));
        section.notes.extend(remarks);
        section.notes.extend(self.not_measured.iter().map(|why| format!("Not measured: {why}.")));
        section
    }

    /// The table by label if there are labels, and else by thread. A single row makes no table.
    pub fn threads_or_labels(&self, most: usize) -> Option<Section> {
        let has_labels = self.threads.iter().any(|share| share.thread.label.is_some());
        let mut sums: HashMap<[String; 3], Weight> = HashMap::new();
        for ThreadShare { thread, total } in &self.threads {
            let Thread { pid, tid, name, label, host } = thread;
            let name = host.as_ref().map_or(name.clone(), |host| format!("{name} on {host}"));
            let key = match has_labels {
                true => [String::new(), String::new(), label.clone().unwrap_or("(none)".into())],
                false => [pid.to_string(), tid.to_string(), name],
            };
            *sums.entry(key).or_default() += *total;
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by(|a, b| b.1.value.cmp(&a.1.value).then_with(|| a.0.cmp(&b.0)));
        let (title, name) = if has_labels { ("Labels", "label") } else { ("Threads", "name") };
        let figures = ["share", "total", "pid", "tid"];
        let mut section = Section::with_figures(title, &figures, &[Column::text(name)]);
        if let more @ 1.. = sums.len().saturating_sub(most) {
            section.notes.push(format!("And {} more.", grouped(more as u64)));
        }
        for (key, Weight { value, .. }) in sums.iter().take(most) {
            let figures = [percent(*value, self.profile.total.value), self.unit.text(*value)];
            section.rows.push([&figures[..], key].concat());
        }
        (sums.len() > 1).then_some(section)
    }
}
