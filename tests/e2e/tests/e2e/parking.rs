//! Two call trees that alternate every few hundred instructions never come out mixed.

use e2e::{CpuMode, Frame, Lab, Profile, Sample, Summary, counted};
use machine::Vm;
use xtask::release;

const WHOLE_CHAINS: usize = 20_000;
const FREQUENCY: u32 = 1999;
const ONE_CPU_IDLE: u32 = 1;
const ALL_CPUS_BUSY: u32 = 2;

/// The causes by which a thread gets away from its reader.
const ESCAPES: [&str; 4] =
    ["thread_migrated", "thread_resumed", "reader_interrupted", "reader_late"];

/// The number of samples whose thread got away from its reader.
pub fn count_escapes(summary: &Summary) -> usize {
    ESCAPES.iter().filter_map(|cause| summary.degraded.get(*cause)).sum()
}

/// Records on two CPUs in real time, where the scheduler can move a thread away from its reader.
/// The slow clock lets a read fit between two of the scheduler's ticks, as it does on a real CPU.
///
/// On a slower host a read lasts longer by the guest's clock, so more threads get away. Their share
/// is a figure of `cargo xtask bench parking`. This goes on until no more samples are `wanted`, and
/// returns the samples and the number of those that got away.
///
/// It attaches to a running enclave. Otherwise the first samples would come while the images load,
/// and their number would depend on how quickly the host serves the files.
fn record_trees(
    lab: &Lab,
    sgxprof: &str,
    threads: u32,
    wanted: impl Fn(&Profile) -> usize,
) -> (Profile, usize) {
    let (mut all, mut escapes) = (Profile::default(), 0);
    for round in 1..=20 {
        let samples = wanted(&all);
        if samples == 0 {
            break;
        }
        // A busy host yields fewer samples than the frequency promises, so each round adds more time.
        let seconds = 0.5 * f64::from(round) + samples as f64 / f64::from(FREQUENCY * threads);
        let script = format!(
            r#"
            start app enclave-host "$ENCLAVE" trees --threads {threads} --until-eof
            await app ^ready
            {sgxprof} record -F {FREQUENCY} -p ${{pid[app]}} -d {seconds:.1} --summary summary.json
            finish app
            "#
        );
        lab.in_guest(Vm::new().cpus(2).slow_clock(), &script);
        all.samples.extend(lab.profile("perf.data").workers().samples);
        escapes += count_escapes(&lab.summary("summary.json"));
    }
    (all, escapes)
}

fn is_mixed(sample: &Sample) -> bool {
    let has = |tree| sample.frames.iter().any(|frame| frame.name.starts_with(tree));
    has("oak_") && has("elm_")
}

/// Whether the enclave could have been in `chain`, which starts at its entry.
fn is_possible(chain: &[&str]) -> bool {
    ["oak", "elm"].iter().any(|tree| {
        let trunk = ["enclave_entry", "enclave_main", "trees"].map(String::from);
        let path: Vec<_> =
            trunk.into_iter().chain((1..=6).map(|level| format!("{tree}_{level}"))).collect();
        path.get(..chain.len()).is_some_and(|start| start == chain)
    })
}

pub fn is_whole(sample: &Sample) -> bool {
    sample.above_whole_host_chain().is_some_and(|chain| chain.len() > 1 && is_possible(&chain))
}

/// No chain may have frames of both trees, or be one that the enclave was never in.
#[track_caller]
pub fn expect_no_wrong_chain(profile: &Profile) {
    profile.expect(100.0, "not mixed", |sample| !is_mixed(sample));
    let in_a_tree = profile.only(|sample| sample.has("trees"));
    let is_wrong = |sample: &Sample| !is_possible(&sample.chain_from("enclave_entry"));
    assert_eq!(in_a_tree.count(is_wrong), 0, "{}", in_a_tree.only(is_wrong).commonest());
}

/// No chain may be wrong, and this percentage of them must be whole.
#[track_caller]
pub fn expect_whole_chains(profile: &Profile, percent: f64) {
    expect_no_wrong_chain(profile);
    profile.expect(percent, "whole", is_whole);
}

/// No chain may be wrong, and this percentage must be whole of the samples other than the `escapes`.
#[track_caller]
pub fn expect_whole_chains_but_for(profile: &Profile, escapes: usize, percent: f64) {
    expect_no_wrong_chain(profile);
    let others = profile.samples.len().saturating_sub(escapes);
    let found = 100.0 * profile.count(is_whole) as f64 / others as f64;
    println!("{escapes} samples got away, and {found:.2}% of the {others} others are whole");
    assert!(found >= percent, "{}", profile.only(|sample| !is_whole(sample)).commonest());
}

fn trees_stay_apart(lab: Lab, threads: u32) {
    let wanted = |all: &Profile| WHOLE_CHAINS.saturating_sub(all.count(is_whole));
    let (profile, escapes) = record_trees(&lab.without_kernel_names(), "sgxprof", threads, wanted);
    profile.only(is_whole).at_least(WHOLE_CHAINS);
    expect_whole_chains_but_for(&profile, escapes, 99.0);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn nearly_every_chain_is_whole_where_the_clock_counts_instructions() {
    let run = r#"-F 1999 -- enclave-host "$ENCLAVE" trees --threads 2 --seconds 1"#;
    let [run] = Lab::new().record(counted(), [run]);
    expect_whole_chains(&run.profile.workers().at_least(1500), 99.0);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn no_chain_is_mixed_with_one_cpu_idle() {
    trees_stay_apart(Lab::new(), ONE_CPU_IDLE);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn no_chain_is_mixed_with_all_cpus_busy() {
    trees_stay_apart(Lab::alone(), ALL_CPUS_BUSY);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_same_check_fails_without_parking_and_confirmation() {
    let control = release::unparked_control().unwrap();
    let lab = Lab::new().without_kernel_names().with("CONTROL", control);
    // It stops at the first recording with a mixed chain, or with as many samples as the real check has.
    let is_done = |all: &Profile| all.count(is_mixed) > 0 || all.samples.len() >= WHOLE_CHAINS;
    let wanted = |all: &Profile| if is_done(all) { 0 } else { WHOLE_CHAINS / 20 };
    let (profile, _) = record_trees(&lab, r#""$CONTROL""#, ONE_CPU_IDLE, wanted);
    let failure = std::panic::catch_unwind(|| expect_no_wrong_chain(&profile))
        .expect_err("the control passed");
    let message = failure.downcast::<String>().unwrap();
    assert!(message.starts_with("not mixed"), "the control mixed no chain: {message}");
}

/// A profile with so many samples of each chain. The chains begin above the ENCLU.
fn made_up(chains: &[(usize, &str)]) -> Profile {
    let mut profile = Profile::default();
    for (count, chain) in chains {
        let names = format!("host_thread host_ecall call_door vdso {chain}");
        let frame = |name: &str| Frame { address: 1, name: name.into(), file: "app".into() };
        let sample = Sample {
            command: "app".into(),
            pid: 1,
            tid: 2,
            cpu: 0,
            mode: CpuMode::User,
            seconds: 0.0,
            period_ns: 1,
            event: "cpu-clock".into(),
            frames: names.split(' ').map(frame).collect(),
        };
        profile.samples.extend(vec![sample; *count]);
    }
    profile
}

#[test]
fn chains_that_are_not_whole_pass_only_as_a_minority_or_as_counted_escapes() {
    let passes = |whole, unconfirmed, escapes| {
        let profile = made_up(&[
            (whole, "enclave_entry enclave_main trees oak_1"),
            (unconfirmed, "[enclave] [unconfirmed]"),
        ]);
        std::panic::catch_unwind(|| expect_whole_chains_but_for(&profile, escapes, 99.0)).is_ok()
    };
    assert!(passes(99, 1, 0) && passes(50, 50, 50));
    assert!(!passes(98, 2, 0) && !passes(50, 50, 49) && !passes(0, 100, 100));
}
