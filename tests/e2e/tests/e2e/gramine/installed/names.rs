//! What the processes and threads of `tests/gramine-app/names.c` are called.

use e2e::{Lab, Profile, counted};
use serde_json::Value;

use super::lab_with_files;

/// The manifest is called `run`, so that the name `app` can only come from within it.
const SCRIPT: &str = r#"
    for end in manifest manifest.sgx sig; do cp app.$end run.$end; done
    start app sgxprof record -e cpu,off-cpu -F 1999 -- "$LAUNCHER" run
    await app ^ready
    rm run.manifest run.manifest.sgx
    sgxprof list --json >list.json
    sgxprof top -b -n 1 -d 0.1 -e epc >top.txt
    tell app '\n'
    finish app
    sgxprof report --comm app -o app.json
"#;

/// `list` and `top` show the parent and the child under these names.
fn expect_listed(lab: &Lab, names: [&str; 2]) {
    let list: Value = serde_json::from_str(&lab.read("list.json")).unwrap();
    let (enclaves, top) = (list["enclaves"].as_array().unwrap(), lab.read("top.txt"));
    assert_eq!(Vec::from_iter(enclaves.iter().map(|enclave| &enclave["process"])), names);
    for (enclave, name) in enclaves.iter().zip(names) {
        let start = [&enclave["pid"].to_string(), name];
        assert!(top.lines().any(|line| line.split_whitespace().take(2).eq(start)), "{top}");
    }
}

fn expect_names_of_a_debug_process(lab: &Lab) -> Profile {
    let profile = lab.profile("perf.data");
    // Gramine has no call by which a thread could name itself.
    assert!(lab.read("app.log").contains("naming ENOSYS"));
    for (function, name) in [
        ("in_thread", "app"),
        ("before_exec", "app"),
        ("after_exec", "second"),
        ("ipc_worker_wrapper", ":gramine-ipc"),
    ] {
        let own = profile.only(|sample| sample.has(function)).at_least(1);
        own.expect(100.0, name, |sample| sample.command.ends_with(name));
    }
    expect_listed(lab, ["app", "second"]);
    let report: Value = serde_json::from_str(&lab.read("app.json")).unwrap();
    let threads = report["events"]["cpu"]["threads"].as_array().unwrap();
    assert!(threads.len() >= 3, "{threads:?}");
    assert!(
        threads.iter().all(|it| it["name"].as_str().unwrap().starts_with("app")),
        "{threads:?}"
    );
    profile
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn an_enclaves_processes_have_their_programs_names() {
    let lab = lab_with_files("names.c", "-Dhashes=false").without_kernel_names();
    lab.in_guest(counted().epc_mib(256), &format!("LAUNCHER=$SGX\n{SCRIPT}"));
    let profile = expect_names_of_a_debug_process(&lab);
    profile.expect(99.5, "not called loader", |sample| sample.command != "loader");
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn a_production_enclaves_processes_have_the_manifests_name() {
    let lab = lab_with_files("names.c", "-Dhashes=false -Ddebug=false").without_kernel_names();
    lab.in_guest(counted().epc_mib(256), &format!("LAUNCHER=$SGX\n{SCRIPT}"));
    let inside = lab.profile("perf.data").only(|sample| sample.has("[enclave]")).at_least(50);
    inside.expect(100.0, "called app", |sample| sample.command == "app");
    expect_listed(&lab, ["app", "app"]);
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn gramine_direct_has_its_programs_names_and_another_loader_keeps_its_own() {
    let lab = lab_with_files("names.c", "-Dhashes=false").without_kernel_names();
    let other = r#"cp "$(command -v program)" loader
        sgxprof record -o other.data -- ./loader shares 0.05"#;
    lab.in_guest(counted(), &format!("LAUNCHER=$DIRECT\n{SCRIPT}\n{other}"));
    expect_names_of_a_debug_process(&lab);
    let other = lab.profile("other.data").only(|sample| sample.has("main")).at_least(10);
    other.expect(100.0, "called loader", |sample| sample.command == "loader");
}
