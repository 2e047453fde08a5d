//! Our files, as read by samply's parser. The end-to-end tests read them with perf.

use std::fs::{self, File};
use std::io::{Cursor, Read};

use linux_perf_data::linux_perf_event_reader::{CpuMode, EventRecord, SampleRecord};
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Cpu, Pid, Task, Tid, Time};
use sgxprof_core::image::BuildId;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::RawStack;
use sgxprof_core::unwind::{FrameState, Pc, Register, UnwindMethod};

use super::*;

const SAMPLE: NewSample = NewSample {
    stamp: Stamp { task: Task { pid: Pid(7), tid: Tid(8) }, time: Time(1000), cpu: Cpu(3) },
    event: Event::Cpu,
    period: 1234,
    notes: &[],
    kernel: &[Addr(0xffff_ffff_8100_0000)],
    user: &[Addr(0x10), Addr(0x20)],
    raw: None,
};

fn for_each_sample(file: Vec<u8>, mut check: impl FnMut(SampleRecord)) -> usize {
    let PerfFileReader { mut perf_file, mut record_iter } =
        PerfFileReader::parse_file(Cursor::new(file)).unwrap();
    let mut count = 0;
    while let Some(record) = record_iter.next_record(&mut perf_file).unwrap() {
        if let PerfFileRecord::EventRecord { record, .. } = record
            && let EventRecord::Sample(sample) = record.parse().unwrap()
        {
            check(sample);
            count += 1;
        }
    }
    count
}

fn writer(call_graph: CallGraph) -> (Writer, impl Fn() -> Vec<u8>) {
    writer_of(call_graph, EventSet::CPU)
}

fn writer_of(call_graph: CallGraph, events: EventSet) -> (Writer, impl Fn() -> Vec<u8>) {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let format = Format { call_graph, frequency: 499, events, has_tick_notes: false };
    let writer = Writer::new(File::create(&path).unwrap(), format, &example::machine()).unwrap();
    (writer, move || fs::read(&path).unwrap())
}

#[test]
fn each_event_has_its_name_and_its_samples_their_notes() {
    let (mut writer, read) = writer_of(CallGraph::Dwarf(64), "off-cpu,cpu,aex".parse().unwrap());
    let notes: [&[u8]; 3] = [b"{}", b"{\"a\":1}", b"{  }"];
    for notes in notes {
        writer.sample(&NewSample { event: Event::OffCpu, notes, ..SAMPLE });
    }
    writer.finish(&Machine::default()).unwrap();
    let mut found = Vec::new();
    for_each_sample(read(), |sample| {
        assert_eq!((sample.id, sample.period), (Some(6), Some(1234)));
        found.push(sample.raw.unwrap().as_slice().into_owned());
    });
    assert!(found.iter().map(|raw| raw.split(|byte| *byte == 0).next().unwrap()).eq(notes));
    let file = PerfFileReader::parse_file(Cursor::new(read())).unwrap().perf_file;
    let names = file.event_attributes().iter().map(|attribute| attribute.name().unwrap());
    assert!(names.eq(["cpu-clock", "aex", "off-cpu"]));
}

#[test]
fn the_file_is_readable_at_every_stage() {
    let (mut writer, read) = writer(CallGraph::Unwind(UnwindMethod::Auto));
    let samples = || {
        for_each_sample(read(), |sample| {
            assert_eq!((sample.pid, sample.tid, sample.cpu), (Some(7), Some(8), Some(3)));
            assert_eq!((sample.timestamp, sample.period), (Some(1000), Some(1234)));
            assert_eq!((sample.cpu_mode, sample.ip), (CpuMode::Kernel, Some(SAMPLE.kernel[0].0)));
            let chain = sample.callchain.unwrap();
            let chain: Vec<_> = (0..chain.len()).filter_map(|index| chain.get(index)).collect();
            assert_eq!(chain, [-128i64 as u64, SAMPLE.kernel[0].0, -512i64 as u64, 0x10, 0x20]);
        })
    };
    writer.sample(&SAMPLE);
    assert_eq!(samples(), 0);
    writer.flush().unwrap();
    assert_eq!(samples(), 1);
    writer.sample(&SAMPLE);
    let size =
        writer.finish(&Machine { hostname: "box".into(), ..Machine::default() }).unwrap().len;
    assert_eq!((samples(), size), (2, read().len() as u64));

    let file = PerfFileReader::parse_file(Cursor::new(read())).unwrap().perf_file;
    assert_eq!((file.hostname().unwrap(), file.arch().unwrap()), (Some("box"), Some("x86_64")));
    assert_eq!(file.event_attributes()[0].name(), Some("cpu-clock"));
}

#[test]
fn a_raw_stack_is_cut_to_what_a_record_can_hold() {
    let (mut writer, read) = writer(CallGraph::Dwarf(65_528));
    let frame = FrameState::new(Pc::Interrupted(Addr(0x10))).with(Register::RSP, 0x7000);
    for len in [0, 13, 65_528] {
        let raw = Some(RawStack { frame: &frame, bytes: &vec![1; len] });
        writer.sample(&NewSample { kernel: &[], user: &[], raw, ..SAMPLE });
    }
    writer.flush().unwrap();
    let mut lengths = Vec::new();
    for_each_sample(read(), |sample| {
        let registers = sample.user_regs.unwrap();
        assert_eq!(
            (sample.ip, registers.get(7), registers.get(8)),
            (Some(0x10), Some(0x7000), Some(0x10))
        );
        lengths.push(sample.user_stack.unwrap().0.len());
    });
    assert_eq!(lengths, [0, 8, 65_304]);
}

fn map_image(writer: &mut Writer, path: &str, id: u8) {
    let (range, build_id) = (Addr(0)..Addr(0x1000), Some(&BuildId::new(&[id; 20])));
    let map = Map {
        range,
        offset: FileOffset(0),
        path: path.as_ref(),
        build_id,
        is_code: true,
        in_enclave: false,
    };
    writer.map(SAMPLE.stamp, &map);
}

#[test]
fn a_growing_file_is_copied_as_it_was_when_its_images_were_listed() {
    let (mut writer, read) = writer(CallGraph::Unwind(UnwindMethod::Auto));
    map_image(&mut writer, "[kernel.kallsyms]_text", 1);
    map_image(&mut writer, "/my app", 2);
    writer.sample(&NewSample { kernel: &[], ..SAMPLE });
    writer.flush().unwrap();
    let early = Contents::read(&mut Cursor::new(read())).unwrap();
    assert_eq!(Vec::from_iter(&early.images), [(&BuildId::new(&[2; 20]), &"/my app".into())]);

    map_image(&mut writer, "/later", 3);
    writer.sample(&SAMPLE);
    writer.finish(&Machine::default()).unwrap();
    let copy = |contents: &Contents| {
        let mut bytes = Vec::new();
        contents.bytes(&mut Cursor::new(read())).unwrap().read_to_end(&mut bytes).unwrap();
        bytes
    };
    assert_eq!(for_each_sample(copy(&early), |_| {}), 1);
    let finished = Contents::read(&mut Cursor::new(read())).unwrap();
    assert_eq!((finished.samples, finished.images.len(), copy(&finished)), (2, 3, read()));
}

#[test]
fn a_damaged_file_gives_its_contents_or_an_error() {
    let (mut writer, read) = writer(CallGraph::None);
    map_image(&mut writer, "/app", 1);
    writer.sample(&SAMPLE);
    writer.finish(&Machine::default()).unwrap();
    let (whole, mut random) = (read(), fastrand::Rng::with_seed(9));
    let accepted = (0..2000).filter(|_| {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..8) {
            bytes[random.usize(..whole.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        bytes.truncate(random.usize(..4 * whole.len()));
        let contents = Contents::read(&mut Cursor::new(&bytes));
        contents.inspect(|contents| assert!(contents.len <= bytes.len() as u64)).is_ok()
    });
    assert!((500..2000).contains(&accepted.count()));
}
