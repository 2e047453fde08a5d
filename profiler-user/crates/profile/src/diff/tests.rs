//! Comparisons of made-up profiles.

use std::time::Duration;

use serde_json::{Value, json};
use sgxprof_core::event::Group;
use sgxprof_core::image::Identity;
use sgxprof_core::place::Place;
use sgxprof_os::terminal::Screen;

use super::*;
use crate::model::{Frame, Function, Row, StackId};
use crate::report::{Order, Overview, TableOptions};

pub(super) fn cpu(stacks: &[(&[&str], u64)]) -> Profile {
    Profile::example(Event::Cpu, stacks)
}

/// Each row is a name, a count, the time of one call, and the samples of an estimate.
pub(super) fn calls(rows: &[(&str, u64, u64, Option<u64>)]) -> Profile {
    let mut profile = cpu(&[]).with(Event::Ocall, &[]);
    let event = profile.events.get_mut(&Event::Ocall).unwrap();
    event.is_exact = rows.iter().all(|row| row.3.is_none());
    event.rows.extend(rows.iter().map(|&(name, count, each, samples)| Row {
        kind: Group::Call,
        name: name.into(),
        count,
        nanos: Some(count * each),
        own_nanos: None,
        p50_nanos: Some(each),
        p99_nanos: Some(2 * each),
        max_nanos: Some(3 * each),
        samples,
    }));
    profile
}

/// The JSON, and the tables with single spaces.
pub(super) fn compared(old: &Profile, new: &Profile) -> (Value, String) {
    compared_per(old, new, None)
}

fn compared_per(old: &Profile, new: &Profile, per: Option<&str>) -> (Value, String) {
    let per = per.map(|text| text.parse().unwrap());
    let diff = Diff::new([old, new], EventSet::default(), per.as_ref()).unwrap();
    let text = Section::text(&diff.sections(None), Screen::PLAIN);
    println!("{text}");
    let words = text.split(' ').filter(|word| !word.is_empty());
    (serde_json::to_value(diff.json(None)).unwrap(), Vec::from_iter(words).join(" "))
}

pub(super) fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap()
}

#[test]
fn functions_are_matched_by_name_and_place_and_compared_per_second() {
    let old = cpu(&[(&["main", "e:f.isra.0"], 200), (&["main", "f"], 300), (&["main", "g"], 90)]);
    let mut new = cpu(&[(&["main", "e:f.llvm.7", "e:f"], 1200), (&["main", "f"], 610)]);
    new.duration = Some(Duration::from_secs(2));
    let (json, text) = compared(&old, &new);
    let functions = &json["events"]["cpu"]["functions"];
    let grew = json!({"old": 2e8, "new": 6e8, "verdict": "grew"});
    assert_eq!((&functions[0]["self"], &functions[0]["total"]), (&grew, &grew));
    assert_eq!(functions[1]["self"]["verdict"], "gone");
    assert_eq!(named(functions, "main")["total"]["verdict"], "grew");
    assert!(text.contains("200.0 ms 600.0 ms +200% 200.0 ms 600.0 ms +200% f enclave"));
    assert!(text.contains("300.0 ms 305.0 ms ~+2% f host"));
}

#[test]
fn a_marker_has_the_place_that_the_report_gives_it() {
    let mut profile = cpu(&[(&["main"], 100)]);
    let marker = Function::new(Identity::of_symbol("[sgxprof]"), Place::Profiler, "".into());
    let function = profile.stacks.function(Function { is_marker: true, ..marker });
    let frame = profile.stacks.frame(Frame { function, source: None, is_inlined: false });
    let stack = profile.stacks.push(StackId::default(), frame);
    profile.events.get_mut(&Event::Cpu).unwrap().cells[0].stack = stack;

    let place_in = |sections: Vec<Section>| {
        let has_marker = |row: &&Vec<String>| row.iter().any(|cell| cell == "[sgxprof]");
        sections.iter().find_map(|section| {
            let column = section.columns.iter().position(|column| column.heading == "place")?;
            Some(section.rows.iter().find(has_marker)?[column].clone())
        })
    };
    let report = Overview::new(&profile, Event::Cpu, &[], TableOptions::new(Order::Own, None));
    let diff = Diff::new([&profile; 2], EventSet::CPU, None).unwrap();
    assert_eq!(place_in(report.unwrap().all_sections()).as_deref(), Some("profiler"));
    assert_eq!(place_in(diff.sections(None)).as_deref(), Some("profiler"));
}

#[test]
fn another_events_self_goes_to_the_function_below_its_markers() {
    let waits = |samples| Profile::example(Event::Epc, &[(&["e:f", "[heap]", "[epc x]"], samples)]);
    let (json, _) = compared(&waits(100), &waits(900));
    assert_eq!(named(&json["events"]["epc"]["functions"], "f")["self"]["new"], 9e8);
}

#[test]
fn calls_are_compared_by_count_and_time_with_their_percentiles() {
    let old = calls(&[("read", 5000, 1000, None), ("write", 5000, 1000, None)]);
    let new = calls(&[("read", 5050, 1000, None), ("write", 5000, 4000, None), ("x", 99, 9, None)]);
    let (json, text) = compared(&old, &new);
    let event = &json["events"]["ocall"];
    let verdicts =
        |name| ["count", "nanos"].map(|measure| &named(&event["rows"], name)[measure]["verdict"]);
    assert_eq!(verdicts("read"), ["noise", "noise"]);
    assert_eq!(verdicts("write"), ["noise", "grew"]);
    assert_eq!(verdicts("x"), ["new", "new"]);
    assert_eq!(event["count"], json!({"old": 10_000.0, "new": 10_149.0, "verdict": "noise"}));
    assert!(
        text.contains("1.0 us 4.0 us 2.0 us 8.0 us write") && text.contains("- 9 ns - 18 ns x")
    );
}

#[test]
fn an_estimate_needs_a_larger_change_than_an_exact_count() {
    let verdict = |samples| {
        let [old, new] = [50_000, 60_000].map(|count| calls(&[("read", count, 1000, samples)]));
        compared(&old, &new).0["events"]["ocall"]["rows"][0]["count"]["verdict"].clone()
    };
    assert_eq!([verdict(None), verdict(Some(500))], ["grew", "noise"]);
}

#[test]
fn one_long_call_is_no_evidence() {
    let [old, mut new] = [(); 2].map(|()| calls(&[("read", 5000, 1000, None)]));
    let row = &mut new.events.get_mut(&Event::Ocall).unwrap().rows[0];
    (row.nanos, row.max_nanos) = (Some(10_000_000), Some(5_000_000));
    assert!(compared(&old, &new).1.contains("No change is beyond noise."));
}

#[test]
fn what_was_not_recorded_or_measured_is_never_zero() {
    let new = calls(&[("read", 5000, 1000, None)]);
    let [mut partial, mut unmeasured] = [calls(&[]), calls(&[])];
    for (profile, is_unmeasured) in [(&mut partial, false), (&mut unmeasured, true)] {
        let event = profile.events.get_mut(&Event::Ocall).unwrap();
        (event.not_measured, event.is_unmeasured) = (vec!["no uprobes".into()], is_unmeasured);
    }
    for (old, note) in [
        (&cpu(&[]), "ocall was not recorded in old."),
        (&unmeasured, "ocall was not measured in old: no uprobes."),
        (&partial, "Part of ocall was not measured in old: no uprobes."),
    ] {
        let (json, text) = compared(old, &new);
        let count = &json["events"]["ocall"]["rows"][0]["count"];
        assert_eq!(count, &json!({"old": null, "new": 5000.0, "verdict": null}));
        assert_eq!(&json["events"]["ocall"]["count"], count);
        assert!(text.contains(note) && text.contains("- 5,000 - 5.0 ms ocall"));
    }
    let diff = Diff::new([&unmeasured, &new], "ocall".parse().unwrap(), None).unwrap();
    let error = diff.drawable_event().unwrap_err();
    assert!(error.to_string().contains("no uprobes"));
    assert!(chosen([&new, &new], "epc".parse().unwrap()).is_err());
}

#[test]
fn without_a_length_shares_are_compared() {
    let mut old = cpu(&[(&["f"], 500), (&["g"], 500)]);
    old.duration = None;
    let (json, text) = compared(&old, &cpu(&[(&["f"], 8000), (&["g"], 2000)]));
    assert_eq!(
        (&json["basis"], &json["events"]["cpu"]["nanos"]["new"]),
        (&json!("share"), &json!(null))
    );
    assert!(text.contains("old unknown") && text.contains("50.0% 20.0% -60% g"));
}

#[test]
fn the_flame_graph_shows_what_came_and_what_went() {
    let old = cpu(&[(&["main", "went"], 300), (&["main", "stayed"], 300)]);
    let new = cpu(&[(&["main", "came"], 300), (&["main", "stayed"], 310)]);
    let mut out = Vec::new();
    Diff::new([&old, &new], EventSet::CPU, None).unwrap().write_svg(Event::Cpu, &mut out).unwrap();
    let picture = String::from_utf8(out).unwrap();
    let (before, after) = picture.split_once("New: ").unwrap();
    assert!(before.contains("went\nhost, total 300.0 ms → 0 gone") && !before.contains("came\n"));
    assert!(after.contains("came\nhost, total 0 → 300.0 ms new") && !after.contains("went\n"));
    assert!([before, after].iter().all(|graph| graph.contains("300.0 ms → 310.0 ms ~+3%")));
}

/// One thread that is busy from its start to its end.
pub(super) fn job(stacks: &[(&[&str], u64)]) -> Profile {
    let duration = Some(Duration::from_millis(stacks.iter().map(|stack| stack.1).sum()));
    Profile { is_whole_run: true, duration, ..cpu(stacks) }
}

#[test]
fn whole_runs_show_the_function_that_got_faster_and_not_the_other() {
    let old = job(&[(&["main", "sort"], 750), (&["main", "hash"], 250)]);
    let mut new = job(&[(&["main", "sort"], 150), (&["main", "hash"], 255)]);
    let verdicts = |json: &Value| {
        let cpu = &json["events"]["cpu"];
        let [sort, hash] = ["sort", "hash"].map(|name| &named(&cpu["functions"], name)["self"]);
        json!([json["basis"], cpu["nanos"]["verdict"], sort["verdict"], hash["verdict"]])
    };
    let (json, text) = compared(&old, &new);
    assert_eq!(verdicts(&json), json!(["per_run", "shrank", "shrank", "noise"]));
    assert!(text.contains("Whole runs are compared") && text.contains("by function, per run"));
    assert!(text.contains("750.0 ms 150.0 ms -80% sort"));
    let (diff, mut picture) = (Diff::new([&old, &new], EventSet::CPU, None).unwrap(), Vec::new());
    diff.write_svg(Event::Cpu, &mut picture).unwrap();
    assert!(String::from_utf8(picture).unwrap().contains("405.0 ms per run"));

    let per_second = json!(["per_second", "noise", "shrank", "grew"]);
    assert_eq!(verdicts(&compared_per(&old, &new, Some("second")).0), per_second);
    new.is_whole_run = false;
    let (json, text) = compared(&old, &new);
    assert_eq!(verdicts(&json), per_second);
    assert!(text.contains("per second, since the new file does not hold a command"));
    assert_eq!(compared_per(&old, &new, Some("run")).0["basis"], "per_run");
}

#[test]
fn a_short_run_of_many_functions_shows_a_cut_of_three_quarters() {
    let names = Vec::from_iter((0..400).map(|n| format!("f{n}")));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let [old, new] = [40, 10].map(|samples| job(&[(&names, samples)]));
    assert_eq!(compared(&old, &new).0["events"]["cpu"]["nanos"]["verdict"], "shrank");
}

/// It is as busy whatever it serves, and hashing takes 0.1 ms for each request.
fn service(requests: u64, samples: Option<u64>) -> Profile {
    let hashing = requests / 10;
    calls(&[("recv", requests, 1000, samples)])
        .with(Event::Cpu, &[(&["hash"], hashing), (&["sync"], 1000 - hashing)])
}

#[test]
fn a_service_is_compared_by_the_requests_that_it_served() {
    let [old, new] = [470, 5980].map(|requests| service(requests, None));
    for (per, words) in [("470,5980", "per unit of work"), ("ocall:recv", "per ocall recv")] {
        let (json, text) = compared_per(&old, &new, Some(per));
        let own = |name| &named(&json["events"]["cpu"]["functions"], name)["self"];
        assert_eq!(own("hash"), &json!({"old": 1e5, "new": 1e5, "verdict": "noise"}));
        assert_eq!(own("sync")["verdict"], "shrank");
        assert_eq!([&json["basis"], &json["new"]["divisor"]], [&json!("per_unit"), &json!(5980.0)]);
        assert!(text.contains(&format!("{words}, of which old has 470 and new has 5980.")));
    }
    for (per, cause) in [("ocall:read", "it has recv"), ("ecall:serve", "-e cpu,ecall")] {
        let error = Basis::new([&old, &new], Some(&per.parse().unwrap())).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_estimated_count_of_requests_proves_less_than_an_exact_one() {
    let verdict = |samples| {
        let [old, new] = [1000, 1500].map(|requests| service(requests, samples));
        let (json, _) = compared_per(&old, &new, Some("ocall:recv"));
        json["events"]["cpu"]["nanos"]["verdict"].clone()
    };
    assert_eq!([verdict(None), verdict(Some(20))], ["shrank", "noise"]);
}

#[test]
fn the_page_has_the_tables_and_the_picture_and_keeps_names_as_text() {
    let [old, new] = [300, 100].map(|samples| job(&[(&["</svg><b>&"], samples)]));
    let mut page = Vec::new();
    Diff::new([&old, &new], EventSet::CPU, None).unwrap().write_html(None, &mut page).unwrap();
    let page = String::from_utf8(page).unwrap();
    assert!(page.starts_with("<!DOCTYPE html>") && !page.contains("<?xml"));
    assert!(page.contains(r#""-67%","\u003c/svg>\u003cb>&""#));
    assert!(!page.contains("</svg>") && !page.contains("<b>"));
}
