//! The merger, the process table and the workers on a scripted machine.

mod paging;
mod processes;
mod scale;
mod stuck;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{KernelPid, Pid, Task, ThreadName, Time};
use sgxprof_core::image::example::small_elf;
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::sample::{Frame, ProgramId, Sample, Trigger};
use sgxprof_core::sampler::{Capture, CaptureHeader, Generation, PartEnd, StackCopy, StackPart};
use sgxprof_core::unwind::{self, Pc, UnwindMethod};

use super::{Interval, Merger, MergerParts, Round, SampleSettings, Sink};
use crate::bpf::Change;
use crate::images::ImageFinder;
use crate::machine::Machine;
use crate::machine::scripted::ScriptedMachine;
use crate::processes::{Selection, TickFilter};
use crate::readers::ReaderLosses;

const OWN: Pid = Pid(2);
const ROOT: Pid = Pid(10);
const PERIOD: Duration = Duration::from_millis(2);
/// Every program has its code here, so that a mix-up gives a wrong name and not just none.
const CODE_AT: Addr = Addr(0x40_0000);
/// A test that waits this long for the workers has failed.
const GIVE_UP: Duration = Duration::from_secs(60);

/// What the sink has had of one sample.
#[derive(Clone, Debug, PartialEq)]
struct Seen {
    time: Time,
    /// Only a tick has one.
    period: Option<Duration>,
    pid: Pid,
    program: ProgramId,
    /// The file of the leaf, or its marker.
    leaf: String,
    /// The generation of the leaf's code.
    since: Option<Generation>,
    flaw: Option<&'static str>,
}

#[derive(Default)]
struct Log {
    samples: Vec<Seen>,
    forgotten: Vec<ProgramId>,
    rounds: Vec<Round>,
    intervals: Vec<Interval>,
    wants_intervals: bool,
    is_broken: bool,
}

impl Sink for Arc<Mutex<Log>> {
    fn add(&mut self, sample: &Sample) -> Result<()> {
        let (leaf, since) = match sample.frames[0] {
            Frame::Native { code, .. } => {
                let image = code.and_then(|code| code.image.as_ref());
                let name = image.map_or("?".into(), |own| own.image.name.display().to_string());
                (name, code.map(|code| code.since))
            }
            Frame::Marker(marker) => (marker.name().into(), None),
            Frame::Interpreted(frame) => (frame.function.name.to_string(), None),
        };
        let period = match sample.trigger {
            Trigger::Tick { period, .. } => Some(period),
            Trigger::Event(_) => None,
        };
        let Sample { time, task: Task { pid, .. }, program, flaw, .. } = *sample;
        let (program, flaw, mut log) = (program.id, flaw.map(|flaw| flaw.key), self.lock());
        ensure!(!log.is_broken, "the disk is broken");
        assert!(!log.forgotten.ends_with(&[program]));
        log.samples.push(Seen { time, period, pid, program, leaf, since, flaw });
        Ok(())
    }

    fn forget(&mut self, program: ProgramId) {
        self.lock().forgotten.push(program);
    }

    fn end_round(&mut self, round: Round) -> Result<bool> {
        let mut log = self.lock();
        log.rounds.push(round);
        Ok(log.wants_intervals)
    }

    fn end_interval(&mut self, interval: Interval) -> Result<()> {
        self.lock().intervals.push(interval);
        Ok(())
    }
}

/// The processes whose ticks the kernel would drop.
type Ignored = Arc<Mutex<Vec<Pid>>>;

impl TickFilter for Ignored {
    fn ignore(&mut self, pid: Pid, _: KernelPid, _: bool) {
        self.lock().push(pid);
    }

    fn forget(&mut self, pid: Pid) {
        self.lock().retain(|ignored| *ignored != pid);
    }

    fn forget_all(&mut self) {
        self.lock().clear();
    }
}

fn main_thread(pid: Pid) -> Task {
    Task { pid, tid: pid.main_thread() }
}

/// Maps a file of this name at [`CODE_AT`], without a report.
fn map_program(machine: &ScriptedMachine, pid: Pid, path: &str) -> Mapping {
    let inode = machine.write_file(Path::new(path), &small_elf());
    let backing = Backing::File { path: Path::new(path).into(), inode, zero: CODE_AT };
    let mapping = Mapping { range: CODE_AT..CODE_AT.plus(PAGE), backing };
    machine.map_code(pid, mapping.clone());
    mapping
}

struct Scene {
    machine: Arc<ScriptedMachine>,
    merger: Merger<Arc<Mutex<Log>>>,
    cpus: Vec<VecDeque<Capture>>,
    log: Arc<Mutex<Log>>,
    ignored: Ignored,
    reader_losses: ReaderLosses,
}

impl Scene {
    /// Records [`ROOT`], which runs `/root`, and its descendants.
    fn new() -> Self {
        let machine = ScriptedMachine::new(OWN);
        machine.start(ROOT, Pid(1), "root");
        map_program(&machine, ROOT, "/root");
        Self::of(machine, Selection::Trees(vec![ROOT]))
    }

    fn of(machine: Arc<ScriptedMachine>, selection: Selection) -> Self {
        let (log, ignored) = (Arc::<Mutex<Log>>::default(), Ignored::default());
        let (events, call_graph) = (EventSet::CPU, CallGraph::Unwind(UnwindMethod::Auto));
        let mut merger = Merger::new(MergerParts {
            selection,
            settings: SampleSettings { events, call_graph, label: None, wants_fingerprints: true },
            tick_interval: PERIOD,
            finder: Arc::new(ImageFinder::new(machine.clone(), &[]).unwrap()),
            filter: Box::new(ignored.clone()),
            probes: None,
            probe_code: Default::default(),
            wake: Box::new(|| ()),
        });
        assert!(merger.wait_for_workers(GIVE_UP));
        merger.start(log.clone());
        let reader_losses = ReaderLosses::default();
        Self { machine, merger, cpus: vec![VecDeque::new()], log, ignored, reader_losses }
    }

    fn report(&mut self, change: Change) {
        self.merger.report(self.machine.advance(PERIOD), change);
    }

    fn fork(&mut self, parent: Pid, child: Pid) {
        self.machine.start(child, parent, "child");
        let mappings = self.machine.mappings(parent);
        self.machine.change(child, |process| process.mappings = mappings);
        self.report(Change::Started { task: main_thread(child), parent: main_thread(parent) });
    }

    fn exec(&mut self, pid: Pid, path: &str) {
        self.machine.exec(pid, path);
        let name = ThreadName::new(path.as_bytes());
        self.report(Change::Named { task: main_thread(pid), name, by_exec: true });
        let mapping = map_program(&self.machine, pid, path);
        self.report(Change::Mapped { pid, mapping });
    }

    fn exit(&mut self, pid: Pid) {
        self.machine.end(pid);
        self.report(Change::Ended { task: main_thread(pid) });
    }

    /// Queues a tick in the process's program, whose reader has left the unwinding to the worker.
    fn tick(&mut self, pid: Pid) -> &mut Capture {
        let frame = unwind::FrameState::new(Pc::Interrupted(CODE_AT.plus(0x108)));
        self.cpus[0].push_back(Capture {
            header: CaptureHeader {
                time: self.machine.advance(PERIOD),
                task: main_thread(pid),
                kernel_pid: Some(KernelPid(pid.0)),
                period: PERIOD,
                ..CaptureHeader::default()
            },
            parts: vec![StackPart { place: Place::Host, frames: 0, end: PartEnd::Copied }],
            copies: vec![StackCopy { frame, len: 0 }],
            ..Capture::default()
        });
        self.cpus[0].back_mut().unwrap()
    }

    /// One round of the merging thread, which waits for nothing.
    fn round(&mut self) {
        let now = self.machine.now();
        self.merger.merge(now, &mut self.cpus);
        self.merger.end_round(now, self.reader_losses);
    }

    /// A round, and all the work that it has caused.
    fn settle(&mut self) {
        self.round();
        assert!(self.merger.wait_for_workers(GIVE_UP));
    }

    /// Goes on with rounds, while some worker is stuck.
    fn run_until(&mut self, is_done: impl Fn(&Log) -> bool) {
        let began = Instant::now();
        while !is_done(&self.log.lock()) {
            assert!(began.elapsed() < GIVE_UP, "it has not happened");
            self.round();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn samples(&self) -> Vec<Seen> {
        self.log.lock().samples.clone()
    }

    fn leaves_of(&self, pid: Pid) -> Vec<String> {
        self.samples().into_iter().filter(|seen| seen.pid == pid).map(|seen| seen.leaf).collect()
    }

    /// Returns the sum of all intervals.
    fn finish(&mut self) -> Interval {
        self.merger.finish(self.machine.now(), self.reader_losses).unwrap();
        let log = self.log.lock();
        let mut whole = log.intervals[0].clone();
        for interval in &log.intervals[1..] {
            assert_eq!(interval.start, whole.end);
            whole.extend(interval);
        }
        assert!(whole.is_last);
        whole
    }
}
