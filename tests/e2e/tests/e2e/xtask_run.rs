//! `cargo xtask run`, the first thing that a new user types.

use std::os::unix::fs::MetadataExt;

use e2e::{Lab, OtherUser};
use machine::workspace_root;
use xtask::process::Run;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_demo_needs_no_root_user_namespaces_perf_or_bpf_linker() {
    let lab = Lab::alone();
    // The user gets copies of what is built and cached, so all of it must be there first.
    xtask::process::cargo().args(["xtask", "vm", "--", "true"]).capture().unwrap();
    let user = OtherUser::new(&lab);
    let mut cargo = user.cargo();
    cargo
        .args(["run", "--package", "xtask", "--manifest-path"])
        .arg(workspace_root().join("Cargo.toml"));
    let printed = cargo.args(["--", "run"]).capture().unwrap();
    for function in ["chacha20_block", "sift_down", "crc32"] {
        assert!(printed.contains(function), "{printed}");
    }
    assert_ne!(lab.path("perf.data").metadata().unwrap().uid(), 0);

    let profile = lab.profile("perf.data");
    profile.workers().at_least(100).expect(95.0, "named and whole", |sample| {
        let chain = sample.above_whole_host_chain().unwrap_or_default();
        chain.starts_with(&["enclave_entry", "enclave_main", "demo"])
            && !chain.contains(&"[unknown]")
    });
    let in_kernel = profile.only(|sample| sample.mode == e2e::CpuMode::Kernel).at_least(1);
    in_kernel.expect(90.0, "the guest's kernel is named", |sample| {
        sample.frames.last().unwrap().name != "[unknown]"
    });
}
