//! The result of `stat`, for a person and as JSON. docs/formats.md describes the JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use sgxprof_core::cost::Cost;
use sgxprof_core::event::{Event, Group};
use sgxprof_core::place::Place;
use sgxprof_core::text::{grouped, shell_word, time};
use sgxprof_core::usage::EnclaveUsage;
use sgxprof_os::terminal::Screen;
use sgxprof_profile::report::section::{Column, Section};
use sgxprof_profile::report::{Times, sections_of_counts};
use sgxprof_profile::schema::{
    ByCause, EventTotals, PagedEnclave, SampleCounts, Totals, events_by_name, missing_time,
};

use super::sink::Counted;
use crate::target::Target;

const VERSION: u32 = 1;
const SHOWN_WAITS: usize = 5;

/// With fewer samples than this, a share of the CPU time can be off by over five points.
const ENOUGH_SAMPLES: u64 = 400;

/// The fields that the summary of `record` has too mean the same there.
#[derive(Serialize)]
pub struct StatResult {
    version: u32,
    duration_seconds: f64,
    frequency: u32,
    time: Times,
    samples: SampleCounts,
    lost: ByCause,
    lost_nanos: Option<u64>,
    cost: Option<Cost>,
    #[serde(with = "events_by_name")]
    events: BTreeMap<Event, EventTotals>,
    memory: Vec<EnclaveUsage>,
    notices: Vec<String>,
    #[serde(skip)]
    subject: String,
    #[serde(skip)]
    totals: Totals,
}

impl StatResult {
    pub fn new(Counted { totals, ticks, times }: Counted, target: &Target, frequency: u32) -> Self {
        let samples = SampleCounts {
            total: ticks.total().samples,
            enclave: ticks.of(Place::Enclave).samples,
            host: ticks.of(Place::Host).samples,
            kernel: ticks.of(Place::Kernel).samples,
            profiler: ticks.of(Place::Profiler).samples,
            whole: None,
        };
        let mut notices = totals.notices.clone();
        if samples.enclave == 0 && totals.memory.is_empty() {
            notices.push(match target {
                Target::AnyEnclave => {
                    "No enclave ran. To count a process without one, name it with -p.".into()
                }
                _ => "No enclave ran.".into(),
            });
        }
        Self {
            version: VERSION,
            duration_seconds: Duration::from_nanos(totals.duration_nanos).as_secs_f64(),
            frequency,
            time: times,
            samples,
            lost: totals.lost.clone(),
            lost_nanos: totals.lost_nanos,
            cost: totals.cost.clone(),
            events: totals.events.clone(),
            memory: totals.memory.clone(),
            notices,
            subject: subject(target),
            totals,
        }
    }

    pub fn text(&self, screen: Screen) -> String {
        let mut sections = vec![self.overview()];
        sections.extend(sections_of_counts(self.totals.clone(), self.time));
        // Waits have the most kinds, and say the least about an enclave.
        let waits = sections.iter_mut().find(|section| section.title.starts_with("off-cpu:"));
        if let Some(waits) = waits.filter(|waits| waits.rows.len() > SHOWN_WAITS + 1) {
            let more = waits.rows.split_off(SHOWN_WAITS).len();
            waits.notes.insert(0, format!("And {more} more, which --json lists."));
        }
        let notes = self.remarks();
        sections
            .extend((!notes.is_empty()).then(|| Section { notes, ..Section::new("Notes", &[]) }));
        Section::text(&sections, screen)
    }

    /// One line for each count that was measured.
    fn overview(&self) -> Section {
        let cpu_nanos = self.time.cpu_nanos.unwrap_or(0);
        let title = format!(
            "{}: {} elapsed, {} of CPU time ({:.2} CPUs)",
            self.subject,
            time(self.totals.duration_nanos),
            time(cpu_nanos),
            cpu_nanos as f64 / self.totals.duration_nanos.max(1) as f64
        );
        let mut section =
            Section::with_figures(title, &["count", "per second"], &[Column::text("event")]);
        let count = |event| self.events.get(&event).map(|totals| totals.count);
        let pages = |of: fn(&PagedEnclave) -> Option<u64>| {
            let paging = self.events.get(&Event::Epc)?.paging.as_ref();
            Some(paging.and_then(|paging| paging.enclaves.iter().map(of).sum()))
        };
        let faults = self.events.get(&Event::Epc).map(|epc| {
            let rows = epc.rows.iter().filter(|row| row.kind == Group::Fault);
            epc.count.map(|_| rows.map(|row| row.count).sum())
        });
        for (name, count) in [
            ("ECALLs", count(Event::Ecall)),
            ("OCALLs", count(Event::Ocall)),
            ("asynchronous exits", count(Event::Aex)),
            ("enclave page faults", faults),
            ("page-ins", pages(|enclave| Some(enclave.page_ins.running))),
            ("evictions", pages(|enclave| Some(enclave.evictions?.running))),
        ] {
            section.rows.extend(count.map(|count| {
                let rate = count.map(|count| rate(count as f64 / self.duration_seconds.max(1e-9)));
                vec![
                    count.map_or("not measured".into(), grouped),
                    rate.unwrap_or_default(),
                    name.into(),
                ]
            }));
        }
        section
    }

    fn has_long_polls(&self) -> bool {
        let rows = self.events.get(&Event::Ocall).into_iter().flat_map(|calls| &calls.rows);
        rows.take(1).any(|longest| longest.name == "poll")
    }

    fn remarks(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.lost_nanos.and_then(missing_time));
        if (1..ENOUGH_SAMPLES).contains(&self.samples.total) {
            notes.push(format!(
                "The CPU time of each place is a rough estimate, from {}. Run for longer, or raise -F.",
                sgxprof_core::text::counted(self.samples.total, "sample")
            ));
        }
        if self.has_long_polls() {
            notes.push(
                "The time in polls may be that of a runtime's helper threads, which wait for work. \
                 `sgxprof record -e ocall,off-cpu` tells those apart."
                    .into(),
            );
        }
        let cost = self.cost.iter().map(|cost| cost.sentence(self.totals.duration_nanos));
        notes.extend(cost.map(|sentence| sentence.replacen("Recording", "Counting", 1)));
        notes.extend(self.notices.iter().cloned());
        notes
    }
}

fn subject(target: &Target) -> String {
    match target {
        Target::AnyEnclave => "Every enclave".into(),
        Target::Cgroup(cgroup) => format!("Cgroup {}", cgroup.0.display()),
        Target::Processes(all) => {
            let pids = Vec::from_iter(all.iter().map(|(pid, _)| pid.to_string()));
            format!("{} {}", if pids.len() == 1 { "Process" } else { "Processes" }, pids.join(", "))
        }
        Target::Command { words, .. } => shell_word(words[0].as_ref()),
    }
}

/// A rate above 0 is never shown as 0.
fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".into(),
        ..0.05 => "<0.1".into(),
        ..99.95 => format!("{per_second:.1}"),
        _ => grouped(per_second.round() as u64),
    }
}
