//! A target whose program lies on a file system that has stopped answering.

use e2e::{Lab, counted};

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_stuck_file_costs_only_the_samples_of_its_own_process() {
    let lab = Lab::new();
    lab.compile("dead_server.c", "dead_server.so", &["-shared", "-fPIC"]);
    lab.in_guest(
        counted(),
        r#"
        cp "$(command -v program)" unanswered
        start parent bash -c 'read -r; ./unanswered shares 1000 >/dev/null & program shares 0.5'
        start profiler env LD_PRELOAD=$PWD/dead_server.so \
            sgxprof record -p ${pid[parent]} --summary summary.json
        await profiler ^Recording
        tell parent '\n'; await parent ^cpu_seconds
        kill -STOP -- -${pid[parent]}
        kill -INT ${pid[profiler]}; finish profiler
        "#,
    );
    let summary = lab.summary("summary.json");
    assert_eq!(Vec::from_iter(summary.lost.keys()), ["process_stuck"]);
    // The two processes have shared the CPU, at 499 samples a second.
    assert!(summary.lost["process_stuck"] > 150 && summary.lost_nanos > Some(300_000_000));
    let profile = lab.profile("perf.data");
    assert_eq!(profile.samples.len(), summary.samples.total);
    assert!(profile.count(|sample| sample.has("main") && !sample.has("[cut]")) > 200);
}
