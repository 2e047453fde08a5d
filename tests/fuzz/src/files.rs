//! The parsers of our own files, and of perf's.

use std::io::{Cursor, Write};
use std::os::fd::AsRawFd;

use sgxprof_core::event::Event;
use sgxprof_core::place::CallGraph;
use sgxprof_profile::model::{Profile, ReadOptions, Split};
use sgxprof_profile::perf_data::example::{CALL_GRAPHS, NOTES, TOTALS};
use sgxprof_profile::perf_data::{Contents, Recovery, example, stock};

fn read(bytes: &[u8]) -> Option<Profile> {
    let mut file = example::empty_file();
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let split = Split { by_thread: true, by_time: true };
    Profile::read(path.as_ref(), &ReadOptions::default(), split).ok()
}

fn reported(bytes: &[u8]) -> Option<Profile> {
    thread_local!(static SOUND: Profile = read(&recordings()[0]).unwrap());
    let profile = read(bytes)?;
    sgxprof_profile::export::write_every_format(&profile);
    SOUND.with(|sound| {
        sgxprof_profile::diff::write_every_format([&profile, sound]);
        sgxprof_profile::diff::write_every_format([sound, &profile]);
    });
    Some(profile)
}

pub fn recordings() -> Vec<Vec<u8>> {
    CALL_GRAPHS.map(example::recording).into()
}

pub fn perf_files() -> Vec<Vec<u8>> {
    stock::example::FORMS.map(|form| stock::example::varied().bytes(form)).into()
}

pub fn recording(bytes: &[u8]) -> bool {
    reported(bytes).is_some()
}

/// Whatever `repair` writes is sound, and has the samples that it promised.
pub fn repair(bytes: &[u8]) -> bool {
    drop(Contents::read(&mut Cursor::new(bytes)));
    let Ok(mut recovery) = Recovery::scan(Cursor::new(bytes), |_| Ok(())) else { return false };
    let repaired = example::written(|file| recovery.write(file).unwrap());
    assert!(Recovery::scan(Cursor::new(&repaired), |_| Ok(())).unwrap().is_intact);
    assert_eq!(Contents::read(&mut Cursor::new(&repaired)).unwrap().samples, recovery.samples);
    true
}

fn with_json(notes: &[u8], totals: &[u8]) -> Profile {
    reported(&example::written(|file| example::write(file, CallGraph::None, notes, totals)))
        .unwrap()
}

pub fn totals_seeds() -> Vec<Vec<u8>> {
    // Each figure is one changed digit away from overflowing a sum.
    let large = r#"{"version":1,"started_nanos":N,"duration_nanos":N,"degraded":{"a":N},"lost":{"b":N},
        "causes":{"a":"c"},"notices":["d"],"events":{"ocall":{"count":N,"probe_nanos":N,"slow_missed":N,
        "unfinished":{"count":N,"nanos":N},"begun_earlier":N,"degraded":{"a":N},"rows":[ROW,ROW]}}}"#;
    let row = r#"{"kind":"call","name":"e","count":N,"nanos":N,"own_nanos":N,"p50_nanos":9,"p99_nanos":N,"max_nanos":N}"#;
    vec![TOTALS.into(), large.replace("ROW", row).replace('N', "9000000000000000000").into()]
}

pub fn totals(json: &[u8]) -> bool {
    with_json(NOTES.as_bytes(), json).totals.is_some()
}

pub fn notes_seeds() -> Vec<Vec<u8>> {
    let large = r#"{"kind":"call","name":"a","weight":4000000000,"nanos":9000000000000000000,
        "own_nanos":1,"region":"b","instruction":"c","label":7}"#;
    vec![NOTES.into(), large.into()]
}

pub fn notes(json: &[u8]) -> bool {
    json.len() < 4096 && with_json(json, b"").events[&Event::Ocall].total.samples > 0
}
