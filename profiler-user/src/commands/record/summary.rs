//! The closing summary, for a person and as JSON. docs/formats.md describes the JSON.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use sgxprof_core::cause::{Cause, by_key};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::place::{CallGraph, Place};
use sgxprof_core::text::{counted, grouped, printable, shell_word, size};
use sgxprof_live::events::{Advice, Reports};
use sgxprof_live::pipeline::labels::LabelSummary;
use sgxprof_live::pipeline::overhead::Cost;
use sgxprof_live::readers::Losses;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_profile::perf_data::CacheFolder;
use sgxprof_profile::schema::{TOTALS_VERSION, missing_time};

use super::RecordOptions;
use super::recording::Outcome;
use super::series::{Disk, Files};
use super::tally::{EnclaveFacts, Tally, TopFunction};

const FORMAT_VERSION: u32 = 1;

/// perf shows no more frames than this unless it is told to.
const PERFS_DEFAULT_DEPTH: usize = 127;

const SHOWN_FUNCTIONS: usize = 5;
const SHOWN_NAME_CHARS: usize = 80;

#[derive(Serialize)]
pub struct Summary {
    version: u32,
    output: String,
    #[serde(flatten)]
    pub files: Files,
    duration_seconds: f64,
    frequency: u32,
    /// Those of `cpu`, if that was recorded.
    samples: Option<Samples>,
    #[serde(skip)]
    shares: BTreeMap<Place, f64>,
    #[serde(serialize_with = "by_key")]
    degraded: BTreeMap<Cause, u64>,
    #[serde(serialize_with = "by_key")]
    lost: BTreeMap<Cause, u64>,
    /// The CPU time that no sample stands for, if `cpu` was recorded.
    lost_nanos: Option<u64>,
    cost: Cost,
    enclaves: Vec<EnclaveFacts>,
    top_functions: Vec<TopFunction>,
    events: Reports,
    labels: Option<LabelSummary>,
    notices: Vec<String>,
    next_command: String,
    perf_command: String,
    next_events: Option<Advice>,
    /// The notices from this one on have not been shown yet.
    #[serde(skip)]
    shown_notices: usize,
}

#[derive(Clone, Copy, Serialize)]
struct Samples {
    total: u64,
    enclave: u64,
    host: u64,
    kernel: u64,
    profiler: u64,
    /// Absent if no stacks were taken.
    whole: Option<u64>,
}

/// The part that goes into the recording itself. `profile::totals` reads it.
#[derive(Serialize)]
struct Totals<'a> {
    version: u32,
    started_nanos: u64,
    duration_nanos: u64,
    whole_run: bool,
    #[serde(serialize_with = "by_key")]
    degraded: &'a BTreeMap<Cause, u64>,
    #[serde(serialize_with = "by_key")]
    lost: &'a BTreeMap<Cause, u64>,
    lost_nanos: Option<u64>,
    cost: &'a Cost,
    causes: BTreeMap<&'static str, &'static str>,
    enclaves: &'a [EnclaveFacts],
    events: &'a Reports,
    notices: &'a [String],
}

impl Summary {
    /// `shown` are the notices that came before the recording.
    pub fn new(
        options: &RecordOptions,
        duration: Duration,
        outcome: Outcome,
        losses: Losses,
        cost: Cost,
        shown: Vec<String>,
        cache: &CacheFolder,
    ) -> Self {
        let Outcome { files, tally, top, events, labels, notices } = outcome;
        let output = files.latest().unwrap_or(&options.output).to_owned();
        let shown = [shown, Vec::from_iter(files.first_failure.clone())].concat();
        let whole = tally.total() - tally.degraded.values().sum::<u64>();
        let lost = [
            (Cause::RING_FULL, losses.ring_full),
            (Cause::QUEUE_FULL, losses.queue_full),
            (Disk::FULL, tally.without_room),
        ];
        let next_events =
            (options.events() == EventSet::CPU).then(|| advice(&tally, &cost, duration)).flatten();
        let [next_command, perf_command] = commands(&output, cache, tally.deepest);
        let mut summary = Self {
            version: FORMAT_VERSION,
            output: output.to_string_lossy().into_owned(),
            files,
            duration_seconds: duration.as_secs_f64(),
            frequency: options.frequency,
            samples: options.events().has(Event::Cpu).then(|| Samples {
                total: tally.total(),
                enclave: tally.samples_in(Place::Enclave),
                host: tally.samples_in(Place::Host),
                kernel: tally.samples_in(Place::Kernel),
                profiler: tally.samples_in(Place::Profiler),
                whole: (options.call_graph != CallGraph::None).then_some(whole),
            }),
            shares: tally.shares(),
            degraded: tally.degraded,
            lost: lost.into_iter().filter(|(_, count)| *count > 0).collect(),
            lost_nanos: (options.events().has(Event::Cpu))
                .then(|| nanos(losses.time + tally.time_without_room)),
            cost,
            enclaves: tally.enclaves.into_values().collect(),
            top_functions: top,
            events,
            next_events,
            labels,
            shown_notices: shown.len(),
            notices: [shown, notices].concat(),
            next_command,
            perf_command,
        };
        if summary.labels.as_ref().is_some_and(|it| it.was_read) {
            summary.perf_command += " --sort comm,symbol";
        }
        summary.add_notices(options, losses.throttled, tally.changes_lost);
        summary
    }

    fn add_notices(&mut self, options: &RecordOptions, throttled: u64, changes_lost: u64) {
        let mut notice = |applies: bool, text: String| self.notices.extend(applies.then_some(text));
        let all = options.takes_every_enclave();
        notice(
            self.files.is_unfinished,
            "There was no room to finish a file. It can be read as it is; free some space, and run \
             `sgxprof repair` on it to get its event names."
                .into(),
        );
        notice(
            self.samples.is_some_and(|it| it.total == 0) && self.lost.is_empty(),
            match all {
                true => "No enclave ran. To profile a process without one, name it with -p.".into(),
                false => "The target used too little CPU time for a sample. Record for longer, or raise -F.".into(),
            },
        );
        notice(
            self.degraded.contains_key(&Cause::PRODUCTION) || self.events.has_cause(Cause::PRODUCTION),
            "The CPU lets nobody read a production enclave, so its time shows as [enclave]. To see \
             its functions, sign and start it as a debug enclave. That protects nothing, so give it \
             no real secrets."
                .into(),
        );
        notice(
            self.events.has_simulation && self.events.has_calls(),
            "This is a simulation. On hardware each call also costs two transitions, of thousands of \
             cycles each."
                .into(),
        );
        let images =
            self.enclaves.iter().flat_map(|it| it.images.iter().map(move |image| (it.pid, image)));
        if let Some((pid, image)) = images.into_iter().find(|(_, image)| image.lacks_file) {
            let id =
                image.build_id.as_ref().map_or(String::new(), |id| format!(" (build id {id})"));
            let text = format!(
                "No file matches the enclave image at {} in process {pid}{id}, so only its exported \
                 functions have names. Name its ELF file with --image.",
                image.address
            );
            notice(true, text);
        }
        notice(
            throttled > 0,
            format!(
                "The kernel paused the timer {}, and the samples lost in those pauses are not \
                 counted. Lower -F, or raise kernel.perf_event_max_sample_rate.",
                counted(throttled, "time")
            ),
        );
        notice(
            changes_lost > 0,
            format!(
                "The kernel dropped reports of new processes and mappings {}, so short-lived \
                 processes may be missing.",
                counted(changes_lost, "time")
            ),
        );
    }

    /// It also fails if the disk has been full earlier.
    pub fn store_totals(&mut self, started: Time, whole_run: bool) -> io::Result<()> {
        let Self { degraded, lost, enclaves, events, notices, .. } = &*self;
        let causes = degraded.keys().chain(lost.keys()).chain(events.causes());
        let json = serde_json::to_vec(&Totals {
            version: TOTALS_VERSION,
            started_nanos: started.0,
            duration_nanos: (self.duration_seconds * 1e9) as u64,
            whole_run,
            degraded,
            lost,
            lost_nanos: self.lost_nanos,
            cost: &self.cost,
            causes: causes.map(|it| (it.key, it.text)).collect(),
            enclaves,
            events,
            notices,
        })?;
        self.files.add_totals(&json)?;
        self.files.shortage.take().map_or(Ok(()), Err)
    }

    pub fn text(&self) -> String {
        let total = self.samples.map_or(0, |it| it.total) + self.events.samples();
        let mut lines = vec![format!(
            "Wrote {} to {} ({}) in {:.1} s.",
            counted(self.files.samples, "sample"),
            self.files.describe(),
            size(self.files.bytes),
            self.duration_seconds
        )];
        lines.extend(self.files.range());
        if let Some(Samples { total: total @ 1.., profiler, whole, .. }) = self.samples {
            let percent = |share: f64| format!("{:.1}%", share * 100.0);
            let stacks = whole.map_or("no stacks taken".into(), |whole| {
                format!("{} with whole stacks", percent(whole as f64 / total as f64))
            });
            let [enclave, host, kernel, ours] =
                [Place::Enclave, Place::Host, Place::Kernel, Place::Profiler]
                    .map(|place| percent(self.shares.get(&place).copied().unwrap_or(0.0)));
            let ours = if profiler > 0 { format!(", {ours} sgxprof") } else { "".into() };
            lines
                .push(format!("  {enclave} enclave, {host} host, {kernel} kernel{ours}; {stacks}"));
        }
        let mut losses: Vec<_> = self.degraded.iter().chain(&self.lost).collect();
        losses.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        lines.extend(
            losses
                .iter()
                .map(|(cause, count)| format!("  {:>7}  {}", grouped(**count), cause.text)),
        );
        if self.lost.is_empty() && total > 0 {
            lines.push("  No sample was lost.".into());
        }
        lines.extend(self.lost_nanos.and_then(missing_time).map(|it| format!("  {it}")));
        lines.extend(self.cost.line().filter(|_| total > 0));
        if !self.top_functions.is_empty() {
            lines.push("Top functions, by their own time:".into());
        }
        for TopFunction { name, place, percent } in self.top_functions.iter().take(SHOWN_FUNCTIONS)
        {
            let name: String = name.chars().take(SHOWN_NAME_CHARS).collect();
            let place = format!("{place:?}").to_lowercase();
            lines.push(format!("  {percent:6.1}%  {place:8}  {}", printable(&name)));
        }
        lines.extend(self.labels.iter().filter(|_| total > 0).flat_map(LabelSummary::lines));
        lines.extend(self.events.lines());
        lines.extend(
            self.notices[self.shown_notices..].iter().map(|it| format!("Note: {}", printable(it))),
        );
        if total > 0 {
            let [ours, perfs] = [&self.next_command, &self.perf_command].map(|it| printable(it));
            lines.push(format!("Next: {ours}\n  or: {perfs}"));
        }
        if let Some(Advice { reason, command, .. }) = &self.next_events {
            lines.push(format!("Worth recording too, since {reason}:\n  {}", printable(command)));
        }
        lines.join("\n")
    }
}

fn advice(tally: &Tally, cost: &Cost, duration: Duration) -> Option<Advice> {
    let simulated = tally.enclaves.values().map(|it| it.simulated).min()?;
    let outside = [tally.time_in(Place::Host) + tally.transitions, tally.time_in(Place::Kernel)];
    let shares = outside.map(|time| time.div_duration_f64(tally.cpu_time()));
    let sudo = InvokingUser::detect().is_under_sudo().then(|| "sudo".into());
    let arguments = sudo.into_iter().chain(std::env::args_os());
    // What we took from it was no waiting.
    let busy = tally.cpu_time() + Duration::from_nanos(cost.nanos);
    Some(Advice::new(shares, busy.div_duration_f64(duration), simulated, arguments))
}

/// Ours and perf's.
fn commands(output: &Path, cache: &CacheFolder, deepest: usize) -> [String; 2] {
    let folder = cache.unless_default().map(shell_word);
    let (variable, option) = folder
        .map(|it| (format!("PERF_BUILDID_DIR={it} "), format!(" --buildid-dir {it}")))
        .unwrap_or_default();
    let input =
        if output == "perf.data" { String::new() } else { format!(" -i {}", shell_word(output)) };
    let depth = if deepest > PERFS_DEFAULT_DEPTH {
        format!(" --max-stack {deepest}")
    } else {
        String::new()
    };
    [format!("{variable}sgxprof report{input}"), format!("perf{option} report{input}{depth}")]
}
