//! Drives the sampler, the merger and the perf.data sink, as a reader and the collector do.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use replays::trace::INTERVAL;
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{KernelPid, Pid, Tid, Time};
use sgxprof_core::label::LabelSpec;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sample::{ProgramId, Sample};
use sgxprof_core::sampler::record::TimerRecord;
use sgxprof_core::sampler::{
    Capture, CaptureHeader, Parking, Process, Sampler, SamplingLimits, WhyUnconfirmed,
};
use sgxprof_live::bpf::Change;
use sgxprof_live::images::ImageFinder;
use sgxprof_live::machine::Machine;
use sgxprof_live::machine::scripted::ScriptedMachine;
use sgxprof_live::pipeline::{Interval, Losses, Merger, MergerParts, Round, SampleSettings, Sink};
use sgxprof_live::processes::{Selection, TickFilter};
use sgxprof_live::readers::ReaderLosses;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_profile::aggregate::SampleTotals;
use sgxprof_profile::perf_data::{BuildIdCache, CacheFolder, Format, PerfDataSink, Writer};
use sgxprof_profile::schema::Enclave;

/// Workers that take this long for one step are stuck.
const GIVE_UP: Duration = Duration::from_secs(120);

pub struct Options {
    pub selection: Selection,
    pub call_graph: CallGraph,
    pub label: Option<LabelSpec>,
    pub output: PathBuf,
    pub build_id_cache: PathBuf,
}

/// What the samples have said beside their stacks.
#[derive(Clone)]
pub struct Facts {
    /// How many samples were not whole, by the key of the cause.
    pub flaws: BTreeMap<&'static str, u64>,
    /// The enclaves as the summary lists them.
    pub enclaves: Vec<Enclave>,
    /// The threads that were sampled in one.
    pub enclave_threads: BTreeSet<Tid>,
}

pub struct Pipeline {
    machine: Arc<ScriptedMachine>,
    sampler: Sampler,
    merger: Merger<FileSink>,
}

impl Pipeline {
    pub fn new(machine: &Arc<ScriptedMachine>, options: Options) -> Self {
        let Options { selection, call_graph, label, output, build_id_cache } = options;
        let (events, symbol) = (EventSet::CPU, label.as_ref().map(|label| label.symbol.clone()));
        let frequency = Duration::from_secs(1).div_duration_f64(INTERVAL) as u32;
        let format = Format { call_graph, frequency, events, has_tick_notes: label.is_some() };
        let file = File::create_new(output).unwrap();
        let writer = Writer::new(file, format, &Default::default()).unwrap();
        let cache = BuildIdCache::open(&CacheFolder::at(build_id_cache), &InvokingUser::detect());
        // The kernel that runs the test is not the recorded one, so kernel frames get no names.
        let file = PerfDataSink::new(writer, cache.unwrap(), None, symbol);

        let mut merger = Merger::new(MergerParts {
            selection,
            settings: SampleSettings { events, call_graph, label, wants_fingerprints: true },
            tick_interval: INTERVAL,
            finder: Arc::new(ImageFinder::new(machine.clone(), &[]).unwrap()),
            filter: Box::new(NoFilter),
            probes: None,
            probe_code: Default::default(),
            wake: Box::new(|| {}),
        });
        merger.prepare();
        assert!(merger.wait_for_workers(GIVE_UP), "the workers are stuck");
        let (totals, enclave_threads) = Default::default();
        merger.start(FileSink { file, totals, enclave_threads });
        let sampler = Sampler::new(call_graph, Arc::new(SamplingLimits::new(INTERVAL)));
        Self { machine: Arc::clone(machine), sampler, merger }
    }

    /// Takes the changes and the captures through the other stages.
    pub fn run_round(&mut self, changes: Vec<(Time, Change)>, captures: Vec<Capture>) {
        for (time, change) in changes {
            self.merger.report(time, change);
        }
        let now = self.machine.now();
        self.merger.merge(now, &mut [VecDeque::from(captures)]);
        self.merger.end_round(now, ReaderLosses::default());
        assert!(self.merger.wait_for_workers(GIVE_UP), "the workers are stuck");
    }

    /// Does a reader's work on one record of the timer's ring.
    pub fn read(&mut self, record: &[u8]) -> Capture {
        let Some(TimerRecord::Sample(sample)) = TimerRecord::parse(record) else {
            panic!("a trace holds only samples")
        };
        let view = self.merger.views().get(sample.task.pid);
        let view = view.as_deref();
        self.sampler.capture.header = CaptureHeader {
            time: sample.time,
            task: sample.task,
            kernel_pid: Some(KernelPid(sample.task.pid.0)),
            interval: INTERVAL,
            period: INTERVAL,
            trapped_at: sample.trapped_at(),
            generation: view.map(|view| view.generation).unwrap_or_default(),
            ..CaptureHeader::default()
        };
        let tcs = sample.user.as_ref().and_then(|user| user.aex).map(|aex| aex.tcs);
        let memory = view.map(|view| view.memory.for_sample(sample.task.tid, tcs));
        let process = Process::new(view, memory.as_ref());
        self.sampler.sample(&sample, Default::default(), &process, &mut Parked);
        self.sampler.capture.clone()
    }

    /// Finishes the file.
    pub fn finish(mut self) -> Facts {
        let sink = self.merger.finish(self.machine.now(), ReaderLosses::default()).unwrap();
        let (writer, cache) = sink.file.finish(None);
        writer.finish(&Default::default()).unwrap();
        assert_eq!(cache.close().unwrap(), None);
        let flaws = sink.totals.ticks.degraded.iter().map(|(cause, count)| (cause.key, *count));
        Facts {
            flaws: flaws.collect(),
            enclaves: sink.totals.enclaves(),
            enclave_threads: sink.enclave_threads,
        }
    }
}

/// A recorded thread stood still from its tick until its pages had been read.
struct Parked;

impl Parking for Parked {
    fn since_the_tick(&self) -> bool {
        true
    }

    fn lost(&self) -> Option<WhyUnconfirmed> {
        None
    }

    fn confirm(&mut self) -> Result<(), WhyUnconfirmed> {
        Ok(())
    }
}

/// A trace has the ticks that it has.
struct NoFilter;

impl TickFilter for NoFilter {
    fn ignore(&mut self, _: Pid, _: KernelPid, _: bool) {}

    fn forget(&mut self, _: Pid) {}

    fn forget_all(&mut self) {}
}

struct FileSink {
    file: PerfDataSink,
    totals: SampleTotals,
    enclave_threads: BTreeSet<Tid>,
}

impl Sink for FileSink {
    fn add(&mut self, sample: &Sample) -> Result<()> {
        self.totals.add(sample, self.file.add(sample));
        self.enclave_threads.extend(sample.enclave.map(|_| sample.task.tid));
        Ok(())
    }

    fn forget(&mut self, program: ProgramId) {
        self.file.forget(program);
    }

    fn end_round(&mut self, _: Round) -> Result<bool> {
        self.file.writer.flush()?;
        Ok(false)
    }

    fn end_interval(&mut self, interval: Interval) -> Result<()> {
        assert_eq!(interval.losses, Losses::default());
        Ok(())
    }
}
