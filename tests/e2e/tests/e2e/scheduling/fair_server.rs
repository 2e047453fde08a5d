//! From Linux 6.12, the scheduler's fair server at times runs an ordinary thread ahead of a reader.

use e2e::{Lab, Profile, Summary, counted, printed};

use super::{degraded, in_guest, results};

/// Records a workload, and returns what that printed too. The server steps in once the reader has
/// taken 3 ms out of 10, which it soon has at this rate.
fn record(events: &str, workload: &str) -> (Profile, Summary, String) {
    let lab = Lab::new();
    let script = format!(
        r#"
        start app enclave-host "$ENCLAVE" {workload} --on-input
        await app ^size
        start profiler $(record run) -e {events} -F 10000 -p ${{pid[app]}}
        await profiler ^Recording
        echo 7000000 >/sys/kernel/debug/sched/fair_server/cpu0/runtime
        echo 10000000 >/sys/kernel/debug/sched/fair_server/cpu0/period
        finish app
        finish profiler
        "#
    );
    in_guest(&lab, counted().kernel("6.12"), &script);
    let (_, summary) = results(&lab, "run");
    assert!(degraded(&summary, "reader_late") > 100, "the server did not step in: {summary:?}");
    assert_eq!(degraded(&summary, "production_enclave"), 0);
    (lab.profile("run.data"), summary, lab.read("app.log"))
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_exit_never_gets_the_stack_of_a_later_one() {
    let (profile, ..) = record("cpu,aex", "illegal_instructions --seconds 1");
    let exceptions = profile.only(|it| it.has("[aex exception]")).at_least(10);
    exceptions.expect(100.0, "unconfirmed, or at the instruction", |it| {
        ["[unconfirmed]", "[CPUID]", "[SYSCALL]"].iter().any(|marker| it.has(marker))
    });
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_time_for_which_a_thread_runs_on_is_no_cost() {
    let (_, summary, output) = record("cpu", "shares --rounds 1500");
    println!("{}\n{output}", summary.cost);
    let seconds = |field: &str| summary.cost[field].as_f64().unwrap() / 1e9;
    assert!(seconds("target_nanos") > 0.5 * printed::<f64>(&output, "cpu_seconds"));
    assert!(seconds("nanos") < summary.duration_seconds);
}
