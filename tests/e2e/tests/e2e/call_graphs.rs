//! The modes of `--call-graph`, where the kernel or perf has a part in them. `tests/replays` has
//! the unwinding of odd frames.

use e2e::{CpuMode, Lab, Profile, Recording, Sample, counted};

use crate::shares::{SHARES, whole_from};

/// Records a short run for each `(mode, enclave and workload)`, and keeps the workers' samples.
fn record<const N: usize>(lab: &Lab, runs: [(&str, &str); N]) -> [Profile; N] {
    let runs = runs.map(|(mode, enclave)| {
        format!("-F 1999 --call-graph {mode} -- enclave-host {enclave} --seconds 0.4")
    });
    let recordings = lab.record(counted(), runs.each_ref().map(String::as_str));
    recordings.map(|Recording { profile, .. }| profile.workers().at_least(100))
}

/// Like [`record`], for deep stacks. It attaches to running enclaves: while a new one's images load,
/// a deep stack is rightly cut, and how long that lasts depends on the host's load.
fn record_deep<const N: usize>(lab: &Lab, runs: [(&str, &str); N]) -> [Profile; N] {
    let script = |(n, (mode, enclave)): (usize, &(&str, &str))| {
        // A deep stack is slow to read, so these runs have fewer samples.
        let seconds = if enclave.contains("--parameter") { 1.0 } else { 0.7 };
        format!(
            "start app{n} enclave-host {enclave} --until-eof; await app{n} ^ready
            sgxprof record -F 499 --call-graph {mode} -p ${{pid[app{n}]}} -d {seconds} -o {n}.data
            finish app{n}\n"
        )
    };
    lab.in_guest(counted(), &runs.iter().enumerate().map(script).collect::<String>());
    std::array::from_fn(|n| lab.profile(&format!("{n}.data")).workers().at_least(100))
}

fn recursion(depth: usize) -> String {
    format!("recursion {}recursion_leaf", "recurse ".repeat(depth))
}

/// The user frames above the ENCLU. `enclave-host` keeps no frame pointers below that.
fn enclave_part(sample: &Sample) -> String {
    sample.chain_from("call_door").get(2..).unwrap_or_default().join(" ")
}

/// The descent and the way back take under 2% of a round.
const AT_THE_BOTTOM: f64 = 95.0;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn chains_reach_1024_frames_and_mark_the_cut() {
    let lab = Lab::new().without_kernel_names();
    let [within, auto, fp] = record_deep(
        &lab,
        [
            ("auto", r#""$ENCLAVE" recursion --parameter 1000"#),
            ("auto", r#""$ENCLAVE" recursion --parameter 1500"#),
            ("fp", r#""$ENCLAVE_FP" recursion --parameter 1500"#),
        ],
    );
    let path = recursion(1000);
    within.expect(AT_THE_BOTTOM, "whole", |sample| sample.is_whole(&path));
    for profile in [auto, fp] {
        profile.expect(AT_THE_BOTTOM, "1,024 frames above a cut, above the host's", |sample| {
            let part = enclave_part(sample);
            let above_cut = part.strip_prefix("[cut] ").unwrap_or_default();
            let depth = above_cut.split(' ').count();
            depth >= 1024 && recursion(1500).ends_with(above_cut)
        });
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn dwarf_gives_perf_a_stack_to_unwind() {
    let lab = Lab::new().without_kernel_names();
    // This stack ends within 8 KiB, at a page that cannot be read.
    let [shallow] = record(&lab, [("dwarf", r#""$ENCLAVE" shares"#)]);
    let [large, small] = record_deep(
        &lab,
        [
            // More is asked for, and is there, than a record can hold.
            ("dwarf,65528", r#""$ENCLAVE" recursion --parameter 1000"#),
            ("dwarf,1600", r#""$ENCLAVE" recursion"#),
        ],
    );
    shallow.expect(99.0, "perf unwinds it whole", |sample| whole_from("enclave_main", sample));
    // A frame of `recurse` takes 160 bytes.
    for (profile, frames) in [(large, 400..=410), (small, 9..=11)] {
        profile.expect(AT_THE_BOTTOM, "as deep as the bytes allow", |sample| {
            let depth = sample.frames.iter().filter(|frame| frame.name == "recurse").count();
            sample.user_leaf() == "recursion_leaf" && frames.contains(&depth)
        });
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn none_stores_the_instruction_alone() {
    let lab = Lab::new().without_kernel_names();
    let [profile] = record(&lab, [("none", r#""$ENCLAVE" shares"#)]);
    profile.expect(100.0, "one frame", |sample| sample.frames.len() == 1);
    // A tick that finds the thread in another interrupt rightly stores the kernel's instruction.
    let in_user_mode = |sample: &Sample| sample.mode == CpuMode::User;
    profile.expect(90.0, "in user mode", in_user_mode);
    profile.only(in_user_mode).expect(99.0, "a leaf in the enclave", |sample| {
        SHARES.iter().any(|(leaf, _)| sample.has(leaf))
    });
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_32_bit_process_gets_a_right_chain_or_a_marked_cut() {
    let lab = Lab::new().without_kernel_names();
    for run in lab.record(counted(), ["-- program32", "--call-graph fp -- program32"]) {
        let in_a_leaf = |sample: &Sample| sample.user_leaf().starts_with("share_");
        let profile = run.profile.at_least(100);
        profile.expect(90.0, "the leaf is named", in_a_leaf);
        // A walk by frame pointers misses the caller during the few instructions of a prologue.
        profile.only(in_a_leaf).expect(99.0, "right, or cut", |sample| {
            let chain = sample.user_chain();
            let truth = format!(" _start main32 {} {}", crate::shares::LEVELS, sample.user_leaf());
            match chain.split_first() {
                Some((&"[cut]", rest)) => truth.ends_with(&format!(" {}", rest.join(" "))),
                _ => truth.trim_start() == chain.join(" "),
            }
        });
    }
}
