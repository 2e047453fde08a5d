//! Scripts of what threads run, on one CPU whose timer ticks every 2 ms.

use super::*;

const INTERVAL: u64 = 2_000_000;
const ROUND: u64 = 100_000_000;
const MILLISECOND: u64 = 1_000_000;

#[derive(Default)]
struct Machine {
    accounts: CpuAccounts,
    /// Whether the ticks come without their thread's CPU time.
    lacks_btf: bool,
    /// Whether the ticks are dropped.
    is_deaf: bool,
    now: u64,
    cpu_times: FxHashMap<(Pid, Tid), u64>,
    periods: FxHashMap<(Pid, Tid), Vec<u64>>,
}

impl Machine {
    fn start(&mut self, pid: u32) {
        self.accounts.open_at_birth(Pid(pid), Time(self.now));
    }

    /// Runs a thread for half of each of so many intervals, so that no tick finds it.
    fn run_between_ticks(&mut self, pid: u32, tid: u32, intervals: u64) {
        for _ in 0..intervals {
            self.run(pid, tid, INTERVAL / 2);
            self.run(0, 0, INTERVAL / 2);
        }
    }

    fn clock(&self, pid: Pid) -> Duration {
        let threads = self.cpu_times.iter().filter(|((of, _), _)| *of == pid);
        Duration::from_nanos(threads.map(|(_, time)| time).sum())
    }

    fn reap(&mut self, pid: u32) {
        self.accounts.close(Pid(pid), Some(self.clock(Pid(pid))));
    }

    /// Runs a thread, or with process 0 something that is not recorded.
    fn run(&mut self, pid: u32, tid: u32, nanos: u64) {
        let (key, end) = ((Pid(pid), Tid(tid)), self.now + nanos);
        if !self.cpu_times.contains_key(&key) {
            self.accounts.note_birth(Task { pid: key.0, tid: key.1 }, Time(self.now));
        }
        while self.now < end {
            let step = (INTERVAL - self.now % INTERVAL).min(end - self.now);
            let cpu_time = self.cpu_times.entry(key).or_default();
            // The scheduler last looked as the thread got the CPU, or as the reader made way.
            let usage = ThreadUsage { cpu_nanos: *cpu_time, switches: 0 };
            *cpu_time += step;
            self.now += step;
            if self.now.is_multiple_of(INTERVAL) && pid != 0 && !self.is_deaf {
                let (period, _) = self.accounts.charge(Tick {
                    task: Task { pid: key.0, tid: key.1 },
                    time: Time(self.now),
                    estimate: Duration::from_nanos(INTERVAL),
                    usage: (!self.lacks_btf).then_some(usage),
                });
                self.periods.entry(key).or_default().push(period.as_nanos() as u64);
            }
            if self.now.is_multiple_of(ROUND) && !self.is_deaf {
                for pid in Vec::from_iter(self.accounts.unsettled()) {
                    self.accounts.settle(pid, self.clock(pid), Time(self.now));
                }
            }
        }
    }

    /// Runs a thread from a random point of an interval until the given number of ticks has come.
    fn run_until_preempted(&mut self, random: &mut fastrand::Rng, pid: u32, tid: u32, ticks: u64) {
        self.run(0, 0, INTERVAL - self.now % INTERVAL + random.u64(..INTERVAL));
        self.run(pid, tid, ticks * INTERVAL - self.now % INTERVAL);
    }

    /// The sum of the periods of these threads, as a percentage above their CPU time.
    fn excess(&self, is_wanted: impl Fn(u32, u32) -> bool) -> f64 {
        let is_wanted = |(pid, tid): &(Pid, Tid)| pid.0 != 0 && is_wanted(pid.0, tid.0);
        let periods =
            self.periods.iter().filter(|(key, _)| is_wanted(key)).flat_map(|entry| entry.1);
        let times = self.cpu_times.iter().filter(|(key, _)| is_wanted(key)).map(|entry| entry.1);
        100.0 * (periods.sum::<u64>() as f64 / times.sum::<u64>() as f64 - 1.0)
    }

    #[track_caller]
    fn expect_within(&self, percent: f64, is_wanted: impl Fn(u32, u32) -> bool) {
        let excess = self.excess(is_wanted);
        assert!(excess.abs() <= percent, "the periods are {excess:.1}% too high");
    }
}

#[test]
fn an_undisturbed_thread_keeps_its_estimates() {
    let mut machine = Machine::default();
    machine.start(1);
    machine.run(1, 1, 500 * INTERVAL);
    assert_eq!(machine.periods[&(Pid(1), Tid(1))], [INTERVAL; 500]);
}

#[test]
fn each_thread_gets_its_own_time_where_only_one_shares_its_cpu() {
    let (mut machine, mut random) = (Machine::default(), fastrand::Rng::with_seed(1));
    machine.start(1);
    for _ in 0..150 {
        machine.run_until_preempted(&mut random, 1, 1, 2);
        machine.run(1, 2, 2 * INTERVAL);
    }
    [1, 2].into_iter().for_each(|thread| machine.expect_within(1.0, |_, tid| tid == thread));
}

#[test]
fn a_thread_with_many_samples_keeps_nothing_that_it_got_for_others() {
    for seed in 0..200 {
        let (mut machine, mut random) = (Machine::default(), fastrand::Rng::with_seed(seed));
        machine.run(0, 0, random.u64(..ROUND));
        machine.start(1);
        machine.run(1, 1, INTERVAL);
        // Another process has the rest of each interval, so no other thread of this one has had it.
        while machine.clock(Pid(1)) < Duration::from_millis(500) {
            let (thread, ticks) = (random.u32(2..4), random.u64(1..3));
            machine.run_until_preempted(&mut random, 1, thread, ticks);
        }
        [2, 3].into_iter().for_each(|thread| machine.expect_within(1.5, |_, tid| tid == thread));
    }
}

#[test]
fn a_new_thread_gets_the_time_before_its_first_sample() {
    let mut machine = Machine::default();
    machine.start(1);
    machine.run_between_ticks(1, 2, 25);
    machine.run(1, 2, 100 * INTERVAL);
    assert_eq!(machine.periods[&(Pid(1), Tid(2))][0], 25 * MILLISECOND);
    machine.expect_within(1.0, |_, _| true);
}

#[test]
fn a_first_sample_gets_no_time_from_before_the_recording_or_from_lost_samples() {
    for note in [CpuAccounts::begin, CpuAccounts::note_loss] {
        let mut machine = Machine::default();
        machine.start(1);
        machine.run_between_ticks(1, 2, 25);
        note(&mut machine.accounts, Time(machine.now));
        machine.run(1, 2, INTERVAL);
        assert_eq!(machine.periods[&(Pid(1), Tid(2))], [INTERVAL]);
    }
}

#[test]
fn without_btf_the_process_still_gets_its_time() {
    let mut machine = Machine { lacks_btf: true, ..Machine::default() };
    let mut random = fastrand::Rng::with_seed(2);
    machine.start(1);
    (0..400).for_each(|_| machine.run_until_preempted(&mut random, 1, 1, 2));
    machine.expect_within(2.0, |_, _| true);
}

#[test]
fn ticks_that_a_hypervisor_swallows_are_made_up_for() {
    let mut machine = Machine::default();
    machine.start(1);
    for _ in 0..100 {
        for (is_deaf, ticks) in [(true, 3), (false, 4)] {
            machine.is_deaf = is_deaf;
            machine.run(1, 1, ticks * INTERVAL);
        }
    }
    machine.expect_within(1.0, |_, _| true);
}

#[test]
fn many_threads_with_few_samples_each_add_up() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [mut sleepy, mut preempted] = [(); 2].map(|()| Machine::default());
        [&mut sleepy, &mut preempted].into_iter().for_each(|machine| machine.start(1));
        for _ in 0..20_000 {
            sleepy.run(1, random.u32(..300), random.u64(..MILLISECOND / 5));
            sleepy.run(0, 0, random.u64(..MILLISECOND / 5));
        }
        (0..1000).for_each(|turn| preempted.run_until_preempted(&mut random, 1, turn % 300, 2));
        [sleepy, preempted].iter().for_each(|machine| machine.expect_within(3.0, |_, _| true));
    }
}

#[test]
fn short_lived_processes_add_up_and_leave_a_long_lived_one_alone() {
    let (mut machine, mut random) = (Machine::default(), fastrand::Rng::with_seed(3));
    machine.start(1);
    for child in 2..1000 {
        machine.start(child);
        match child % 2 {
            0 => machine.run_until_preempted(&mut random, child, child, 1),
            _ => machine.run(child, child, random.u64(..INTERVAL / 2)),
        }
        machine.reap(child);
        machine.run(1, 1, MILLISECOND);
    }
    machine.expect_within(3.0, |pid, _| pid == 1);
    machine.expect_within(3.0, |pid, _| pid != 1);
}

#[test]
fn the_time_of_lost_samples_is_missing_and_goes_to_no_other() {
    let mut machine = Machine::default();
    machine.start(1);
    machine.run(1, 1, ROUND);
    machine.is_deaf = true;
    machine.run(1, 1, 3 * ROUND);
    machine.is_deaf = false;
    machine.accounts.note_loss(Time(machine.now));
    machine.run(1, 1, 2 * ROUND);
    assert_eq!(machine.periods[&(Pid(1), Tid(1))], [INTERVAL; 150]);
    let [cpu_time, missing] = [6, 3].map(|rounds| Duration::from_nanos(rounds * ROUND));
    assert_eq!(machine.accounts.sums(), Sums { cpu_time, missing, ..Sums::default() });

    machine.accounts.note_loss(Time(machine.now + 1));
    machine.accounts.close(Pid(1), None);
    assert!(machine.accounts.sums().is_missing_more);
}

#[test]
fn a_new_thread_with_an_old_id_starts_afresh() {
    let mut machine = Machine::default();
    machine.start(1);
    machine.run(1, 7, 40 * INTERVAL);
    let earlier = machine.cpu_times.remove(&(Pid(1), Tid(7))).unwrap();
    machine.cpu_times.insert((Pid(1), Tid(1)), earlier);
    // The report of its start is lost.
    machine.cpu_times.insert((Pid(1), Tid(7)), 0);
    machine.run(1, 7, 40 * INTERVAL);
    assert_eq!(machine.periods[&(Pid(1), Tid(7))], [INTERVAL; 80]);
}
