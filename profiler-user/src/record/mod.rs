//! `sgxprof record`: sets the stages up, runs until there is a reason to stop, and reports.

mod announce;
mod cause;
mod chain;
mod collector;
mod labels;
mod recording;
mod series;
mod summary;
mod tally;
mod target;

use std::future::pending;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use cause::{Cause, by_key};
pub use chain::{Chain, MachineCode};
pub use labels::Labelling;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;
pub use series::SwitchRule;
pub use target::CannotRun;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};

use self::collector::{Collector, Running, Sideband};
use self::labels::Labeller;
use self::recording::Recording;
use self::series::{Output, Request};
use self::summary::Summary;
use self::target::Target;
use crate::capture::{Publisher, Readers};
use crate::cli::RecordOptions;
use crate::discovery::Discovery;
use crate::events::{Event, Reports, Watcher};
use crate::ids::Time;
use crate::invoker::{Existing, Invoker};
use crate::pack::{self, Pack};
use crate::perf_data::{BuildIdCache, CacheFolder, Format, Machine, Writer};
use crate::probes::{self, Limits, Loaded, Logger, Probes};
use crate::process::{Selection, Table};
use crate::terminal::{self, counted};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// The timer's interval without `cpu`, when it only finds processes and their images.
const LOOKOUT: Duration = Duration::from_millis(53);

/// How long images are loaded before the first sample. The others load when a sample meets them.
const PRELOAD_TIME: Duration = Duration::from_millis(300);

pub fn run(options: &RecordOptions) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(record(options))
}

async fn record(options: &RecordOptions) -> Result<ExitCode> {
    let request = Request::listen(options)?;
    // All that can be refused comes first, while an earlier recording is still in its place.
    let mut target = Target::new(options)?;
    let mut discovery = Discovery::new(&options.image)?;
    ensure!(
        options.summary.as_ref() != Some(&options.output),
        "-o and --summary name the same file"
    );
    let mut signals = Signals::new()?;
    let limits = Limits::raise();
    let selection = target.selection();
    let (cpus, events) = (probes::online_cpus()?, options.events());
    let interval = Duration::from_secs(1) / options.frequency;
    let any_enclave = selection == Selection::AnyEnclave;
    let Loaded { mut probes, filter, logger, tracers } = Probes::load(&probes::Request {
        any_enclave,
        events,
        slow: options.slow,
        interval,
        cpus: &cpus,
    })?;
    let refusal =
        tracers.as_ref().and_then(|it| it.as_ref().err()).map(|error| format!("{error:#}"));
    let watcher = tracers.and_then(Result::ok).map(|tracers| Watcher::new(events, tracers));
    let counters = watcher.as_ref().map(Watcher::counters);
    // Calls count only once a new enclave has its probes.
    let sideband = cpus.iter().map(|cpu| Sideband::open(*cpu, watcher.is_some()));
    let sideband = sideband.collect::<Result<_>>()?;
    let mut table = Table::new(selection, filter);
    let deadline = Instant::now() + PRELOAD_TIME;
    table.for_each(|process, generation| discovery.preload(process, deadline, generation));
    let labeller = options.label.clone().map(Labeller::new);
    labeller.iter().for_each(|_| table.for_each(Labeller::prepare));
    let (publisher, doorbell) = (Publisher::default(), Arc::new(EventFd::from_flags(DOORBELL)?));
    let interval = if events.has(Event::Cpu) { interval } else { LOOKOUT };
    let (readers, feeds) = Readers::start(
        &mut probes,
        &cpus,
        interval,
        events,
        options.call_graph,
        &publisher,
        &doorbell,
    )?;

    let invoker = Invoker::detect();
    let json =
        options.summary.as_ref().map(|it| invoker.create(it, Existing::Replace)).transpose()?;
    let cannot_write = || format!("cannot write {}", options.output.display());
    let (call_graph, frequency) = (options.call_graph, options.frequency);
    let format = Format { call_graph, frequency, events, has_labels: labeller.is_some() };
    let new_writer = move |file| Writer::new(file, format);
    let (output, writer) =
        Output::create(options, &invoker, machine(cpus.len()), request, new_writer)?;
    let cache_folder = CacheFolder::of(&invoker)?;
    let cache = BuildIdCache::open(&cache_folder, &invoker)?;
    let lacking = watcher
        .iter()
        .flat_map(Watcher::notices)
        .chain(refusal.iter().map(|why| format!("No event but cpu is measured: {why}.")));
    lacking.for_each(|notice| terminal::say(format!("Note: {notice}")));
    let recording = Recording::new(output, writer, format, discovery, cache, watcher, labeller);

    let notices = reader_notices(&readers);
    notices.iter().for_each(|notice| terminal::say(format!("Note: {notice}")));
    let subject = target.describe(table.len(), &invoker);
    let mut collector =
        Collector { sideband, feeds, table, publisher, recording }.start(doorbell)?;
    readers.enable()?;
    counters.iter().for_each(|it| it.set_counting(true));
    let started = Instant::now();
    terminal::say(format!(
        "Recording {subject} at {} Hz. {}",
        options.frequency,
        how_it_ends(options)
    ));
    options.switch_output.iter().for_each(|rule| terminal::say(rule.describe()));
    let ended = match target.start(limits) {
        Ok(()) => wait(options, &mut target, &mut signals, &mut collector, logger).await,
        Err(error) => Err(error),
    };

    counters.iter().for_each(|it| it.set_counting(false));
    let (duration, stopped) = (started.elapsed(), Time::now());
    let losses = readers.stop();
    target.ask_to_end(ended.as_ref().ok().copied().flatten());
    let outcome = collector.stop().and_then(|recording| recording.finish(stopped));
    let status = target.wait_for_end(&mut signals).await;
    ended?;
    let mut outcome =
        outcome.with_context(cannot_write).context("the recording has ended early")?;
    match refusal {
        Some(why) => outcome.events = Reports::not_measured(events, &why),
        None => outcome.events.add_probe_costs(|event| probes.program_time(event)),
    }

    let summary = Summary::new(options, duration, outcome, losses?, notices, &cache_folder);
    terminal::say(summary.text());
    if let (Some(mut file), Some(path)) = (json, &options.summary) {
        let text = serde_json::to_string_pretty(&summary)? + "\n";
        file.write_all(text.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    summary.files.last_pack.iter().for_each(terminal::say);
    if options.pack && options.switch_output.is_none() {
        let pack = Pack::write(&options.output, &pack::default_path(&options.output), &invoker)?;
        terminal::say(pack.text());
    }
    Ok(status)
}

const DOORBELL: EfdFlags = EfdFlags::EFD_CLOEXEC.union(EfdFlags::EFD_NONBLOCK);

/// The signals that end a recording.
struct Signals([tokio::signal::unix::Signal; 3]);

impl Signals {
    fn new() -> Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let [interrupt, terminate, hangup] = kinds.map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::SIGINT,
            _ = terminate.recv() => Signal::SIGTERM,
            _ = hangup.recv() => Signal::SIGHUP,
        }
    }
}

/// Shows progress and the eBPF log until the recording is over. Returns the signal that ended it.
async fn wait(
    options: &RecordOptions,
    target: &mut Target,
    signals: &mut Signals,
    collector: &mut Running,
    logger: Option<Logger>,
) -> Result<Option<Signal>> {
    let started = Instant::now();
    let with_watch =
        |it: Logger| it.as_fd().try_clone_to_owned().and_then(watch).map(|fd| (it, fd));
    let mut logger = logger.map(with_watch).transpose()?;
    let mut refresh = tokio::time::interval(PROGRESS_INTERVAL);
    let deadline = tokio::time::sleep(options.duration.unwrap_or(Duration::MAX));
    tokio::pin!(deadline);
    let signal = loop {
        tokio::select! {
            biased;
            signal = signals.next() => break Some(signal),
            () = target.ended() => break None,
            () = &mut deadline => break None,
            () = collector.failed() => break None,
            result = show_log(&mut logger) => result?,
            _ = refresh.tick() => {
                let (all, in_enclaves) = collector.samples();
                let (seconds, all) = (started.elapsed().as_secs(), counted(all, "sample"));
                let in_enclaves = terminal::grouped(in_enclaves);
                terminal::progress(&format!("{seconds} s: {all}, {in_enclaves} in enclaves "));
            }
        }
    };
    if let Some((logger, _)) = &mut logger {
        logger.flush();
    }
    Ok(signal)
}

async fn show_log(logger: &mut Option<(Logger, AsyncFd<OwnedFd>)>) -> Result<()> {
    let Some((logger, fd)) = logger else { return pending().await };
    fd.readable().await?.clear_ready();
    logger.flush();
    Ok(())
}

fn watch(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, tokio::io::Interest::READABLE) }?)
}

fn how_it_ends(options: &RecordOptions) -> String {
    match options.duration {
        Some(duration) => format!("It stops after {} s, or on Ctrl-C.", duration.as_secs_f64()),
        None => "Ctrl-C stops it.".into(),
    }
}

fn reader_notices(readers: &Readers) -> Vec<String> {
    let mut notices = Vec::new();
    if !readers.unpinned.is_empty() {
        let cpus: Vec<_> = readers.unpinned.iter().map(ToString::to_string).collect();
        notices.push(format!(
            "sgxprof may not run on CPU {}, so enclave samples there stay [unconfirmed]. Run it in \
             a cpuset that has the target's CPUs.",
            cpus.join(", ")
        ));
    }
    if readers.realtime_refused {
        notices.push(
            "Real-time priority was refused, so more samples stay [unconfirmed] or are cut. It \
             needs CAP_SYS_NICE, and a cgroup with real-time budget."
                .into(),
        );
    }
    notices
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
