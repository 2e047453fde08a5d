//! A real-time reader that does not get to run at once, while the thread of the tick runs on.

use e2e::{Lab, Profile, Summary, counted, printed};

use super::{degraded, in_guest, results};

/// From Linux 6.12, the scheduler's fair server runs ordinary threads ahead of real-time ones. With
/// these settings it steps in once a reader has taken 3 ms out of 10.
const FAIR_SERVER: &str = r#"
    echo 7000000 >/sys/kernel/debug/sched/fair_server/cpu0/runtime
    echo 10000000 >/sys/kernel/debug/sched/fair_server/cpu0/period
"#;

/// Each write holds the profiler's `mmap_lock`, as its own workers do when they map an image, and
/// can be preempted with it. A reader's page faults may need that lock.
const LOCKED_MEMORY: &str = r#"
    start locker bash -c "while echo 1 >/proc/${pid[profiler]}/clear_refs; do :; done"
"#;

const EXCEPTIONS: &str = "illegal_instructions --seconds 1";

/// Records a workload under a `delay`, and returns what the workload printed too.
fn record(options: &str, workload: &str, delay: &str) -> (Profile, Summary, String) {
    let lab = Lab::new();
    let script = format!(
        r#"
        start app enclave-host "$ENCLAVE" {workload} --on-input
        await app ^size
        start profiler $(record run) {options} -p ${{pid[app]}}
        await profiler ^Recording
        {delay}
        finish app
        finish profiler
        "#
    );
    in_guest(&lab, counted().kernel("6.12"), &script);
    let (_, summary) = results(&lab, "run");
    assert_eq!(degraded(&summary, "production_enclave"), 0);
    (lab.profile("run.data"), summary, lab.read("app.log"))
}

#[track_caller]
fn expect_no_later_stack(profile: &Profile) {
    let exceptions = profile.only(|it| it.has("[aex exception]")).at_least(10);
    exceptions.expect(100.0, "unconfirmed, or at the instruction", |it| {
        ["[unconfirmed]", "[CPUID]", "[SYSCALL]"].iter().any(|marker| it.has(marker))
    });
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn no_exit_gets_a_later_stack_while_the_profilers_memory_is_locked() {
    expect_no_later_stack(&record("-e cpu,aex -F 1999", EXCEPTIONS, LOCKED_MEMORY).0);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn no_exit_gets_a_later_stack_under_the_fair_server() {
    let (profile, summary, _) = record("-e cpu,aex -F 10000", EXCEPTIONS, FAIR_SERVER);
    assert!(degraded(&summary, "reader_late") > 100, "the server did not step in: {summary:?}");
    expect_no_later_stack(&profile);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_time_for_which_a_thread_runs_on_is_no_cost() {
    let (_, summary, output) = record("-F 10000", "shares --rounds 1500", FAIR_SERVER);
    assert!(degraded(&summary, "reader_late") > 100, "the server did not step in: {summary:?}");
    println!("{}\n{output}", summary.cost);
    let seconds = |field: &str| summary.cost[field].as_f64().unwrap() / 1e9;
    assert!(seconds("target_nanos") > 0.5 * printed::<f64>(&output, "cpu_seconds"));
    assert!(seconds("nanos") < summary.duration_seconds);
}
