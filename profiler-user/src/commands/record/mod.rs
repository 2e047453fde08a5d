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
mod totals;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use sgxprof_core::cost::Cost;
use sgxprof_core::ids::nanos;
use sgxprof_core::text::counted;
use sgxprof_core::{event, text};
use sgxprof_live::images::ImageFinder;
use sgxprof_live::machine::Linux;
use sgxprof_live::pipeline::{
    Finished, Notices, Pipeline, RateNotice, Running, SampleSettings, Settings, Signals, Stuck,
};
use sgxprof_live::readers::{Priority, disable_huge_pages};
use sgxprof_os::kernel::Kernel;
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::{IfExists, InvokingUser, ensure_not_in_use};
use sgxprof_os::{clock, procfs, terminal};
use sgxprof_profile::aggregate::LabelSums;
use sgxprof_profile::pack;
use sgxprof_profile::pack::Pack;
use sgxprof_profile::perf_data::{BuildIdCache, CacheFolder, Machine, PerfDataSink};

pub use self::options::RecordOptions;
use self::recording::{Progress, Recording};
use self::series::{Output, SwitchRequest};
use self::summary::ClosingSummary;
use self::totals::RecordedEvents;
use crate::target::Target;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub fn run(options: &RecordOptions) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(record(options))
}

async fn record(options: &RecordOptions) -> Result<ExitCode> {
    let request = SwitchRequest::listen(options)?;
    // All that can be refused comes first, while an earlier recording is still in its place.
    let mut target = options.target()?;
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
        samples: SampleSettings { events, call_graph, label, wants_fingerprints: true },
        tick_interval: interval,
        stack_interval: interval,
        slow: options.slow,
        max_overhead: options.max_overhead,
    };
    let pipeline = Pipeline::new(settings, finder)?;
    pipeline.use_perf_maps(&options.perf_map);
    // Until now a signal ends us by itself, and nothing is lost.
    let mut signals = Signals::new()?;
    let recorded = RecordedEvents { wanted: events, refusal: pipeline.refusal.clone() };

    let user = InvokingUser::detect();
    let json = options.summary.as_ref().map(|path| user.create(path, IfExists::Replace));
    let json = json.transpose()?;
    let cannot_write = || format!("cannot write {}", options.output.display());
    let symbol = options.label.as_ref().map(|label| label.symbol.clone());
    let (output, writer) = Output::create(options, &user, machine(pipeline.cpus_online), request)?;
    let cache_folder = CacheFolder::of(&user)?;
    let cache = BuildIdCache::open(&cache_folder, &user)?;
    for (event, why) in &pipeline.gaps {
        terminal::say(format!("Note: {} is not measured in full: {why}.", event::name(*event)));
    }
    if let Some(why) = &recorded.refusal {
        terminal::say(format!("Note: No event but cpu is measured: {why}."));
    }
    let labels = symbol.as_deref().map(LabelSums::new);
    let sink = PerfDataSink::new(writer, cache, Kernel::running(), symbol)
        .keeping_latest(options.switch_max_files);
    let mut notices = NoticePrinter {
        all: pipeline.notices.clone(),
        shown: Vec::new(),
        rate: pipeline.rate_notice.clone(),
        has_shown_rate: false,
    };
    notices.show_new();
    let subject = target.describe(pipeline.processes(), &user);
    let recording =
        Recording::new(output, sink, recorded, labels, notices.all.clone(), clock::now());
    let progress = Arc::clone(&recording.progress);

    let mut running = pipeline.start(recording)?;
    let started = clock::now();
    let ending = options.duration.map_or("Ctrl-C stops it.".into(), |duration| {
        format!("It stops after {} s, or on Ctrl-C.", duration.as_secs_f64())
    });
    terminal::say(format!("Recording {subject} at {} Hz. {ending}", options.frequency));
    if let Some(rule) = options.switch_output {
        terminal::say(rule.describe());
    }
    let ended = match target.start(limits) {
        Ok(()) => {
            disable_huge_pages();
            wait(options, &mut target, &mut signals, &mut running, &progress, &mut notices).await
        }
        Err(error) => Err(error),
    };

    // Among busy targets, finishing the file would otherwise take many seconds.
    let _ = Priority::Collector.take();
    let resident_bytes = procfs::own_memory("VmRSS:");
    let stopped = running.stop();
    let span = started..stopped.at;
    let is_whole = matches!(ended, Ok(None)) && target.has_run_to_its_end();
    target.ask_to_end(ended.as_ref().ok().copied().flatten());
    let finished = stopped.finish(matches!(ended, Ok(Some(_))), &mut signals).await;
    let finished = finished.and_then(|Finished { sink, cost, program_times }| {
        Ok((sink.finish(span)?, cost, program_times))
    });
    let _ = Priority::Ordinary.take();
    let peak_resident_bytes = procfs::own_memory("VmHWM:");
    let status = target.wait_for_end(&mut signals).await;
    ended?;
    if finished.as_ref().is_err_and(|error| error.is::<Stuck>()) {
        bail!("{Stuck}. {}", what_is_left(options));
    }
    let (mut recording, cost, program_times) =
        finished.with_context(cannot_write).context("the recording has ended early")?;

    recording.notices.extend(notices.unshown().into_iter().chain(notices.rate.get()));
    recording.totals.whole_run = Some(is_whole);
    recording.totals.cost = Some(Cost { resident_bytes, peak_resident_bytes, ..cost });
    for (event, time) in program_times {
        let totals = recording.totals.events.entry(event);
        totals.and_modify(|totals| totals.probe_nanos = Some(nanos(time)));
    }
    let summary = ClosingSummary::new(options, &target, recording, notices.shown, &cache_folder);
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

/// Prints each of the pipeline's notices once.
struct NoticePrinter {
    all: Notices,
    shown: Vec<String>,
    /// The summary repeats this one, with the lowest rate of the whole recording.
    rate: RateNotice,
    has_shown_rate: bool,
}

impl NoticePrinter {
    fn unshown(&self) -> Vec<String> {
        self.all.texts().split_off(self.shown.len())
    }

    fn show_new(&mut self) {
        for notice in self.unshown() {
            terminal::say(format!("Note: {notice}"));
            self.shown.push(notice);
        }
        if let Some(notice) = self.rate.get().filter(|_| !self.has_shown_rate) {
            terminal::say(format!("Note: {notice}"));
            self.has_shown_rate = true;
        }
    }
}

/// Shows progress and the eBPF log until the recording is over. Returns the signal that ended it.
async fn wait(
    options: &RecordOptions,
    target: &mut Target,
    signals: &mut Signals,
    running: &mut Running<Recording>,
    progress: &Progress,
    notices: &mut NoticePrinter,
) -> Result<Option<Signal>> {
    let started = Instant::now();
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
                let [all, in_enclaves] =
                    [&progress.all, &progress.in_enclaves].map(|count| count.load(Ordering::Relaxed));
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
