//! `sgxprof stat`: counts what enclaves do, without a file and without stacks.

mod result;
mod sink;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::place::CallGraph;
use sgxprof_core::text::time;
use sgxprof_core::units::duration;
use sgxprof_live::images::ImageFinder;
use sgxprof_live::machine::Linux;
use sgxprof_live::pipeline::{Pipeline, Purpose, SampleSettings, Settings, Signals};
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::{IfExists, InvokingUser};
use sgxprof_os::terminal::{self, Screen};
use tokio::signal::unix::{SignalKind, signal};

use self::result::StatResult;
use self::sink::StatSink;
use crate::session::{Outcome, Session, say_gaps};
use crate::target_args::TargetArgs;
use crate::totals::RecordedEvents;
use crate::value_parsers::{file_name, frequency};

/// An event's record only makes us ask what its call is named, so a few are enough.
const RECORD_INTERVAL: Duration = Duration::from_secs(1);

/// Count an enclave's CPU time, calls, exits, paging and memory, without a file or stacks
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo sgxprof stat -- ./app input.txt       run a program, and count until it ends
  sudo sgxprof stat -p 1234 -d 10            a running process, for 10 seconds
  sudo sgxprof stat -e cpu -p 1234 -d 1      only its CPU time and memory, which costs least
  sudo sgxprof stat --json -- ./app | jq .events.ocall.count

It works for production enclaves too. `sgxprof record` shows which code is behind a figure.")]
pub struct StatOptions {
    #[command(flatten)]
    targets: TargetArgs,

    /// What to count besides CPU time and memory: any of ocall, ecall, aex (asynchronous exits), epc
    /// (paging) and off-cpu (waits), or cpu for none of them
    #[arg(short, long, value_name = "EVENT[,EVENT]", default_value = "all")]
    event: Vec<EventSet>,

    /// Stop after this long: seconds, or a time such as 500ms, 2m or 1h30m
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,

    /// How often to look where a thread is, per second of CPU time, from 1 to 10000
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value = "499", value_parser = frequency)]
    frequency: u32,

    /// An ELF file that an enclave may have loaded or that has its symbols, or a folder of them. May be repeated
    #[arg(long, value_name = "PATH")]
    image: Vec<PathBuf>,

    /// Give the result as JSON. Without -o, a command's own output then goes to standard error
    #[arg(long)]
    json: bool,

    /// Write the result to this file, and not to standard output. A name that ends in .json implies --json
    #[arg(short, long, value_name = "FILE", value_parser = file_name())]
    output: Option<PathBuf>,
}

impl StatOptions {
    /// `memory` adds only stacks to the figures that are always there.
    fn events(&self) -> EventSet {
        let asked = self.event.iter().flat_map(|set| set.iter());
        asked.filter(|event| *event != Event::Memory).chain([Event::Cpu]).collect()
    }

    fn file(&self) -> Option<&PathBuf> {
        self.output.as_ref().filter(|path| !matches!(path.to_str(), Some("-" | "/dev/stdout")))
    }

    fn wants_json(&self) -> bool {
        let ending = self.file().and_then(|path| path.extension());
        self.json || ending.is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
    }
}

pub fn run(options: &StatOptions) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(stat(options))
}

async fn stat(options: &StatOptions) -> Result<ExitCode> {
    // As in `record`, neither SIGUSR1 nor `ulimit -f` kills us.
    for ignored in [libc::SIGUSR1, libc::SIGXFSZ] {
        drop(signal(SignalKind::from_raw(ignored))?);
    }
    let mut target = options.targets.target()?;
    let finder = ImageFinder::new(Arc::new(Linux), &options.image)?;
    let (limits, events) = (Limits::raise(), options.events());
    let settings = Settings {
        selection: target.selection(),
        purpose: Purpose::Count,
        samples: SampleSettings {
            events,
            call_graph: CallGraph::None,
            label: None,
            wants_fingerprints: false,
        },
        tick_interval: Duration::from_secs(1) / options.frequency,
        stack_interval: RECORD_INTERVAL,
        slow: Duration::MAX,
        max_overhead: None,
    };
    let pipeline = Pipeline::new(settings, finder)?;
    let signals = Signals::new()?;
    let user = InvokingUser::detect();
    let file = options.file().map(|path| user.create(path, IfExists::Replace)).transpose()?;
    say_gaps(&pipeline);

    let sink = StatSink::new(RecordedEvents { wanted: events, refusal: pipeline.refusal.clone() });
    let cpu_nanos = Arc::clone(&sink.cpu_nanos);
    let no_footprints = pipeline.no_footprints.clone();
    let subject = target.describe(pipeline.processes(), &user);
    let session = Session {
        target: &mut target,
        signals,
        limits,
        needs_stdout: options.json && file.is_none(),
        duration: options.duration,
        announcement: (format!("Counting {}.", subject.trim_end_matches(',')), None),
        progress: &|| format!("{} of CPU time", time(cpu_nanos.load(Ordering::Relaxed))),
    };
    let Outcome { result, status, shown_notices, late_notices } =
        session.run(pipeline, sink, |sink, span| Ok(sink.finish(span))).await?;
    let (mut counted, measuring) = result.context("counting has ended early")?;
    measuring.add_to(&mut counted.totals);
    let no_footprints = no_footprints.filter(|_| counted.times.enclave_nanos != Some(0));
    let no_footprints =
        no_footprints.map(|why| format!("Touched and resident pages are not measured: {why}."));
    counted
        .totals
        .notices
        .splice(..0, shown_notices.into_iter().chain(late_notices).chain(no_footprints));

    let result = StatResult::new(counted, &target, options.frequency);
    let text = |screen| match options.wants_json() {
        true => serde_json::to_string_pretty(&result).map(|json| json + "\n"),
        false => Ok(result.text(screen)),
    };
    match file.zip(options.file()) {
        Some((mut file, path)) => (file.write_all(text(Screen::PLAIN)?.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => terminal::print(&text(Screen::of_stdout())?)
            .context("cannot write to standard output")?,
    }
    Ok(status)
}
