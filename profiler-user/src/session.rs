//! Runs a pipeline and its target until there is a reason to stop, for `record` and `stat`.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use sgxprof_core::cost::Cost;
use sgxprof_core::event::{self, Event};
use sgxprof_core::ids::{Time, nanos};
use sgxprof_live::pipeline::{Finished, Notices, Pipeline, RateNotice, Running, Signals, Sink};
use sgxprof_live::readers::{Priority, disable_huge_pages};
use sgxprof_os::limits::Limits;
use sgxprof_os::{clock, procfs, terminal};
use sgxprof_profile::schema::Totals;

use crate::target::Target;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub struct Session<'a> {
    pub target: &'a mut Target,
    pub signals: Signals,
    /// Those that a command is to get.
    pub limits: Limits,
    /// Whether a command's output goes to standard error, to keep it out of our own.
    pub needs_stdout: bool,
    pub duration: Option<Duration>,
    /// The sentence that says what is measured, once that has begun, and any lines to follow it.
    pub announcement: (String, Option<String>),
    /// What has been measured so far, in a few words.
    pub progress: &'a dyn Fn() -> String,
}

/// A session that has begun and ended.
pub struct Outcome<T> {
    /// What the sink was made into.
    pub result: Result<(T, Measuring)>,
    pub status: ExitCode,
    /// The pipeline's notices that the terminal has had, and the others.
    pub shown_notices: Vec<String>,
    pub late_notices: Vec<String>,
}

/// What the sink cannot know of a session.
pub struct Measuring {
    is_whole_run: bool,
    cost: Cost,
    program_times: BTreeMap<Event, Duration>,
}

impl Measuring {
    pub fn add_to(self, totals: &mut Totals) {
        (totals.whole_run, totals.cost) = (Some(self.is_whole_run), Some(self.cost));
        for (event, time) in self.program_times {
            totals.events.entry(event).and_modify(|own| own.probe_nanos = Some(nanos(time)));
        }
    }
}

/// Tells what the pipeline is known to leave out.
pub fn say_gaps<S>(pipeline: &Pipeline<S>) {
    for (event, why) in &pipeline.gaps {
        terminal::say(format!("Note: {} is not measured in full: {why}.", event::name(*event)));
    }
    if let Some(why) = &pipeline.refusal {
        terminal::say(format!("Note: No event but cpu is measured: {why}."));
    }
}

impl Session<'_> {
    /// `finish` gets the sink and the span of time, before a command is waited for.
    pub async fn run<S: Sink, T>(
        mut self,
        pipeline: Pipeline<S>,
        sink: S,
        finish: impl FnOnce(S, Range<Time>) -> Result<T>,
    ) -> Result<Outcome<T>> {
        let mut notices = NoticePrinter {
            all: pipeline.notices.clone(),
            shown: Vec::new(),
            rate: pipeline.rate_notice.clone(),
            has_shown_rate: false,
        };
        notices.show_new();
        let mut running = pipeline.start(sink)?;
        let started = clock::now();
        let ending = self.duration.map_or("Ctrl-C stops it.".into(), |duration| {
            format!("It stops after {} s, or on Ctrl-C.", duration.as_secs_f64())
        });
        terminal::say(format!("{} {ending}", self.announcement.0));
        self.announcement.1.iter().for_each(terminal::say);
        let stdout = if self.needs_stdout { io::stderr().into() } else { Stdio::inherit() };
        let ended = match self.target.start(self.limits, stdout) {
            Ok(()) => {
                disable_huge_pages();
                self.wait(&mut running, &mut notices).await
            }
            Err(error) => Err(error),
        };

        let Self { target, mut signals, .. } = self;
        // Among busy targets, finishing would otherwise take many seconds.
        let _ = Priority::Collector.take();
        let resident_bytes = procfs::own_memory("VmRSS:");
        let stopped = running.stop();
        let span = started..stopped.at;
        let is_whole_run = matches!(ended, Ok(None)) && target.has_run_to_its_end();
        target.ask_to_end(ended.as_ref().ok().copied().flatten());
        let finished = stopped.finish(matches!(ended, Ok(Some(_))), &mut signals).await;
        let result = finished.and_then(|Finished { sink, cost, program_times }| {
            let made = finish(sink, span)?;
            let cost =
                Cost { resident_bytes, peak_resident_bytes: procfs::own_memory("VmHWM:"), ..cost };
            Ok((made, Measuring { is_whole_run, cost, program_times }))
        });
        let _ = Priority::Ordinary.take();
        let status = target.wait_for_end(&mut signals).await;
        ended?;
        let late_notices = notices.unshown().into_iter().chain(notices.rate.get()).collect();
        Ok(Outcome { result, status, shown_notices: notices.shown, late_notices })
    }

    /// Shows progress and the eBPF log until the session is over. Returns the signal that ended it.
    async fn wait<S: Sink>(
        &mut self,
        running: &mut Running<S>,
        notices: &mut NoticePrinter,
    ) -> Result<Option<Signal>> {
        let started = Instant::now();
        let mut refresh = tokio::time::interval(PROGRESS_INTERVAL);
        let deadline = tokio::time::sleep(self.duration.unwrap_or(Duration::MAX));
        tokio::pin!(deadline);
        loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => return Ok(Some(signal)),
                () = self.target.ended() => return Ok(None),
                () = &mut deadline => return Ok(None),
                result = running.attend() => return result.map(|()| None),
                _ = refresh.tick() => {
                    notices.show_new();
                    let seconds = started.elapsed().as_secs();
                    terminal::progress(&format!("{seconds} s: {} ", (self.progress)()));
                }
            }
        }
    }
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
