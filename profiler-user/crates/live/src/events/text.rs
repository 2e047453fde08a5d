//! The events' part of the closing summary, for a person.

use std::cmp::Reverse;

use sgxprof_core::addr::PAGE;
use sgxprof_core::event;
use sgxprof_core::event::Row;
use sgxprof_core::event::poll::{Flags, Poll};
use sgxprof_core::text::{counted, grouped, memory_size, printable, time};
use sgxprof_ebpf::counters::Event;

use super::report::{Enclave, Measured, Paging, Report, Reports};
use super::sampled::Estimate;

/// How many rows are shown for their time, and how many more for their count.
const BY_TIME: usize = 6;
const BY_COUNT: usize = 3;
const SHOWN_OTHERS: usize = 3;
const SHOWN_NAME_CHARS: usize = 60;

pub fn gap(event: Event, why: &str) -> String {
    format!("Not measured, of {}: {why}.", event::name(event))
}

fn shown(name: &str) -> String {
    printable(&name.chars().take(SHOWN_NAME_CHARS).collect::<String>())
}

impl Reports {
    pub fn lines(&self) -> Vec<String> {
        self.events.iter().flat_map(|(event, report)| report.lines(*event)).collect()
    }
}

impl Report {
    fn lines(&self, event: Event) -> Vec<String> {
        let name = event::name(event);
        let (Some(count), Some(measured)) = (self.count, &self.measured) else {
            return vec![format!(
                "{name}: not measured: {}.",
                printable(&self.not_measured.join("; "))
            )];
        };
        let total = self.nanos.map_or(String::new(), |it| format!(" in {}", time(it)));
        let cost = measured
            .probe_nanos
            .map_or(String::new(), |it| format!("; the probes add about {} to each", time(it)));
        let mut lines =
            vec![format!("{name}: {}{total}{cost}", counted(count, event::noun(event)))];
        let details = measured.table(event).into_iter().chain(measured.remarks());
        let gaps = self.not_measured.iter().map(|why| format!("Not measured: {}.", printable(why)));
        lines.extend(details.chain(gaps).map(|line| format!("  {line}")));
        lines
    }
}

impl Measured {
    fn table(&self, event: Event) -> Vec<String> {
        let mut by_count: Vec<_> = self.rows.iter().map(|row| Reverse(row.count)).collect();
        by_count.sort();
        let frequent = by_count.get(BY_COUNT).map_or(0, |count| count.0);
        let is_shown = |(rank, row): &(usize, &Row)| {
            *rank < BY_TIME || row.count > frequent || row.kind.is_apart()
        };
        let rows: Vec<_> =
            self.rows.iter().enumerate().filter(is_shown).map(|(_, row)| row).collect();

        type Column = (&'static str, fn(&Row) -> Option<u64>);
        let columns: [Column; 5] = [
            ("total", |row| row.nanos),
            ("own", |row| row.own_nanos),
            ("p50", |row| row.p50_nanos),
            ("p99", |row| row.p99_nanos),
            ("max", |row| row.max_nanos),
        ];
        let columns = columns.iter().filter(|(_, cell)| rows.iter().any(|row| cell(row).is_some()));
        let line = |count: &str, cell: &dyn Fn(&Column) -> String, name: &str| {
            let cells: String =
                columns.clone().map(|column| format!(" {:>9}", cell(column))).collect();
            format!("{count:>11}{cells}  {name}").trim_end().to_owned()
        };
        let mut lines = Vec::new();
        if event != Event::Aex && !rows.is_empty() {
            lines.push(line("count", &|(heading, _)| (*heading).into(), ""));
        }
        lines.extend(rows.iter().map(|row| {
            let title = shown(&row.short_title(event));
            line(&grouped(row.count), &|(_, cell)| cell(row).map_or("-".into(), time), &title)
        }));
        let left_out = self.rows.len() - rows.len();
        lines.extend((left_out > 0).then(|| format!("and {left_out} more, which --summary lists")));
        lines
    }

    fn remarks(&self) -> Vec<String> {
        let estimates = |what: &str, all: Vec<(&str, &Estimate)>| {
            let each =
                all.iter().map(|(name, it)| format!("{} {}", shown(name), grouped(it.count)));
            (!all.is_empty())
                .then(|| format!("{what}, from samples: {}", Vec::from_iter(each).join(", ")))
        };
        let functions =
            self.functions.iter().take(SHOWN_OTHERS).map(|it| (&*it.name, &it.estimate));
        let detail = if self.paging.is_some() { "By region" } else { "By instruction" };
        let mut lines = Vec::from_iter(estimates("By function", functions.collect()));
        lines
            .extend(estimates(detail, self.details.iter().map(|(name, it)| (*name, it)).collect()));
        lines.extend(self.paging.iter().flat_map(Paging::lines));
        if let Some((long, poll)) =
            self.longest.iter().find_map(|it| Some((it, it.sample.poll.as_ref()?)))
        {
            let took = time(long.sample.nanos.unwrap_or(0));
            lines.push(format!(
                "Longest poll, {took} {}: {}",
                long.sample.title(),
                poll_text(poll)
            ));
        }
        if let Some(Estimate { count: count @ 1.., nanos }) = self.unfinished {
            let so_far = nanos.map_or(String::new(), |it| format!(", after {} in all", time(it)));
            lines.push(format!("Not counted: {} that had not ended{so_far}.", grouped(count)));
        }
        if let Some(count @ 1..) = self.begun_earlier {
            lines.push(format!(
                "Not counted: {} that had begun before the probes were set.",
                grouped(count)
            ));
        }
        if self.slow_missed > 0 {
            lines.push(format!(
                "{} above --slow got no stack; raise it.",
                grouped(self.slow_missed)
            ));
        }
        let stacks = counted(self.samples, "stack");
        lines.extend(
            self.degraded
                .iter()
                .map(|(cause, count)| format!("{} of {stacks} {}", grouped(*count), cause.text)),
        );
        lines
    }
}

impl Paging {
    fn lines(&self) -> Vec<String> {
        let epc = self.epc_bytes.map_or("unknown size".into(), memory_size);
        let mut enclaves: Vec<_> = self.enclaves.iter().collect();
        enclaves.sort_by_key(|it| Reverse((it.page_ins.running, it.distinct_pages)));
        let mut lines: Vec<_> =
            enclaves.iter().take(SHOWN_OTHERS).flat_map(|it| it.lines(&epc)).collect();
        let ksgxd = self.ksgxd_nanos.map_or("not measured".into(), time);
        let others = self.other_evictions.filter(|it| *it > 0);
        let others = others
            .map_or(String::new(), |it| format!("; {} of other enclaves", counted(it, "eviction")));
        lines.push(format!("CPU time of ksgxd: {ksgxd}{others}."));
        lines
    }
}

impl Enclave {
    fn lines(&self, epc: &str) -> Vec<String> {
        let Self { pid, base, page_ins, .. } = self;
        let [distinct, repeated] =
            [self.distinct_pages, self.repeated_pages].map(|it| memory_size(it * PAGE));
        let evictions = |count: Option<u64>| {
            count.map_or("evictions not measured".into(), |it| counted(it, "eviction"))
        };
        let mut lines = vec![
            format!(
                "Enclave {base} of process {pid}: {distinct} faulted, {repeated} of it again, in an EPC of {epc}"
            ),
            format!(
                "  running: {} ({} more by sgxprof), {}",
                counted(page_ins.running, "page-in"),
                grouped(page_ins.profiler),
                evictions(self.evictions.map(|it| it.running))
            ),
        ];
        if self.pages_built > 0 {
            let evictions = evictions(self.evictions.map(|it| it.building));
            lines.push(format!(
                "  building: {} added, {evictions}",
                memory_size(self.pages_built * PAGE)
            ));
        }
        lines
    }
}

/// Ready descriptors come first.
fn poll_text(poll: &Poll) -> String {
    let flags = |it: &Flags| if it.names.is_empty() { "0".into() } else { it.names.join("|") };
    let mut descriptors: Vec<_> = poll.descriptors.iter().collect();
    descriptors.sort_by_key(|it| it.returned.names.is_empty());
    let mut each: Vec<_> = (descriptors.iter().take(SHOWN_OTHERS))
        .map(|it| {
            format!(
                "{} {} {} -> {}",
                it.kind.unwrap_or("fd"),
                it.fd,
                flags(&it.asked),
                flags(&it.returned)
            )
        })
        .collect();
    each.extend((poll.count > each.len() as u64).then(|| "...".into()));
    let timeout = poll.timeout_nanos.map_or("none".into(), time);
    let count = counted(poll.count, "descriptor");
    format!("{count}, timeout {timeout}, result {}: {}", poll.result, each.join(", "))
}
