//! Events other than `cpu`: idle helper threads, counts as weights, and whose their time is.

use serde_json::{Value, json};
use sgxprof_core::event::Event;
use sgxprof_os::terminal::Screen;

use super::section::Section;
use super::{Diagnosis, Order, Overview, TableOptions, sections_of_totals};
use crate::export;
use crate::model::{Profile, Weighting};
use crate::schema::{EventTotals, Totals};

const SECOND: u64 = 1_000_000_000;
const WAIT: &str = "e:_PalStreamsWaitEvents@libpal.so";

fn sleep(name: &str, weight: u32, nanos: u64) -> Value {
    json!({"kind": "sleeping", "name": name, "weight": weight, "nanos": nanos})
}

fn totals(rows: &[(&str, u64, u64)]) -> EventTotals {
    let row = |&(name, count, nanos): &(&str, u64, u64)| json!({"kind": "sleeping", "name": name, "count": count, "nanos": nanos, "max_nanos": nanos});
    let count: u64 = rows.iter().map(|row| row.1).sum();
    serde_json::from_value(json!({"count": count, "rows": Vec::from_iter(rows.iter().map(row))}))
        .unwrap()
}

/// Two helpers wait for 40 s each. The program polls for 1 s, and waits 300 times for a lock.
fn waits(totals: Option<&EventTotals>) -> Profile {
    let samples = [
        (&["e:libos_async_worker@libsysdb.so", WAIT][..], 1, sleep("ppoll", 1, 40 * SECOND)),
        (&["e:ipc_worker_wrapper@libsysdb.so", WAIT], 2, sleep("ppoll", 1, 40 * SECOND)),
        (&["e:serve", WAIT], 0, sleep("ppoll", 1, SECOND)),
        (&["e:lock"], 0, sleep("futex", 300, SECOND / 100)),
    ];
    Profile::example(Event::Cpu, &[(&["e:serve"], 5)]).with_samples(Event::OffCpu, &samples, totals)
}

fn counted_waits() -> Profile {
    waits(Some(&totals(&[("ppoll", 3, 81 * SECOND), ("futex", 300, 3 * SECOND)])))
}

fn overview(profile: &Profile, event: Event, diagnosis: Option<Diagnosis>) -> Overview<'_> {
    let options = TableOptions::new(Order::Own, None);
    Overview::with_diagnosis(diagnosis, profile, event, &[], options).unwrap()
}

fn words(sections: &[Section]) -> String {
    Vec::from_iter(Section::text(sections, Screen::PLAIN).split_whitespace()).join(" ")
}

fn folded(profile: &Profile) -> String {
    let mut out = Vec::new();
    export::folded(profile, Event::OffCpu, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn idle_helpers_are_set_aside_and_stated_while_the_json_keeps_its_totals() {
    for (profile, about) in [(counted_waits(), ""), (waits(None), "about ")] {
        let overview = overview(&profile, Event::OffCpu, None);
        let text = words(&overview.all_sections());
        for expected in [
            "blocked 4.00 s without 80.00 s of idle helpers",
            &format!("off-cpu: {about}301 waits in 4.00 s"),
            "1.00 s sleeping in ppoll serve (100%)",
            &format!("Set aside: {about}2 waits of 80.00 s in all (ppoll)"),
        ] {
            assert!(text.contains(expected), "{expected}\n{text}");
        }
        assert!(!text.contains("_worker") && !folded(&profile).contains("_worker"), "{text}");

        let report = serde_json::to_value(&overview).unwrap();
        let waits = &report["events"]["off-cpu"];
        assert_eq!([&waits["count"], &waits["nanos"]], [303, 84 * SECOND]);
        assert_eq!([&waits["idle"]["count"], &waits["idle"]["nanos"]], [2, 80 * SECOND]);
        assert_eq!([0, 1].map(|at| &waits["rows"][at]["count"]), [300, 3]);
        assert_eq!(waits["threads"].as_array().unwrap().len(), 1);
        assert_eq!(report["time"]["blocked_nanos"], 4 * SECOND);
        export::write_every_format(&profile);
    }
}

#[test]
fn idle_helpers_can_be_included() {
    let mut profile = counted_waits();
    profile.events.get_mut(&Event::OffCpu).unwrap().include_idle();
    let text = words(&overview(&profile, Event::OffCpu, None).all_sections());
    assert!(
        text.contains("off-cpu: 303 waits in 84.00 s") && !text.contains("Set aside"),
        "{text}"
    );
    assert_eq!(folded(&profile).lines().count(), 4);
}

#[test]
fn the_summary_of_a_recording_sets_aside_what_its_totals_say() {
    let mut events = totals(&[("ppoll", 3, 81 * SECOND), ("futex", 300, 3 * SECOND)]);
    events.idle = counted_waits().events[&Event::OffCpu].idle.as_ref().unwrap().parts.clone();
    let totals = Totals { events: [(Event::OffCpu, events)].into(), ..Totals::default() };
    let text = words(&sections_of_totals(totals, None, true));
    assert!(text.contains("301 waits in 4.00 s") && text.contains("Set aside: 2 waits"), "{text}");
    assert!(text.contains("sleeping in futex 1 1.00 s sleeping in ppoll"), "{text}");
}

#[test]
fn a_row_of_many_short_idle_waits_leaves_no_noise_behind() {
    let samples = [(&["rpc_thread_loop@loader"][..], 0, sleep("nanosleep", 512, 1000))];
    let totals = totals(&[("nanosleep", 600, 700_000)]);
    let profile =
        Profile::example(Event::Cpu, &[]).with_samples(Event::OffCpu, &samples, Some(&totals));
    let waits = &profile.events[&Event::OffCpu];
    assert!(waits.rows.is_empty() && !waits.is_unmeasured);
    assert!(waits.idle_note(Event::OffCpu).unwrap().contains("about 600 waits of 700.0 us"));
}

#[test]
fn a_production_enclave_keeps_all_its_polls_and_says_why() {
    let samples = [(&["e:[enclave]"][..], 0, sleep("ppoll", 1, 40 * SECOND))];
    let mut profile = Profile::example(Event::Cpu, &[]).with_samples(Event::OffCpu, &samples, None);
    profile.totals = Some(Totals { enclaves: vec![Default::default()], ..Totals::default() });
    let text = words(&overview(&profile, Event::OffCpu, None).all_sections());
    assert!(text.contains("blocked 40.00 s") && !text.contains("Set aside"), "{text}");
    assert!(text.contains("cannot be told from the program's"), "{text}");
}

#[test]
fn a_sample_counts_for_the_events_that_it_stands_for() {
    let mut profile = counted_waits();
    let diagnosis = Diagnosis::of(&profile);
    profile.weigh(Weighting::Count);
    assert!(folded(&profile).starts_with("lock_[e];[sleeping in futex] 300\n"));
    let report = serde_json::to_value(overview(&profile, Event::OffCpu, Some(diagnosis))).unwrap();
    let waits = &report["events"]["off-cpu"];
    assert_eq!(waits["unit"], "count");
    assert_eq!(waits["functions"][0]["self"], json!({"samples": 1, "value": 300}));
    assert_eq!([&waits["total"]["value"], &waits["threads"][0]["total"]["value"]], [301; 2]);
    assert_eq!(report["time"]["cpu_nanos"], 5_000_000);
    export::write_every_format(&profile);
}

#[test]
fn an_events_own_time_goes_to_the_last_function_before_its_markers() {
    let stacks: [(&[&str], _); 3] = [
        (&["main", "e:fill", "e:[heap]", "e:[epc page-in]"], 6),
        (&["main", "e:[enclave]", "e:[unconfirmed]", "e:[epc page-in]"], 3),
        (&["[epc retry]"], 1),
    ];
    let profile = Profile::example(Event::Epc, &stacks);
    let report = serde_json::to_value(overview(&profile, Event::Epc, None)).unwrap();
    let functions = report["events"]["epc"]["functions"].as_array().unwrap().iter();
    let found = Value::from_iter(functions.map(|it| json!([it["name"], it["self"]["samples"]])));
    let expected = json!([
        ["fill", 6],
        ["[enclave]", 3],
        ["[epc retry]", 1],
        ["main", 0],
        ["[unconfirmed]", 0]
    ]);
    assert_eq!(found, expected);
}
