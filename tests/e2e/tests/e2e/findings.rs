//! The findings of `report`. Those on calls and locks are tested with the runtimes.

mod threads;

use std::collections::BTreeMap;

use e2e::{Lab, counted};

use crate::report::json;

/// The texts by their kinds.
pub fn of(lab: &Lab, file: &str) -> BTreeMap<String, String> {
    let report = json(lab, &format!("-i {file}"));
    let finding = |it: &serde_json::Value| {
        assert!(it["remedy"].as_str().unwrap().ends_with('.'), "{it}");
        (it["kind"].as_str().unwrap().into(), it["text"].as_str().unwrap().into())
    };
    let found = report["findings"].as_array().unwrap().iter().map(finding).collect();
    println!("{file}: {found:#?}");
    found
}

/// It must be the only one.
#[track_caller]
pub fn expect_finding(lab: &Lab, file: &str, kind: &str, parts: &[&str]) {
    let found = of(lab, file);
    assert_eq!(Vec::from_iter(found.keys()), [kind]);
    assert!(parts.iter().all(|part| found[kind].contains(part)), "{found:?}");
}

#[track_caller]
pub fn expect_none(lab: &Lab, file: &str) {
    assert_eq!(of(lab, file), BTreeMap::new());
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn paging_and_emulation_are_found_where_they_are_and_nowhere_else() {
    let lab = Lab::new();
    let script = r#"
        record() {
            start $1 enclave-host "$ENCLAVE" "${@:3}" --on-input; await $1 ^size
            start of-$1 sgxprof record -o $1.data -e $2 -p ${pid[$1]}; await of-$1 ^Recording
            finish $1; finish of-$1
        }
        record large cpu,epc heap_walk --heap-pages 5000 --rounds 2
        record sampled 'cpu -F 1999' heap_walk --heap-pages 5000 --rounds 2
        record fits all heap_walk --heap-pages 2500 --seconds 0.3
        record loop aex illegal_instructions --rounds 70
        record hidden aex illegal_instructions --rounds 70 --production
        record start aex illegal_instructions --rounds 10
        record healthy all demo --seconds 0.2
    "#;
    lab.in_guest(counted().epc_mib(16), script);
    expect_finding(&lab, "large.data", "epc_paging", &["page-ins", "touch_pages", "holds 16 MiB"]);
    expect_finding(&lab, "sampled.data", "epc_paging", &["% of the CPU time", "touch_pages"]);
    expect_finding(&lab, "loop.data", "emulated_instruction", &["CPUID and SYSCALL", "ask_cpu"]);
    expect_finding(&lab, "hidden.data", "exceptions", &["exceptions"]);
    ["fits.data", "start.data", "healthy.data"].iter().for_each(|file| expect_none(&lab, file));

    let time = &json(&lab, "-i large.data")["time"];
    assert!(time["paging_nanos"].as_u64() > time["enclave_nanos"].as_u64(), "{time}");
    assert!(time["blocked_nanos"].is_null(), "{time}");
}
