//! The peaks of heap, stack and threads, against programs that use known amounts.

mod gramine;
mod sdks;

use std::ops::RangeInclusive;

use e2e::Lab;
use serde_json::Value;

/// `attach NAME JOB ARGUMENTS...` starts a recording of a job, and waits until that runs.
const SHELL: &str = r#"
    attach() {
        start $1 sgxprof record -F 99 -o $1.data --summary $1.json -p ${pid[$2]} "${@:3}"
        await $1 ^Recording
    }
"#;

/// The figures of each enclave in a summary, or in the JSON of `report` or `stat`.
#[track_caller]
fn memory(lab: &Lab, file: &str) -> Vec<Value> {
    let json: Value = serde_json::from_str(&lab.read(file)).unwrap();
    json["memory"].as_array().unwrap().clone()
}

#[track_caller]
fn only(lab: &Lab, file: &str) -> Value {
    let [enclave] = memory(lab, file).try_into().unwrap();
    enclave
}

/// A resource's peak, which must be exact.
#[track_caller]
fn exact(resource: &Value) -> u64 {
    let peak = &resource["peak"];
    assert!(peak["reason"].is_null() && peak["at_least"] == false, "{resource}");
    peak["value"].as_u64().unwrap()
}

/// A resource's peak, which must be a lower bound for this reason.
#[track_caller]
fn at_least(resource: &Value, reason: &str) -> u64 {
    expect_reason(resource, reason);
    assert_eq!(resource["peak"]["at_least"], true, "{resource}");
    resource["peak"]["value"].as_u64().unwrap()
}

#[track_caller]
fn expect_reason(resource: &Value, reason: &str) {
    assert!(
        resource["peak"]["reason"].as_str().is_some_and(|it| it.contains(reason)),
        "{resource}"
    );
}

#[track_caller]
fn expect_kib(bytes: u64, kib: RangeInclusive<u64>) {
    assert!(kib.contains(&(bytes >> 10)), "{} KiB is not within {kib:?}", bytes >> 10);
}

/// The settings of the heap, the stack and the threads.
#[track_caller]
fn expect_settings(enclave: &Value, expected: [(&str, u64); 3]) {
    let found = ["heap", "stack", "threads"].map(|name| {
        let resource = &enclave[name];
        resource["setting"].as_str().zip(resource["configured"]["value"].as_u64())
    });
    assert_eq!(found, expected.map(Some), "{enclave}");
}

#[track_caller]
fn expect_production(enclave: &Value) {
    for resource in [&enclave["heap"], &enclave["stack"]] {
        expect_reason(resource, "production");
        assert!(resource["peak"]["value"].is_null(), "{enclave}");
    }
}
