//! Ordinary programs in the situations that profilers get wrong. The host side of an enclave is one.

use std::collections::BTreeSet;

use e2e::{CpuMode, Lab, Profile, Recording, Sample, counted};
use xtask::workloads::{Workloads, with_lld};

use crate::discovery::build_plugins;
use crate::shares::{expect_shares, whole_from};

/// How much time the kernel takes depends on what else the machine does.
fn in_user_mode(run: Recording) -> Profile {
    run.profile.only(|sample| sample.mode == CpuMode::User)
}

fn record<const N: usize>(lab: &Lab, runs: [&str; N]) -> [Profile; N] {
    lab.record_by(runs, |script| lab.as_root(script)).map(in_user_mode)
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn linkers_and_their_layouts_give_equal_profiles() {
    let lab = Lab::new().without_kernel_names();
    let [folder, lld] = with_lld().unwrap();
    for (linker, chosen) in [("bfd", ["-fuse-ld=bfd"].as_slice()), ("lld", &[&folder, &lld])] {
        for layout in ["pie", "no-pie"] {
            let (path, flag) = (lab.path(format!("{linker}-{layout}")), format!("-{layout}"));
            let flags = [chosen, &[&flag]].concat();
            Workloads::Program.build_as(&path, &flags).unwrap();
        }
    }
    let runs = ["bfd-pie", "bfd-no-pie", "lld-pie", "lld-no-pie"]
        .map(|program| format!("-F 4999 -- ./{program} shares 1"));
    for run in lab.record(counted(), runs.each_ref().map(String::as_str)) {
        let profile = in_user_mode(run);
        expect_shares(&profile);
        profile.at_least(1000).expect(98.0, "whole", |sample| whole_from("main", sample));
    }
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_handler_on_another_stack_has_its_true_caller_and_the_vdso_its_names() {
    let lab = Lab::new();
    let [signal, vdso] = record(&lab, ["-- situations signal 0.5", "-- situations vdso 0.5"]);
    signal.at_least(100).expect(95.0, "from main, through the signal", |sample| {
        let chain = sample.chain_from("main");
        chain.starts_with(&["main", "signal_self"])
            && chain.ends_with(&["on_signal", "handler_leaf"])
    });
    let inside =
        vdso.only(|sample| sample.frames.last().is_some_and(|it| it.file.ends_with("[vdso]")));
    inside.at_least(20).expect(95.0, "whole and named", |sample| {
        matches!(sample.chain_from("main")[..], ["main", "read_time", "time" | "__vdso_time"])
    });
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_thread_that_starts_another_keeps_its_callers_and_lends_them_to_nobody() {
    let lab = Lab::new();
    let [run] = lab.record_by(["-F 4999 -- situations threads 0.5"], |script| lab.as_root(script));
    let cloning = run.profile.only(|it| it.tid == it.pid && it.has("kernel_clone")).at_least(30);
    cloning
        .expect(95.0, "whole", |it| it.chain_from("main").get(1) == Some(&"start_thread_and_wait"));
    assert_eq!(run.profile.count(|it| it.tid > it.pid && it.has("main")), 0);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_library_that_takes_anothers_address_gets_its_own_names() {
    let lab = Lab::new().without_kernel_names();
    build_plugins(&lab);
    let run = "-- situations swap 1.5 ./first.so ./second.so";
    let [profile] = lab.record_in_memory("situations signal 0.01", [run]).map(in_user_mode);
    for which in ["first", "second"] {
        let (caller, leaf) = (format!("use_{which}"), format!("in_{which}"));
        let named = profile.only(|sample| sample.user_leaf() == leaf).at_least(100);
        named.expect(100.0, "under no other caller", |it| it.has(&caller) || it.has("[cut]"));
        // The readers hear of the new library in the collector's next round, and cut until then.
        // A round takes 0.1 s, and the work in each library 2 s.
        let is_whole = |sample: &Sample| sample.passes(&format!("main {caller} plugin_entry"));
        let settled = named.samples[0].seconds + 0.25;
        named
            .only(|sample| sample.seconds > settled)
            .at_least(500)
            .expect(100.0, "whole", is_whole);
        named.expect(85.0, "whole", is_whole);
    }
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_library_of_400_mb_among_200_others_is_named_like_them() {
    let lab = Lab::new();
    build_plugins(&lab);
    lab.here(
        r#"printf '.section .note.GNU-stack,"",@progbits\n.text\n.skip 400000000\n' >ballast.s"#,
    );
    let (huge, ballast) = (lab.path("huge.so"), lab.path("ballast.s"));
    Workloads::Plugin.build_as(&huge, &["-DNAME=in_huge".as_ref(), ballast.as_os_str()]).unwrap();
    lab.here("for n in {1..200}; do cp first.so small-$n.so; done");
    // One round: a second would put each library in another's place, which is the test above.
    let [profile] = record(&lab, ["-F 1999 -- situations libraries 0.05 ./small-*.so ./huge.so"]);
    let working = profile.only(|sample| sample.user_leaf().starts_with("in_"));
    assert!(working.samples.len() * 10 > profile.samples.len() * 9, "{}", profile.commonest());
    working.expect(95.0, "whole", |sample| sample.has("main") && sample.has("plugin_entry"));
    working.only(|sample| sample.user_leaf() == "in_huge").at_least(1);
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn two_thousand_short_lived_processes_are_named() {
    let lab = Lab::new();
    let commands = "program shares 0.005; env program shares 0.005";
    let run = format!("-F 1999 -- bash -c 'for run in {{1..1000}}; do {commands}; done'");
    let [profile] = record(&lab, [&run]);
    let own =
        profile.only(|sample| sample.frames.last().is_some_and(|it| it.file.ends_with("/program")));
    own.expect(95.0, "whole", |sample| whole_from("main", sample));
    let processes: BTreeSet<_> = own.samples.iter().map(|sample| sample.pid).collect();
    assert!(processes.len() >= 1900, "only {} have named samples", processes.len());
}
