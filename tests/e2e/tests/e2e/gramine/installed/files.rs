//! `report --by file` of `tests/gramine-app/files.c`.

use std::collections::{BTreeMap, HashMap};

use e2e::{Lab, Profile, Sample, counted};
use serde_json::Value;

use super::lab_with_files;

/// Each function of the program, its file, and that file's kind.
const FILES: [(&str, &str, &str); 9] = [
    ("trusted_first", "/trusted/first", "trusted"),
    ("trusted_second", "/trusted/a folder/second", "trusted"),
    ("trusted_mapped", "/trusted/mapped", "trusted"),
    ("trusted_opened", "/trusted/opened", "trusted"),
    ("secret_first", "/secret/first", "encrypted"),
    ("secret_second", "/secret/second", "encrypted"),
    ("plain_first", "/plain/first", "plain"),
    ("plain_second", "/plain/second", "plain"),
    ("in_memory", "/memory/only", "plain"),
];

const REPORT: &str = "sgxprof report --by file -n 0 -o files.json; sgxprof report --by file";

/// The file of each sample that names one, by the sample's time. perf does not print raw data.
fn stored_names(lab: &Lab) -> HashMap<u64, String> {
    let bytes = std::fs::read(lab.path("perf.data")).unwrap();
    let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
    let (mut at, end) = (word(40) as usize, (word(40) + word(48)) as usize);
    let mut names = HashMap::new();
    while at < end {
        let (is_sample, len) = (word(at) as u32 == 9, (word(at) >> 48) as usize);
        if is_sample {
            let raw = &bytes[at + 68 + 8 * word(at + 56) as usize..at + len];
            let notes = serde_json::from_slice(raw.split(|byte| *byte == 0).next().unwrap());
            let notes: Value = notes.unwrap_or_default();
            names.extend(notes["file"].as_str().map(|file| (word(at + 32), file.to_owned())));
        }
        at += len;
    }
    names
}

/// No sample names another file than its function's, and nearly all in a file's code name that.
fn expect_own_names(lab: &Lab, profile: &Profile, percent: f64) {
    let names = stored_names(lab);
    let name = |sample: &Sample| names.get(&((sample.seconds * 1e9).round() as u64));
    for (function, path, _) in FILES {
        let own = profile.only(|sample| sample.has(function));
        own.only(|sample| name(sample).is_some())
            .at_least(3)
            .expect(100.0, path, |sample| name(sample).unwrap() == path);
    }
    let is_at_work = |name: &str| name.starts_with("chroot_") || name.starts_with("tmpfs_");
    let at_work = profile.only(|sample| sample.user_chain().into_iter().any(is_at_work));
    at_work.at_least(300).expect(percent, "with a name", |sample| name(sample).is_some());
}

/// The report's rows, by their names.
fn rows(lab: &Lab) -> BTreeMap<String, Value> {
    let report: Value = serde_json::from_str(&lab.read("files.json")).unwrap();
    let all = report["breakdown"]["rows"].as_array().unwrap_or_else(|| panic!("{report}"));
    let rows = all.iter().map(|row| (row["name"].as_str().unwrap().to_owned(), row.clone()));
    let rows = BTreeMap::from_iter(rows);
    for (_, path, kind) in FILES {
        let has = |part: &str| rows[path]["parts"][part]["samples"] != 0;
        assert_eq!(rows[path]["kind"], kind, "{path}");
        assert_eq!([has("hashing"), has("encrypting")], [kind == "trusted", kind == "encrypted"]);
    }
    rows
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn each_file_gets_its_own_time_in_an_enclave() {
    let lab = lab_with_files("files.c", "").without_kernel_names();
    // A write to the host's folder would sleep.
    let script = format!(
        r#"mount -t tmpfs none work; mkdir work/{{secret,plain}}
        sgxprof record -F 1999 -- "$SGX" app 30; {REPORT}"#
    );
    lab.in_guest(counted().epc_mib(256), &script);
    let profile = lab.profile("perf.data");
    expect_own_names(&lab, &profile, 97.0);
    let rows = rows(&lab);
    let nanos = |path: &str| rows[path]["total"]["value"].as_f64().unwrap();
    for pair in [[0, 1], [4, 5], [6, 7]] {
        let [first, second] = pair.map(|index| nanos(FILES[index].1));
        let share = 100.0 * first / (first + second);
        println!("{}: {share:.1}% of its pair", FILES[pair[0]].1);
        assert!((share - 75.0).abs() < 12.0);
    }
    // The dynamic loader has opened it before `main`.
    assert!(rows["/lib/libc.so.6"]["parts"]["hashing"]["samples"].as_u64() > Some(20));
}

#[test]
#[ignore = "needs Gramine and root: run with cargo xtask test"]
fn each_file_gets_its_own_time_under_gramine_direct() {
    let lab = lab_with_files("files.c", "");
    lab.as_root(&format!(r#"sgxprof record -F 4999 -- "$DIRECT" app 400; {REPORT}"#));
    expect_own_names(&lab, &lab.profile("perf.data"), 90.0);
    rows(&lab);
}
