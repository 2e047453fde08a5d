//! A disk that is full or slow, and a ring that overflows.

use e2e::{Lab, Summary, counted};
use xtask::tools::Perf;

use super::{expect_text, reported, with_bad_disk};

/// Checks that perf, `report` and the summary agree on NAME.data, and that it lost samples to `cause`.
#[track_caller]
fn expect_losses(lab: &Lab, name: &str, cause: &str) -> Summary {
    let (file, summary) = (format!("{name}.data"), lab.summary(&format!("{name}.json")));
    let read = lab.profile(&file).at_least(1).samples.len();
    println!("{name}: {read} samples, and lost: {:?}", summary.lost);
    assert_eq!([reported(lab, &file), summary.samples.total, summary.files[0].samples], [read; 3]);
    assert_eq!(summary.files[0].bytes, lab.path(&file).metadata().unwrap().len());
    assert!(summary.lost.get(cause) > Some(&0), "{summary:?}");
    summary
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn on_a_full_disk_every_tick_is_written_or_counted() {
    let lab = Lab::new();
    let script = r#"
        mkdir /run/small
        mount -t tmpfs -o size=1m none /run/small
        fill() { cat /dev/zero >/run/small/ballast 2>/dev/null || true; }
        record=(sgxprof record --call-graph dwarf,4096 -F 999)
        start profiler "${record[@]}" -o /run/small/full.data --summary full.json -- \
            enclave-host "$ENCLAVE" recursion --until-eof
        await profiler 'No space left'
        fill
        sleep 0.2
        finish profiler 1
        cp /run/small/full.data .

        fill
        sgxprof record -o /run/small/full.data -- true 2>refused.log || echo status $? >>refused.log
        cmp full.data /run/small/full.data
        head -c 50000 full.data >cut.data
        sgxprof repair cut.data -o /run/small/new 2>repair.log || echo status $? >>repair.log
        ls -A /run/small >names
        rm /run/small/*

        head -c 400K /dev/zero >/run/small/ballast
        start series "${record[@]}" -o /run/small/series --summary series.json --switch-output 0.1s -- \
            enclave-host "$ENCLAVE" recursion --until-eof
        await series 'no new one can begin'
        fill
        sleep 0.2
        mount -o remount,size=100m /run/small
        await series ^Closed
        finish series 1
        cp /run/small/series.* .
    "#;
    lab.in_guest(counted(), script);
    let summary = expect_losses(&lab, "full", "disk_full");
    expect_text(
        &lab,
        "profiler.log",
        &["lost: the disk was full", "cannot write /run/small/full.data: No space"],
    );
    assert!(crate::report::text(&lab, "full.data").contains("lost: the disk was full"));
    let ticks = (summary.samples.total + summary.lost.values().sum::<usize>()) as f64;
    let expected = 999.0 * e2e::printed::<f64>(&lab.read("profiler.log"), "cpu_seconds");
    println!(
        "{ticks} ticks were written or counted, and the command's CPU time makes {expected:.0}"
    );
    assert!((0.95..1.5).contains(&(ticks / expected)));

    expect_text(&lab, "refused.log", &["No space left", "status 1"]);
    expect_text(&lab, "repair.log", &["No space left", "another disk", "status 1"]);
    assert_eq!(lab.read("names"), "ballast\nfull.data\n");

    let series = lab.summary("series.json");
    let read = series
        .files
        .iter()
        .map(|it| lab.profile(it.path.trim_start_matches("/run/small/")).samples.len());
    assert!(
        read.sum::<usize>() == series.samples.total && series.lost["disk_full"] > 0,
        "{series:?}"
    );
    assert!(series.files.iter().all(|it| !it.path.ends_with(".part")), "{series:?}");
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn where_no_space_can_be_reserved_the_file_stays_valid() {
    let lab = with_bad_disk();
    lab.as_root(
        r#"
        start target program shares 1000
        await target ^ready
        grown() { until (($(stat -c %s $1) > $2)); do sleep 0.05; done; }
        record() {
            start $1 "${@:2}" sgxprof record -p ${pid[target]} -F 1999 -o $1.data --summary $1.json
            await $1 ^Recording
        }
        stop() { kill -INT ${pid[$1]}; finish $1 1; }
        for name in freed full; do
            record $name env LD_PRELOAD=$BAD_DISK FULL=$name.flag
            grown $name.data 20000
            touch $name.flag
            await $name 'No space left'
            if [[ $name == freed ]]; then
                await_work target 30
                rm $name.flag
                grown $name.data $(($(stat -c %s $name.data) + 100000))
            fi
            stop $name
        done
        sgxprof repair full.data -o repaired.data

        record limited env LD_PRELOAD=$BAD_DISK FULL=never prlimit --fsize=300000
        await limited 'File too large'
        stop limited
        "#,
    );
    ["freed", "full", "limited"]
        .iter()
        .for_each(|name| drop(expect_losses(&lab, name, "disk_full")));
    expect_text(&lab, "full.log", &["no room to finish", "sgxprof repair"]);
    assert_eq!(lab.profile("repaired.data").samples.len(), lab.summary("full.json").samples.total);
    assert_eq!(
        crate::report::json(&lab, "freed.data")["losses"]["causes"][0]["cause"],
        "disk_full"
    );
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_slow_disk_and_a_full_ring_hold_up_no_target_and_are_counted() {
    let lab = with_bad_disk();
    lab.as_root(
        r#"
        start target program recursion 1000
        await target ^ready
        for name in slow ring; do
            start $name env LD_PRELOAD=$BAD_DISK STALL=stalled \
                sgxprof record -p ${pid[target]} -F 1999 -o $name.data --summary $name.json
            await $name ^Recording
            await_work target 2
            if [[ $name == slow ]]; then touch stalled; else kill -STOP ${pid[$name]}; fi
            await_work target 70
            rm -f stalled
            kill -CONT ${pid[$name]}
            await_work target 2
            kill -INT ${pid[$name]}
            finish $name
        done
        "#,
    );
    // The backlog has room for all that waited for the disk.
    let slow = lab.summary("slow.json");
    assert!(!slow.lost.contains_key("queue_full"), "{slow:?}");
    assert_eq!(lab.profile("slow.data").samples.len(), slow.samples.total);
    for summary in [slow, expect_losses(&lab, "ring", "ring_full")] {
        // The target's 0.74 s of CPU time make at least so many.
        assert!(summary.samples.total + summary.lost.values().sum::<usize>() > 1300, "{summary:?}");
    }
    expect_cause_told(&lab, "ring", "sample buffer in time");
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn behind_a_stalled_disk_memory_stops_growing_and_the_rest_is_counted() {
    let lab = with_bad_disk();
    lab.compile("small_frames.c", "small_frames", &["-O2", "-fomit-frame-pointer"]);
    lab.as_root(
        r#"
        start target ./small_frames
        await target ^ready
        start stalled env LD_PRELOAD=$BAD_DISK STALL=stall \
            sgxprof record -p ${pid[target]} -F 9999 -o stalled.data --summary stalled.json
        await stalled ^Recording
        await_work target 2
        touch stall
        before=0 mib=0
        until ((mib > 128 && mib == before || mib > 512)); do
            await_work target 30
            before=$mib mib=$(awk '/^VmRSS/ { print int($2 / 1024) }' /proc/${pid[stalled]}/status)
        done
        rm stall
        kill -INT ${pid[stalled]}
        finish stalled
        "#,
    );
    let summary = lab.summary("stalled.json");
    assert!(summary.lost.get("queue_full") > Some(&0), "{summary:?}");
    assert!(summary.cost["peak_resident_bytes"].as_u64().unwrap() < 256 << 20, "{summary:?}");
    assert_eq!(
        [reported(&lab, "stalled.data"), summary.files[0].samples],
        [summary.samples.total; 2]
    );
    assert_eq!(summary.files[0].bytes, lab.path("stalled.data").metadata().unwrap().len());
    // Printing each of these stacks would take perf minutes.
    let table = lab.report_with(
        &Perf::usual().unwrap(),
        "stalled.data",
        &["-F", "sample,comm", "--max-stack", "1"],
    );
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let counts = rows.filter_map(|row| row.split_whitespace().next()?.parse::<usize>().ok());
    assert_eq!(counts.sum::<usize>(), summary.samples.total, "{table}");
    expect_cause_told(&lab, "stalled", "on a slow disk");
}

#[track_caller]
fn expect_cause_told(lab: &Lab, name: &str, words: &str) {
    expect_text(lab, &format!("{name}.log"), &[words]);
    assert!(crate::report::text(lab, &format!("{name}.data")).contains(words));
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn ctrl_c_ends_a_recording_whose_collector_is_stuck() {
    let lab = with_bad_disk();
    lab.as_root(
        r#"
        start target program shares 1000; await target .
        mkfifo never
        start profiler env LD_PRELOAD=$BAD_DISK HANG=hung sgxprof record -p ${pid[target]}
        await profiler ^Recording
        until (($(stat -c %s perf.data) > 20000)); do sleep 0.02; done
        ln -s never hung
        until grep -qs 'wait_for_partner\|fifo_open' /proc/${pid[profiler]}/task/*/wchan; do
            sleep 0.02
        done
        kill -INT ${pid[profiler]}; finish profiler 1
        sgxprof repair
        "#,
    );
    assert!(lab.read("profiler.log").contains("`sgxprof repair perf.data`"));
    lab.profile("perf.data").at_least(20);
}
