//! A small recording for tests.

use std::fs::File;
use std::io::Read;
use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::event::Event;
use sgxprof_core::ids::{Cpu, Pid, Task, ThreadName, Tid, Time};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::sample::{self, Program, Trigger};
use sgxprof_core::sampler::RawStack;
use sgxprof_core::unwind::{FrameState, Pc, Register, UnwindMethod};

use super::{Format, Machine, Map, NewSample, Stamp, Writer};
use crate::perf_data::markers;

pub const CALL_GRAPHS: [CallGraph; 3] =
    [CallGraph::Unwind(UnwindMethod::Auto), CallGraph::Dwarf(64), CallGraph::None];

const SECOND: u64 = 1_000_000_000;
pub const NOTES: &str = r#"{"kind":"call","name":"write","weight":3,"nanos":1000}"#;
pub const TOTALS: &str = r#"{"version": 1, "started_nanos": 1000000000, "duration_nanos": 10000000000,
    "enclaves": [{"pid": 7, "base": "0x1000"}, {"pid": 7, "base": "0x8000"}],
    "events": {"ocall": {"count": 99, "rows": [{"kind": "call", "name": "write", "count": 99}]}}}"#;

/// Each second has a tick in either of two enclaves, and an OCALL from the first.
pub fn recording(call_graph: CallGraph) -> Vec<u8> {
    written(|file| write(file, call_graph, NOTES.as_bytes(), TOTALS.as_bytes()))
}

/// Writes the same recording, with other JSON in the OCALLs and at the end.
pub fn write(file: File, call_graph: CallGraph, ocall: &[u8], totals: &[u8]) {
    let format = Format {
        call_graph,
        frequency: 1,
        events: "cpu,ocall".parse().unwrap(),
        has_tick_notes: true,
    };
    let mut writer = Writer::new(file, format, &machine()).unwrap();
    let stamp = |tid, second| Stamp {
        task: Task { pid: Pid(7), tid: Tid(tid) },
        time: Time(second * SECOND),
        cpu: Cpu(0),
    };
    for (start, path) in
        [(0x1000, "/libc.so"), (0x2000, "/first.so"), (0x8000, "/second.so"), (0xf000, "/host")]
    {
        let (range, in_enclave) = (Addr(start)..Addr(start + 0x1000), start < 0xf000);
        let map = Map {
            range,
            offset: FileOffset(0),
            path: path.as_ref(),
            build_id: None,
            is_code: true,
            in_enclave,
        };
        writer.map(stamp(7, 1), &map);
    }
    for (tid, name) in [(7, "main"), (8, "worker"), (8, "tenant=a")] {
        writer.comm(stamp(tid, 1), &ThreadName::unbounded(name.into()));
    }
    let frame = FrameState::new(Pc::Interrupted(Addr(0x2010))).with(Register::RSP, 0x100);
    let raw = Some(RawStack { frame: &frame, bytes: &[1; 64] });
    for second in 1..=10 {
        for (event, tid, notes, user) in [
            (Event::Cpu, 7, &b"{}"[..], [0x1010, 0xf010]),
            (Event::Cpu, 8, br#"{"label":"a"}"#, [0x8010, markers::address_of(Marker::Cut).0]),
            (Event::Ocall, 7, ocall, [0x2010, 0xf010]),
        ] {
            let (stamp, user) = (stamp(tid, second), &user.map(Addr));
            writer.sample(&NewSample { stamp, event, period: 3000, notes, kernel: &[], user, raw });
        }
    }
    writer.finish(&machine()).unwrap().add_totals(totals).unwrap();
}

pub fn machine() -> Machine {
    Machine {
        hostname: "box".into(),
        kernel_release: "6.12".into(),
        cpus_available: 4,
        cpus_online: 2,
        command_line: vec!["sgxprof".into(), "record".into()],
    }
}

pub fn empty_file() -> File {
    memfd_create(c"example", MFdFlags::MFD_CLOEXEC).unwrap().into()
}

/// Returns what `fill` puts into an empty file.
pub fn written(fill: impl FnOnce(File)) -> Vec<u8> {
    let mut file = empty_file();
    fill(file.try_clone().unwrap());
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

/// A tick of 1 ms in the host, on the main thread of `program`, which is called `app`.
pub fn tick<'a>(program: &'a Program, frames: &'a [sample::Frame<'a>]) -> sample::Sample<'a> {
    static NAME: LazyLock<ThreadName> = LazyLock::new(|| ThreadName::new(b"app"));
    sample::Sample {
        time: Time(SECOND),
        cpu: Cpu(0),
        task: Task { pid: program.pid, tid: program.pid.main_thread() },
        program,
        process_name: &NAME,
        thread_name: Some(&NAME),
        trigger: Trigger::Tick { period: Duration::from_millis(1), is_transition: false },
        place: Place::Host,
        enclave: None,
        kernel_frames: &[],
        frames,
        flaw: None,
        file: None,
        label: None,
        for_perf: None,
    }
}
