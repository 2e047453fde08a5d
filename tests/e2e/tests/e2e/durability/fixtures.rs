//! The files that each release has left in `tests/fixtures`. They are never made again.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use e2e::Lab;
use machine::workspace_root;
use serde_json::Value;

use super::expect_text;
use crate::report::json;

/// From the first on.
pub fn releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(workspace_root().join("tests/fixtures")).unwrap();
    let mut folders = Vec::from_iter(entries.map(|it| it.unwrap().path()).filter(|it| it.is_dir()));
    folders.sort();
    assert!(!folders.is_empty());
    folders
}

fn summary(release: &std::path::Path) -> Value {
    serde_json::from_slice(&fs::read(release.join("summary.json")).unwrap()).unwrap()
}

/// The fields whose presence does not depend on the run.
fn fields(summary: &Value) -> BTreeSet<String> {
    let objects = [
        "",
        "/samples",
        "/cost",
        "/files/0",
        "/enclaves/0",
        "/top_functions/0",
        "/events/aex",
        "/events/aex/rows/0",
    ];
    let of = |path| {
        let object = summary.pointer(path).and_then(Value::as_object);
        object.unwrap_or_else(|| panic!("no {path}")).keys().map(move |key| format!("{path}/{key}"))
    };
    objects.into_iter().flat_map(of).collect()
}

/// Fails unless the summary of a new recording with `-e all` has all that the earlier ones had.
pub fn expect_every_field(new: &str) {
    let new = fields(&serde_json::from_str(new).unwrap());
    for release in releases() {
        assert_eq!(Vec::from_iter(fields(&summary(&release)).difference(&new)), [""; 0]);
    }
}

#[test]
fn every_releases_files_open_whole() {
    for release in releases() {
        let (lab, summary) = (Lab::new().with("RELEASE", &release), summary(&release));
        lab.here(
            r#"
            cp "$RELEASE"/* .
            for format in table folded svg html pprof; do
                sgxprof report pack.tar.gz --format $format -o report.$format
            done
            sgxprof diff recording.data pack.tar.gz >diff.txt
            sgxprof repair recording.data 2>repair.log
            cmp recording.data "$RELEASE/recording.data"
            "#,
        );
        assert_eq!(lab.summary("summary.json").events.len(), 5);
        expect_text(&lab, "repair.log", &["needs no repair"]);
        expect_text(&lab, "report.folded", &["enclave_entry", ";ocalls", ";work_inside"]);

        for (file, named) in [("recording.data", false), ("pack.tar.gz", true)] {
            let report = json(&lab, file);
            assert_eq!(report["events"]["cpu"]["total"]["samples"], summary["samples"]["total"]);
            for (name, counted) in summary["events"].as_object().unwrap() {
                let event = &report["events"][name];
                // The test enclave's calls are of no runtime, and so were not measured.
                let is_measured = !name.ends_with("call");
                assert!(event["measured"] == is_measured && event["exact"] == true, "{name}");
                assert_eq!(event["total"]["samples"].as_u64() > Some(0), is_measured, "{name}");
                assert_eq!(
                    (&event["count"], &event["nanos"]),
                    (&counted["count"], &counted["nanos"]),
                    "{name}"
                );
                assert!(!is_measured || event["total"]["samples"] == counted["samples"], "{name}");
            }
            assert!(
                report["losses"]["lost_is_known"] == true
                    && report["recording"]["hostname"] == "sgx-machine"
            );
            let stored_cost = (!release.ends_with("0.1.0")).then_some(&summary["cost"]["nanos"]);
            assert_eq!(report["cost"].get("nanos"), stored_cost);
            // The pack lacks the host's images on purpose.
            for note in report["notes"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()) {
                let is_packed = note.starts_with("enclave.elf") || note.starts_with("Kernel");
                assert!(if is_packed { !named } else { note.contains("was not found") }, "{note}");
            }
            if named {
                let functions = report["events"]["cpu"]["functions"].as_array().unwrap();
                let mut own = functions.iter().filter(|it| it["place"] != "host");
                assert!(own.all(|it| it["name"] != "[unknown]"), "{functions:?}");
                assert!(
                    functions.iter().any(|it| it["name"] == "work_inside" && it["line"].is_u64())
                );
            }
        }
    }
}

#[test]
fn every_releases_interpreted_and_generated_names_are_read_without_a_cache() {
    let with_names = Vec::from_iter(releases().into_iter().filter(|it| !it.ends_with("0.1.0")));
    assert!(!with_names.is_empty());
    for release in with_names {
        let lab = Lab::new().with("RELEASE", &release);
        lab.here(
            r#"
            sgxprof report -i "$RELEASE/named.data" --frames app -o named.folded
            diff named.folded "$RELEASE/named.folded"
            sgxprof report -i "$RELEASE/named.data" --callers spin >callers.txt
            "#,
        );
        expect_text(&lab, "named.folded", &[";parse_[i];spin_[i] ", "\nfirst_[i] "]);
        expect_text(&lab, "callers.txt", &["service.py:37"]);
    }
}
