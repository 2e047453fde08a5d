//! What the Intel SDK and Open Enclave must both show of `tests/edl-app`. Their own modules build it.

use e2e::{Event, Lab, Profile, Recording, Sample};
use machine::Vm;

use crate::findings;

/// What differs between the two.
pub struct App {
    pub lab: Lab,
    /// The OCALL in which a thread waits for a mutex.
    pub wait: &'static str,
    pub allows_nesting: bool,
}

/// The options of `record`, and the arguments of the host.
type Run<'a> = (&'a str, &'a str);

const WORK: Run = ("-e cpu,ocall,ecall -F 1999", "debug work 10 nested 10");
const CPU_ALONE: Run = ("-F 1999", "debug work 10");
const OWN_TIME: Run = ("-e ecall", "debug work 120");
const CALLS: Run = ("-e ocall,ecall", "debug calls 2000");
const CPUID: Run = ("-e aex,ocall,ecall", "debug cpuid 50");
const WAITS: Run = ("-e ocall,off-cpu", "debug waits 1 lock 2");
const SWITCHLESS: Run = ("-e ocall,ecall", "debug switchless 20");
const PRODUCTION: Run = ("-e ocall,ecall", "production calls 2000");

impl App {
    /// Each host waits until it is recorded, so that no call is missed.
    fn record<const N: usize>(&self, vm: Option<Vm>, runs: [Run; N]) -> [Recording; N] {
        let mode = if vm.is_some() { "debug" } else { "simulation" };
        let lines = |(n, (options, arguments)): (usize, &Run)| {
            let arguments = arguments.replace("debug", mode);
            format!(
                "start host{n} ./host {arguments}; await host{n} ^ready
                 start record{n} sgxprof record -o {n}.data --summary {n}.json {options} -p ${{pid[host{n}]}}
                 await record{n} ^Recording; finish host{n}; finish record{n}\n"
            )
        };
        let script: String = runs.iter().enumerate().map(lines).collect();
        match vm {
            Some(vm) => drop(self.lab.in_guest(vm, &script)),
            None => self.lab.as_root(&script),
        }
        std::array::from_fn(|n| Recording {
            profile: self.lab.profile(&format!("{n}.data")),
            summary: self.lab.summary(&format!("{n}.json")),
            output: self.lab.read(&format!("record{n}.log")),
        })
    }

    pub fn check_hardware(&self, vm: Vm) {
        let [calls, work, own_time, cpu_alone, cpuid] =
            self.record(Some(vm), [CALLS, WORK, OWN_TIME, CPU_ALONE, CPUID]);
        check_counts(&calls, 2000);
        check_chains(&calls);
        self.check_work(&work);
        check_own_time(&own_time);
        // The caller is known from the first tick inside.
        working_outside(&cpu_alone.profile).expect(95.0, "with cpu alone", |it| has(it, DELEGATED));
        check_cpuid(&cpuid);
        findings::expect_none(&self.lab, "2.data");
    }

    pub fn check_waits_and_hidden_calls(&self, vm: Vm) {
        let [waits, switchless, production] =
            self.record(Some(vm), [WAITS, SWITCHLESS, PRODUCTION]);
        self.check_waits(&waits);
        check_switchless(&switchless);
        check_counts(&production, 2000);
        production.profile.event("ocall").at_least(10).expect(
            99.0,
            "with the host's frames",
            |it| has(it, "make_calls [enclave] quick") && !it.has("chatter"),
        );
    }

    /// This machine's load decides how many threads can be parked, so only their stacks are judged.
    pub fn check_simulation(&self) {
        let million = (CALLS.0, "debug calls 1000000");
        let work = (WORK.0, "debug work 100 nested 100");
        let [mut calls, mut work, mut waits, switchless] =
            self.record(None, [million, work, WAITS, SWITCHLESS]);
        for run in [&mut calls, &mut work, &mut waits] {
            run.profile = run.profile.only(|it| !it.has("[unconfirmed]") && !it.has("[cut]"));
        }
        check_counts(&calls, 1_000_000);
        let found = Vec::from_iter(findings::of(&self.lab, "0.data").into_keys());
        assert!(
            ["short_ecalls", "short_ocalls"].iter().all(|it| found.contains(&(*it).into())),
            "{found:?}"
        );
        check_chains(&calls);
        self.check_work(&work);
        self.check_waits(&waits);
        check_switchless(&switchless);
    }

    fn check_work(&self, run: &Recording) {
        let cpu = run.profile.event("cpu-clock");
        working_outside(&cpu).expect(99.0, "above the caller", |it| has(it, DELEGATED));
        // The nested ECALL has come and gone, and has left its own host frame in the SSA.
        let afterwards = cpu.only(|it| it.has("work_afterwards")).at_least(10);
        afterwards.expect(99.0, "after a nested ECALL", |it| {
            has(it, "main run ask_host call_back call_back work_afterwards") && !it.has("delegate")
        });

        let (ecalls, ocalls) = (event(run, "ecall"), event(run, "ocall"));
        let rounds = ecalls.row("call", "share_work").count;
        assert_eq!(ecalls.row("call", "nested").count, rounds);
        assert_eq!(ocalls.row("call", "call_back").count, rounds);
        let delegated = ocalls.row("call", "work_outside").count;
        assert_eq!(delegated, if self.allows_nesting { 2 * rounds } else { rounds });
        let outer = ecalls.row("call", "call_around");
        let waited = ocalls.row("call", "call_back").nanos;
        assert_eq!(Some(outer.nanos.unwrap() - outer.own_nanos.unwrap()), waited);
        if self.allows_nesting {
            let inner = cpu.only(|it| it.has("call_back") && it.has("work_outside")).at_least(10);
            inner.only(|it| it.user_leaf() == "spin").expect(99.0, "in a nested OCALL", |it| {
                has(it, "main run call_back nested delegate work_outside work_outside spin")
            });
        }
    }

    fn check_waits(&self, run: &Recording) {
        let ocalls = event(run, "ocall");
        let [quick, nap] = ["quick", "nap"].map(|name| ocalls.row("call", name));
        assert_eq!((quick.count, nap.count), (10_000, 10 + 16));
        assert!(nap.nanos >= Some(1_320_000_000) && nap.nanos > quick.nanos, "{ocalls:#?}");
        let long = run.profile.event("ocall").only(|it| it.has("wait_for_disk")).at_least(5);
        long.expect(99.0, "the sleeping OCALLs", |it| has(it, "main chat_and_wait nap nap"));

        let waits = run.profile.event("off-cpu").workers();
        let blocked =
            waits.only(|it| it.user_leaf() == "[sleeping in futex]" && it.period_ns > 5e6 as u64);
        // On its way in, a thread can also wait for a lock of Intel's host library.
        let blocked = blocked.only(|it| !it.has("CTrustThreadPool::acquire_thread")).at_least(5);
        blocked.expect(99.0, "blocked on the mutex", |it| has(it, "take_turns contend take_turn"));
        assert!(ocalls.row("call", self.wait).nanos.unwrap() as f64 >= 0.9e9 * blocked.seconds());
    }
}

const DELEGATED: &str = "main run share_work delegate work_outside work_outside spin";

/// Whether the chain is whole and has the names of `path` in their order. The runtime's own frames
/// lie between them.
fn has(sample: &Sample, path: &str) -> bool {
    sample.passes(path) && !sample.has("[cut]")
}

fn event<'a>(run: &'a Recording, name: &str) -> &'a Event {
    let event = &run.summary.events[name];
    assert!(event.not_measured.is_empty(), "{event:#?}");
    event
}

/// The samples in the handler of the OCALL that `share_work` makes.
fn working_outside(profile: &Profile) -> Profile {
    let is_outside = |it: &Sample| {
        let leaf = it.frames.iter().rfind(|frame| !frame.is_kernel());
        leaf.is_some_and(|it| it.name == "spin" && it.file.ends_with("/host"))
    };
    profile.only(|it| is_outside(it) && !it.has("call_back")).at_least(30)
}

fn check_counts(run: &Recording, calls: u64) {
    println!("{}", run.output);
    let counts = [("ocall", "quick"), ("ecall", "ping"), ("ecall", "call_out")];
    let counts = counts.map(|(kind, name)| event(run, kind).row("call", name).count);
    assert_eq!(counts, [calls / 5 * 4, calls / 5, 4]);
    for kind in ["ocall", "ecall"] {
        assert!(event(run, kind).rows.iter().all(|it| !it.name.starts_with('#')));
        assert_eq!(event(run, kind).unfinished.as_ref().map_or(0, |it| it.count), 0);
    }
}

fn check_chains(run: &Recording) {
    let ocalls = run.profile.only(|it| it.user_leaf() == "[ocall quick]").at_least(10);
    ocalls.expect(99.0, "from the host's caller to the handler", |it| {
        has(it, "make_calls call_out chatter quick quick")
    });
    let ecalls = run.profile.only(|it| it.user_leaf() == "[ecall ping]").at_least(5);
    ecalls.expect(99.0, "below the host's caller", |it| has(it, "make_calls"));
}

/// For a clock that counts instructions, and a run in which no stack is taken during the calls. The
/// margin is for page faults and for the profiler's threads, which share the CPU.
fn check_own_time(run: &Recording) {
    let row = event(run, "ecall").row("call", "share_work");
    let share = row.own_nanos.unwrap() as f64 / row.nanos.unwrap() as f64;
    println!("{:.1}% of the ECALL's time is its own", 100.0 * share);
    assert!((0.23..0.27).contains(&share), "{row:?}");
}

fn check_cpuid(run: &Recording) {
    assert_eq!(event(run, "aex").row("exit", "exception").count, 50);
    let exceptions = run.profile.only(|it| it.user_leaf() == "[aex exception]").at_least(5);
    exceptions.expect(99.0, "at the CPUID", |it| has(it, "main identify ask_cpu [CPUID]"));
    // A handler's entry is no ECALL, and the OCALL after it has its caller.
    let identified: u64 = event(run, "ecall").rows.iter().map(|it| it.count).max().unwrap();
    assert_eq!((identified, event(run, "ocall").row("call", "quick").count), (1, 50));
    let ocalls = run.profile.only(|it| it.user_leaf() == "[ocall quick]").at_least(5);
    ocalls.expect(99.0, "after an exception", |it| has(it, "main identify chatter quick quick"));
}

/// A call for which no worker is free is an ordinary one.
fn check_switchless(run: &Recording) {
    for (kind, name) in [("ecall", "fast_in"), ("ocall", "fast_out")] {
        let rows = event(run, kind).rows.iter().filter(|it| it.name == name);
        assert_eq!(rows.map(|it| it.count).sum::<u64>(), 20, "{}", run.output);
        println!(
            "{} of 20 {kind}s were switchless",
            event(run, kind).row("switchless", name).count
        );
    }
}
