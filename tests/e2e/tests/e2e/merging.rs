//! `report` on several files, and on a folder.

use std::fs;

use e2e::{Lab, counted};
use machine::workspace_root;
use serde_json::Value;

use crate::report::{functions, json};

fn notes(report: &Value) -> String {
    report["notes"].to_string()
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_merged_series_equals_the_summary_of_its_run() {
    let lab = Lab::new().without_kernel_names();
    let script = r#"
        mkdir series
        sgxprof record -e cpu,ocall,aex,epc,off-cpu -o series/run --summary series/summary.json --pack \
            --switch-output 0.2s -- enclave-host "$ENCLAVE" page_faults --seconds 0.3
    "#;
    lab.in_guest(counted(), script);
    let summary: Value = serde_json::from_str(&lab.read("series/summary.json")).unwrap();
    let files = summary["files"].as_array().unwrap();
    let [paths, packs] = ["path", "pack"]
        .map(|key| Vec::from_iter(files.iter().map(|file| file[key].as_str().unwrap())));
    let merged = json(&lab, "series");
    assert!(paths.len() >= 3 && merged["recording"]["files"] == Value::from(paths.clone()));
    assert!(
        notes(&merged).contains("a pack of a recording") && notes(&merged).contains("summary.json")
    );
    assert_eq!(merged["events"]["cpu"]["total"]["samples"], summary["samples"]["total"]);
    assert_eq!(merged["losses"]["lost_nanos"], summary["lost_nanos"]);
    assert_eq!(merged["memory"], summary["memory"]);
    assert_eq!(merged["duration_seconds"], summary["duration_seconds"]);
    assert!(
        ["aex", "epc", "off-cpu"]
            .iter()
            .all(|it| summary["events"][it]["count"].as_u64() > Some(0))
    );
    for (name, whole) in summary["events"].as_object().unwrap() {
        let sum = &merged["events"][name];
        for key in ["count", "nanos", "not_measured"] {
            assert_eq!(sum[key], whole[key], "{name} {key}");
        }
        let rows = |event: &Value| {
            let keys = [
                "kind",
                "name",
                "count",
                "nanos",
                "own_nanos",
                "p50_nanos",
                "p99_nanos",
                "max_nanos",
            ];
            let rows = event["rows"].as_array().into_iter().flatten();
            let mut rows = Vec::from_iter(rows.map(|row| keys.map(|key| row[key].to_string())));
            rows.sort();
            rows
        };
        assert_eq!(rows(sum), rows(whole), "{name}");
    }

    let reversed = Vec::from_iter(paths.iter().rev().copied()).join(" -i ");
    assert_eq!(json(&lab, &format!("-i {reversed} {}", paths[0]))["events"], merged["events"]);
    let samples = |arguments: &str| {
        json(&lab, arguments)["events"]["cpu"]["total"]["samples"].as_u64().unwrap()
    };
    let halves = ["0,0.3", "0.3,"].map(|span| samples(&format!("series --time {span}")));
    assert!(halves.iter().all(|half| *half > 0), "{halves:?}");
    assert_eq!(summary["samples"]["total"], halves[0] + halves[1]);

    // On another machine, only the packs have the names.
    let lab = lab.with("PERF_BUILDID_DIR", "/nonexistent");
    for arguments in ["series", &packs.join(" ")] {
        assert!(functions(&json(&lab, arguments)).keys().eq(functions(&merged).keys()));
    }
    for input in [paths[1], packs[1]] {
        let before = fs::read(lab.path(input)).unwrap();
        lab.here(&format!("! sgxprof report series --format json -o {input} || exit 1"));
        assert_eq!(fs::read(lab.path(input)).unwrap(), before);
    }
    lab.here("sgxprof report series -o series/all.html; sgxprof report series -o series/all.html");
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn each_build_names_its_own_samples_and_a_function_has_one_row() {
    let lab = Lab::new().without_kernel_names();
    let source = workspace_root().join("tests/programs/family.c");
    let lab = lab.with("SOURCE", source);
    lab.here(
        r#"
        for build in 1 2; do
            mkdir $build
            (seq $((build * 3)) | sed 's/.*/int filler&(void) { return &; }/'; cat "$SOURCE") >family.c
            cc -g -pthread -Wl,--build-id -o $build/family family.c
        done
    "#,
    );
    lab.as_root(
        "for build in 1 2; do cp $build/family .; sgxprof record -o $build.data ./family; done",
    );
    let work = |report: &Value| functions(report)["work"]["self"]["samples"].as_u64().unwrap();
    let merged = json(&lab, "1.data 2.data");
    assert_eq!(work(&merged), work(&json(&lab, "1.data")) + work(&json(&lab, "2.data")));
    assert!(notes(&merged).contains("different builds of family"), "{}", notes(&merged));
}
