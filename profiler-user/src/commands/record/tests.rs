//! Made-up samples and intervals go through the sink of `record`, and the files are read again.

use std::fs::{self, File};
use std::path::Path;

use clap::Parser;
use sgxprof_core::addr::Addr;
use sgxprof_core::cause::Cause;
use sgxprof_core::event::{Durations, Event, EventSet, Group};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::marker::Marker;
use sgxprof_core::sample::{Frame, Program, ProgramId, Sample, SampledEnclave};
use sgxprof_live::events::{Coverage, EventCounts, RowName};
use sgxprof_live::pipeline::{Interval, Losses, Notices, Round, Sink};
use sgxprof_profile::perf_data::Reader;
use sgxprof_profile::perf_data::example::tick;
use sgxprof_profile::schema::Totals;
use tempfile::TempDir;

use super::*;
use crate::totals::Counts;

/// A series with a new file each hour, whose clock starts at `start`.
struct TestSeries {
    recording: Recording,
    start: Time,
    /// The end of the latest interval.
    end: Time,
    _folder: TempDir,
}

impl TestSeries {
    fn new() -> Self {
        #[derive(Parser)]
        struct CommandLine {
            #[command(flatten)]
            options: RecordOptions,
        }
        let (folder, user) = (tempfile::tempdir().unwrap(), InvokingUser::detect());
        let path = folder.path().join("perf.data");
        let words =
            ["record", "-e", "cpu,ocall", "--switch-output", "1h", "-o", path.to_str().unwrap()];
        let options = CommandLine::parse_from(words).options;
        let (output, writer) =
            Output::create(&options, &user, machine(1), SwitchRequest::default()).unwrap();
        let cache =
            BuildIdCache::open(&CacheFolder::at(folder.path().join("cache")), &user).unwrap();
        let sink = PerfDataSink::new(writer, cache, None, None);
        let (events, start) =
            (RecordedEvents { wanted: options.events(), refusal: None }, clock::now());
        let recording = Recording::new(output, sink, events, None, Notices::default(), start);
        Self { recording, start, end: start, _folder: folder }
    }

    fn at(&self, minute: u64) -> Time {
        self.start.plus(Duration::from_mins(minute))
    }

    /// A tick in the enclave of process `pid`.
    fn tick(&mut self, minute: u64, pid: u32, flaw: Option<Cause>) {
        let program = Program { id: ProgramId(pid.into()), pid: Pid(pid), ..Program::default() };
        let base = Some(Addr(0x1000));
        let enclave =
            Some(SampledEnclave { base, ssa_frame_size: Some(4096), is_simulated: false });
        let sample = tick(&program, &[Frame::Marker(Marker::Jit)]);
        self.recording.add(&Sample { time: self.at(minute), enclave, flaw, ..sample }).unwrap();
    }

    fn end_round(&mut self, minute: u64) -> bool {
        self.recording.end_round(Round { until: self.at(minute), is_complete: true }).unwrap()
    }

    fn end_interval(&mut self, minute: u64, ocalls: u32, ring_full: u64) {
        let (mut counts, mut durations) = (EventCounts::default(), Durations::default());
        counts.coverage.insert(Event::Ocall, Coverage { is_measured: true, ..Coverage::default() });
        durations.add_each(ocalls, 1000, 0);
        let name = RowName { event: Event::Ocall, group: Group::Call, name: "write".into() };
        counts.totals.rows.extend((ocalls > 0).then_some((name, durations)));
        let losses =
            Losses { ring_full, time: Duration::from_nanos(ring_full), ..Losses::default() };
        let interval =
            Interval { end: self.at(minute), losses, events: Some(counts), ..Interval::default() };
        self.end = interval.end;
        self.recording.end_interval(interval).unwrap();
    }

    /// The totals of each file, and those of the summary.
    fn finish(self) -> (Vec<Totals>, Totals) {
        let finished = self.recording.finish(self.start..self.end).unwrap();
        let files = finished.files.kept.iter().map(|file| {
            assert_eq!(fs::metadata(&file.path).unwrap().len(), file.bytes);
            totals_in(file.path.as_ref())
        });
        (files.collect(), finished.totals)
    }
}

fn totals_in(path: &Path) -> Totals {
    let json = Reader::new(File::open(path).unwrap()).unwrap().totals().unwrap().unwrap();
    Totals::parse(&json).unwrap()
}

fn figures(totals: &Totals) -> String {
    let count = |counts: &sgxprof_profile::schema::ByCause| counts.values().sum::<u64>();
    format!(
        "{} min, {:?} OCALLs, {} lost in {:?} ns, {} degraded, enclaves in {:?}",
        totals.duration_nanos / 60_000_000_000,
        totals.events[&Event::Ocall].count,
        count(&totals.lost),
        totals.lost_nanos,
        count(&totals.degraded),
        Vec::from_iter(totals.enclaves.iter().map(|enclave| enclave.pid.0)),
    )
}

#[test]
fn each_file_of_a_series_has_its_own_totals_and_they_add_up_to_the_summary() {
    let mut series = TestSeries::new();
    series.tick(10, 7, Some(Cause::REMAPPED));
    series.tick(20, 8, None);
    assert!(!series.end_round(30));
    series.tick(60, 8, Some(Cause::REMAPPED));
    series.tick(61, 8, Some(Cause::IS_32_BIT));
    assert!(series.end_round(61));
    series.end_interval(61, 100, 3);
    assert!(series.end_round(120));
    series.end_interval(120, 20, 0);
    // The last file has no sample, but it has counts.
    series.end_interval(150, 4, 2);
    let (files, whole) = series.finish();
    let expected = [
        "60 min, Some(100) OCALLs, 3 lost in Some(3) ns, 1 degraded, enclaves in [7, 8]",
        "60 min, Some(20) OCALLs, 0 lost in Some(0) ns, 2 degraded, enclaves in [8]",
        "30 min, Some(4) OCALLs, 2 lost in Some(2) ns, 0 degraded, enclaves in []",
    ];
    assert_eq!(Vec::from_iter(files.iter().map(figures)), expected);
    let expected =
        "150 min, Some(124) OCALLs, 5 lost in Some(5) ns, 3 degraded, enclaves in [7, 8]";
    assert_eq!(figures(&whole), expected);
}

#[test]
fn a_file_that_ends_before_the_counters_are_read_again_says_so() {
    let mut series = TestSeries::new();
    for minute in [10, 70, 130] {
        series.tick(minute, 7, None);
    }
    assert!(series.end_round(131));
    series.end_interval(131, 50, 0);
    series.end_interval(140, 1, 0);
    let (files, whole) = series.finish();
    let ocalls =
        Vec::from_iter(files.iter().chain([&whole]).map(|totals| &totals.events[&Event::Ocall]));
    assert_eq!(
        Vec::from_iter(ocalls.iter().map(|ocall| ocall.count)),
        [Some(50), None, Some(1), Some(51)]
    );
    assert!(ocalls[1].not_measured[0].contains("an earlier file"));
}

#[test]
fn ticks_that_never_reach_the_file_are_lost_with_their_time() {
    let (mut counts, program) = (Counts::default(), Program::default());
    counts.samples.add(&tick(&program, &[]), &[]);
    counts.confirm_written();
    counts.samples.add(&Sample { flaw: Some(Cause::REMAPPED), ..tick(&program, &[]) }, &[]);
    counts.lose_unwritten(1);
    let events = RecordedEvents { wanted: EventSet::CPU, refusal: None };
    let totals = counts.totals(&events, None, Time(0)..Time(1));
    assert_eq!((totals.lost["disk_full"], totals.lost_nanos), (1, Some(1_000_000)));
    assert!(totals.degraded.is_empty() && counts.samples.samples() == 1);
}
