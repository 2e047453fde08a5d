//! Made-up samples go through the sink, and `report`'s reader reads the file again.

use std::fs::{self, File};
use std::time::Duration;

use linux_perf_data::{PerfFileReader, PerfFileRecord};
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::interpreted::InterpretedFrame;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sample::{Code, CodeLocation, Frame, Program, ProgramId, Sample, SampledEnclave};
use sgxprof_core::sampler::Generation;
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_os::sudo::InvokingUser;
use tempfile::TempDir;

use crate::model::{Profile, ReadOptions, Split};
use crate::pack::{MANIFEST, RECORDING, SYMBOLS};
use crate::perf_data::example::{machine, tick, written};
use crate::perf_data::*;

/// Returns a pack's folder, with the recording and the names that it needs.
fn record(fill: impl FnOnce(&mut PerfDataSink)) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(MANIFEST), "").unwrap();
    let call_graph = CallGraph::Unwind(UnwindMethod::Auto);
    let format = Format { call_graph, frequency: 1, events: EventSet::CPU, has_labels: false };
    let file = File::create_new(folder.path().join(RECORDING)).unwrap();
    let cache = CacheFolder::at(folder.path().join(SYMBOLS));
    let cache = BuildIdCache::open(&cache, &InvokingUser::detect()).unwrap();
    let mut sink =
        PerfDataSink::new(Writer::new(file, format, &machine()).unwrap(), cache, None, None);
    fill(&mut sink);
    let (writer, cache) = sink.finish(None);
    cache.close().unwrap();
    writer.finish(&machine()).unwrap();
    folder
}

fn program(pid: u32) -> Program {
    Program { id: ProgramId(pid.into()), pid: Pid(pid), ..Program::default() }
}

fn at(second: u64) -> Time {
    Time(0).plus(Duration::from_secs(second))
}

#[test]
fn interpreted_frames_and_markers_come_back_by_name() {
    let folder = record(|sink| {
        let interpreted = ["json.decoder:JSONDecoder.decode", "app:<module>"]
            .map(|name| InterpretedFrame::example(name, "app.py", 2));
        let [parse, main] = interpreted.each_ref().map(Frame::Interpreted);
        let enclave = Some(SampledEnclave { base: None, ssa_frame_size: None, is_simulated: true });
        for program in [program(7), program(8), program(7)] {
            let frames = [Frame::Marker(Marker::Jit), parse, main, Frame::Marker(Marker::Cut)];
            sink.add(&Sample { enclave, ..tick(&program, &frames) });
        }
    });
    let profile = Profile::read(folder.path(), &ReadOptions::default(), Split::default()).unwrap();
    let [cell] = profile.events[&Event::Cpu].cells[..] else { panic!("{profile:?}") };
    let functions = profile.stacks.calls(cell.stack).map(|function| &profile.stacks[function]);
    let names = functions
        .map(|function| format!("{} {:?} {}", function.name, function.place, function.image));
    let expected = [
        "[jit] Enclave ",
        "json.decoder:JSONDecoder.decode Enclave [interpreted]",
        "app:<module> Enclave [interpreted]",
        "[cut] Host ",
    ];
    assert_eq!(
        (Vec::from_iter(names), cell.weight.samples),
        (expected.map(String::from).into(), 3)
    );
    assert_eq!(profile.notes, [""; 0]);
}

#[test]
fn code_is_mapped_once_for_each_program_and_again_when_it_is_replaced() {
    let code = |start, end, since| Code {
        range: Addr(start)..Addr(end),
        location: CodeLocation::Anonymous,
        image: None,
        since,
    };
    let old = code(0x1000, 0x4000, Generation::default());
    let new = code(0x2000, 0x3000, Generation::default().advance());
    let folder = record(|sink| {
        for (pid, code, at) in [
            (7, &old, 0x2000),
            (7, &old, 0x1000),
            (8, &old, 0x1000),
            (7, &new, 0x2000),
            (7, &old, 0x3000),
        ] {
            sink.add(&tick(&program(pid), &[Frame::Native { at: Addr(at), code: Some(code) }]));
        }
    });
    let (mut mappings, mut names) = (Vec::new(), 0);
    let mut reader = Reader::new(File::open(folder.path().join(RECORDING)).unwrap()).unwrap();
    let visit = |record: Record| {
        match record {
            Record::Mapping(mapping) if mapping.path == "//anon" => {
                mappings.push((mapping.pid.0, mapping.range.start.0))
            }
            Record::Name(..) => names += 1,
            _ => {}
        }
        Ok(())
    };
    reader.walk(visit).unwrap();
    assert_eq!((mappings, names), (vec![(7, 0x1000), (8, 0x1000), (7, 0x2000)], 2));
}

/// Process 8 is far behind process 7. Each second from 10 to 19 has one sample.
fn with_a_late_process() -> TempDir {
    record(|sink| {
        let mut add = |pid, seconds: &[u64], complete_until: u64| {
            for second in seconds {
                let frames = [Frame::Marker(Marker::Jit)];
                sink.add(&Sample { time: at(*second), ..tick(&program(pid), &frames) });
            }
            sink.end_round(at(complete_until));
            sink.writer.flush().unwrap();
        };
        add(7, &[13, 15], 9);
        add(7, &[17], 9);
        add(7, &[18], 9);
        add(8, &[10, 11, 12, 14, 16], 18);
        add(7, &[19], 19);
    })
}

/// The seconds of the samples, as a reader gives them that sorts within rounds as perf does.
fn sorted_by_rounds(file: &[u8]) -> Vec<u64> {
    let PerfFileReader { mut perf_file, mut record_iter } =
        PerfFileReader::parse_file(std::io::Cursor::new(file)).unwrap();
    let mut seconds = Vec::new();
    while let Some(record) = record_iter.next_record(&mut perf_file).unwrap() {
        if let PerfFileRecord::EventRecord { record, .. } = record
            && record.record_type.0 == perf_event_open_sys::bindings::PERF_RECORD_SAMPLE
        {
            seconds.push(record.timestamp().unwrap() / 1_000_000_000);
        }
    }
    seconds
}

#[test]
fn late_samples_keep_their_times_and_can_be_sorted_also_after_a_repair() {
    let whole = fs::read(with_a_late_process().path().join(RECORDING)).unwrap();
    let cut = std::io::Cursor::new(&whole[..whole.len() - 50]);
    let repaired = written(|file| Recovery::scan(cut, |_| Ok(())).unwrap().write(file).unwrap());
    for file in [&whole, &repaired] {
        assert_eq!(sorted_by_rounds(file), Vec::from_iter(10..20));
    }
}

#[test]
fn the_timeline_and_the_time_filter_place_late_samples_by_their_times() {
    let folder = with_a_late_process();
    let split = Split { by_thread: false, by_time: true };
    let profile = Profile::read(folder.path(), &ReadOptions::default(), split).unwrap();
    let slot = profile.timeline.unwrap().slot;
    let cells = profile.events[&Event::Cpu].cells.iter();
    let seconds = cells.map(|cell| (slot * cell.slot.into()).as_secs_f64().round() as u64);
    assert_eq!(Vec::from_iter(seconds), Vec::from_iter(0..10));

    let mut options = ReadOptions::default();
    options.filter.time = Some("0,2.5".parse().unwrap());
    let profile = Profile::read(folder.path(), &options, Split::default()).unwrap();
    assert_eq!(profile.events[&Event::Cpu].total.samples, 3);
    assert!(profile.threads.iter().all(|thread| thread.pid == Pid(8)));
}
