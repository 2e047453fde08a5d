//! Measures how often the gate fails for an unchanged program, and which regressions it catches.

use std::time::Duration;

use e2e::{Lab, counted};

const UNCHANGED_PAIRS: usize = 100;

/// Records `N.data` for each unchanged run, and for each of `changes` as many files `CHANGE-N.data`.
/// The script must define `run FILE CHANGE`.
fn recording_script(changes: &[&str], pairs: usize) -> String {
    let changes = changes.join(" ");
    format!(
        r#"for n in $(seq 0 {UNCHANGED_PAIRS}); do
            run $n.data none
            if ((n < {pairs})); then for change in {changes}; do run $change-$n.data $change; done; fi
        done >/dev/null 2>&1"#
    )
}

/// Compares each unchanged run with the file that `new` names, with no limit at all.
fn failures(lab: &Lab, new: &str, pairs: usize) -> usize {
    lab.here(&format!(
        r#"for n in $(seq 0 $(({pairs} - 1))); do
            sgxprof diff --no-inline --fail-above 0 $n.data {new}.data -o out.txt 2>log && echo 0 || echo $?
            grep -v '^Wrote\|^Passed' log >>failures.log || true
        done >statuses"#
    ));
    let statuses = lab.read("statuses");
    assert!(statuses.lines().all(|it| it == "0" || it == "3"), "{}", lab.read("failures.log"));
    statuses.matches('3').count()
}

/// `largest` has the changes that must be caught every time.
fn measure(lab: &Lab, changes: &[&str], largest: &[&str], pairs: usize) {
    let false_alarms = failures(lab, "$((n + 1))", UNCHANGED_PAIRS);
    println!("unchanged: {false_alarms} of {UNCHANGED_PAIRS} failed\n{}", lab.read("failures.log"));
    let caught = Vec::from_iter(changes.iter().map(|change| {
        let count = failures(lab, &format!("{change}-$n"), pairs);
        println!("{change}: {count} of {pairs} failed");
        (change, count)
    }));
    assert!(false_alarms <= 1);
    assert!(caught.iter().all(|(change, count)| *count == pairs || !largest.contains(change)));
}

/// `varied` has about a fifth of the run. `all20` makes all work 20% more, and `one20` that of `varied`.
#[test]
#[ignore = "needs root, and takes minutes: run with cargo xtask test --long"]
fn unchanged_runs_of_a_program_pass() {
    const PAIRS: usize = 10;
    let lab = super::lab().lasting(Duration::from_secs(3600));
    let changes = ["all10", "all20", "all30", "all60", "one25", "one50", "one75", "one150"];
    let run = r#"run() {
        local all=100 one=100
        case $2 in all*) all=$((100 + ${2#all})) ;; one*) one=$((100 + ${2#one})) ;; esac
        sgxprof record -F 1999 -e cpu,off-cpu -o $1 -- ./app steady=$((all * 14))e6 \
            varied=$((all * one * 4))e4 ask_parent=$((all * 2000)) walk_pages=$((all * 50))
    }"#;
    lab.as_root(&format!("{run}\n{}", recording_script(&changes, PAIRS)));
    measure(&lab, &changes, &["all60", "one150"], PAIRS);
}

/// A change is the percentage of further rounds.
#[test]
#[ignore = "needs the emulated machine, and takes minutes: run with cargo xtask test --long"]
fn unchanged_runs_of_an_enclave_pass() {
    const PAIRS: usize = 3;
    let lab = Lab::new().without_kernel_names().lasting(Duration::from_secs(3600));
    let changes = ["10", "20", "30", "50"];
    let run = r#"lab=$PWD HOME=/run/lab; mkdir ~; cd
    run() {
        sgxprof record -F 1999 -e cpu,off-cpu -o $1 -- enclave-host "$ENCLAVE" ocalls \
            --rounds $((5 * (100 + ${2/none/0})))
    }
    run warm-up.data none"#;
    let script = recording_script(&changes, PAIRS);
    lab.in_guest(counted(), &format!("{run}\n{script}\ncp -r .debug *.data \"$lab\""));
    measure(&lab, &changes, &["50"], PAIRS);
}
