//! `--switch-output` and `--switch-max-files`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use e2e::{CpuMode, Lab, Profile, Summary, counted};

use crate::shares::whole_from;

/// The lab's files whose names begin with `prefix`, sorted.
fn names(lab: &Lab, prefix: &str) -> Vec<String> {
    let all = fs::read_dir(lab.path("")).unwrap().map(|it| it.unwrap().file_name());
    let mut names: Vec<_> = all.map(|it| it.into_string().unwrap()).collect();
    names.retain(|name| name.starts_with(prefix));
    names.sort();
    names
}

/// Each file by itself. They must be what the summary says, and follow each other in time.
#[track_caller]
fn profiles(lab: &Lab, summary: &Summary) -> Vec<Profile> {
    let profiles: Vec<_> = summary.files.iter().map(|file| lab.profile(&file.path)).collect();
    for (file, profile) in summary.files.iter().zip(&profiles) {
        assert_eq!(file.samples, profile.samples.len(), "{file:?}");
        assert_eq!(file.bytes, lab.path(&file.path).metadata().unwrap().len(), "{file:?}");
    }
    assert!(profiles.iter().flat_map(|it| &it.samples).is_sorted_by_key(|it| it.seconds));
    profiles
}

/// The JSON at the end of a recording, as docs/formats.md describes it.
#[derive(serde::Deserialize)]
struct Totals {
    degraded: BTreeMap<String, usize>,
    lost: BTreeMap<String, usize>,
    lost_nanos: u64,
    enclaves: Vec<serde_json::Value>,
    events: BTreeMap<String, e2e::Event>,
}

fn totals(lab: &Lab, path: &str) -> Totals {
    let bytes = fs::read(lab.path(path)).unwrap();
    let (rest, len) = bytes.strip_suffix(b"SGXTOTAL").unwrap().split_last_chunk().unwrap();
    serde_json::from_slice(&rest[rest.len() - u64::from_le_bytes(*len) as usize..]).unwrap()
}

/// Returns the totals of each file.
#[track_caller]
fn expect_totals_to_add_up(lab: &Lab, summary: &Summary) -> Vec<Totals> {
    let files = Vec::from_iter(summary.files.iter().map(|file| totals(lab, &file.path)));
    let by_cause = |counts: fn(&Totals) -> &BTreeMap<String, usize>| {
        let mut sums = BTreeMap::new();
        for (cause, count) in files.iter().flat_map(counts) {
            *sums.entry(cause.clone()).or_default() += count;
        }
        sums
    };
    assert_eq!(by_cause(|file| &file.degraded), summary.degraded);
    assert_eq!(by_cause(|file| &file.lost), summary.lost);
    assert_eq!(Some(files.iter().map(|file| file.lost_nanos).sum()), summary.lost_nanos);
    let enclaves = files.iter().flat_map(|file| &file.enclaves);
    let pids = BTreeSet::from_iter(enclaves.map(|enclave| enclave["pid"].as_i64().unwrap()));
    assert_eq!(pids, summary.enclaves.iter().map(|enclave| enclave.pid.into()).collect());
    for (name, whole) in &summary.events {
        let parts = files.iter().map(|file| &file.events[name]);
        assert_eq!(Some(parts.clone().filter_map(|part| part.count).sum()), whole.count);
        assert_eq!(
            parts.map(e2e::Event::count_of_all_rows).sum::<u64>(),
            whole.count_of_all_rows()
        );
    }
    files
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn each_file_stands_alone_and_no_sample_is_lost_between_two() {
    let lab = Lab::new();
    let script = r#"
        record() { sgxprof record -o $1.data --summary $1.json --switch-output "${@:2}"; }
        record time 0.3s -- enclave-host "$ENCLAVE" page_faults --seconds 1
        record size 64K -- enclave-host "$ENCLAVE" shares --seconds 2.25
        record hidden 0.3s -- enclave-host "$ENCLAVE" shares --seconds 1 --production
        record exits 0.3s -e cpu,aex -- enclave-host "$ENCLAVE" page_faults --seconds 1
    "#;
    lab.in_guest(counted(), script);
    let files = expect_totals_to_add_up(&lab, &lab.summary("exits.json"));
    let has_exits =
        |file: &&Totals| file.events["aex"].count > Some(100) && file.enclaves.len() == 1;
    assert!(files.iter().filter(has_exits).count() >= 3);
    let [time, size, hidden] = ["time", "size", "hidden"].map(|run| {
        let summary = lab.summary(&format!("{run}.json"));
        assert!(summary.files.iter().map(|it| &it.path).eq(&names(&lab, &format!("{run}.data"))));
        expect_totals_to_add_up(&lab, &summary);
        let profiles = profiles(&lab, &summary);
        let samples: usize = profiles.iter().map(|it| it.samples.len()).sum();
        assert!(samples == summary.samples.total && summary.lost.is_empty(), "{summary:?}");
        let mut busy: Vec<_> = profiles.iter().map(Profile::workers).collect();
        busy.retain(|it| it.samples.len() >= 50);
        assert!(busy.len() >= 3, "{summary:?}");
        busy
    });
    for profile in &time {
        let (first, last) = (&profile.samples[0], profile.samples.last().unwrap());
        assert!(last.seconds - first.seconds <= 0.3);
        profile.expect(100.0, "in a named thread", |sample| !sample.command.starts_with(':'));
        let in_kernel = profile.only(|sample| sample.mode == CpuMode::Kernel).at_least(5);
        in_kernel.expect(90.0, "named", |it| it.frames.last().unwrap().name != "[unknown]");
    }
    for profile in &size {
        profile
            .expect(95.0, "whole", |it| it.above_whole_host_chain().is_some() && it.has("shares"));
    }
    for profile in &hidden {
        profile.expect(95.0, "marked", |sample| sample.has("[enclave]"));
    }
    // No round of 100 ms is missing at a cut. The profiler itself may take a few ticks there.
    for [before, after] in size.array_windows() {
        assert!(after.samples[0].seconds - before.samples.last().unwrap().seconds < 0.03);
    }
    let sizes = lab.summary("size.json").files;
    assert!(sizes[..sizes.len() - 1].iter().all(|it| (64 << 10..72 << 10).contains(&it.bytes)));
}

/// `work` waits until the target has used more CPU time.
const TARGET: &str = r#"
    start target program shares 1000
    await target ^ready
    ticks() { cut -d' ' -f14 /proc/${pid[target]}/stat; }
    work() { local goal=$(($(ticks) + 20)); while (($(ticks) < goal)); do sleep 0.1; done; }
    switch() { work; kill -USR1 ${pid[profiler]}; await profiler ^Closed; }
"#;

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_signal_closes_a_file_and_only_our_own_are_deleted() {
    let lab = Lab::new();
    let script = "
        echo theirs | tee perf.data >perf.data.2001010100000000
        umask 0
        start profiler sgxprof record -p ${pid[target]} --summary summary.json --pack \
            --switch-output signal --switch-max-files 2
        await profiler USR1
        switch
        first=$(ls perf.data.*[0-9] | tail -1)
        tar xf $first.tar.gz --strip-components 1 --transform s/perf.data$/first/ $first.pack
        mv $first saved
        echo theirs >$first
        rm -r .debug
        for _ in 1 2 3; do switch; done
        work
        kill -TERM ${pid[profiler]}
        finish profiler
        stat -c %a perf.data.*.gz saved | sort -u >modes
    ";
    lab.as_root(&[TARGET, script].concat());
    let summary = lab.summary("summary.json");
    assert_eq!((summary.files_written, summary.files.len()), (5, 2));
    let mut others = names(&lab, "perf.data");
    let ours: Vec<_> =
        summary.files.iter().flat_map(|it| [it.path.clone(), it.pack.clone().unwrap()]).collect();
    assert_eq!(others.split_off(3), ours);
    assert!(others.iter().all(|name| lab.read(name) == "theirs\n"), "{others:?}");
    assert_eq!(lab.read("modes"), "600\n");
    assert!(summary.next_command.ends_with(&summary.files[1].path), "{summary:?}");

    assert_eq!(lab.read("first"), lab.read("saved"));
    for profile in profiles(&lab, &summary).into_iter().chain([lab.profile("saved")]) {
        let in_program = profile.only(|sample| sample.mode == CpuMode::User).at_least(30);
        in_program.expect(95.0, "whole", |sample| whole_from("main", sample));
    }
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn the_signal_does_no_harm_without_the_option() {
    let lab = Lab::new();
    let script = "
        start profiler sgxprof record -p ${pid[target]}
        await profiler ^Recording
        kill -USR1 ${pid[profiler]}
        await profiler 'only with --switch-output'
        work
        kill -TERM ${pid[profiler]}
        finish profiler
    ";
    lab.as_root(&[TARGET, script].concat());
    assert_eq!(names(&lab, "perf.data"), ["perf.data"]);
    lab.profile("perf.data").at_least(30);
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn under_sudo_a_closed_file_is_the_users_and_has_the_kernels_names() {
    let lab = Lab::new();
    lab.as_root(
        "
        cache=$(mktemp -d)
        chown 4242 $cache
        export SUDO_UID=4242 SUDO_GID=4343 PERF_BUILDID_DIR=$cache
        start profiler sgxprof record --switch-output 64K -F 4999 -- dd if=/dev/zero of=/dev/null bs=1M
        await profiler ^Closed
        cat $cache/.build-id/*/*/kallsyms | grep ' _text$' >kept || true
        grep ' _text$' /proc/kallsyms >running
        kill -TERM ${pid[profiler]}
        finish profiler
        rm -r $cache
        stat -c '%a %u %g' perf.data.* | sort -u >modes
        ",
    );
    assert_eq!(lab.read("modes"), "600 4242 4343\n");
    assert_eq!(lab.read("kept"), lab.read("running"));
}
