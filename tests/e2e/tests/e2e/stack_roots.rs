//! Stacks that lead through generated or moved code, or end at an unusual root.

use std::path::Path;
use std::process::Command;

use e2e::{Lab, Profile, Sample};
use machine::debian::{Packages, Suite};
use machine::workspace_root;
use xtask::process::Run;

const OPTIMISED: [&str; 2] = ["-O2", "-fno-optimize-sibling-calls"];

/// Runs a shell script in the lab, with the folder of the test programs in `$SOURCES`.
fn build(lab: &Lab, script: &str, arguments: &[&Path]) {
    let mut sh = Command::new("sh");
    sh.args(["-ec", script, "sh"]).args(arguments).current_dir(lab.path(""));
    sh.env("SOURCES", workspace_root().join("tests/programs/roots")).capture().unwrap();
}

fn is_whole(sample: &Sample) -> bool {
    !sample.has("[cut]") && !sample.has("[enclave]")
}

/// Records each command, as root.
fn record<const N: usize>(lab: &Lab, commands: [&str; N]) -> [Profile; N] {
    let runs = commands.map(|command| format!("-F 4999 -- {command}"));
    let recordings = lab.record_by(runs.each_ref().map(String::as_str), |it| lab.as_root(it));
    recordings.map(|recording| recording.profile)
}

/// The samples from the first one that is `wanted` to the last, which leaves out the start and the end.
fn during(profile: &Profile, wanted: impl Fn(&Sample) -> bool) -> Profile {
    let samples = profile.only(wanted).at_least(20).samples;
    let span = samples[0].seconds..=samples[samples.len() - 1].seconds;
    profile.only(|sample| span.contains(&sample.seconds))
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn programs_on_musl_are_whole_with_and_without_symbols() {
    let musl = Packages::of(Suite::Bookworm).newest("musl").newest("musl-dev").unpack().unwrap();
    let lab = Lab::new();
    let script = r#"
        lib=$1/usr/lib/x86_64-linux-musl
        shared=$(find "$1" -name libc.so -type f)
        cc="${CC:-cc} -O2 -fno-optimize-sibling-calls -nostdinc -nostdlib -no-pie"
        cc="$cc -I$1/usr/include/x86_64-linux-musl $lib/crt1.o $SOURCES/libc_calls.c"
        $cc -static "$lib/libc.a" -lgcc -o static
        $cc -static "$lib/libc.a" -lgcc -s -fno-asynchronous-unwind-tables -o stripped
        $cc "$shared" -Wl,--dynamic-linker="$shared" -o dynamic
    "#;
    build(&lab, script, &[musl.root()]);
    let [linked, stripped, dynamic] = record(&lab, ["./static", "./stripped", "./dynamic"]);
    for profile in [&linked, &dynamic] {
        let working = during(profile, |sample| sample.has("sorting"));
        working.only(|sample| sample.has("handler")).at_least(20);
        working.workers().at_least(50);
        working.expect(99.0, "whole, from the thread's root", |sample| {
            let is_main = sample.pid == sample.tid;
            let passes = if is_main { sample.passes("_start main") } else { !sample.has("main") };
            is_whole(sample) && passes && sample.has("work")
        });
    }
    linked.only(|sample| is_whole(sample) && sample.has("__qsort_r")).at_least(50).expect(
        100.0,
        "exact",
        |sample| {
            let chain = sample.user_chain();
            let roots = [&["_start", "libc_start_main_stage2", "main"][..], &["__clone", "start"]];
            let rest = roots.iter().find_map(|root| chain.strip_prefix(*root));
            rest.is_some_and(|rest| rest.starts_with(&["work", "sorting"]))
        },
    );

    let stripped = stripped.at_least(500);
    stripped.expect(99.0, "whole", is_whole);
    stripped.workers().expect(98.0, "above `__clone`, `start` and `work`", |sample| {
        sample.user_chain().len() > 3
    });
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_stack_of_makecontext_ends_at_its_root() {
    let lab = Lab::new();
    lab.compile("roots/coroutine.c", "coroutine", &OPTIMISED);
    let [profile] = record(&lab, ["./coroutine"]);
    profile.only(|sample| sample.has("spin")).at_least(200).expect(99.0, "whole", |sample| {
        is_whole(sample) && sample.user_chain()[1..] == ["coroutine", "spin"]
    });
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn moved_code_has_its_names_and_rules_only_if_it_is_the_same() {
    let lab = Lab::new();
    lab.compile("roots/moved.c", "moved", &[&OPTIMISED[..], &["-fno-toplevel-reorder"]].concat());
    let [changed, same @ ..] = record(
        &lab,
        [
            "./moved changed anonymous",
            "./moved in-place anonymous",
            "./moved in-place memfd",
            "./moved elsewhere anonymous",
        ],
    );
    for profile in same {
        let in_user = profile.only(|sample| sample.mode == e2e::CpuMode::User).at_least(500);
        in_user.expect(80.0, "whole and named", |sample| {
            is_whole(sample) && sample.chain_from("main") == ["main", "outer", "inner"]
        });
    }
    changed.at_least(500).expect(100.0, "without the name", |sample| !sample.has("inner"));
}

mod with_conda {
    use std::path::PathBuf;

    use xtask::conda;

    use super::*;

    /// With these, each function has a frame and a line in the perf map.
    const NAMED_FRAMES: &str =
        "--perf-basic-prof --interpreted-frames-native-stack --no-turbo-inlining";

    fn node(version: &str) -> PathBuf {
        conda::environment(&[&format!("nodejs={version}")]).unwrap()
    }

    /// A lab with `wasm_host`, and Wasmtime's library in `lib`. Only its makers' Python package has that.
    fn wasmtime_lab() -> Lab {
        let package = conda::pip_package("wasmtime==51.0.0");
        let lab = Lab::new();
        let script = r#"
            mkdir lib; cp "$1"/wasmtime/linux-x86_64/_libwasmtime.so lib
            ${CC:-cc} -O2 "$SOURCES/wasm_host.c" -Llib -l:_libwasmtime.so -Wl,-rpath,"$PWD/lib" -o wasm_host
        "#;
        build(&lab, script, &[&package.unwrap()]);
        lab
    }

    /// Expects that `chain0` calls `chain1`, and so on, with none missing or twice.
    fn expect_chains(profile: &Profile) {
        let links = |sample: &Sample| {
            let number = |name: &str| name.split_once("chain")?.1.chars().next()?.to_digit(10);
            Vec::from_iter(sample.user_chain().into_iter().filter_map(number))
        };
        let inside = profile.only(|sample| is_whole(sample) && !links(sample).is_empty());
        inside.at_least(200).expect(99.5, "an unbroken chain", |sample| {
            links(sample).into_iter().zip(0..).all(|(link, expected)| link == expected)
        });
    }

    fn expect_whole_javascript(profile: &Profile) {
        let running = during(profile, |sample| sample.has("Builtins_ArrayPrototypeSort"));
        running.expect(97.0, "whole", is_whole);
        let in_scripts = running.only(|sample| sample.has("Builtins_JSEntry")).at_least(300);
        in_scripts.expect(97.0, "from `main`", |sample| sample.passes("_start Builtins_JSEntry"));
    }

    fn expect_whole_wasm(profile: &Profile) {
        // Until the readers know the code, they copy a fiber's stack, but not its parent's.
        let halfway = profile.samples[profile.samples.len() / 2].seconds;
        let later = profile.only(|sample| sample.seconds > halfway);
        during(&later, |sample| sample.has("in_host"))
            .expect(97.0, "from `main`", |sample| is_whole(sample) && sample.passes("_start main"));
    }

    /// Removes the perf map that `command` writes.
    fn record_with_map(lab: &Lab, command: &str) -> Profile {
        let [profile] = record(lab, [command]);
        let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", profile.samples[0].pid));
        profile
    }

    fn expect_node(version: &str) {
        let lab = Lab::new().with("NODE", node(version).join("bin/node"));
        build(&lab, r#"cp "$SOURCES/calls.js" ."#, &[]);
        // Maglev is a compiler of later versions, which inlines too.
        let more = if version == "18" { "" } else { "--no-maglev-inlining" };
        let command = format!(r#""$NODE" {NAMED_FRAMES} {more} calls.js 150"#);
        let profile = record_with_map(&lab, &command);
        expect_whole_javascript(&profile);
        expect_chains(&profile);
    }

    #[test]
    #[ignore = "needs root and conda-forge: run with cargo xtask test"]
    fn node_has_whole_and_right_stacks() {
        expect_node("24");
    }

    #[test]
    #[ignore = "needs root and conda-forge: run with cargo xtask test"]
    fn wasmtime_has_whole_and_right_stacks_on_a_fiber_too() {
        let lab = wasmtime_lab();
        for mode in ["plain", "fiber"] {
            let profile = record_with_map(&lab, &format!("./wasm_host {mode} 600 map"));
            expect_whole_wasm(&profile);
            expect_chains(&profile);
        }
    }

    mod long {
        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn a_node_that_keeps_changing_the_rights_of_its_code_has_whole_stacks() {
            super::expect_node("18");
        }
    }

    mod gramine {
        mod installed {
            use e2e::counted;

            use super::super::*;

            /// Signs `program`, whose libraries are in `prefix`, as `app`.
            fn signed(lab: Lab, prefix: &Path, program: &Path, size: &str) -> Lab {
                build(&lab, r#"cp "$SOURCES/calls.js" ."#, &[]);
                let settings: [&str; _] = [
                    &format!("-Dprefix={}", prefix.display()),
                    &format!("-Dprogram={}", program.display()),
                    &format!("-Dsize={size}"),
                ];
                let template =
                    workspace_root().join("tests/programs/roots/runtime.manifest.template");
                xtask::gramine::sign(&lab.path(""), "app", &template, &settings).unwrap();
                lab.with_gramine()
            }

            fn signed_node() -> Lab {
                // V8 reserves half of this for its code.
                let prefix = node("20");
                signed(Lab::new(), &prefix, &prefix.join("bin/node"), "1G")
            }

            fn signed_wasmtime() -> Lab {
                let lab = wasmtime_lab();
                let [prefix, program] = ["", "wasm_host"].map(|file| lab.path(file));
                signed(lab, &prefix, &program, "512M")
            }

            #[test]
            #[ignore = "needs Gramine, root and conda-forge: run with cargo xtask test"]
            fn node_is_whole_under_gramine_direct() {
                let [profile] = record(&signed_node(), [r#""$DIRECT" app /calls.js 150"#]);
                expect_whole_javascript(&profile);
            }

            mod long {
                use super::*;

                fn in_enclave(lab: Lab, arguments: &str) -> Profile {
                    let lab = lab.without_kernel_names();
                    let script = format!(
                        r#"start app "$SGX" app {arguments}
                        await app ^ready
                        sgxprof record -p ${{pid[app]}} -F 999 -d 6
                        kill -KILL ${{pid[app]}}"#
                    );
                    lab.in_guest(counted().memory_mib(3072).epc_mib(1000), &script);
                    lab.profile("perf.data")
                }

                #[test]
                #[ignore = "needs Gramine, conda-forge and the emulated machine: run with cargo xtask test --long"]
                fn node_is_whole_in_an_enclave() {
                    expect_whole_javascript(&in_enclave(
                        signed_node(),
                        "--v8-pool-size=1 /calls.js 100000",
                    ));
                }

                #[test]
                #[ignore = "needs Gramine, conda-forge and the emulated machine: run with cargo xtask test --long"]
                fn wasmtime_is_whole_in_an_enclave() {
                    expect_whole_wasm(&in_enclave(signed_wasmtime(), "fiber 100000"));
                }
            }
        }
    }
}
