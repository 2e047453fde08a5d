//! `sgxprof annotate`, against `perf annotate` and against a known source.

use std::collections::BTreeMap;
use std::fs;

use e2e::{Lab, counted};
use serde_json::Value;
use xtask::python::DebianPython;

#[track_caller]
fn text(lab: &Lab, arguments: &str) -> String {
    lab.here(&format!("sgxprof annotate {arguments} >annotate.out"));
    lab.read("annotate.out")
}

#[track_caller]
fn json(lab: &Lab, arguments: &str) -> Value {
    serde_json::from_str(&text(lab, &format!("--json {arguments}"))).unwrap()
}

fn instructions(annotation: &Value) -> &[Value] {
    annotation["listings"][0]["instructions"].as_array().unwrap()
}

/// Each address with its share, which is left out where it is 0. Both tools begin a line that way.
fn shares(listing: &str) -> BTreeMap<u64, String> {
    let share = |line: &str| {
        let mut words = line.split([' ', '%', ':']).filter(|word| !word.is_empty());
        let share = words.next().filter(|word| word.contains('.'))?;
        // The time in callees may stand between them.
        let address = words.find(|word| !word.contains('.') && !word.ends_with('s'))?;
        let address = u64::from_str_radix(address, 16).ok()?;
        (share.parse::<f64>().ok()? > 0.0).then(|| (address, share.to_owned()))
    };
    listing.lines().filter_map(share).collect()
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_enclave_function_has_the_shares_of_perf_annotate() {
    let lab = Lab::new().without_kernel_names();
    let record = r#"-F 1999 --pack -- enclave-host "$ENCLAVE" demo --seconds 0.5"#;
    let [run] = lab.record(counted(), [record]);
    let in_enclave = run.summary.top_functions.iter().filter(|it| it.place == "enclave");
    let names = Vec::from_iter(in_enclave.take(3).map(|it| &it.name));
    assert_eq!(names.len(), 3);
    for name in names {
        let ours = text(&lab, &format!("-i 0.data {name}"));
        let perfs = lab.perf_output(&["annotate", "--stdio", "--no-source", "-i", "0.data", name]);
        println!("{ours}");
        assert!(!shares(&perfs).is_empty(), "{perfs}");
        let (_, listing) = ours.split_once("Instructions in").unwrap();
        assert_eq!(shares(listing), shares(&perfs), "{ours}\n{perfs}");
    }
    let name = &run.summary.top_functions[0].name;
    let with_cache = json(&lab, &format!("-i 0.data {name}"));
    fs::remove_dir_all(lab.path(".debug")).unwrap();
    assert_eq!(json(&lab, &format!("-i 0.data.tar.gz {name}")), with_cache);
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn source_is_shown_only_as_it_was_compiled() {
    let lab = Lab::new();
    let source = machine::workspace_root().join("tests/programs/annotated.c");
    fs::copy(source, lab.path("annotated.c")).unwrap();
    lab.here("cc -O2 -g annotated.c -o annotated");
    lab.as_root("sgxprof record -F 1999 --pack -- ./annotated");
    println!("{}", text(&lab, "work"));

    let work = json(&lab, "work");
    let report = crate::report::json(&lab, "");
    let reported = crate::report::functions(&report)["work"];
    assert_eq!(work["self"], reported["self"]);
    let sum = |all: &[Value], part: &str| {
        all.iter().map(|it| it[part]["value"].as_u64().unwrap()).sum::<u64>()
    };
    for all in [instructions(&work), work["lines"].as_array().unwrap()] {
        assert_eq!(sum(all, "self"), reported["self"]["value"]);
        assert_eq!(sum(all, "self") + sum(all, "callees"), reported["total"]["value"]);
    }
    let hottest = |part: &str, inlined: Value| {
        let all = instructions(&work).iter().filter(|it| it["inlined"] == inlined);
        all.max_by_key(|it| it[part]["value"].as_u64()).unwrap()
    };
    let has = |it: &Value, field: &str, end: &str| it[field].as_str().unwrap().ends_with(end);
    assert!(has(hottest("self", Value::Null), "source", "/* own */"), "{work:#}");
    assert!(has(hottest("self", "mix".into()), "source", "/* <b>inlined</b> */"), "{work:#}");
    let call = hottest("callees", Value::Null);
    assert!(has(call, "source", "/* call */") && has(call, "text", " <helper>"), "{call}");

    let mix = json(&lab, "mix");
    assert_eq!(mix["listings"][0]["function"], "work");
    assert!(instructions(&mix).iter().all(|it| it["inlined"] == "mix"), "{mix:#}");

    lab.here("mkdir kept; cp annotated.c kept; sed -i '1i // new' annotated.c; touch -d '+1 hour' annotated.c");
    let changed = text(&lab, "work");
    assert!(changed.contains("newer than the code") && !changed.contains("sink"), "{changed}");
    lab.here("rm -r annotated annotated.c .debug");
    assert!(text(&lab, "-i perf.data.tar.gz work").contains("it was not found"));
    assert_eq!(json(&lab, "-i perf.data.tar.gz --source kept work"), work);
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn a_script_has_lines_and_its_interpreter_has_instructions() {
    let lab = Lab::new();
    DebianPython::v3_11().unwrap().write_launcher(&lab.path("python")).unwrap();
    let script = "import time\ndef work():\n    while time.process_time() < 0.6:\n        \
                  for i in range(99999): i * i\nwork()\n";
    fs::write(lab.path("script.py"), script).unwrap();
    lab.as_root("sgxprof record -F 1999 -- ./python script.py");
    let work = json(&lab, "work");
    assert_eq!(work["lines"][0]["source"], "for i in range(99999): i * i", "{work:#}");

    let evaluator = json(&lab, "_PyEval_EvalFrameDefault");
    let native = crate::report::json(&lab, "--frames native");
    let reported = crate::report::functions(&native)["_PyEval_EvalFrameDefault"];
    let [own, most] = [&evaluator, reported].map(|it| it["self"]["samples"].as_u64().unwrap());
    // The report adds the time in callees that have no name.
    assert!(0 < own && own <= most, "{own} of {most}");
}
