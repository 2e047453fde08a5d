//! The threads that do all that can wait for a target or for the disk.
//!
//! One is enough while nothing waits. Each round that finds all of them busy adds another, so a
//! job that is slow or stuck delays the others by one round.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::anyhow;
use parking_lot::{Condvar, Mutex};
use sgxprof_os::stuck::{Progress, Stall};

use super::Sink;
use super::backlog::Backlog;
use super::backlog_boost::BacklogBoost;
use super::context::Context;
use super::program::Tools;
use super::rounds::Rounds;
use crate::readers::Priority;

/// This many processes can be stuck before the others have to wait.
const MAX_WORKERS: usize = 256;
/// A worker that finds this many others idle ends.
const MAX_IDLE: usize = 2;

pub(super) enum Job {
    Process(Arc<Backlog>),
    EndRound(Arc<Rounds>),
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Job>,
    running: usize,
    idle: usize,
    is_closed: bool,
}

#[derive(Default)]
struct JobQueue {
    jobs: Mutex<Jobs>,
    has_job: Condvar,
}

pub(super) struct Workers<S> {
    queue: Arc<JobQueue>,
    threads: Vec<(JoinHandle<()>, Stall)>,
    context: Arc<Context<S>>,
}

impl<S: Sink> Workers<S> {
    pub fn new(context: Arc<Context<S>>) -> Self {
        Self { queue: Arc::default(), threads: Vec::new(), context }
    }

    /// Has one more thread work on the jobs, if any waits. Returns whether earlier ones still did.
    pub fn run(&mut self, new: impl IntoIterator<Item = Job>) -> bool {
        let mut jobs = self.queue.jobs.lock();
        let is_behind = !jobs.waiting.is_empty();
        jobs.waiting.extend(new);
        let (has_work, has_idle) = (!jobs.waiting.is_empty(), jobs.idle > 0);
        drop(jobs);
        if has_work && has_idle {
            self.queue.has_job.notify_one();
        } else if has_work {
            self.add_thread();
        }
        is_behind
    }

    fn add_thread(&mut self) {
        self.threads.retain(|(thread, _)| !thread.is_finished());
        if self.threads.len() >= MAX_WORKERS {
            return;
        }
        let (queue, context) = (Arc::clone(&self.queue), Arc::clone(&self.context));
        let builder = thread::Builder::new().name("sgxprof-worker".into());
        match builder.spawn(move || work(&queue, &context)) {
            Ok(thread) => {
                let stall = Stall::of(&thread, Progress::UserTime);
                self.threads.push((thread, stall));
            }
            Err(error) if self.threads.is_empty() => {
                self.context.fail(anyhow!(error).context("cannot start a thread"));
            }
            // The next round tries again.
            Err(_) => {}
        }
    }

    pub fn are_idle(&self) -> bool {
        let jobs = self.queue.jobs.lock();
        jobs.waiting.is_empty() && jobs.running == 0
    }

    /// For how long none of them has shown any progress.
    pub fn stall(&mut self) -> Duration {
        self.threads.iter_mut().map(|(_, stall)| stall.length()).min().unwrap_or_default()
    }
}

impl<S> Drop for Workers<S> {
    fn drop(&mut self) {
        self.queue.jobs.lock().is_closed = true;
        self.queue.has_job.notify_all();
    }
}

fn work<S: Sink>(queue: &JobQueue, context: &Context<S>) {
    // While it loads an image, each sample costs a copy of a stack. At a busy target's own
    // priority it would get hardly any CPU then. A refusal only makes that last longer.
    let _ = Priority::Collector.take();
    let (mut tools, mut boost) = (Tools::new(&context.settings), BacklogBoost::default());
    let mut jobs = queue.jobs.lock();
    while !jobs.is_closed {
        let Some(job) = jobs.waiting.pop_front() else {
            if jobs.idle >= MAX_IDLE {
                return;
            }
            jobs.idle += 1;
            queue.has_job.wait(&mut jobs);
            jobs.idle -= 1;
            continue;
        };
        jobs.running += 1;
        drop(jobs);
        let run = || match job {
            Job::Process(backlog) => backlog.work(&mut tools, &mut boost, context),
            Job::EndRound(rounds) => rounds.end_round(context),
        };
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            context.fail(anyhow!("a worker thread has crashed"));
        }
        jobs = queue.jobs.lock();
        jobs.running -= 1;
    }
}
