//! What the outputs make of an interpreted program, and of code without names.

use serde_json::{Value, json};
use sgxprof_core::event::{Event, EventSet};

use super::{FocusView, Order, Overview, TableOptions};
use crate::aggregate::ShownFrames;
use crate::diff::Diff;
use crate::export;
use crate::model::{Frame, FrameId, Profile, StackId};

/// The script's lines lie `shift` further down.
fn service(shift: u32, frames: ShownFrames) -> Profile {
    let line = |name: &str, line: u32| format!("e:{name}@/srv/app.py:{}", line + shift);
    let (main, pack, parse, sum) =
        (line("main", 20), line("pack", 5), line("parse", 9), line("parse", 8));
    let stacks: [(&[&str], _); 5] = [
        (&["e:eval", &main, &pack, "e:call", "e:deflate@libz.so", "e:libz.so+0x10@libz.so"], 40),
        (&["e:eval", &main, &pack, "write@libc.so.6", "k:vfs_write"], 7),
        (&["e:eval", &main, "e:call", "e:eval", &parse, "e:enclave.so+0x20"], 13),
        (&["e:eval", &main, "e:call", "e:eval", &sum], 20),
        (&["e:main"], 20),
    ];
    let mut profile = Profile::example(Event::Cpu, &stacks);
    profile.show(frames);
    profile
}

fn overview<'a>(profile: &'a Profile, views: &[(FocusView, &str)]) -> Overview<'a> {
    Overview::new(profile, Event::Cpu, views, TableOptions::new(Order::Own, Some(4))).unwrap()
}

fn top_functions(profile: &Profile) -> Vec<String> {
    let table = overview(profile, &[]).tables(true).remove(1);
    let line = |row: &Vec<String>| format!("{} {} {}", row[0], row[4], row[5]).trim().into();
    table.rows.iter().map(line).collect()
}

fn folded(profile: &Profile) -> Vec<String> {
    let mut out = Vec::new();
    export::folded(profile, Event::Cpu, &mut out).unwrap();
    String::from_utf8(out).unwrap().lines().map(|line| line.replace("000000", "")).collect()
}

#[test]
fn the_scripts_functions_lead_with_their_hottest_lines_and_their_native_code() {
    let profile = service(0, ShownFrames::Mixed);
    let expected = [
        "47.0% pack app.py:5",
        "40.0% └ in libz.so, mostly deflate",
        "7.0% └ in [kernel], mostly vfs_write",
        "33.0% parse app.py:8",
        "20.0% main enclave.so",
        "0.0% main app.py:20",
    ];
    assert_eq!(top_functions(&profile), expected);
    // The interpreter lacks symbols too, but the script explains its time.
    assert!(profile.notes.len() == 1 && profile.notes[0].contains(": 40% in libz.so. "));
}

#[test]
fn the_choice_of_frames_changes_the_stacks_and_not_the_time_by_place() {
    let [mixed, app, native] = [ShownFrames::Mixed, ShownFrames::App, ShownFrames::Native]
        .map(|frames| service(0, frames));
    assert_eq!(folded(&mixed)[0], "eval_[e];main_[i];call_[e];eval_[e];parse_[i] 20");
    assert_eq!(folded(&app), ["[native] 20", "main_[i];pack_[i] 47", "main_[i];parse_[i] 33"]);
    assert_eq!(folded(&native)[1], "eval_[e];call_[e];eval_[e] 20");
    assert_eq!(top_functions(&native)[0], "40.0% deflate libz.so");
    assert!(native.notes[0].contains(": 40% in libz.so, 13% in enclave.so. "));
    for profile in [&mixed, &app, &native] {
        let time = &serde_json::to_value(overview(profile, &[])).unwrap()["time"];
        assert_eq!([&time["enclave_nanos"], &time["kernel_nanos"]], [93_000_000, 7_000_000]);
        export::write_every_format(profile);
        crate::diff::write_every_format([profile, profile]);
    }
}

#[test]
fn callers_and_callees_pass_over_the_interpreter() {
    let profile = service(0, ShownFrames::Mixed);
    let names = |view, name| {
        let report = serde_json::to_value(overview(&profile, &[(view, name)])).unwrap();
        let entries = report["focus"][0]["entries"].as_array().unwrap().iter();
        Value::from_iter(
            entries.map(|row| json!([row["name"], row["line"], row["self"]["samples"]])),
        )
    };
    assert_eq!(names(FocusView::Callers, "parse"), json!([["main", 20, 33]]));
    assert_eq!(names(FocusView::Callees, "main"), json!([["pack", null, 47], ["parse", null, 33]]));
    assert_eq!(
        names(FocusView::Callees, "pack"),
        json!([["deflate", null, 0], ["write", null, 0]])
    );
    assert_eq!(names(FocusView::Lines, "parse"), json!([["parse", 8, 20], ["parse", 9, 13]]));
}

#[test]
fn diff_pairs_functions_whose_lines_have_moved_and_blames_as_the_report_does() {
    let [old, new] = [0, 7].map(|shift| service(shift, ShownFrames::Mixed));
    let diff = Diff::new([&old, &new], EventSet::default(), None).unwrap();
    let json = serde_json::to_value(diff.json(None)).unwrap();
    let functions = json["events"]["cpu"]["functions"].as_array().unwrap();
    let own = |name: &str| &functions.iter().find(|it| it["name"] == name).unwrap()["self"];
    assert_eq!(*own("pack"), json!({"old": 47e6, "new": 47e6, "verdict": "noise"}));
    assert_eq!(own("deflate")["new"], 0.0);
}

#[test]
fn an_inlined_method_has_a_row_and_compiled_code_stays_without_its_name() {
    let java = |frames| {
        let mut profile = Profile::example(Event::Cpu, &[(&["call_stub"], 10)]);
        let stacks = &mut profile.stacks;
        let mut stack = stacks.push(StackId::default(), FrameId(0));
        for (name, is_inlined) in [("Till.run@Till.java:3", false), ("Till.add@Till.java:9", true)]
        {
            let mut function = crate::model::example::function(name);
            function.image = "[java]".into();
            let function = stacks.function(function);
            let frame = stacks.frame(Frame { function, source: None, is_inlined });
            stack = stacks.push(stack, frame);
        }
        profile.events.get_mut(&Event::Cpu).unwrap().cells[0].stack = stack;
        profile.show(frames);
        profile
    };
    assert_eq!(top_functions(&java(ShownFrames::Mixed))[0], "100.0% Till.add Till.java");
    let native = java(ShownFrames::Native);
    assert_eq!(folded(&native), ["call_stub;[jit] 10"]);
    assert_eq!(native.notes, [""; 0]);
}
