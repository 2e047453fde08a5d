//! Made-up samples go through the sink, and `report`'s reader reads the file again.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use sgxprof_core::addr::{Addr, Bias, ElfAddr};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::image::{Content, Image, MappedImage};
use sgxprof_core::interpreted::{InterpretedFrame, InterpretedFunction, Language};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sample::{Code, CodeLocation, Frame, Program, ProgramId, Sample};
use sgxprof_core::sampler::Generation;
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_os::sudo::InvokingUser;
use tempfile::TempDir;

use crate::model::{Cell, Function, Profile, ReadOptions, Split};
use crate::pack::{MANIFEST, RECORDING, SYMBOLS};
use crate::perf_data::example::{machine, tick, written};
use crate::perf_data::*;

/// Returns a pack's folder, with the recording and the names that it needs.
fn record(fill: impl FnOnce(&mut PerfDataSink)) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(MANIFEST), "").unwrap();
    let call_graph = CallGraph::Unwind(UnwindMethod::Auto);
    let format = Format { call_graph, frequency: 1, events: EventSet::CPU, has_tick_notes: false };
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

/// Each stack of `cpu` from its leaf on, with its number of samples.
fn stacks(profile: &Profile) -> Vec<(String, u64)> {
    let text = |frame| {
        let crate::model::Frame { function, source, is_inlined } = &profile.stacks[frame];
        let Function { name, place, image, .. } = &profile.stacks[*function];
        let source = source.as_ref().map_or(String::new(), |at| format!("{}:{}", at.file, at.line));
        let words =
            [&**name, place.name(), image, &source, if *is_inlined { "inlined" } else { "" }];
        words.iter().filter(|word| !word.is_empty()).join(" ")
    };
    let cells = profile.events[&Event::Cpu].cells.iter();
    let stack = |cell: &Cell| profile.stacks.walk(cell.stack).map(text).join("; ");
    cells.map(|cell| (stack(cell), cell.weight.samples)).sorted().collect()
}

fn read(path: &Path, no_inline: bool) -> Profile {
    let options = ReadOptions { no_inline, ..ReadOptions::default() };
    Profile::read(path, &options, Split::default()).unwrap()
}

fn in_java(name: &str, line: u32, is_inlined: bool) -> InterpretedFrame {
    let frame = InterpretedFrame::example(name, "A.java", line);
    let function = InterpretedFunction { language: Language::Java, ..(*frame.function).clone() };
    InterpretedFrame { function: function.into(), is_inlined, in_enclave: true, ..frame }
}

#[test]
fn interpreted_frames_come_back_whole_without_a_cache() {
    let folder = record(|sink| {
        let [get, run] = [in_java("A.get", 4, true), in_java("A.run", 9, false)];
        let main = InterpretedFrame::example("<module>", "app.py", 2);
        let [get, run, main] = [&get, &run, &main].map(Frame::Interpreted);
        let (native, cut) = (Frame::Native { at: Addr(9), code: None }, Frame::Marker(Marker::Cut));
        for program in [program(7), program(8), program(7)] {
            sink.add(&tick(&program, &[native, get, run, main, native, cut]));
        }
    });
    fs::remove_dir_all(folder.path().join(SYMBOLS)).unwrap();
    let whole = "A.get enclave [java] A.java:4 inlined; A.run enclave [java] A.java:9; \
                 <module> host [python] app.py:2";
    for (no_inline, frames) in
        [(false, whole), (true, "A.run enclave [java]; <module> host [python]")]
    {
        let profile = read(folder.path(), no_inline);
        let expected = format!("[unknown] host; {frames}; [unknown] host; [cut] host");
        assert_eq!((stacks(&profile), profile.notes), (vec![(expected, 3)], vec![]));
    }
}

#[test]
fn many_functions_and_odd_names_take_one_file_in_the_cache() {
    let odd = "\0\"\n".repeat(300);
    let names = Vec::from_iter((0..20_000).map(|n| format!("f{n}")).chain([odd.clone()]));
    let folder = record(|sink| {
        for name in &names {
            let frame = InterpretedFrame::example(name, &odd[..name.len()], 3);
            sink.add(&tick(&program(7), &[Frame::Interpreted(&frame)]));
        }
    });
    let profile = read(folder.path(), false);
    assert!(profile.stacks.functions().iter().map(|function| &*function.name).eq(&names));
    let entries = fs::read_dir(folder.path().join(SYMBOLS).join("[python]")).unwrap();
    let entry = entries.exactly_one().unwrap().unwrap();
    let file = fs::read(entry.path().join("elf")).unwrap();
    let image = Image::load("names".into(), Content::Generated(file), |_| None).unwrap();
    assert_eq!(image.symbols.iter().count(), names.len());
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

#[test]
fn code_that_was_moved_by_part_of_a_page_keeps_its_offset_in_the_file() {
    let image = markers::marker_images_of_all_versions().map(|mapped| mapped.image)[1].clone();
    let image = Some(MappedImage::new(image, Bias::between(ElfAddr(0), Addr(0x5040))));
    let (range, location) = (Addr(0x5150)..Addr(0x5170), CodeLocation::File);
    let code = Code { range, location, image, since: Generation::default() };
    let folder = record(|sink| {
        sink.add(&tick(&program(7), &[Frame::Native { at: Addr(0x5160), code: Some(&code) }]));
    });
    // The image's third symbol begins at 0x120.
    assert_eq!(stacks(&read(folder.path(), true)), [("[cut] host [sgxprof]".into(), 1)]);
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
