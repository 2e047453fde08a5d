//! `sgxprof top`: a live view of the enclaves. docs/commands.md describes it.
//!
//! The [`sink`] gets the pipeline's samples, and the [`refresh`] thread makes a [`snapshot`] of each
//! interval. This thread prints those as [`text`], or keeps the latest in a [`view`] and [`draw`]s
//! that on the [`screen`].

mod columns;
mod counts;
mod draw;
mod refresh;
mod rows;
mod screen;
mod sink;
mod snapshot;
mod text;
mod view;
mod window;

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::place::CallGraph;
use sgxprof_core::text::counted;
use sgxprof_core::units::{Pids, duration, pids};
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_live::images::ImageFinder;
use sgxprof_live::machine::Linux;
use sgxprof_live::pipeline::{Pipeline, Purpose, SampleSettings, Settings, Signals};
use sgxprof_live::readers::disable_huge_pages;
use sgxprof_os::kernel::Kernel;
use sgxprof_os::limits::Limits;
use sgxprof_os::{clock, stuck, terminal};
use sgxprof_profile::aggregate::KernelIndex;
use tokio::sync::watch;

use self::columns::{Column, Order};
use self::refresh::SnapshotBuilder;
use self::screen::Screen;
use self::sink::{TopSink, Windows};
use self::snapshot::Snapshot;
use self::view::View;
use crate::frames_arg::FramesArg;
use crate::target::Target;
use crate::value_parsers::frequency;

/// The pipeline's rounds take this long.
const MIN_DELAY: Duration = Duration::from_millis(100);

/// The longest that a screen waits for its first figures.
const FIRST_DELAY: Duration = Duration::from_secs(1);

/// Only the counts of the other events are shown, so their stacks can be rare.
const STACK_INTERVAL: Duration = Duration::from_secs(1);

/// Show the enclaves live: CPU, exits, calls, paging, and their hottest functions
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo sgxprof top                           every enclave; Enter shows its functions, q quits
  sudo sgxprof top -p 1234 -d 5              one process and its children, every 5 seconds
  sudo sgxprof top -e epc                    no breakpoints, which slow each call and exit
  sudo sgxprof top -b -n 3 --functions 10    three refreshes as plain text

A figure that is not measured shows as -, with the reason below the table.")]
pub struct TopOptions {
    /// Show only the enclaves of these processes and their children
    #[arg(short, long, value_name = "PID[,PID]", value_parser = pids)]
    pid: Vec<Pids>,

    /// The time between two refreshes: seconds, or a number with ms, s, m or h
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = delay)]
    delay: Duration,

    /// Samples per second of CPU time, from 1 to 10000
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value = "499", value_parser = frequency)]
    frequency: u32,

    /// What to count besides cpu: any of ocall, ecall, aex (asynchronous exits) and epc (page-ins).
    /// The first three need breakpoints in the targets; cpu alone counts nothing
    #[arg(short, long, value_name = "EVENT[,EVENT]", default_value = "all", value_parser = events)]
    event: Vec<EventSet>,

    /// An ELF file that an enclave may have loaded or that has its symbols, or a folder of them. May be repeated
    #[arg(long, value_name = "PATH")]
    image: Vec<PathBuf>,

    /// A perf map or jitdump that names generated code, if it is not found by itself. May be repeated
    #[arg(long, value_name = "[PID=]FILE")]
    perf_map: Vec<GivenMap>,

    /// The column to sort by
    #[arg(short, long, value_name = "COLUMN", default_value = "cpu", ignore_case = true)]
    sort: Column,

    /// End after this many refreshes
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,

    /// Print each refresh as plain text. This is the default without a terminal
    #[arg(short, long)]
    batch: bool,

    /// In plain text, also print each enclave's N hottest functions
    #[arg(long, value_name = "N", default_value_t = 0)]
    functions: usize,

    #[command(flatten)]
    frames: FramesArg,
}

fn delay(text: &str) -> Result<Duration, String> {
    let delay = Some(duration(text)?).filter(|delay| *delay >= MIN_DELAY);
    delay.ok_or_else(|| format!("give at least {} seconds", MIN_DELAY.as_secs_f64()))
}

fn events(text: &str) -> Result<EventSet, String> {
    let set: EventSet = text.parse()?;
    if set.has(Event::OffCpu) && set != EventSet::ALL {
        return Err("top does not show waits; `sgxprof record -e off-cpu` does".into());
    }
    if set.has(Event::Memory) {
        return Err("top does not show first touches; `sgxprof record -e memory` does".into());
    }
    Ok(set.iter().filter(|event| *event != Event::OffCpu).chain([Event::Cpu]).collect())
}

pub fn run(options: &TopOptions) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(top(options));
    // A write to a pipe that nobody reads may still be blocked.
    runtime.shutdown_background();
    result
}

async fn top(options: &TopOptions) -> Result<()> {
    let has_screen = !options.batch
        && io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    ensure!(
        !(has_screen && log::log_enabled!(log::Level::Info) && io::stderr().is_terminal()),
        "-v would write over the screen: add -b, or send the log to a file with 2>FILE"
    );
    let mut target = Target::of_pids(&options.pid)?;
    let finder = ImageFinder::new(Arc::new(Linux), &options.image)?;
    Limits::raise();
    let events = options.event.iter().flat_map(|set| set.iter()).collect();
    let call_graph = CallGraph::Unwind(UnwindMethod::Auto);
    let settings = Settings {
        selection: target.selection(),
        purpose: Purpose::Watch,
        samples: SampleSettings { events, call_graph, label: None, wants_fingerprints: false },
        tick_interval: Duration::from_secs(1) / options.frequency,
        stack_interval: STACK_INTERVAL,
        slow: Duration::MAX,
        max_overhead: None,
    };
    let pipeline = Pipeline::new(settings, finder)?;
    pipeline.use_perf_maps(&options.perf_map);
    let mut signals = Signals::new()?;
    let shows_functions = has_screen || options.functions > 0;
    // Read now, since later it would hold up a refresh, and take a CPU from what is being measured.
    let kernel = (shows_functions && Kernel::running().is_some())
        .then(|| KernelIndex::new(&Kernel::symbols_with_modules()));
    let mut builder = SnapshotBuilder {
        inventory: pipeline.inventory(),
        windows: Windows::new(options.delay, options.frames.frames),
        shows_functions,
        kernel: kernel.unwrap_or_default(),
        events,
        refusal: pipeline.refusal.clone(),
        notices: pipeline.notices.clone(),
        rate_notice: pipeline.rate_notice.clone(),
        started: clock::now(),
        frequency: options.frequency,
    };
    let first_delay = if has_screen { options.delay.min(FIRST_DELAY) } else { options.delay };
    let (to_builder, refresh_data) = mpsc::sync_channel(1);
    let delays = [first_delay, options.delay];
    let sink = TopSink::new(builder.windows.clone(), builder.started, delays, to_builder);
    let (snapshots, receiver) = watch::channel(None);
    let refresh_thread =
        thread::Builder::new().name("sgxprof-refresh".into()).spawn(move || {
            for data in refresh_data {
                snapshots.send_replace(Some(builder.snapshot(data)));
            }
        })?;
    disable_huge_pages();
    let mut running = pipeline.start(sink)?;

    let refreshes = Refreshes { receiver, left: options.iterations };
    let output = async {
        if has_screen { show(options, refreshes).await } else { print(options, refreshes).await }
    };
    let mut target_has_ended = false;
    // The screen is given back as this ends, and so before any message.
    let result = tokio::select! {
        biased;
        _ = signals.next() => Ok(()),
        () = target.ended() => {
            target_has_ended = true;
            Ok(())
        }
        result = running.attend() => result,
        result = output => result,
    };
    let lost_samples = running.stop().finish(true, &mut signals).await?.sink.lost_samples;
    // It ends with the sink, unless a target holds it up.
    stuck::join(refresh_thread, stuck::Progress::CpuTime, stuck::PATIENCE);
    if target_has_ended {
        terminal::say("Every process that -p named has ended.");
    }
    if lost_samples > 0 {
        let lost = counted(lost_samples, "sample");
        terminal::say(format!(
            "Note: sgxprof fell behind and lost {lost}, so CPU% may have been too low. Lower -F."
        ));
    }
    result
}

struct Refreshes {
    /// It holds only the latest, so a slow terminal or pipe costs no memory.
    receiver: watch::Receiver<Option<Snapshot>>,
    left: Option<u64>,
}

impl Refreshes {
    /// Returns `None` after the last refresh.
    async fn next(&mut self) -> Option<Snapshot> {
        if self.left == Some(0) {
            return None;
        }
        self.receiver.changed().await.ok()?;
        self.left = self.left.map(|left| left - 1);
        self.receiver.borrow_and_update().clone()
    }
}

async fn show(options: &TopOptions, mut refreshes: Refreshes) -> Result<()> {
    let (mut screen, mut view) = (Screen::take()?, View::new(options.sort));
    loop {
        screen.draw(&mut view)?;
        tokio::select! {
            goes_on = screen.attend(&mut view) => if !goes_on? {
                return Ok(());
            },
            snapshot = refreshes.next() => match snapshot {
                Some(snapshot) => view.update(snapshot),
                None => break,
            },
        }
    }
    // The last refresh would go with the screen.
    drop(screen);
    let last = view.snapshot.map(|snapshot| text::batch(&snapshot, view.order, options.functions));
    Ok(terminal::print(&last.unwrap_or_default())?)
}

async fn print(options: &TopOptions, mut refreshes: Refreshes) -> Result<()> {
    let order = Order { column: options.sort, is_reversed: false };
    while let Some(snapshot) = refreshes.next().await {
        let text = text::batch(&snapshot, order, options.functions);
        // On another thread, so that signals are still heard while a pipe is full.
        match tokio::task::spawn_blocking(move || io::stdout().write_all(text.as_bytes())).await? {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written.context("cannot write to standard output")?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_is_always_sampled_and_waits_never() {
        let parsed = |text| events(text).map(|set| set.to_string());
        assert_eq!(parsed("all").unwrap(), "cpu,ocall,ecall,aex,epc");
        assert_eq!(parsed("epc").unwrap(), "cpu,epc");
        assert!(parsed("aex,off-cpu").unwrap_err().contains("record -e off-cpu"));
        assert!(delay("100ms").is_ok() && delay("0.05").unwrap_err().contains("0.1"));
    }
}
