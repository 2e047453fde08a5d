//! Files from the writer, whole and damaged. The end-to-end tests have real names and DWARF.

use std::fs;
use std::time::Duration;

use sgxprof_core::event::Event;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::units::pids;
use sgxprof_core::unwind::UnwindMethod;

use super::*;
use crate::perf_data::example::{NOTES, TOTALS, machine, recording, write, written};
use crate::perf_data::{Format, Writer};

fn read(bytes: &[u8], options: &str) -> anyhow::Result<Profile> {
    let mut filter = Filter::default();
    for pair in Vec::from_iter(options.split_whitespace()).chunks(2) {
        match *pair {
            ["-p", value] => filter.pid.push(pids(value).unwrap()),
            ["-t", value] => filter.tid.push(pids(value).unwrap()),
            ["--comm", value] => filter.comm.push(value.into()),
            ["--label", value] => filter.label.push(value.into()),
            ["--enclave", value] => filter.enclave = Some(value.parse().unwrap()),
            ["--time", value] => filter.time = Some(value.parse().unwrap()),
            _ => panic!("{pair:?} is no filter"),
        }
    }
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    Profile::read(
        file.path(),
        &ReadOptions { filter, ..ReadOptions::default() },
        Split { by_thread: true, by_time: true },
    )
}

#[test]
fn each_filter_takes_its_samples() {
    let bytes = recording(CallGraph::Unwind(UnwindMethod::Auto));
    for (options, ticks, ocalls) in [
        ("", 20, 10),
        ("-p 7 -t 8,9", 10, 0),
        ("-p 8", 0, 0),
        ("--comm worker", 10, 0),
        ("--comm main", 20, 10),
        ("--label tenant=a", 10, 0),
        ("--enclave 0x8000", 10, 0),
        ("--enclave first.so", 10, 10),
        // The call that ends at 5 s was under way just before.
        ("--time 2,5", 6, 4),
    ] {
        let profile = read(&bytes, options).unwrap();
        let samples = [Event::Cpu, Event::Ocall].map(|event| profile.events[&event].total.samples);
        assert_eq!(samples, [ticks, ocalls], "{options}");
    }
}

#[test]
fn rows_are_exact_unless_a_filter_makes_them_estimates() {
    let bytes = recording(CallGraph::Unwind(UnwindMethod::Auto));
    let [whole, part] = ["", "--time 0,4"].map(|options| read(&bytes, options).unwrap());
    let row = |profile: &Profile| profile.events[&Event::Ocall].rows[0].clone();
    assert_eq!((row(&whole).count, row(&whole).samples), (99, None));
    assert_eq!(
        (row(&part).count, row(&part).nanos, row(&part).samples),
        (15, Some(15_000), Some(5))
    );
    assert_eq!(part.duration, Some(Duration::from_secs(4)));

    let (stacks, cell) = (&whole.stacks, whole.events[&Event::Ocall].cells[9]);
    let frames =
        Vec::from_iter(stacks.calls(cell.stack).map(|id| (&*stacks[id].name, stacks[id].place)));
    assert_eq!(
        frames,
        [("[ocall write]", Place::Enclave), (UNKNOWN, Place::Enclave), (UNKNOWN, Place::Host)]
    );
    assert_eq!(whole.timeline.unwrap().slot * cell.slot.into(), Duration::from_secs(9));
}

#[test]
fn a_cut_file_gives_what_came_before_and_says_so() {
    let bytes = recording(CallGraph::Unwind(UnwindMethod::Auto));
    let profile = read(&bytes[..bytes.len() / 2], "").unwrap();
    assert!((1..20).contains(&profile.events[&Event::Cpu].total.samples));
    assert!(
        profile.notes[0].contains("cut short") && profile.totals.is_none(),
        "{:?}",
        profile.notes
    );
}

/// A file with no samples, as `-e cpu,ocall` leaves it.
fn without_samples(totals: Option<&str>) -> Vec<u8> {
    written(|file| {
        let (call_graph, events) = (CallGraph::None, "cpu,ocall".parse().unwrap());
        let format = Format { call_graph, frequency: 1, events, has_tick_notes: false };
        let writer = Writer::new(file, format, &machine()).unwrap();
        let mut finished = writer.finish(&machine()).unwrap();
        if let Some(json) = totals {
            finished.add_totals(json.as_bytes()).unwrap();
        }
    })
}

#[test]
fn no_samples_mean_no_events_only_if_the_recorder_says_so() {
    let totals = |ocall| format!(r#"{{"version": 1, "events": {{"ocall": {ocall}}}}}"#);
    let [none, partial] = [r#"{"count": 0}"#, r#"{"count": 9, "not_measured": ["x"]}"#].map(totals);
    for (totals, options, is_unmeasured) in [
        (None, "", true),
        (None, "-p 7", true),
        (Some(&*partial), "-p 7", true),
        (Some(&*partial), "", false),
        (Some(&*none), "", false),
        (Some(&*none), "-p 7", false),
    ] {
        let profile = read(&without_samples(totals), options).unwrap();
        let ocall = &profile.events[&Event::Ocall];
        assert_eq!(ocall.is_unmeasured, is_unmeasured, "{totals:?} {options}");
        assert!(!is_unmeasured || !ocall.not_measured.is_empty());
        assert!(!profile.events[&Event::Cpu].is_unmeasured);
    }
}

#[test]
fn only_all_of_a_finished_file_is_a_whole_run() {
    let totals = TOTALS.replace(r#""version": 1"#, r#""version": 2, "whole_run": true"#);
    let bytes = written(|file| write(file, CallGraph::None, NOTES.as_bytes(), totals.as_bytes()));
    let is_whole = |bytes: &[u8], options| read(bytes, options).unwrap().is_whole_run;
    let options = ["", "--comm worker", "--time 0,60", "--time 0,9", "--time 1,"];
    assert_eq!(options.map(|options| is_whole(&bytes, options)), [true, true, true, false, false]);
    assert!(!is_whole(&bytes[..bytes.len() - 20], ""));
}
