//! The sink of `record`: it writes each sample, counts it, and ends the files of a series.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use sgxprof_core::generated_code::NamedCode;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Frame, Program, ProgramId, Sample, Trigger};
use sgxprof_core::text::{counted, grouped};
use sgxprof_live::pipeline::{Interval, Notices, Round, Sink};
use sgxprof_os::kernel::{Kernel, KernelSymbols};
use sgxprof_profile::aggregate::{FunctionSums, FunctionWeight, LabelSums, TickCounts, Weight};
use sgxprof_profile::perf_data::PerfDataSink;
use sgxprof_profile::schema::{Labels, Totals};

use super::labels;
use super::late_names::HeldTicks;
use super::series::{DiskSpace, EndedFile, Output, WrittenFiles};
use crate::totals::{Counts, RecordedEvents};

const MAX_FUNCTIONS: usize = 50_000;

/// Records are written out after each round, or when this many bytes wait.
const MAX_PENDING_BYTES: usize = 1 << 20;

/// While this many files of a series wait for their counters, the open one goes on.
const MAX_ENDED_FILES: usize = 64;

pub struct Recording {
    output: Output,
    sink: PerfDataSink,
    disk: DiskSpace,
    events: RecordedEvents,
    notices: Notices,
    functions: FunctionSums,
    held: HeldTicks,
    labels: Option<LabelSums>,
    counts: Counts,
    /// All intervals so far, as one.
    all_intervals: Interval,
    /// These are the counts of the open file, if it is one of a series.
    file_counts: Option<Counts>,
    first_file_start: Time,
    file_start: Time,
    /// A file ends at a sample, but the counters are read only at the end of a round.
    ended_files: Vec<(EndedFile, Counts, Range<Time>)>,
    /// It is absent until the end, and then if an earlier file has had its counts.
    last_interval: Option<Interval>,
    pub progress: Arc<Progress>,
}

/// The samples so far, for another thread to show.
#[derive(Default)]
pub struct Progress {
    all: AtomicU64,
    in_enclaves: AtomicU64,
}

impl Progress {
    pub fn words(&self) -> String {
        let [all, in_enclaves] =
            [&self.all, &self.in_enclaves].map(|count| count.load(Ordering::Relaxed));
        format!("{}, {} in enclaves", counted(all, "sample"), grouped(in_enclaves))
    }
}

pub struct FinishedRecording {
    pub files: WrittenFiles,
    pub totals: Totals,
    pub ticks: TickCounts,
    /// The functions of `cpu` by their own time, and the time of which they are shares.
    pub functions: (Vec<FunctionWeight>, u64),
    pub labels: Option<Labels>,
    pub deepest_stack: usize,
    pub notices: Vec<String>,
}

impl Recording {
    /// `notices` are those of the pipeline, which each file of a series repeats.
    pub fn new(
        output: Output,
        sink: PerfDataSink,
        events: RecordedEvents,
        labels: Option<LabelSums>,
        notices: Notices,
        start: Time,
    ) -> Self {
        Self {
            file_counts: output.is_series().then(Counts::default),
            output,
            sink,
            disk: DiskSpace::default(),
            events,
            notices,
            functions: FunctionSums::with_limit(MAX_FUNCTIONS),
            held: HeldTicks::default(),
            labels,
            counts: Counts::default(),
            all_intervals: Interval::default(),
            first_file_start: start,
            file_start: start,
            ended_files: Vec::new(),
            last_interval: None,
            progress: Arc::default(),
        }
    }

    fn all_counts(&mut self) -> impl Iterator<Item = &mut Counts> {
        [&mut self.counts].into_iter().chain(&mut self.file_counts)
    }

    /// Returns whether all is in the file.
    fn flush(&mut self) -> Result<bool> {
        let is_flushed = self.disk.flush(&mut self.sink.writer)?;
        for counts in self.all_counts().filter(|_| is_flushed) {
            counts.confirm_written();
        }
        Ok(is_flushed)
    }

    /// Begins the next file, if what happens at `time` belongs there.
    fn switch_if_due(&mut self, time: Time) -> Result<()> {
        if self.ended_files.len() >= MAX_ENDED_FILES || !self.output.is_due(time, &self.sink.writer)
        {
            return Ok(());
        }
        let is_flushed = self.flush()?;
        if let Some(file) = self.output.switch(time, &mut self.sink, is_flushed) {
            let end = time.max(self.file_start);
            let span = mem::replace(&mut self.file_start, end)..end;
            let counts = self.file_counts.replace(Counts::default()).unwrap_or_default();
            self.ended_files.push((file, counts, span));
        }
        Ok(())
    }

    fn file_totals(
        &self,
        counts: &Counts,
        interval: Option<&Interval>,
        span: Range<Time>,
    ) -> Totals {
        let mut totals = counts.totals(&self.events, interval, span);
        totals.notices.splice(..0, self.notices.texts());
        totals
    }

    /// `span` is that of the whole recording.
    pub fn finish(mut self, span: Range<Time>) -> Result<FinishedRecording> {
        self.flush()?;
        for program in self.held.programs() {
            self.held.release(program, self.sink.code_names(program), &mut self.functions);
        }
        // The functions' sums include the ticks that are about to be discarded.
        let tick_nanos = self.counts.samples.ticks.total().value;
        let discarded = self.sink.writer.discard();
        for counts in self.all_counts() {
            counts.lose_unwritten(discarded);
        }
        let last_span = self.file_start..span.end.max(self.file_start);
        // The files of a series add up to its summary.
        let span =
            if self.output.is_series() { self.first_file_start..last_span.end } else { span };
        let last_totals = (self.file_counts.as_ref())
            .map(|counts| self.file_totals(counts, self.last_interval.as_ref(), last_span));
        let totals = self.counts.totals(&self.events, Some(&self.all_intervals), span);

        let Self { output, sink, disk, functions, labels, counts, .. } = self;
        let ticks = counts.samples.ticks;
        let mut notices = Vec::new();
        let has_kernel_time = ticks.of(Place::Kernel).samples > 0;
        if has_kernel_time && !sink.knows_kernel() {
            notices.push(
                "Kernel frames have no names, because the kernel hides its addresses. To get them, \
                 run with CAP_SYSLOG and set kernel.kptr_restrict below 2."
                    .into(),
            );
        }
        let symbols = (has_kernel_time && sink.knows_kernel()).then(Kernel::symbols_with_modules);
        let no_symbols = KernelSymbols::default();
        let ranked =
            FunctionSums::ranked([&functions], |()| true, symbols.as_ref().unwrap_or(&no_symbols));

        let deepest_stack = sink.deepest_stack();
        let (writer, cache) = sink.finish(symbols);
        notices.extend(cache.close().unwrap_or_else(|error| {
            Some(format!(
                "perf will not name frames such as [enclave]: {error:#}. Set PERF_BUILDID_DIR to \
                 another folder."
            ))
        }));
        let labels = labels.map(LabelSums::finish);
        notices.extend(labels.iter().flat_map(labels::notices));
        let mut files = output.finish(writer, last_totals)?;
        files.disk_full = disk.first_refusal.or(files.disk_full);
        Ok(FinishedRecording {
            files,
            totals,
            ticks,
            functions: (ranked, tick_nanos),
            labels,
            deepest_stack,
            notices,
        })
    }
}

impl Sink for Recording {
    fn add(&mut self, sample: &Sample) -> Result<()> {
        self.add_named(sample, sample.frames)
    }

    /// The file keeps the addresses of generated code, since its names may yet change.
    fn add_named(&mut self, sample: &Sample, unnamed: &[Frame]) -> Result<()> {
        if self.file_counts.is_some() {
            self.switch_if_due(sample.time)?;
        }
        let period = match sample.trigger {
            Trigger::Tick { period, .. } => Some(nanos(period)),
            Trigger::Event(_) => None,
        };
        if !self.disk.has_room(&mut self.sink.writer)? {
            for counts in self.all_counts() {
                counts.lost_to_full_disk += Weight::of_sample(period.unwrap_or(0));
            }
            return Ok(());
        }
        let unnamed = Sample { frames: unnamed, ..*sample };
        let new_images = self.sink.add(&unnamed);
        self.counts.samples.add(sample, new_images);
        if let Some(counts) = &mut self.file_counts {
            counts.samples.add(sample, new_images);
        }
        if let Some(weight) = period.map(Weight::of_sample) {
            let program = sample.program.id;
            match self.held.hold(&unnamed, weight) {
                true => {
                    self.held.limit(program, self.sink.code_names(program), &mut self.functions)
                }
                false => self.functions.add_leaf((), sample, weight),
            }
        }
        if let Some(labels) = &mut self.labels {
            labels.add(sample);
        }
        if self.sink.writer.pending_bytes() > MAX_PENDING_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn name_code(&mut self, program: &Program, entries: &[Arc<NamedCode>]) {
        self.sink.name_code(program, entries);
    }

    fn forget(&mut self, program: ProgramId) {
        self.held.release(program, self.sink.code_names(program), &mut self.functions);
        self.sink.forget(program);
    }

    fn end_round(&mut self, round: Round) -> Result<bool> {
        if round.is_complete {
            self.sink.end_round(round.until);
        }
        self.flush()?;
        let (samples, Progress { all, in_enclaves }) = (&self.counts.samples, &*self.progress);
        all.store(samples.samples(), Ordering::Relaxed);
        in_enclaves.store(samples.ticks.of(Place::Enclave).samples, Ordering::Relaxed);
        self.switch_if_due(round.until)?;
        Ok(!self.ended_files.is_empty())
    }

    fn end_interval(&mut self, interval: Interval) -> Result<()> {
        self.all_intervals.extend(&interval);
        // If several files have ended since the counters were last read, the first gets the counts.
        let mut unclaimed = Some(interval);
        for (file, counts, span) in mem::take(&mut self.ended_files) {
            let totals = self.file_totals(&counts, unclaimed.take().as_ref(), span);
            self.output.finish_ended(file, totals)?;
        }
        self.last_interval = unclaimed;
        Ok(())
    }
}
