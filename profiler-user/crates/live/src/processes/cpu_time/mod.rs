//! Makes the periods of the samples add up to the kernel's own account of CPU time.
//!
//! A tick of a CPU's timer does not stand for a whole interval of the thread that it finds. Each
//! reader's turn makes the scheduler choose anew, so a thread that shares its CPU tends to lose it
//! just after a tick. A hypervisor can swallow ticks. So a reader's period is only an estimate, and
//! three of the kernel's figures correct it:
//!
//! - A thread's CPU time comes with each tick. It is up to one interval old, so an estimate stands
//!   unless it would take the thread's sum outside of that range. If the thread began during the
//!   recording, its first sample stands for all that it has had.
//! - That leaves up to an interval for each thread, which matters where threads are many and have
//!   few samples. A process's clock shows the sum of it, and such threads' samples make up for it. A
//!   thread that goes on to have many samples gives that back.
//! - What is left when a process is gone goes to the samples of such threads in any process.
//!
//! The time of lost samples goes to no other sample. It is counted as missing.

#[cfg(test)]
mod tests;

use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::ids::{Pid, Task, Tid, Time};
use sgxprof_ebpf::ThreadUsage;

use crate::tuning::{SCHEDULER_TICK, THREAD_ACCOUNT_LIFE};

/// From this many samples on, the interval that may be left is within 3% of a thread's time.
const FEW_SAMPLES: u32 = 32;

/// One sample makes up for this part of what is left. With a smaller part, more is left at the end.
const SHARE: Nanos = 6;

/// No period is shorter than this part of its estimate.
const LEAST_PART: Nanos = 16;

/// A difference of CPU times.
type Nanos = i64;

fn signed(time: Duration) -> Nanos {
    time.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

fn unless_negative(nanos: Nanos) -> Duration {
    Duration::from_nanos(nanos.max(0) as u64)
}

/// What the accounts have come to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sums {
    /// All that the targets have had, whether or not a period stands for it.
    pub cpu_time: Duration,
    /// The CPU time that lost samples would have stood for.
    pub missing: Duration,
    /// Whether some process's part of that has not been measured.
    pub is_missing_more: bool,
    /// Whether a process has ended without a last reading of its clock.
    lacks_a_clock: bool,
}

impl Sums {
    /// It is absent if a process has ended before any tick or clock could tell of the targets' time.
    pub fn measured_cpu_time(&self) -> Option<Duration> {
        Some(self.cpu_time).filter(|time| !(time.is_zero() && self.lacks_a_clock))
    }
}

#[derive(Default)]
pub struct CpuAccounts {
    processes: FxHashMap<Pid, ProcessAccount>,
    /// The time that processes which are gone had beyond their periods.
    left_by_reaped: Nanos,
    /// When the timers were started.
    began: Time,
    /// Samples may have been lost up to this time.
    lost_until: Time,
    sums: Sums,
}

#[derive(Default)]
struct ProcessAccount {
    /// Where its clock would stand if its periods were all its time. It is unknown until the clock
    /// has been read, unless the process began during the recording.
    charged: Option<Nanos>,
    /// How far its clock was ahead of that at `settled`, less what samples have made up for since.
    left: Nanos,
    settled: Time,
    /// Whether a sample could have made up for some of it since then.
    has_new_threads: bool,
    threads: FxHashMap<Tid, ThreadAccount>,
    /// When those threads began which are new and have had no sample yet.
    births: FxHashMap<Tid, Time>,
}

#[derive(Default)]
struct ThreadAccount {
    samples: u32,
    sampled: Time,
    /// The scheduler's latest figures, and when they came.
    known: Option<(ThreadUsage, Time)>,
    /// Where the scheduler's figure would stand if its periods were all its time.
    charged: Nanos,
    /// What its first samples have made up for on its process's behalf.
    made_up: Nanos,
}

/// One tick.
#[derive(Clone, Copy, Debug)]
pub struct Tick {
    pub task: Task,
    pub time: Time,
    pub estimate: Duration,
    /// It is absent if the kernel's structs cannot be read, or the reader was late.
    pub usage: Option<ThreadUsage>,
}

impl ThreadAccount {
    /// `is_first_ever` says that no tick has found the thread in all its life, not even a lost one.
    fn charge(
        &mut self,
        tick: Tick,
        lost_until: Time,
        is_first_ever: bool,
    ) -> (Nanos, Option<u64>) {
        let estimate = signed(tick.estimate);
        (self.samples, self.sampled) = (self.samples.saturating_add(1), tick.time);
        let Some(usage) = tick.usage else {
            self.charged += estimate;
            return (estimate, None);
        };
        let cpu_time = usage.cpu_nanos as Nanos;
        // Figures that cannot follow the earlier ones are those of another thread with this id.
        let follows = |(earlier, at): &(ThreadUsage, Time)| {
            let most = signed(tick.time.since(*at) + tick.estimate + SCHEDULER_TICK);
            *at >= lost_until && (0..=most).contains(&(cpu_time - earlier.cpu_nanos as Nanos))
        };
        let Some((earlier, _)) = self.known.filter(follows) else {
            (self.known, self.charged) = (Some((usage, tick.time)), cpu_time + estimate / 2);
            return (if is_first_ever { estimate.max(cpu_time) } else { estimate }, None);
        };
        // A thread that no reader preempts has a new figure only at the scheduler's own ticks.
        let mut period = estimate;
        if usage.cpu_nanos != earlier.cpu_nanos {
            let least = cpu_time - self.charged;
            period = estimate.clamp(least, least + estimate).max(estimate / LEAST_PART);
            self.known = Some((usage, tick.time));
        }
        self.charged += period;
        (period, Some(usage.switches.saturating_sub(earlier.switches)))
    }
}

impl CpuAccounts {
    pub fn sums(&self) -> Sums {
        let is_unmeasured = |account: &ProcessAccount| account.settled < self.lost_until;
        let is_missing_more =
            self.sums.is_missing_more || self.processes.values().any(is_unmeasured);
        let left = self.processes.values().map(|account| account.left).sum::<Nanos>()
            + self.left_by_reaped;
        let cpu_time = unless_negative(signed(self.sums.cpu_time + self.sums.missing) + left);
        Sums { cpu_time, is_missing_more, ..self.sums }
    }

    /// The timers start `now`.
    pub fn begin(&mut self, now: Time) {
        self.began = now;
    }

    /// Opens the account of a process that is running, unless it has one.
    pub fn open(&mut self, pid: Pid) {
        self.processes.entry(pid).or_default();
    }

    /// Opens the account of a process that has begun at `time`.
    pub fn open_at_birth(&mut self, pid: Pid, time: Time) {
        let account = ProcessAccount { charged: Some(0), settled: time, ..Default::default() };
        self.processes.insert(pid, account);
    }

    /// A thread of a process that has an account has begun at `time`.
    pub fn note_birth(&mut self, task: Task, time: Time) {
        if let Some(process) = self.processes.get_mut(&task.pid) {
            process.threads.remove(&task.tid);
            process.births.insert(task.tid, time);
        }
    }

    /// A thread has ended. Another one that calls `exec` may get its id, and brings its CPU time along.
    pub fn note_end(&mut self, task: Task) {
        if let Some(process) = self.processes.get_mut(&task.pid) {
            process.births.remove(&task.tid);
        }
    }

    /// `cpu_time` is all that the process has had, if that is known.
    pub fn close(&mut self, pid: Pid, cpu_time: Option<Duration>) {
        if let Some(cpu_time) = cpu_time {
            self.settle(pid, cpu_time, Time::FOREVER);
        }
        if let Some(account) = self.processes.remove(&pid) {
            self.left_by_reaped += if cpu_time.is_some() { account.left } else { 0 };
            self.sums.is_missing_more |= account.settled < self.lost_until;
            self.sums.lacks_a_clock |= cpu_time.is_none();
        }
    }

    /// Samples have been lost at some time up to `now`.
    pub fn note_loss(&mut self, now: Time) {
        self.lost_until = now;
    }

    /// Returns the tick's period, and how often its thread has left a CPU since its previous tick.
    pub fn charge(&mut self, tick: Tick) -> (Duration, Option<u64>) {
        let process = self.processes.entry(tick.task.pid).or_default();
        let others = process.threads.len().saturating_sub(1) as Nanos;
        let birth = process.births.remove(&tick.task.tid);
        let is_first_ever = birth.is_some_and(|birth| birth >= self.began.max(self.lost_until));
        let thread = process.threads.entry(tick.task.tid).or_default();
        let (mut period, switches) = thread.charge(tick, self.lost_until, is_first_ever);
        if thread.samples <= FEW_SAMPLES || thread.known.is_none() {
            let estimate = signed(tick.estimate);
            // Among many threads, what one had less than its tick has most likely gone to another
            // that has had no tick since. Only the next reading of the clock would show that.
            process.left += (estimate - period) * others / (others + 1);
            // A clock is ahead or behind by up to an interval even where all is well.
            let of_process = process.left - process.left.clamp(-estimate, estimate);
            let mut share_of = |left: Nanos| {
                let share = (left / SHARE).clamp(-period * 3 / 4, 2 * estimate);
                period += share;
                share
            };
            let share = share_of(of_process);
            (process.left, thread.made_up) = (process.left - share, thread.made_up + share);
            let of_others = share_of(self.left_by_reaped);
            self.left_by_reaped -= of_others;
            process.charged = process.charged.map(|charged| charged - of_others);
            process.has_new_threads = true;
        } else {
            // Its own figure is now the better one, so its next periods undo that.
            let made_up = std::mem::take(&mut thread.made_up);
            (process.left, thread.charged) = (process.left + made_up, thread.charged + made_up);
        }
        process.charged = process.charged.map(|charged| charged + period);
        let period = unless_negative(period.max(1));
        self.sums.cpu_time += period;
        (period, switches)
    }

    /// The processes whose clocks should be read now.
    pub fn unsettled(&self) -> impl Iterator<Item = Pid> {
        let is_due = |account: &ProcessAccount| {
            account.has_new_threads
                || account.charged.is_none()
                || account.settled < self.lost_until
        };
        self.processes.iter().filter(move |(_, account)| is_due(account)).map(|(pid, _)| *pid)
    }

    /// The processes that no tick has found, or none for long.
    pub fn unsampled(&self) -> Vec<Pid> {
        let unsampled = self.processes.iter().filter(|(_, account)| account.threads.is_empty());
        unsampled.map(|(pid, _)| *pid).collect()
    }

    /// A process's clock showed `cpu_time` at `time`. Its ticks until then must have been charged.
    pub fn settle(&mut self, pid: Pid, cpu_time: Duration, time: Time) {
        let Some(account) = self.processes.get_mut(&pid) else { return };
        let charged = account.charged.get_or_insert(signed(cpu_time));
        if account.settled < self.lost_until {
            let missing = (signed(cpu_time) - *charged - account.left).max(0);
            self.sums.missing += unless_negative(missing);
            *charged += missing;
        }
        account.left = signed(cpu_time) - *charged;
        (account.settled, account.has_new_threads) = (time, false);
    }

    /// Forgets the threads that have had no sample for long, or for which `exists` is false.
    pub fn sweep(&mut self, now: Time, exists: impl Fn(Task) -> bool) {
        for (&pid, account) in &mut self.processes {
            account.threads.retain(|&tid, thread| {
                now.since(thread.sampled) < THREAD_ACCOUNT_LIFE && exists(Task { pid, tid })
            });
            account.births.retain(|&tid, _| exists(Task { pid, tid }));
        }
    }
}
