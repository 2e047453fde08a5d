//! `--label`, on the test enclave and on the real runtimes.

use std::env;

use e2e::{Lab, Profile, Recording, counted};
use machine::workspace_root;
use serde_json::{Value, json};
use xtask::tools::Perf;
use xtask::workloads::Workloads;

/// A lab that holds the test enclave with the workload `labels`, as `labels.elf`.
fn lab() -> Lab {
    let lab = Lab::new();
    Workloads::Enclave.build_as(&lab.path("labels.elf"), &["-DLABELS", "labels.c"]).unwrap();
    lab
}

/// No sample may have the other tenant's label, and `percent` must have their own.
#[track_caller]
fn expect_labels(profile: &Profile, percent: f64, [first, second]: [&str; 2]) {
    for (function, label) in [("work_for_first", first), ("work_for_second", second)] {
        let working = profile.only(|sample| sample.has(function)).at_least(50);
        working.expect(percent, label, |sample| sample.command == label);
        working.expect(100.0, "not wrong", |it| it.command == label || !it.command.contains('='));
    }
    let labelled = profile.only(|sample| [first, second].contains(&&*sample.command));
    let share = labelled.percent(|sample| sample.command == first);
    // Four standard deviations.
    let margin = 400.0 * (0.7 * 0.3 / labelled.samples.len() as f64).sqrt();
    println!("{share:.1}% of {} labelled samples: {first}", labelled.samples.len());
    assert!((share - 70.0).abs() < margin);
}

/// The summary must agree with what perf makes of the file.
#[track_caller]
fn expect_summary(run: &Recording, value: Value, comm: &str) {
    let (labels, profile) = (&run.summary.labels, &run.profile);
    let (top, percent) = (&labels["values"][0], profile.percent(|it| it.command == comm));
    assert_eq!(top["value"], value, "{labels}");
    assert_eq!(top["samples"], profile.count(|it| it.command == comm), "{labels}");
    assert!((top["percent"].as_f64().unwrap() - percent).abs() < 0.01, "{labels}");
    let unlabelled = labels["unlabelled"].as_object().unwrap().values();
    let unlabelled: u64 = unlabelled.map(|count| count.as_u64().unwrap()).sum();
    assert_eq!(unlabelled as usize, profile.count(|it| !it.command.contains('=')), "{labels}");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn two_labels_take_70_and_30_percent() {
    // The first 5 ms or so have no label, and all of them can fall to one tenant.
    let runs = [
        "-F 4999 --label request_id -- enclave-host labels.elf labels --seconds 1 --threads 2",
        "-F 4999 --label balance,signed -- enclave-host labels.elf labels --seconds 1 --beside labels.elf",
        "-F 4999 --label tenant,pointer -- enclave-host labels.elf labels --seconds 1 --image-gap-pages 9",
        "-F 4999 --label tenant_name -- enclave-host labels.elf labels --seconds 1",
    ];
    let lab = lab();
    let [id, balance, tenant, name] = lab.record(counted(), runs);
    let report = crate::report::json(&lab, "-i 3.data --label alice");
    let functions = Vec::from_iter(crate::report::functions(&report).into_keys());
    assert_eq!(
        ["work_for_first", "work_for_second"].map(|it| functions.contains(&it.into())),
        [true, false]
    );
    let in_records = lab.read("0.data").matches(r#"{"label":70}"#).count();
    assert_eq!(in_records, id.profile.count(|it| it.command == "request_id=70"));
    for (run, value, comms) in [
        (id, json!(70), ["request_id=70", "request_id=30"]),
        (balance, json!(-7), ["balance=-7", "balance=3"]),
        (tenant, json!("alice"), ["tenant=alice", "tenant=bob"]),
        (name, json!("alice"), ["tenant_name=alice", "tenant_name=bob"]),
    ] {
        expect_labels(&run.profile, 95.0, comms);
        expect_summary(&run, value, comms[0]);
        let in_host =
            run.profile.only(|sample| !sample.has("enclave_entry") && !sample.has("[eenter]"));
        in_host.expect(100.0, "under the thread's own name", |it| !it.command.contains('='));
        assert_eq!(run.summary.notices, [""; 0]);
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_running_enclave_is_labelled_under_every_kind_of_stack() {
    let lab = lab().without_kernel_names();
    let script = "
        start target enclave-host labels.elf labels --until-eof
        await target ^ready
        for mode in auto none dwarf,512; do
            sgxprof record -F 4999 -d 0.3 --label request_id --call-graph $mode -o $mode.data
        done
        finish target
    ";
    lab.in_guest(counted(), script);
    for file in ["auto.data", "none.data", "dwarf,512.data"] {
        expect_labels(&lab.profile(file), 90.0, ["request_id=70", "request_id=30"]);
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn both_perfs_group_and_filter_by_awkward_labels_in_each_file() {
    let lab = lab();
    let script = "sgxprof record -F 4999 --label tenant,pointer --summary summary.json \
        --switch-output 128K -- enclave-host labels.elf labels --seconds 0.5 --parameter 1";
    lab.in_guest(counted(), script);
    let summary = lab.summary("summary.json");
    assert_eq!(summary.labels["values"][0]["value"], "a, \"b\"\n\x1b[2J\\\\xff é ");
    let odd = r#"tenant=a\x2c "b"\n\u{1b}[2J\\\xff é\x20"#;
    let long = format!("tenant={}0123...", "0123456789".repeat(6));
    let file = &summary.files[summary.files.len() - 2].path;
    for perf in [Perf::usual().unwrap(), Perf::newest().unwrap()] {
        expect_labels(&lab.profile_by(&perf, file), 99.0, [odd, &long]);
        let grouped = lab.report_with(&perf, file, &["--sort", "comm"]);
        let rows: Vec<_> =
            grouped.lines().filter(|it| it.contains("%  ")).map(str::trim_end).collect();
        assert!(rows[0].ends_with(odd) && rows[1].ends_with(&long), "{grouped}");
        for (comm, own, other) in [(odd, "first", "second"), (&long, "second", "first")] {
            let filtered = lab.report_with(&perf, file, &["--sort", "symbol", "--comms", comm]);
            let has = |tenant| filtered.contains(&format!("work_for_{tenant}"));
            assert!(has(own) && !has(other), "{filtered}");
        }
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_label_that_cannot_be_read_is_explained() {
    let cases = [
        ("absent", "", "symbol_not_found", "No image of an enclave had a symbol absent"),
        ("not_per_thread", "", "not_thread_local", "not_per_thread is not thread-local"),
        ("balance,pointer", "", "wrong_size", "The size of balance"),
        ("request_id,pointer", "", "unreadable", "unreadable memory"),
        ("request_id", "--production", "production_enclave", "Labels need a debug enclave"),
    ];
    let runs = cases.map(|(label, flags, ..)| {
        format!("--label {label} -- enclave-host labels.elf labels --seconds 0.2 {flags}")
    });
    let runs = lab().without_kernel_names().record(counted(), runs.each_ref().map(String::as_str));
    for (Recording { summary, profile, .. }, (.., cause, notice)) in runs.iter().zip(cases) {
        assert_eq!(summary.labels["samples"], 0, "{summary:?}");
        assert!(summary.labels["unlabelled"][cause].as_u64() > Some(50), "{summary:?}");
        assert!(summary.notices.iter().any(|it| it.contains(notice)), "{summary:?}");
        assert_eq!(profile.count(|sample| sample.command.contains('=')), 0);
    }
}

/// A lab in which `script` has built something, with the tools of our own environment.
fn built(script: &str) -> Lab {
    let lab =
        Lab::new().with("LD_LIBRARY_PATH", env::var_os("LD_LIBRARY_PATH").unwrap_or_default());
    let mut shell = std::process::Command::new("bash");
    shell.args(["-euc", script]).env("TESTS", workspace_root().join("tests"));
    xtask::process::Run::capture(shell.current_dir(lab.path(""))).unwrap();
    lab
}

const TENANTS: [&str; 2] = ["tenant=alice", "tenant=bob"];

/// `build CC LIBC` makes the program in three ways, and libraries under each model.
const GRAMINE: &str = r#"
    build() {
        mkdir here
        cd here
        app=$TESTS/label-app cc="$1 -O2 -Wall -Wextra -pthread -Wl,--build-id"
        $cc -fPIC -shared "$app/work.c" -o libglobal.so
        $cc -fPIC -shared "$app/work.c" -o libstatic.so -DSCOPE=static
        $cc -fPIC -shared "$app/work.c" -o libinitial.so -ftls-model=initial-exec
        $cc -fPIC -shared "$app/work.c" -o libdescriptor.so -mtls-dialect=gnu2
        $cc "$app/main.c" "$app/work.c" -o own
        $cc "$app/main.c" -Wl,--no-as-needed -L. -lglobal -o linked
        $cc "$app/main.c" -o opening
        cd ..
        gramine-sgx-gen-private-key key.pem
        for name in own linked opening; do
            gramine-manifest -Dprogram=$name -Dlibc="$2" "$app/app.manifest.template" $name.manifest
            gramine-sgx-sign --key key.pem --manifest $name.manifest --output $name.manifest.sgx
        done
        ln -s "$(command -v gramine-sgx)" "$(command -v gramine-direct)" .
    }
"#;

fn expect_under_gramine<const N: usize>(lab: &Lab, commands: [&str; N]) {
    let runs = commands.map(|it| format!("-F 1999 --label tenant,pointer -- ./gramine-sgx {it}"));
    for run in lab.record(counted().epc_mib(128), runs.each_ref().map(String::as_str)) {
        expect_labels(&run.profile, 90.0, TENANTS);
        expect_summary(&run, json!("alice"), TENANTS[0]);
    }
}

mod gramine {
    mod installed {
        use super::super::*;

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn a_variable_is_read_in_the_program_and_in_libraries_that_come_and_go() {
            let in_turn = "opening 400 libglobal.so libstatic.so libinitial.so libdescriptor.so";
            let lab = built(&format!("{GRAMINE} build cc ''"));
            expect_under_gramine(&lab, ["own 1000", "linked 1000", in_turn]);
        }

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn an_ocall_and_its_wait_have_their_callers_label() {
            let lab = built(&format!("{GRAMINE} build cc ''"));
            let run = "-e cpu,ocall,off-cpu --label tenant,pointer -- ./gramine-sgx linked 500";
            let [run] = lab.record(counted().epc_mib(128), [run]);
            for event in ["ocall", "off-cpu"] {
                let resting = run.profile.only(|it| it.event == event && it.has("rest"));
                resting.at_least(10).expect(100.0, event, |it| it.command == TENANTS[1]);
            }
            assert!(lab.read("0.data").contains(r#","label":"bob"}"#));
        }

        #[test]
        #[ignore = "needs Gramine and root: run with cargo xtask test"]
        fn a_simulation_says_that_it_has_no_labels() {
            let lab = built(&format!("{GRAMINE} build cc ''"));
            let run = "--label request_id -- ./gramine-direct own 5000";
            let [Recording { summary, .. }] = lab.record_by([run], |script| lab.as_root(script));
            assert_eq!(summary.labels["samples"], 0, "{summary:?}");
            assert!(summary.notices.iter().any(|it| it.contains("simulated")), "{summary:?}");
        }

        mod with_musl {
            use super::*;

            #[test]
            #[ignore = "needs Gramine, musl and the emulated machine: run with cargo xtask test"]
            fn a_variable_is_read_in_the_program_and_in_libraries() {
                let lab = built(&format!(
                    "{GRAMINE} mkdir musl; cp /lib/ld-musl-x86_64.so.1 musl; build musl-gcc musl"
                ));
                // The samples before an image has loaded have no label, and must be a small share.
                let commands = [
                    "own 2000",
                    "linked 2000",
                    "opening 2000 libstatic.so",
                    "opening 2000 libdescriptor.so",
                ];
                expect_under_gramine(&lab, commands);
            }
        }
    }
}

/// Copies a runtime's test program to `app`, with an ECALL `compute` that serves the tenants.
fn serving(app: &str, compute: &str) -> String {
    format!(
        r#"
        cp -r "$TESTS/{app}" app
        sed -i 's/^void compute(/void replaced(/' app/enclave.c
        cat "$TESTS/label-app/work.c" - >>app/enclave.c <<<'void compute{compute}'
        "#
    )
}

mod intel_sdk {
    mod installed {
        use super::super::*;

        #[test]
        #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
        fn a_variable_is_read() {
            let copy = serving("intel-sdk-app", "(void) { serve_rounds(100); }");
            let run = "-F 4999 --label tenant,pointer -- ./host compute 1";
            let [run] = built(&(copy + "app/build.sh hardware .")).record(counted(), [run]);
            expect_labels(&run.profile, 95.0, TENANTS);
        }
    }
}

mod open_enclave {
    mod installed {
        use super::super::*;

        #[test]
        #[ignore = "needs Open Enclave: run with cargo xtask test"]
        fn a_variable_is_read() {
            let copy = serving("open-enclave-app", "(long rounds) { serve_rounds(rounds); }");
            let run = "-F 4999 --label tenant,pointer -- ./host enclave.signed debug 1000 compute";
            let [run] = built(&(copy + "app/build.sh")).record(counted(), [run]);
            expect_labels(&run.profile, 95.0, TENANTS);
        }
    }
}
