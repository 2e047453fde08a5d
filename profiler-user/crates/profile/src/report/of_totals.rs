//! The sections of a report that need no stacks. The summary of `record` prints them.

use std::time::Duration;

use sgxprof_core::event::Event;

use super::attribution::Attribution;
use super::events::EventReport;
use super::findings::Finding;
use super::losses::Losses;
use super::memory::memory_sections;
use super::section::Section;
use super::time::Times;
use super::{Order, TableOptions};
use crate::model::{EventProfile, EventProfileBuilder, Origin, Profile, Weight};
use crate::schema::Totals;

/// The table of each event, the findings and the losses. `ticks` is the weight of `cpu`, if that was
/// recorded.
pub fn sections_of_totals(totals: Totals, ticks: Option<Weight>, has_stacks: bool) -> Vec<Section> {
    let profile = profile_of(totals, ticks, has_stacks);
    let times = Times { cpu_nanos: ticks.map(|ticks| ticks.value), ..Times::default() };
    let mut sections = tables_and_findings(&profile, &times, None);
    sections.push(Losses::of(&profile).section(&profile));
    sections
}

/// The same for `stat`, with the places of the CPU time. No file will have more rows, so it has all.
pub fn sections_of_counts(totals: Totals, times: Times) -> Vec<Section> {
    let has_waits = totals.events.contains_key(&Event::OffCpu);
    let ticks = Weight { samples: 0, value: times.sampled_nanos().unwrap_or(0) };
    let profile = profile_of(totals, Some(ticks), false);
    let mut places = times.section(&profile);
    places.rows.retain(|row| has_waits || row[0] != "blocked");
    let losses =
        Some(Losses::of(&profile).section(&profile)).filter(|losses| !losses.rows.is_empty());
    let rest = tables_and_findings(&profile, &times, Some(usize::MAX));
    [places].into_iter().chain(rest).chain(losses).collect()
}

fn profile_of(totals: Totals, ticks: Option<Weight>, has_stacks: bool) -> Profile {
    let mut profile = Profile {
        origin: Origin { has_stacks, ..Origin::default() },
        duration: Some(Duration::from_nanos(totals.duration_nanos)),
        ..Profile::default()
    };
    let cpu = ticks.map(|total| EventProfile { total, ..EventProfile::default() });
    profile.events.extend(cpu.map(|cpu| (Event::Cpu, cpu)));
    for (event, totals) in &totals.events {
        let mut counted = EventProfileBuilder::default().finish(*event, Some(totals), false);
        counted.total.samples = totals.samples;
        profile.events.insert(*event, counted);
    }
    Profile { totals: Some(totals), ..profile }
}

fn tables_and_findings(profile: &Profile, times: &Times, rows: Option<usize>) -> Vec<Section> {
    let attribution = Attribution::new(&profile.stacks);
    let options = TableOptions::new(Order::Own, rows);
    let table = |event: &Event| {
        EventReport::new(*event, &profile.events[event], profile, &attribution, options)
            .section(options.short_rows)
    };
    let traced = profile.events.keys().filter(|event| **event != Event::Cpu);
    let mut sections = Vec::from_iter(traced.map(table));
    sections.extend(profile.totals.iter().flat_map(|totals| memory_sections(&totals.memory)));
    sections.extend(Finding::section(&Finding::all(profile, times, &attribution)));
    sections
}

#[cfg(test)]
mod tests {
    use sgxprof_os::terminal::Screen;

    use super::*;

    #[test]
    fn the_totals_alone_give_tables_findings_and_losses() {
        let totals = r#"{"version": 2, "duration_nanos": 1000000000, "degraded": {"too_deep": 5},
            "causes": {"too_deep": "cut: too deep"},
            "events": {
              "ocall": {"not_measured": ["the runtime is unknown"]},
              "aex": {"count": 900, "samples": 9, "details": {"CPUID": {"count": 800}},
                "functions": [{"name": "probe_cpu", "count": 800}],
                "rows": [{"kind": "exit", "name": "exception", "count": 900}]},
              "epc": {"count": 2000,
                "rows": [{"kind": "fault", "name": "page-in", "count": 2000, "nanos": 500000000}],
                "paging": {"epc_bytes": 2097152, "enclaves": [{"pid": 7, "base": "0x1000",
                  "distinct_pages": 1024, "repeated_pages": 768, "page_ins":
                  {"running": 2000, "building": 0, "profiler": 0}}]}}}}"#;
        let ticks = Weight { samples: 500, value: 1_000_000_000 };
        let sections =
            sections_of_totals(Totals::parse(totals.as_bytes()).unwrap(), Some(ticks), true);
        let text = Section::text(&sections, Screen::PLAIN);
        for expected in [
            "ocall: not measured\n  Why: the runtime is unknown.",
            "aex: 900 exits",
            "By function, estimated from samples: probe_cpu 800.",
            "faults in 4 MiB of its memory, and 3 MiB of that faulted more than once",
            "2,000 page-ins, evictions not measured",
            "The runtime emulates CPUID",
            "Faults hit 4 MiB of enclave memory, 3 MiB of it more than once, and the EPC holds 2 MiB",
            "5   1.0%  cpu    cut: too deep",
        ] {
            assert!(text.contains(expected), "{expected}\n{text}");
        }
    }
}
