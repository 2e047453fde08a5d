//! `sgxprof record`: sets the stages up, runs until there is a reason to stop, and reports.

mod announce;
mod label_names;
mod options;
mod recording;
mod series;
mod summary;
mod tally;

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use sgxprof_core::text;
use sgxprof_core::text::counted;
use sgxprof_live::events::{Reports, Watcher};
use sgxprof_live::images::Discovery;
use sgxprof_live::pipeline::collector::Stuck;
use sgxprof_live::pipeline::labels::Labeller;
use sgxprof_live::pipeline::notices::Shown;
use sgxprof_live::pipeline::{Pipeline, RateNotice, Running, Settings, Signals, Stopped};
use sgxprof_live::processes::Process;
use sgxprof_live::readers::{Priority, disable_huge_pages};
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::{Existing, InvokingUser, ensure_not_in_use};
use sgxprof_os::{clock, procfs, terminal};
use sgxprof_profile::pack;
use sgxprof_profile::pack::Pack;
use sgxprof_profile::perf_data::{BuildIdCache, CacheFolder, Format, Machine, Writer};

pub use self::options::RecordOptions;
use self::recording::{Progress, Recording};
use self::series::{Output, Request};
use self::summary::Summary;
use crate::target::Target;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// How long files are hashed before the first sample. The others are when a sample meets them.
const HASHING_TIME: Duration = Duration::from_millis(100);

pub fn run(options: &RecordOptions) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(record(options))
}

async fn record(options: &RecordOptions) -> Result<ExitCode> {
    let request = Request::listen(options)?;
    // All that can be refused comes first, while an earlier recording is still in its place.
    let mut target = options.target()?;
    let discovery = Discovery::new(&options.image)?;
    ensure!(
        options.summary.as_ref() != Some(&options.output),
        "-o and --summary name the same file"
    );
    if options.switch_output.is_none() {
        ensure_not_in_use(&options.output, Existing::KeepAsOld)
            .with_context(|| format!("cannot create {}", options.output.display()))?;
    }
    let limits = Limits::raise();
    let (events, interval) = (options.events(), Duration::from_secs(1) / options.frequency);
    let settings = Settings {
        selection: target.selection(),
        events,
        call_graph: options.call_graph,
        tick_interval: interval,
        stack_interval: interval,
        slow: options.slow,
        max_overhead: options.max_overhead,
    };
    let labeller = options.label.clone().map(Labeller::new);
    let mut deadline = None;
    let (pipeline, interpreter) = Pipeline::new(settings, discovery, |process, generation| {
        hash_images(process, *deadline.get_or_insert_with(|| Instant::now() + HASHING_TIME));
        labeller.iter().for_each(|_| Labeller::prepare(process, generation));
    })?;
    // Until now a signal ends us by itself, and nothing is lost.
    let mut signals = Signals::new()?;
    let (refusal, rate_notice) = (pipeline.refusal.clone(), pipeline.rate_notice.clone());

    let user = InvokingUser::detect();
    let json = options.summary.as_ref().map(|it| user.create(it, Existing::Replace)).transpose()?;
    let cannot_write = || format!("cannot write {}", options.output.display());
    let (call_graph, frequency) = (options.call_graph, options.frequency);
    let format = Format { call_graph, frequency, events, has_labels: labeller.is_some() };
    let new_writer = move |file| Writer::new(file, format);
    let (output, writer) =
        Output::create(options, &user, machine(pipeline.cpus.len()), request, new_writer)?;
    let cache_folder = CacheFolder::of(&user)?;
    let cache = BuildIdCache::open(&cache_folder, &user)?;
    let lacking = interpreter
        .watcher
        .iter()
        .flat_map(Watcher::notices)
        .chain(refusal.iter().map(|why| format!("No event but cpu is measured: {why}.")));
    lacking.for_each(|notice| terminal::say(format!("Note: {notice}")));
    let recording = Recording::new(output, writer, format, interpreter, cache, labeller);
    let progress = recording.progress.clone();

    let mut notices = Shown { all: pipeline.all_notices.clone(), shown: Vec::new() };
    notices.show_new();
    let subject = target.describe(pipeline.processes(), &user);
    let mut running = pipeline.start(recording)?;
    let started = clock::now();
    terminal::say(format!(
        "Recording {subject} at {} Hz. {}",
        options.frequency,
        how_it_ends(options)
    ));
    options.switch_output.iter().for_each(|rule| terminal::say(rule.describe()));
    let ended = match target.start(limits) {
        Ok(()) => {
            disable_huge_pages();
            wait(
                options,
                &mut target,
                &mut signals,
                &mut running,
                &progress,
                (&rate_notice, &mut notices),
            )
            .await
        }
        Err(error) => Err(error),
    };

    // Among busy targets, finishing the file would otherwise take many seconds.
    let _ = Priority::Collector.take();
    let resident_bytes = procfs::own_memory("VmRSS:");
    let Stopped { at: stopped, probes, overhead, losses, collector } = running.stop();
    let duration = stopped.since(started);
    let is_whole_run = matches!(ended, Ok(None)) && target.has_run_to_its_end();
    target.ask_to_end(ended.as_ref().ok().copied().flatten());
    let recording = collector.stop(matches!(ended, Ok(Some(_))), &mut signals).await;
    let mut cost = overhead.cost(&probes);
    let outcome = recording.and_then(|recording| recording.finish(stopped));
    let _ = Priority::Ordinary.take();
    (cost.resident_bytes, cost.peak_resident_bytes) =
        (resident_bytes, procfs::own_memory("VmHWM:"));
    let status = target.wait_for_end(&mut signals).await;
    ended?;
    if outcome.as_ref().is_err_and(|error| error.is::<Stuck>()) {
        bail!("{Stuck}. {}", what_is_left(options));
    }
    let mut outcome =
        outcome.with_context(cannot_write).context("the recording has ended early")?;
    match refusal {
        Some(why) => outcome.events = Reports::not_measured(events, &why),
        None => outcome.events.add_probe_costs(|event| probes.program_time(event)),
    }

    outcome.notices.extend(notices.unshown().into_iter().chain(rate_notice.get()));
    let mut losses = losses?;
    losses.time = overhead.missing_time(losses.ticks);
    let mut summary =
        Summary::new(options, duration, outcome, losses, cost, notices.shown, &cache_folder);
    let stored = summary.store_totals(started, is_whole_run).with_context(cannot_write);
    terminal::say(summary.text());
    if let (Some(mut file), Some(path)) = (json, &options.summary) {
        let text = serde_json::to_string_pretty(&summary)? + "\n";
        file.write_all(text.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
        if let Some(now) = user.find_again(&file, path)? {
            terminal::say(format!("Note: {}", text::printable(&now.notice)));
        }
    }
    stored?;
    summary.files.last_pack.iter().for_each(terminal::say);
    if let Some(path) = summary.files.only_path.as_ref().filter(|_| options.pack) {
        let pack = Pack::write(path, &pack::default_path(path), &user)?;
        terminal::say(pack.text());
    }
    Ok(status)
}

fn hash_images(process: &Process, deadline: Instant) {
    let images = process.space.regions().filter_map(|it| it.ready.as_ref()?.image.as_ref());
    for placed in images.take_while(|_| Instant::now() < deadline) {
        placed.image.fingerprint();
    }
}

/// Shows progress and the eBPF log until the recording is over. Returns the signal that ended it.
async fn wait(
    options: &RecordOptions,
    target: &mut Target,
    signals: &mut Signals,
    running: &mut Running<Recording>,
    progress: &Progress,
    (rate_notice, notices): (&RateNotice, &mut Shown),
) -> Result<Option<Signal>> {
    let (started, mut is_lowered) = (Instant::now(), false);
    let mut refresh = tokio::time::interval(PROGRESS_INTERVAL);
    let deadline = tokio::time::sleep(options.duration.unwrap_or(Duration::MAX));
    tokio::pin!(deadline);
    loop {
        tokio::select! {
            biased;
            signal = signals.next() => return Ok(Some(signal)),
            () = target.ended() => return Ok(None),
            () = &mut deadline => return Ok(None),
            result = running.attend() => return result.map(|()| None),
            _ = refresh.tick() => {
                notices.show_new();
                if let Some(notice) = rate_notice.get().filter(|_| !is_lowered) {
                    terminal::say(format!("Note: {notice}"));
                    is_lowered = true;
                }
                let [all, in_enclaves] =
                    [&progress.all, &progress.in_enclaves].map(|it| it.load(Ordering::Relaxed));
                let (seconds, all) = (started.elapsed().as_secs(), counted(all, "sample"));
                let in_enclaves = text::grouped(in_enclaves);
                terminal::progress(&format!("{seconds} s: {all}, {in_enclaves} in enclaves "));
            }
        }
    }
}

fn what_is_left(options: &RecordOptions) -> String {
    let name = text::shell_word(&options.output);
    let file = if options.switch_output.is_some() { format!("{name}.*.part") } else { name };
    format!(
        "{file} has the samples until then, and perf and `sgxprof report` read it. \
         `sgxprof repair {file}` adds what is written at the end"
    )
}

fn how_it_ends(options: &RecordOptions) -> String {
    match options.duration {
        Some(duration) => format!("It stops after {} s, or on Ctrl-C.", duration.as_secs_f64()),
        None => "Ctrl-C stops it.".into(),
    }
}

fn machine(cpus_online: usize) -> Machine {
    let names = nix::sys::utsname::uname().ok();
    Machine {
        hostname: names.map(|it| it.nodename().to_owned()).unwrap_or_default(),
        kernel_release: names.map(|it| it.release().to_owned()).unwrap_or_default(),
        cpus_available: aya::util::nr_cpus().unwrap_or(cpus_online) as u32,
        cpus_online: cpus_online as u32,
        command_line: std::env::args_os().collect(),
    }
}
