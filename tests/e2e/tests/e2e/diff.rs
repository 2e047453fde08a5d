//! `sgxprof diff` on recordings whose difference is known.

mod sgx_cost;

use e2e::{Lab, counted};
use xtask::readers::Reader;

use crate::interchange::{build_version, expect_rendered, frame, read_by};

/// What jq prints for `query` on the JSON of `sgxprof diff ARGUMENTS`.
#[track_caller]
fn ask(lab: &Lab, arguments: &str, query: &str) -> String {
    lab.here(&format!("sgxprof diff {arguments} --format json >diff.json"));
    read_by(lab, Reader::Jq, &["-rc", query, "diff.json"]).trim_end().to_owned()
}

#[track_caller]
fn table(lab: &Lab, arguments: &str) -> String {
    lab.here(&format!("COLUMNS=100 sgxprof diff {arguments} >diff.txt; cat diff.txt"));
    lab.read("diff.txt")
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_rebuild_shows_its_change_and_a_second_run_shows_none() {
    let lab = Lab::new();
    build_version(&lab, "before.elf", &[]);
    build_version(&lab, "after.elf", &["-DAFTER", "-falign-functions=256"]);
    // The host's files cause interrupts and waits in the guest, and their number is a real
    // difference. So a first recording fills the caches, and each is written to the guest's memory.
    let script = r#"
        record() {
            start app$1 enclave-host $2 serve --until-eof
            await app$1 ^ready
            HOME=/run/home sgxprof record -p ${pid[app$1]} -F 1999 -e $3 -d $4 -o /run/$1.data 2>/run/log
            finish app$1
            cp /run/$1.data .
        }
        mkdir /run/home
        record first before.elf all 0.2
        record 0 before.elf all 1
        record 1 before.elf all 1
        record 2 before.elf cpu 1
        record 3 after.elf cpu 1.5
        cp -r /run/home/.debug .
    "#;
    lab.in_guest(counted(), script);
    let same = table(&lab, "0.data 1.data");

    let verdicts = "[.events | .. | .verdict? // empty]";
    assert_eq!(ask(&lab, "0.data 1.data", &format!("{verdicts} | unique")), r#"["noise"]"#);
    let compared: u32 =
        ask(&lab, "0.data 1.data", &format!("{verdicts} | length")).parse().unwrap();
    println!("two runs: {compared} comparisons, all within noise");
    assert!(compared >= 60);
    assert!(same.contains("No change is beyond noise.") && same.contains("ocall was not measured"));

    // The same events on both sides: the probes of the others take kernel time, a real difference.
    let rebuilt = "2.data 3.data --no-inline";
    let functions = ".events.cpu.functions[]";
    let changed = format!(
        r#"[{functions} | select(.self.verdict != "noise") | .name + " " + .self.verdict]"#
    );
    assert_eq!(ask(&lab, rebuilt, &changed), r#"["copy gone","parse grew","cache new"]"#);
    for (name, factor) in [("parse", 2.0), ("checksum", 1.0)] {
        let query = format!(r#"{functions} | select(.name == "{name}") | .self.new / .self.old"#);
        let found: f64 = ask(&lab, rebuilt, &query).parse().unwrap();
        println!("{name} changed by a factor of {found:.2}, and {factor} is right");
        assert!((found / factor - 1.0).abs() < 0.25);
    }
    let exits = "[.version, (.events.aex | .new.state, .count.new, .count.old > 0)]";
    assert_eq!(ask(&lab, "0.data 2.data", exits), r#"[1,"not_recorded",null,true]"#);
    assert!(table(&lab, "0.data 2.data").contains("aex was not recorded in new."));
    let text = table(&lab, &format!("{rebuilt} -n 4"));
    assert!(text.lines().any(|line| line.contains(" gone  copy")));

    lab.here(&format!("sgxprof diff {rebuilt} -o diff.svg"));
    expect_rendered(&lab, "diff.svg");
    let colour = |name| frame(&lab, "diff.svg", [name, "enclave"], "fill");
    let mut colours = ["copy", "cache", "parse", "checksum"].map(colour);
    assert_eq!(colours[3], colour("enclave_main"));
    colours.sort();
    assert!(colours.is_sorted_by(|a, b| a < b), "{colours:?}");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn calls_are_compared_per_second_with_their_percentiles() {
    let app = e2e::fortanix_app();
    let lab = Lab::new().with("RUNNER", app.runner).with("SGXS", app.sgxs);
    // Each takes ten naps of 100 ms, and reads the clock that many times between them.
    // The first round only fills the guest's cache of the host's files.
    // The program has priority, since a few calls that waited for the CPU would outweigh all others.
    let script = r#"
        lab=$PWD HOME=/run; cd
        for times in 10 500 4000; do
            start app$times nice -n -20 "$RUNNER" --signature dummy "$SGXS"
            await app$times ^ready
            start profiler$times sgxprof record -e ocall -p ${pid[app$times]} -o $times.data --summary $times.json
            await profiler$times ^Recording
            tell app$times "rank $times\n"
            await app$times ^done
            finish app$times
            finish profiler$times
        done
        cp -r ./*.data ./*.json .debug "$lab"
    "#;
    lab.in_guest(counted(), script);
    let files = "500.data 4000.data";
    let of = |name: &str, query: &str| {
        ask(&lab, files, &format!(r#".events.ocall.rows[] | select(.name == "{name}") | {query}"#))
    };
    let text = table(&lab, files);
    assert_eq!(of("insecure_time", "[.count.verdict, .nanos.verdict]"), r#"["grew","grew"]"#);
    assert_eq!(of("wait", "[.count.verdict, .nanos.verdict]"), r#"["noise","noise"]"#);
    for (side, times) in [("old", 500), ("new", 4000)] {
        let figure =
            |query: &str| of("insecure_time", &query.replace("SIDE", side)).parse::<f64>().unwrap();
        let summary = lab.summary(&format!("{times}.json"));
        let row = summary.events["ocall"].row("call", "insecure_time");
        let calls = figure(".count.SIDE") * summary.duration_seconds;
        assert!((calls / f64::from(times) - 1.0).abs() < 0.01, "{calls} calls, and not {times}");
        let percentiles = [".p50_nanos.SIDE", ".p99_nanos.SIDE"].map(|it| Some(figure(it) as u64));
        assert_eq!(percentiles, [row.p50_nanos, row.p99_nanos]);
    }
    assert!(text.contains("old p50") && text.contains("read_clock"));
}

#[test]
fn help_has_examples_and_a_missing_file_is_named() {
    let lab = Lab::new();
    lab.here("sgxprof diff --help >help; ! sgxprof diff absent.data other.data 2>error");
    assert!(lab.read("help").contains("Examples:\n  sgxprof diff "));
    assert!(lab.read("error").contains("absent.data"), "{}", lab.read("error"));
}
