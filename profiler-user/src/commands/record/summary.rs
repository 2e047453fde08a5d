//! The closing summary, for a person and as JSON. docs/formats.md describes the JSON.

use std::io;
use std::path::Path;
use std::time::Duration;

use sgxprof_core::cost::Parked;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::text::{counted, percent, printable, shell_word, size, time};
use sgxprof_os::terminal::Screen;
use sgxprof_profile::aggregate::{
    FunctionWeight, MissingNames, NativePart, ShownFrames, TickCounts, Weight,
};
use sgxprof_profile::perf_data::CacheFolder;
use sgxprof_profile::report::section::{Column, Section};
use sgxprof_profile::report::sections_of_totals;
use sgxprof_profile::schema::{
    NextEvents, SUMMARY_VERSION, SampleCounts, Summary, TopFunction, Totals, missing_time,
    rounded_percent,
};
use sgxprof_profile::text_width::shortened;

use super::recording::FinishedRecording;
use super::series::WrittenFiles;
use super::{RecordOptions, advice, labels};
use crate::target::Target;

/// perf shows no more frames than this unless it is told to.
const PERFS_DEFAULT_DEPTH: usize = 127;

const LISTED_FUNCTIONS: usize = 20;
const SHOWN_FUNCTIONS: usize = 5;
const SHOWN_NAME_CHARS: usize = 80;

pub struct ClosingSummary {
    pub json: Summary,
    pub files: WrittenFiles,
    /// It is an error if the totals could not be stored, or if the disk has been full earlier.
    pub stored: io::Result<()>,
    totals: Totals,
    ticks: TickCounts,
    top_functions: Option<Section>,
    shown_notices: usize,
}

impl ClosingSummary {
    /// It also stores the totals, with all notices. The terminal has had those of `notices` already.
    pub fn new(
        options: &RecordOptions,
        target: &Target,
        recording: FinishedRecording,
        mut notices: Vec<String>,
        cache: &CacheFolder,
    ) -> Self {
        let FinishedRecording { mut files, mut totals, ticks, .. } = recording;
        let total = ticks.total().samples;
        let samples = options.events().has(Event::Cpu).then(|| SampleCounts {
            total,
            enclave: ticks.of(Place::Enclave).samples,
            host: ticks.of(Place::Host).samples,
            kernel: ticks.of(Place::Kernel).samples,
            profiler: ticks.of(Place::Profiler).samples,
            whole: (options.call_graph != CallGraph::None)
                .then(|| total - ticks.degraded.values().sum::<u64>()),
        });

        notices.extend(files.first_failure.clone());
        let shown_notices = notices.len();
        notices.extend(recording.notices);
        if files.has_unfinished {
            notices.push(
                "There was no room to finish a file. It can be read as it is; free some space, and \
                 run `sgxprof repair` on it to get its event names."
                    .into(),
            );
        }
        if samples.is_some() && total == 0 && totals.lost.is_empty() {
            notices.push(match target {
                Target::AnyEnclave => "No enclave ran. To profile a process without one, name it with -p.".into(),
                _ => "The target used too little CPU time for a sample. Record for longer, or raise -F.".into(),
            });
        }
        totals.notices.splice(..0, notices);
        let stored = files.add_totals_to_only_file(&totals);
        let stored = stored.and(files.disk_full.take().map_or(Ok(()), Err));

        // This advice is not stored, since `report` may have more symbols and gives its own.
        let (functions, tick_nanos) = recording.functions;
        let missing_names = MissingNames::of_ranked(&functions, ShownFrames::Mixed)
            .notes(tick_nanos, &totals.notices);
        let top_function = |sum: &FunctionWeight| TopFunction {
            name: sum.function.name.to_string(),
            place: sum.function.place,
            percent: rounded_percent(sum.weight.own.value, tick_nanos),
            file: sum.file().map(String::from),
            line: sum.line,
        };
        let output = files.latest().unwrap_or(&options.output);
        let [next_command, perf_command] = commands(output, cache, recording.deepest_stack);
        let has_labels = recording.labels.as_ref().is_some_and(|labels| labels.was_read);
        let has_only_cpu = options.events() == EventSet::CPU;
        let json = Summary {
            version: SUMMARY_VERSION,
            output: output.to_string_lossy().into_owned(),
            files: files.kept.clone(),
            files_written: files.written,
            bytes: files.bytes,
            duration_seconds: Duration::from_nanos(totals.duration_nanos).as_secs_f64(),
            frequency: options.frequency,
            samples,
            degraded: totals.degraded.clone(),
            lost: totals.lost.clone(),
            lost_nanos: totals.lost_nanos,
            cost: totals.cost.clone(),
            enclaves: totals.enclaves.clone(),
            memory: totals.memory.clone(),
            top_functions: functions.iter().take(LISTED_FUNCTIONS).map(top_function).collect(),
            events: totals.events.clone(),
            labels: recording.labels,
            notices: [totals.notices.clone(), missing_names].concat(),
            next_command,
            perf_command: perf_command + if has_labels { " --sort comm,symbol" } else { "" },
            next_events: has_only_cpu.then(|| advice::next_events(&ticks, &totals)).flatten(),
        };
        let top_functions = top_functions(&functions, tick_nanos);
        Self { json, files, stored, totals, ticks, top_functions, shown_notices }
    }

    pub fn text(&self) -> String {
        let Self { json, totals, files, .. } = self;
        let has_samples = files.samples > 0;
        let ticks = json.samples.map(|_| self.ticks.total());
        let has_stacks = json.samples.is_none_or(|samples| samples.whole.is_some());
        let mut sections = vec![self.heading()];
        sections.extend(self.top_functions.clone());
        sections.extend(json.labels.iter().filter(|_| has_samples).map(labels::section));
        sections.extend(sections_of_totals(totals.clone(), ticks, has_stacks));

        let mut text = Section::text(&sections, Screen::PLAIN);
        for notice in &json.notices[self.shown_notices..] {
            text += &format!("\nNote: {}", printable(notice));
        }
        if has_samples {
            text += &format!("\nNext: {}", printable(&json.next_command));
            text += &format!("\n  or: {}", printable(&json.perf_command));
        }
        if let Some(NextEvents { reason, command, .. }) = &json.next_events {
            text += &format!("\nWorth recording too, since {reason}:\n  {}", printable(command));
        }
        text.trim_end().into()
    }

    fn heading(&self) -> Section {
        let Self { json, totals, files, ticks, .. } = self;
        let title = format!(
            "Wrote {} to {} ({}) in {:.1} s.",
            counted(files.samples, "sample"),
            files.describe(),
            size(files.bytes),
            json.duration_seconds
        );
        let mut notes = Vec::from_iter(files.range());
        if let Some(SampleCounts { total: total @ 1.., profiler, whole, .. }) = json.samples {
            let percent = |share: f64| format!("{:.1}%", share * 100.0);
            let [enclave, host, kernel, ours] =
                [Place::Enclave, Place::Host, Place::Kernel, Place::Profiler]
                    .map(|place| percent(ticks.share(place)));
            let ours = if profiler > 0 { format!(", {ours} sgxprof") } else { String::new() };
            let stacks = whole.map_or("No stacks were taken.".into(), |whole| {
                let share = percent(whole as f64 / total as f64);
                format!("{share} of the samples have whole stacks.")
            });
            notes.push(format!(
                "CPU time: {enclave} enclave, {host} host, {kernel} kernel{ours}. {stacks}"
            ));
        }
        notes.extend(totals.lost_nanos.and_then(missing_time));
        if let Some(cost) = totals.cost.as_ref().filter(|_| files.samples > 0) {
            notes.push(cost.sentence(totals.duration_nanos));
            if cost.ebpf_nanos.is_none() {
                notes.push("That leaves out the eBPF programs, whose time is not measured.".into());
            }
            notes.extend(cost.parked.map(|Parked { p50_nanos, p99_nanos, max_nanos }| {
                let [p50, p99, max] = [p50_nanos, p99_nanos, max_nanos].map(time);
                format!(
                    "A sample paused its thread for {p50} (p50), {p99} (p99), and {max} at most."
                )
            }));
        }
        Section { notes, ..Section::new(title, &[]) }
    }
}

/// `whole` is the time of which the functions have shares.
fn top_functions(functions: &[FunctionWeight], whole: u64) -> Option<Section> {
    let shown = &functions[..functions.len().min(SHOWN_FUNCTIONS)];
    let last = if shown.iter().any(|sum| sum.file().is_some()) { "source" } else { "image" };
    let texts = [Column::text("place"), Column::text("function"), Column::extra(last)];
    let mut section = Section::with_figures("Top functions", &["self"], &texts);
    let mut add = |own: Weight, place: &str, name: &str, source: String| {
        let name = shortened(name, SHOWN_NAME_CHARS);
        section.rows.push(vec![percent(own.value, whole), place.into(), name, source]);
    };
    for sum @ FunctionWeight { function, weight, parts, .. } in shown {
        add(weight.own, function.place.name(), &function.name, sum.source());
        for part in NativePart::shown(parts, whole) {
            add(part.own, "", &format!("└ {}", part.words()), String::new());
        }
    }
    (!shown.is_empty()).then_some(section)
}

/// The commands that read the recording with sgxprof and with perf.
fn commands(output: &Path, cache: &CacheFolder, deepest_stack: usize) -> [String; 2] {
    let folder = cache.unless_default().map(shell_word);
    let (variable, option) = folder
        .map(|folder| (format!("PERF_BUILDID_DIR={folder} "), format!(" --buildid-dir {folder}")))
        .unwrap_or_default();
    let input =
        if output == "perf.data" { String::new() } else { format!(" -i {}", shell_word(output)) };
    let depth = match deepest_stack > PERFS_DEFAULT_DEPTH {
        true => format!(" --max-stack {deepest_stack}"),
        false => String::new(),
    };
    [format!("{variable}sgxprof report{input}"), format!("perf{option} report{input}{depth}")]
}
