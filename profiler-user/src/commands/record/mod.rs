//! `sgxprof record`: sets the stages up, runs until there is a reason to stop, and reports.

mod advice;
mod labels;
mod late_names;
mod options;
mod recording;
mod series;
mod summary;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sgxprof_core::text;
use sgxprof_live::images::ImageFinder;
use sgxprof_live::machine::Linux;
use sgxprof_live::pipeline::{Pipeline, Purpose, SampleSettings, Settings, Signals, Stuck};
use sgxprof_os::kernel::Kernel;
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::{IfExists, InvokingUser, ensure_not_in_use};
use sgxprof_os::{clock, terminal};
use sgxprof_profile::aggregate::LabelSums;
use sgxprof_profile::pack;
use sgxprof_profile::pack::Pack;
use sgxprof_profile::perf_data::{BuildIdCache, CacheFolder, Machine, PerfDataSink};

pub use self::options::RecordOptions;
use self::recording::Recording;
use self::series::{Output, SwitchRequest};
use self::summary::ClosingSummary;
use crate::session::{Outcome, Session, say_gaps};
use crate::totals::RecordedEvents;

pub fn run(options: &RecordOptions) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(record(options))
}

async fn record(options: &RecordOptions) -> Result<ExitCode> {
    let request = SwitchRequest::listen(options)?;
    // All that can be refused comes first, while an earlier recording is still in its place.
    let mut target = options.targets.target()?;
    let finder = ImageFinder::new(Arc::new(Linux), &options.image)?;
    ensure!(
        options.summary.as_ref() != Some(&options.output),
        "-o and --summary name the same file"
    );
    if options.switch_output.is_none() {
        ensure_not_in_use(&options.output, IfExists::KeepAsOld)
            .with_context(|| format!("cannot create {}", options.output.display()))?;
    }
    let limits = Limits::raise();
    let (events, interval) = (options.events(), Duration::from_secs(1) / options.frequency);
    let (call_graph, label) = (options.call_graph, options.label.clone());
    let settings = Settings {
        selection: target.selection(),
        purpose: Purpose::Record,
        samples: SampleSettings { events, call_graph, label, wants_fingerprints: true },
        tick_interval: interval,
        stack_interval: interval,
        slow: options.slow,
        max_overhead: options.max_overhead,
    };
    let pipeline = Pipeline::new(settings, finder)?;
    pipeline.use_perf_maps(&options.perf_map);
    // Until now a signal ends us by itself, and nothing is lost.
    let signals = Signals::new()?;
    let recorded = RecordedEvents { wanted: events, refusal: pipeline.refusal.clone() };

    let user = InvokingUser::detect();
    let json = options.summary.as_ref().map(|path| user.create(path, IfExists::Replace));
    let json = json.transpose()?;
    let cannot_write = || format!("cannot write {}", options.output.display());
    let symbol = options.label.as_ref().map(|label| label.symbol.clone());
    let (output, writer) = Output::create(options, &user, machine(pipeline.cpus_online), request)?;
    let cache_folder = CacheFolder::of(&user)?;
    let cache = BuildIdCache::open(&cache_folder, &user)?;
    say_gaps(&pipeline);
    let labels = symbol.as_deref().map(LabelSums::new);
    let sink = PerfDataSink::new(writer, cache, Kernel::running(), symbol)
        .keeping_latest(options.switch_max_files);
    let subject = target.describe(pipeline.processes(), &user);
    let recording =
        Recording::new(output, sink, recorded, labels, pipeline.notices.clone(), clock::now());
    let progress = Arc::clone(&recording.progress);
    let session = Session {
        target: &mut target,
        signals,
        limits,
        needs_stdout: false,
        duration: options.duration,
        announcement: (
            format!("Recording {subject} at {} Hz.", options.frequency),
            options.switch_output.map(|rule| rule.describe()),
        ),
        progress: &|| progress.words(),
    };
    let Outcome { result, status, shown_notices, late_notices } =
        session.run(pipeline, recording, Recording::finish).await?;
    if result.as_ref().is_err_and(|error| error.is::<Stuck>()) {
        bail!("{Stuck}. {}", what_is_left(options));
    }
    let (mut recording, measuring) =
        result.with_context(cannot_write).context("the recording has ended early")?;

    recording.notices.extend(late_notices);
    measuring.add_to(&mut recording.totals);
    let summary = ClosingSummary::new(options, &target, recording, shown_notices, &cache_folder);
    terminal::say(summary.text());
    if let (Some(mut file), Some(path)) = (json, &options.summary) {
        let text = serde_json::to_string_pretty(&summary.json)? + "\n";
        file.write_all(text.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
        if let Some(now) = user.find_again(&file, path)? {
            terminal::say(format!("Note: {}", text::printable(&now.notice)));
        }
    }
    summary.stored.with_context(cannot_write)?;
    if let Some(text) = &summary.files.last_pack {
        terminal::say(text);
    }
    if let Some(path) = summary.files.only_path.as_ref().filter(|_| options.pack) {
        let pack = Pack::write(path, &pack::default_path(path), &user)?;
        terminal::say(pack.text());
    }
    Ok(status)
}

fn what_is_left(options: &RecordOptions) -> String {
    let name = text::shell_word(&options.output);
    let file = if options.switch_output.is_some() { format!("{name}.*.part") } else { name };
    format!(
        "{file} has the samples until then, and perf and `sgxprof report` read it. \
         `sgxprof repair {file}` adds the event names and the rest of the header"
    )
}

fn machine(cpus_online: usize) -> Machine {
    let names = nix::sys::utsname::uname().ok();
    Machine {
        hostname: names.map(|names| names.nodename().to_owned()).unwrap_or_default(),
        kernel_release: names.map(|names| names.release().to_owned()).unwrap_or_default(),
        cpus_available: aya::util::nr_cpus().unwrap_or(cpus_online) as u32,
        cpus_online: cpus_online as u32,
        command_line: std::env::args_os().collect(),
    }
}
