//! Folders of small recordings. The end-to-end tests compare a real series with its summary.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Durations, Event, Group, Row};
use sgxprof_core::ids::{Cpu, Pid, Task, Tid, Time};
use sgxprof_core::place::CallGraph;
use tempfile::TempDir;

use crate::model::{Inputs, Profile, ReadOptions, Split, Unit};
use crate::perf_data::stock::example::{Form, varied};
use crate::perf_data::{Format, Machine, NewSample, Stamp, Writer, example};
use crate::schema::{COUNTED_EARLIER, Histogram};

const SECOND: u64 = 1_000_000_000;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The file covers one second from `start`, with a tick of that many nanoseconds in its middle.
    /// `totals` adds to its times; if it is null, the file has none.
    fn add(&self, name: &str, host: &str, start: u64, mut totals: Value) {
        let events = if totals["events"].is_null() { "cpu" } else { "cpu,ocall" }.parse().unwrap();
        let format =
            Format { call_graph: CallGraph::None, frequency: 1, events, has_tick_notes: false };
        let machine = Machine { hostname: host.into(), ..example::machine() };
        let mut writer =
            Writer::new(File::create(self.path(name)).unwrap(), format, &machine).unwrap();
        let (task, time) = (Task { pid: Pid(7), tid: Tid(7) }, Time(start * SECOND + SECOND / 2));
        let (stamp, event, user) = (Stamp { task, time, cpu: Cpu(0) }, Event::Cpu, &[Addr(0x1000)]);
        writer.sample(&NewSample {
            stamp,
            event,
            period: start,
            notes: b"",
            kernel: &[],
            user,
            raw: None,
        });
        let mut finished = writer.finish(&machine).unwrap();
        if let Some(fields) = totals.as_object_mut() {
            let times =
                [("version", 2), ("started_nanos", start * SECOND), ("duration_nanos", SECOND)];
            fields.extend(times.map(|(key, value)| (key.into(), value.into())));
            finished.add_totals(totals.to_string().as_bytes()).unwrap();
        }
    }

    fn try_read(&self, names: &[&str], time: Option<&str>) -> anyhow::Result<Profile> {
        let mut options = ReadOptions::default();
        options.filter.time = time.map(|span| span.parse().unwrap());
        let inputs = Inputs::find(&names.iter().map(|name| self.path(name)).collect_vec())?;
        Profile::read_all(&inputs, &options, Split { by_thread: true, by_time: true })
    }

    fn read(&self, names: &[&str]) -> Profile {
        self.try_read(names, None).unwrap()
    }
}

/// Tells which files have counted.
fn ticks(profile: &Profile) -> u64 {
    profile.events[&Event::Cpu].total.value
}

#[track_caller]
fn expect_note(profile: &Profile, parts: &[&str]) {
    let has_all = |note: &String| parts.iter().all(|part| note.contains(part));
    assert!(profile.notes.iter().any(has_all), "{parts:?}: {:#?}", profile.notes);
}

fn durations(events: &[(u32, u64)]) -> Durations {
    let mut all = Durations::default();
    events.iter().for_each(|(count, nanos)| all.add_each(*count, *nanos, 0));
    all
}

fn row(events: &[(u32, u64)]) -> Row {
    Row::new(Event::Ocall, Group::Call, "write".into(), &durations(events))
}

/// The totals of a file with these OCALLs, one more that is under way, and a heap of that peak.
fn calls(events: &[(u32, u64)], peak: u64) -> Value {
    let row = row(events);
    json!({
        "lost": {"ring_full": 2}, "lost_nanos": 5,
        "enclaves": [{"pid": 7, "base": "0x1000"}],
        "memory": [{"pid": 7, "base": "0x1000", "heap": {"peak": {"value": peak}}}],
        "events": {"ocall": {"count": row.count, "nanos": row.nanos, "rows": [row], "unfinished": {"count": 1}}},
        "histograms": [Histogram::of(Event::Ocall, Group::Call, "write", &durations(events))],
    })
}

const FIRST: [(u32, u64); 2] = [(60, 1000), (40, 50_000)];
const LATER: [(u32, u64); 2] = [(50, 50_000), (60, 900_000)];

fn peaks(profile: &Profile) -> Vec<u64> {
    profile.totals.iter().flat_map(|it| &it.memory).flat_map(|it| it.heap.peak.value).collect()
}

#[test]
fn a_series_has_the_totals_of_its_whole_run() {
    let folder = Folder::new();
    let uncounted =
        json!({"lost_nanos": 0, "events": {"ocall": {"not_measured": [COUNTED_EARLIER]}}});
    folder.add("c", "box", 1, calls(&FIRST, 10));
    folder.add("b", "box", 2, uncounted);
    folder.add("a", "box", 3, calls(&LATER, 30));
    let profile = folder.read(&[""]);
    let (ocall, totals) = (&profile.events[&Event::Ocall], profile.totals.as_ref().unwrap());
    assert!(ocall.is_exact && ocall.not_measured.is_empty());
    // Its median is that of neither file.
    assert_eq!(ocall.rows, [row(&[FIRST, LATER].concat())]);
    assert_eq!(
        (totals.lost["ring_full"], totals.lost_nanos, totals.enclaves.len()),
        (4, Some(10), 1)
    );
    assert_eq!(totals.events[&Event::Ocall].unfinished.unwrap().count, 1);
    assert_eq!((peaks(&profile), profile.duration), (vec![30], Some(Duration::from_secs(3))));
    assert_eq!(profile.notes, ["Merged 3 recordings, end to end in time."]);
    crate::export::write_every_format(&profile);
}

#[test]
fn nothing_is_missing_from_before_a_runs_enclave_began() {
    let folder = Folder::new();
    folder.add("a", "box", 1, json!({"events": {"ocall": {"not_measured": ["no probes yet"]}}}));
    folder.add("b", "box", 2, calls(&FIRST, 1));
    folder.add("later", "box", 9, calls(&FIRST, 1));
    assert!(folder.read(&["a", "b"]).gaps(Event::Ocall).is_empty());
    assert_eq!(folder.read(&["a", "later"]).gaps(Event::Ocall), ["no probes yet"]);
}

#[test]
fn hosts_stay_apart_and_follow_each_other_in_time() {
    let folder = Folder::new();
    for (name, host, start) in [("a", "two", 1), ("b", "one", 100), ("c", "one", 10)] {
        folder.add(name, host, start, calls(&FIRST, start));
    }
    let profile = folder.read(&["a", "b", "c"]);
    let hosts =
        profile.threads.iter().map(|thread| (thread.pid.0, thread.host.as_deref().unwrap()));
    assert_eq!(hosts.collect_vec(), [(7, "one"), (7, "two")]);
    assert_eq!((peaks(&profile), &profile.origin.hostname), (vec![10, 100, 1], &None));
    assert_eq!(profile.totals_of(Event::Ocall).unwrap().unfinished.unwrap().count, 3);
    let slot = profile.timeline.unwrap().slot;
    let cells = profile.events[&Event::Cpu].cells.iter();
    let times = cells.map(|cell| ((slot * cell.slot.into()).as_millis(), cell.weight.value));
    assert_eq!(times.sorted().collect_vec(), [(500, 10), (1500, 100), (2500, 1)]);
    let part = |span| ticks(&folder.try_read(&[""], Some(span)).unwrap());
    assert_eq!(["0,1", "1,2", "1.4,"].map(part), [10, 100, 101]);
    expect_note(&folder.read(&["b", "c"]), &["89", "between them"]);
}

#[test]
fn nothing_counts_twice_or_is_left_out_silently() {
    let folder = Folder::new();
    for (name, start) in [("a", 1), ("b.part", 10), ("a.old", 100), ("d", 1000)] {
        folder.add(name, "box", start, json!({}));
    }
    let whole = fs::read(folder.path("a")).unwrap();
    fs::write(folder.path("0-cut-copy"), &whole[..whole.len() - 20]).unwrap();
    fs::write(folder.path("broken"), &whole[..110]).unwrap();
    fs::write(folder.path("notes.txt"), "text").unwrap();
    fs::create_dir(folder.path("inner")).unwrap();
    std::os::unix::fs::symlink("d", folder.path("link")).unwrap();
    let profile = folder.read(&[""]);
    assert!(ticks(&profile) == 1001 && profile.totals.is_some());
    for (name, why) in [
        ("b.part", "still being written"),
        ("a.old", "replaced"),
        ("0-cut-copy", "counted once"),
        ("link", "counted once"),
        ("broken", "damaged"),
        ("notes.txt", "neither a recording"),
        ("inner", "only if you name them"),
    ] {
        expect_note(&profile, &[name, why]);
    }
    let profile = folder.read(&["a", "", "b.part", "a"]);
    assert!(ticks(&profile) == 1011 && !profile.notes.concat().contains("still being written"));
    assert!(folder.try_read(&["a", "notes.txt"], None).is_err());

    let inputs = Inputs::find(&[folder.path("")]).unwrap();
    let is_protected = |name| inputs.files().contains(&&*folder.path(name));
    assert_eq!(["a", "b.part", "a.old", "notes.txt"].map(is_protected), [true, true, true, false]);
}

#[test]
fn a_recording_of_perf_counts_once_in_whichever_form() {
    let (folder, whole) = (Folder::new(), varied().bytes(Form::File));
    fs::write(folder.path("cut"), &whole[..whole.len() / 2]).unwrap();
    fs::write(folder.path("piped"), varied().bytes(Form::Pipe)).unwrap();
    fs::write(folder.path("whole"), whole).unwrap();
    let profile = folder.read(&[""]);
    assert_eq!((ticks(&profile), profile.origin.files.len()), (20_000, 1));
}

#[test]
fn what_only_some_files_have_is_marked() {
    let folder = Folder::new();
    let mut old = calls(&FIRST, 1);
    old["histograms"] = json!([]);
    folder.add("calls", "box", 1, old);
    folder.add("ticks", "box", 10, json!({}));
    folder.add("killed", "box", 100, Value::Null);
    fs::write(folder.path("cycles"), varied().bytes(Form::File)).unwrap();

    let profile = folder.read(&["calls", "ticks"]);
    assert_eq!(profile.events[&Event::Ocall].rows, [row(&FIRST)]);
    assert_eq!(profile.gaps(Event::Ocall), ["only 1 of the 2 files recorded it"]);
    assert!(profile.totals.unwrap().notices[0].contains("p99 are estimates"));

    let profile = folder.read(&["calls", "killed"]);
    assert!(ticks(&profile) == 101 && !profile.events[&Event::Ocall].is_exact);
    expect_note(&profile, &["totals are missing", "killed", "lost 2 samples"]);

    let profile = folder.read(&["ticks", "cycles"]);
    let events = profile.sampled_events().map(|it| (it.sampled_name(), it.unit, it.total.value));
    let expected = [
        ("cpu", Unit::Nanoseconds, 10),
        ("cycles:P", Unit::Count, 20_000),
        ("page-faults", Unit::Count, 60),
    ];
    assert_eq!(events.collect_vec(), expected);
    expect_note(&profile, &["perf wrote", "cycles"]);
}

#[test]
fn many_files_leave_no_more_than_few() {
    let folder = Folder::new();
    for start in 1..=1200 {
        folder.add(&start.to_string(), "box", start, calls(&FIRST, start));
    }
    let profile = folder.read(&[""]);
    assert_eq!((ticks(&profile), peaks(&profile)), (600 * 1201, vec![1200]));
    assert_eq!(profile.events[&Event::Ocall].rows[0].count, 120_000);
    assert_eq!((profile.threads.len(), profile.stacks.len(), profile.notes.len()), (1, 2, 1));
    assert!(profile.events[&Event::Cpu].cells.len() <= 400);
}
