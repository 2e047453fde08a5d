//! `sgxprof report`, against known shares and against perf.

use std::collections::BTreeMap;
use std::process::Command;

use e2e::{Lab, Sample, counted, give_to_other_user, without_root};
use machine::workspace_root;
use serde_json::Value;
use xtask::release;

#[track_caller]
pub fn text(lab: &Lab, arguments: &str) -> String {
    lab.here(&format!("sgxprof report {arguments} >report.out"));
    lab.read("report.out")
}

#[track_caller]
pub fn json(lab: &Lab, arguments: &str) -> Value {
    serde_json::from_str(&text(lab, &format!("--format json {arguments}"))).unwrap()
}

/// Those of `cpu`, by name.
pub fn functions(report: &Value) -> BTreeMap<String, &Value> {
    let all = report["events"]["cpu"]["functions"].as_array().unwrap();
    all.iter().map(|it| (it["name"].as_str().unwrap().into(), it)).collect()
}

fn share(part: &Value, whole: &Value) -> f64 {
    100.0 * part.as_f64().unwrap() / whole.as_f64().unwrap()
}

fn is_in_enclave(sample: &Sample) -> bool {
    let markers = ["[enclave]", "[unconfirmed]", "[eenter]", "[eexit]"];
    let leaf = sample.frames.last();
    leaf.is_some_and(|it| it.file.ends_with("/enclave.elf") || markers.contains(&&*it.name))
}

/// What it says on stderr.
#[track_caller]
fn refusal(lab: &Lab, arguments: &str, status: u8) -> String {
    lab.here(&format!(
        "sgxprof report {arguments} >out 2>err || test $? = {status}; test ! -s out"
    ));
    lab.read("err")
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_report_agrees_with_perf_and_needs_no_root() {
    let lab = Lab::new();
    let runs = [
        r#"-F 1999 -e cpu,off-cpu --pack -- enclave-host "$ENCLAVE" shares --seconds 1.5 --threads 2"#,
        r#"--call-graph dwarf -- enclave-host "$ENCLAVE" shares --seconds 0.3"#,
        r#"-F 1999 -- enclave-host "$ENCLAVE" shares --seconds 0.2 --beside "$ENCLAVE_FP""#,
    ];
    let [run, _, two] = lab.record(counted(), runs);
    let (report, ticks) = (json(&lab, "-i 0.data"), run.profile.event("cpu-clock"));
    let top = functions(&report);
    for name in ["share_60", "share_30", "share_10"] {
        let is_leaf = |it: &Sample| it.frames.last().is_some_and(|it| it.name == name);
        assert_eq!(top[name]["self"]["samples"], ticks.count(is_leaf), "{name}");
        assert_eq!(top[name]["place"], "enclave");
    }
    assert_eq!(top["host_ecall"]["total"]["samples"], ticks.count(|it| it.has("host_ecall")));
    assert_eq!(top["host_ecall"]["place"], "host");
    assert!(
        top.values().any(|it| it["place"] == "kernel" && it["name"] == "do_syscall_64"),
        "{top:?}"
    );
    let time = &report["time"];
    // With the enclave's 2,000 ticks, the standard deviation is about 1.1.
    assert!((share(&top["share_60"]["self"]["value"], &time["enclave_nanos"]) - 60.0).abs() < 5.0);
    let ours = ticks.only(|it| it.user_leaf() == "[sgxprof]").nanos();
    assert_eq!(time["profiler_nanos"], ours, "{time}");
    assert_eq!(time["cpu_nanos"], ticks.nanos() - ours, "{time}");
    assert_eq!(time["enclave_nanos"], ticks.only(is_in_enclave).nanos(), "{time}");
    assert_eq!(time["blocked_nanos"], run.summary.events["off-cpu"].nanos.unwrap());

    let table = text(&lab, "0.data");
    println!("{table}");
    let titles = ["Where the time went", "Top functions", "Threads", "off-cpu: ", "Losses"];
    assert!(titles.map(|it| table.find(it).unwrap()).is_sorted());
    lab.here("COLUMNS=50 sgxprof report 0.data >narrow; sgxprof report 0.data --format folded 2>err | true");
    assert!(
        lab.read("narrow").lines().all(|it| it.chars().count() <= 50) && lab.read("err").is_empty()
    );

    let raw = text(&lab, "-i 1.data --format folded --no-inline");
    let whole = raw.lines().filter(|it| it.contains("share_60")).map(|it| it.split(';').count());
    assert_eq!(Vec::from_iter(whole).first(), Some(&13), "{raw}");

    let tid = ticks.workers().samples[0].tid;
    let of_thread = json(&lab, &format!("-i 0.data --tid {tid}"));
    assert_eq!(of_thread["events"]["cpu"]["total"]["samples"], ticks.count(|it| it.tid == tid));
    let in_second =
        two.profile.count(|it| it.frames.iter().any(|it| it.file.ends_with("/enclave-fp.elf")));
    let of_enclave = json(&lab, "-i 2.data --enclave enclave-fp.elf");
    assert!(in_second > 50 && of_enclave["events"]["cpu"]["total"]["samples"] == in_second);

    // A pack is enough for another user, with no cache.
    lab.here("rm -r .debug");
    give_to_other_user(&lab);
    let mut command = Command::new(release::sgxprof().unwrap());
    command.args(["report", "--format=json", "0.data.tar.gz"]);
    let output = without_root(&command)
        .current_dir(lab.path(""))
        .env("HOME", lab.path(""))
        .output()
        .unwrap();
    let packed: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(packed["events"], report["events"]);
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn dwarf_gives_inlined_functions_and_lines_wherever_it_is() {
    let source = workspace_root().join("tests/programs/inlined.cpp");
    let lines = std::fs::read_to_string(&source).unwrap();
    let line_of = |words| lines.lines().position(|it| it.contains(words)).unwrap() + 1;
    let lab = Lab::new().with("SOURCE", source);
    lab.here(
        r#"c++ -O2 -g -gz -Wl,--build-id -o shop "$SOURCE"; mkdir debug
        objcopy --only-keep-debug shop debug/any.name; strip shop"#,
    );
    lab.as_root("sgxprof record -F 4999 -- ./shop 1500");
    assert!(text(&lab, "").contains("shop+0x"));

    let report = json(&lab, "--image debug");
    let top = functions(&report);
    let (hot, outer) = (&top["shop::Till::total"]["parts"][0], top["shop::Till::total"]);
    assert_eq!(hot["name"], "shop::add_tax<long>");
    assert!(
        (share(&hot["self"]["value"], &outer["total"]["value"]) - 75.0).abs() < 15.0,
        "{hot} {outer}"
    );
    assert_eq!((&hot["inlined"], &outer["inlined"]), (&true.into(), &false.into()));
    assert_eq!(hot["line"], line_of("the hot line"));
    assert_eq!(outer["line"], line_of("the hot call"));
    assert!(!text(&lab, "--image debug --no-inline").contains("add_tax"));

    let first = |option: &str| {
        json(&lab, &format!("--image debug {option}"))["focus"][0]["entries"][0].clone()
    };
    assert_eq!(first("--lines Till::total")["line"], line_of("the hot call"));
    assert_eq!(first("--callees total")["name"], "shop::add_tax<long>");
    assert_eq!(first("--callers add_fee")["name"], "shop::Till::total");
    println!("{}", text(&lab, "--image debug -f total"));

    lab.here(
        "touch empty; head -c 5000 perf.data >cut; head -c 5000 shop >foreign; gzip -k foreign",
    );
    assert!(text(&lab, "cut").contains("cut short"));
    for (arguments, status, cause) in [
        ("absent", 1, "no such file"),
        ("empty", 1, "it is empty"),
        ("foreign", 1, "not a perf.data"),
        ("foreign.gz", 1, "no whole pack"),
        ("debug", 1, "not a regular file"),
        ("-e ocall", 1, "ocall was not recorded"),
        ("-p 1", 1, "no sample matches the filter (process 1)"),
        ("--image debug -f shop::add_", 1, "2 functions match"),
        ("-o perf.data", 1, "the recording itself"),
        ("--time 9,3", 2, "after its start"),
    ] {
        let message = refusal(&lab, arguments, status);
        assert!(message.contains(cause), "{arguments}: {message}");
    }
}
