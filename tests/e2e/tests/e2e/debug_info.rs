//! Debug information in the forms that compilers and distributions ship.
//!
//! `tests/programs/debug_info/forms.sh` builds one program in each form. One recording then runs them
//! all, and a report tells them apart by the names of their processes.

mod debuginfod;
mod problems;

use std::fs;
use std::path::Path;
use std::process::Command;

use e2e::{Lab, counted};
use machine::debian::{Packages, Suite};
use xtask::process::Run;
use xtask::tools::write_launcher;
use xtask::workloads::Workloads;

const WITH_INLINED: &str = "main;repeat;middle;leaf;stir";
const WITHOUT_INLINED: &str = "main;repeat;middle;leaf";

/// Every script begins with these.
const FUNCTIONS: &str = r#"
    PATH=$PWD/tools:$PATH MOLD=$PWD/tools/mold
    . "$SOURCES/forms.sh"
    record_forms() {
        sgxprof record -F ${RATE:-1999} ${RECORD:-} -- sh -c 'for form; do forms/$form/$form; done' sh "$@"
    }
    # report NAME OPTION...: the stacks go to NAME.folded, and the notes to NAME.notes.
    report() { sgxprof report --format folded "${@:2}" >"$1.folded" 2>"$1.notes"; }
"#;

/// A lab with Debian's tools, since those of the machine may lack a form.
fn lab_with_tools() -> Lab {
    let packages = ["binutils-x86-64-linux-gnu", "dwz", "mold", "xz-utils"];
    let packages = packages.into_iter().fold(Packages::of(Suite::Bookworm), Packages::newest);
    let tree = packages.with_dependencies().unpack().unwrap();
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).capture().unwrap();
    let sysroot = Path::new(sysroot.trim_end());
    let lab = Lab::new()
        .without_kernel_names()
        .with("SOURCES", machine::workspace_root().join("tests/programs/debug_info"))
        .with("RUSTC", sysroot.join("bin/rustc"))
        .with("LLD", sysroot.join("lib/rustlib/x86_64-unknown-linux-gnu/bin/gcc-ld"));
    fs::create_dir_all(lab.path("tools/mold")).unwrap();
    for (name, program) in [
        ("objcopy", "x86_64-linux-gnu-objcopy"),
        ("dwp", "x86_64-linux-gnu-dwp"),
        ("dwz", "dwz"),
        ("xz", "xz"),
        ("mold/ld", "mold"),
    ] {
        let words = tree.command_line(&format!("usr/bin/{program}"));
        write_launcher(&lab.path("tools").join(name), &words).unwrap();
    }
    lab
}

fn run(lab: &Lab, script: &str) {
    lab.here(&[FUNCTIONS, script].concat());
}

fn record(lab: &Lab, forms: &str) {
    lab.as_root(&format!("{FUNCTIONS} record_forms {forms}"));
}

/// The stacks of `NAME.folded` with their weights, without kernel frames or Rust's paths.
fn stacks(lab: &Lab, name: &str) -> Vec<(String, u64)> {
    let stack = |line: &str| {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        let user = Vec::from_iter(stack.split(';').filter(|frame| !frame.ends_with("_[k]")));
        (user.join(";").replace("app::", "").replace("_[e]", ""), weight.parse().unwrap())
    };
    lab.read(&format!("{name}.folded")).lines().map(stack).collect()
}

/// Of the samples in the program's `leaf`, nearly all must be whole and end as `expected`.
#[track_caller]
fn expect_stacks(lab: &Lab, name: &str, expected: &str) {
    let all = stacks(lab, name);
    let sum = |is_counted: &dyn Fn(&str) -> bool| -> u64 {
        all.iter().filter(|(stack, _)| is_counted(stack)).map(|(_, weight)| weight).sum()
    };
    let in_leaf = sum(&|stack| stack.contains(";leaf"));
    let right = sum(&|stack| !stack.starts_with('[') && stack.ends_with(expected));
    let notes = lab.read(&format!("{name}.notes"));
    assert!(right > 0 && right * 10 >= in_leaf * 9, "{name}: {all:#?}\n{notes}");
}

/// Each form must give its names while its files are there, from the cache, and from a pack.
fn forms_keep_their_names(forms: &str, expected: &str) -> Lab {
    let lab = lab_with_tools();
    run(&lab, &format!("build_forms {forms}"));
    record(&lab, forms);
    let script = format!(
        r#"all() {{ for form in {forms}; do report "$form-$1" --comm "$form" "${{@:2}}"; done; }}
        all built
        mv forms gone
        all cache
        sgxprof pack
        tar xf perf.data.tar.gz
        mv .debug cache
        all pack -i perf.data.pack
        mv cache .debug"#
    );
    run(&lab, &script);
    for form in forms.split_whitespace() {
        for source in ["built", "cache", "pack"] {
            let name = format!("{form}-{source}");
            expect_stacks(&lab, &name, expected);
            assert!(!lab.read(&format!("{name}.notes")).contains(form), "{name} has a note");
        }
    }
    lab
}

#[test]
#[ignore = "needs root or the emulator: run with cargo xtask test"]
fn dwarf_in_any_form_gives_inlined_functions() {
    let forms = "zlib zstd_mold linked linked_no_id dwz_absolute dwz_relative dwz_standard \
                 dwz_separate dwo4 dwo5 dwo_types dwo_separate dwp4 rust_dwo rust_dwp4 rust_dwp5";
    forms_keep_their_names(forms, WITH_INLINED);
}

#[test]
#[ignore = "needs root or the emulator: run with cargo xtask test"]
fn debug_frame_gives_whole_stacks() {
    let forms = "frame frame_zstd frame_gnu frame_separate frame_mixed";
    let lab = forms_keep_their_names(forms, WITH_INLINED);
    run(&lab, "mv gone forms");
    lab.as_root(&format!("{FUNCTIONS} RECORD='--call-graph dwarf' record_forms {forms}"));
    run(&lab, &format!("rm -r forms; for form in {forms}; do report $form --comm $form; done"));
    forms.split(' ').for_each(|form| expect_stacks(&lab, form, WITH_INLINED));
}

#[test]
#[ignore = "needs root or the emulator: run with cargo xtask test"]
fn mini_debug_info_names_functions_for_perf_too() {
    let lab = forms_keep_their_names("mini", WITHOUT_INLINED);
    let profile = lab.profile("perf.data").only(|sample| sample.user_leaf() == "leaf");
    profile.at_least(10).expect(90.0, "named from main", |sample| {
        sample.chain_from("main").starts_with(&["main", "repeat", "middle", "leaf"])
    });
}

#[test]
#[ignore = "needs the emulator: run with cargo xtask test"]
fn an_enclave_with_only_debug_frame_and_split_dwarf_is_whole() {
    let lab = Lab::new().without_kernel_names();
    let options = ["-fomit-frame-pointer", "-gsplit-dwarf"];
    Workloads::EnclaveWithoutTables.build_as(&lab.path("split.elf"), &options).unwrap();
    let [run] = lab.record(counted(), ["-- enclave-host split.elf shares --seconds 0.3"]);
    run.profile.workers().at_least(100).expect(95.0, "whole", crate::shares::whole_in_enclave);
    lab.here("rm ./*.dwo; sgxprof report -i 0.data --format folded >stacks 2>notes");
    assert!(!lab.read("notes").contains("split DWARF"), "{}", lab.read("notes"));
    assert!(lab.read("stacks").contains(";spin"), "{}", lab.read("stacks"));
}

/// The emulated CPU is interrupted as often in a stub as at any other jump, which a real one is not.
#[test]
#[ignore = "needs the emulator: run with cargo xtask test"]
fn each_linkers_stubs_have_names_and_callers() {
    let (lab, forms) = (lab_with_tools(), "plt plt_ibt plt_static plt_lld plt_lld_ibt plt_mold");
    run(&lab, &format!("build_forms {forms}"));
    // A stub is one in about 45 of the loop's instructions, so this gives each about 20 samples.
    lab.in_guest(counted(), &format!("{FUNCTIONS} RATE=9999 record_forms {forms}"));
    run(&lab, &format!("for form in {forms}; do report $form --comm $form; done"));
    for form in forms.split(' ') {
        let all = stacks(&lab, form);
        let mut expected = vec!["strlen", "indirect"];
        expected.extend((form != "plt_static").then_some("labs"));
        for function in expected {
            let end = format!(";main;caller;{function}@plt");
            let is_it = |stack: &str| stack.starts_with("_start;") && stack.ends_with(&end);
            let found = all.iter().find(|(stack, _)| is_it(stack));
            let (_, nanos) = found.unwrap_or_else(|| panic!("{form} lacks {end}: {all:?}"));
            println!("{form}: {} us in {function}@plt", nanos / 1000);
        }
        let is_wrong = |stack: &str| {
            let is_cut = stack.starts_with('[') && stack.ends_with("@plt");
            is_cut || stack.contains(&format!("{form}+0x")) || stack.ends_with("caller;[unknown]")
        };
        assert!(!all.iter().any(|(stack, _)| is_wrong(stack)), "{form}: {all:#?}");
    }
}
