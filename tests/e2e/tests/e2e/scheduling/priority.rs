//! Readers without real-time priority, and CPU quotas on either side.

use e2e::{Lab, Profile, Summary, counted};
use machine::Vm;

use super::{degraded, in_guest, notices, results, two_cpus};
use crate::parking::{count_escapes, expect_whole_chains, expect_whole_chains_but_for, is_whole};

/// `refused` takes away what real-time priority and a better nice value need. `no_budget` leaves the
/// latter, as a cgroup without real-time budget does.
const SHELL: &str = r#"
    refused='setpriv --bounding-set -sys_nice'
    no_budget='prlimit --nice=40 setpriv --bounding-set -sys_nice'
    group own cpu.max '25000 100000'
    group target cpu.max '50000 100000'
    # trees NAME THREADS HOW_WE_RUN HOW_IT_RUNS
    trees() {
        start app $4 enclave-host "$ENCLAVE" trees --threads $2 --until-eof
        await app ^ready
        # Alone, the profiler starts in half the time.
        kill -STOP ${pid[app]}
        start $1 $3 $(record $1) -p ${pid[app]}
        await $1 ^Recording
        # Images may still be loading from the host's files, which uses up a period's quota.
        while grep -qs '^State:.[RD]' /proc/${pid[$1]}/task/*/status; do sleep 0.01; done
        sleep 0.1
        kill -CONT ${pid[app]}
        sleep $seconds
        kill -INT ${pid[$1]}
        finish $1
        end app
    }
"#;

/// Its name, and how the profiler and the target are started.
type Case = (&'static str, &'static str, &'static str);

const REFUSED: Case = ("refused", "$refused", "");
const NO_BUDGET: Case = ("no_budget", "$no_budget", "");
const OWN_QUOTA: Case = ("own_quota", "$in own", "");
const TARGET_QUOTA: Case = ("target_quota", "", "$in target");
const ALL_AT_ONCE: Case = ("all_at_once", "$in own $refused", "$in target");

/// How many whole chains each case must give, on two CPUs.
const WHOLE_CHAINS: usize = 30;

/// Records each case with its number of threads, and checks the notice about the priority.
fn record(vm: Vm, cases: &[(Case, u32)], seconds: f64) -> Vec<(Profile, Summary)> {
    let lab = Lab::new().without_kernel_names();
    let line = |((name, profiler, target), threads): &(Case, u32)| {
        format!("trees {name}{threads} {threads} \"{profiler}\" \"{target}\"\n")
    };
    let lines: String = cases.iter().map(line).collect();
    in_guest(&lab, vm, &format!("seconds={seconds}\n{SHELL}{lines}"));
    let read = |((name, profiler, _), threads): &(Case, u32)| {
        let (profile, summary) = results(&lab, &format!("{name}{threads}"));
        let is_refused = profiler.contains("$refused") || profiler.contains("$no_budget");
        assert_eq!(notices(&summary, "CAP_SYS_NICE"), usize::from(is_refused), "{summary:?}");
        (profile, summary)
    };
    cases.iter().map(read).collect()
}

/// How many threads get away depends on the host's load. So this demands that the other samples are
/// whole, and records a case again until it has given enough of them.
fn expect_whole_chains_on_two_cpus(cases: &[(Case, u32)], seconds: f64) {
    let mut unfinished = Vec::from_iter(cases.iter().map(|case| (*case, Profile::default(), 0)));
    for _ in 0..10 {
        let cases = Vec::from_iter(unfinished.iter().map(|(case, ..)| *case));
        let recordings = record(two_cpus(), &cases, seconds);
        for ((_, all, escapes), (profile, summary)) in unfinished.iter_mut().zip(recordings) {
            all.samples.extend(profile.samples);
            // A reader that has used up its quota gets in front of no thread.
            *escapes += count_escapes(&summary) + degraded(&summary, "reader_elsewhere");
        }
        let has_enough = |(_, all, _): &mut (_, Profile, _)| all.count(is_whole) >= WHOLE_CHAINS;
        for (case, all, escapes) in unfinished.extract_if(.., has_enough) {
            println!("{case:?}:");
            expect_whole_chains_but_for(&all, escapes, 95.0);
        }
        if unfinished.is_empty() {
            return;
        }
    }
    let (case, all, _) = &unfinished[0];
    panic!("{case:?} gave fewer than {WHOLE_CHAINS} whole chains:\n{}", all.commonest());
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn most_chains_are_whole_without_real_time_priority_and_under_quotas() {
    for (profile, summary) in record(counted(), &[(REFUSED, 1), (ALL_AT_ONCE, 1)], 1.2) {
        expect_whole_chains(&profile.at_least(WHOLE_CHAINS), 95.0);
        let ticks = summary.samples.total + summary.lost.values().sum::<usize>();
        assert!(100 * summary.samples.whole.unwrap() >= 95 * ticks, "{summary:?}");
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn no_chain_is_wrong_where_a_thread_can_escape_to_another_cpu() {
    let cases = [(REFUSED, 1), (REFUSED, 2), (OWN_QUOTA, 1), (ALL_AT_ONCE, 2)];
    expect_whole_chains_on_two_cpus(&cases, 0.5);
}

mod long {
    use super::*;

    #[test]
    #[ignore = "needs the emulated machine: run with cargo xtask test --long"]
    fn no_chain_is_wrong_in_any_case_busy_or_idle() {
        let cases = [REFUSED, NO_BUDGET, OWN_QUOTA, TARGET_QUOTA, ALL_AT_ONCE];
        let cases: Vec<_> = cases.into_iter().flat_map(|case| [(case, 1), (case, 2)]).collect();
        expect_whole_chains_on_two_cpus(&cases, 1.5);
    }
}
