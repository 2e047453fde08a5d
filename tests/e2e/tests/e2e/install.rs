//! Each way to install gives a profiler that works.

mod long;

use std::collections::BTreeSet;
use std::process::Command;

use xtask::process::{Run, cargo};

/// The crates that are packaged, and their folders.
const CRATES: [(&str, &str); 7] = [
    ("sgxprof", "profiler-user"),
    ("sgxprof-core", "profiler-user/crates/core"),
    ("sgxprof-ebpf", "profiler-ebpf"),
    ("sgxprof-live", "profiler-user/crates/live"),
    ("sgxprof-loader", "profiler-user/crates/loader"),
    ("sgxprof-os", "profiler-user/crates/os"),
    ("sgxprof-profile", "profiler-user/crates/profile"),
];

#[test]
fn each_package_has_its_licences_and_every_file_of_its_folder() {
    for (name, folder) in CRATES {
        let list = ["package", "--list", "--allow-dirty", "--locked", "--package", name];
        let list = cargo().args(list).capture().unwrap();
        let list = BTreeSet::from_iter(list.lines());
        let mut find = Command::new("find");
        find.current_dir(machine::workspace_root().join(folder));
        find.args(["-path", "./crates", "-prune", "-o"]);
        let files = find.args(["-xtype", "f", "-printf", "%P\n"]).capture().unwrap();
        let own = match name {
            "sgxprof" => Some("README.md"),
            "sgxprof-live" => Some("ebpf/sgxprof.bpf.o"),
            _ => None,
        };
        let wanted = ["LICENSE-APACHE", "LICENSE-MIT", "Cargo.lock"].into_iter();
        let wanted = wanted.chain(own).chain(files.lines());
        assert_eq!(Vec::from_iter(wanted.filter(|it| !list.contains(it))), [""; 0], "{name}");
    }
}

#[test]
fn the_profiler_needs_no_tool_beyond_a_linker() {
    let tree = ["tree", "--package", "sgxprof", "--edges", "normal,build", "--prefix", "none"];
    let tree = cargo().args(tree).capture().unwrap();
    let names = BTreeSet::from_iter(tree.lines().filter_map(|line| line.split(' ').next()));
    assert!(names.contains("aya"), "{tree}");
    let run_tools = ["cc", "cmake", "bindgen", "pkg-config", "prost-build"];
    assert_eq!(Vec::from_iter(run_tools.into_iter().filter(|it| names.contains(it))), [""; 0]);
}
