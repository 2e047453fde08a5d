//! `tests/memory-app` under the Intel SGX SDK and under Open Enclave.

use std::env;

use e2e::{Lab, counted};
use machine::workspace_root;
use serde_json::Value;

use super::*;

/// Each enclave uses its amounts right before its end. `$FOLDERS` have two enclaves.
const RUNS: &str = r#"
    run() {
        start app ./host "${@:2}"; await app ^ready
        attach $1 app
        finish app; finish $1
        rm "$PIPES"/app.*
    }
    run debug debug 1024 100 3 $FOLDERS
    run production production 1024 100 3 ${FOLDERS% *}
    sgxprof report -i debug.data >report.txt
"#;

fn lab_with(build: &str) -> Lab {
    let inherited = ["SGX_SDK", "PKG_CONFIG_PATH", "LD_LIBRARY_PATH"];
    let lab = Lab::new().without_kernel_names();
    let lab = inherited
        .iter()
        .fold(lab, |lab, name| lab.with(name, env::var_os(name).unwrap_or_default()));
    let lab = lab
        .with("TOOLS", env::var_os("PATH").unwrap())
        .with("TESTS", workspace_root().join("tests"));
    lab.here(build);
    lab
}

/// Returns the figures of the two debug enclaves, in the order in which they ran.
fn run(lab: &Lab, folders: &str) -> [Value; 2] {
    lab.in_guest(counted(), &format!("FOLDERS='{folders}'{SHELL}{RUNS}"));
    let mut both: [Value; 2] = memory(lab, "debug.json").try_into().unwrap();
    both.sort_by_key(|enclave| exact(&enclave["heap"]));
    expect_amounts(&both[0], 1024);
    expect_amounts(&both[1], 2048);
    expect_production(&only(lab, "production.json"));
    both
}

/// A simulated enclave is read for the last time at the end of the recording.
fn expect_simulation(lab: &Lab, folder: &str, settings: [(&str, u64); 3]) {
    lab.as_root(&format!(
        "{SHELL} start app ./host simulation 1024 100 3 {folder}; await app ^ready
        tell app '\\n'; await app ^done; attach late app -d 0.1; finish late; finish app"
    ));
    let enclave = only(lab, "late.json");
    expect_settings(&enclave, settings);
    expect_amounts(&enclave, 1024);
}

#[track_caller]
fn expect_amounts(enclave: &Value, heap_kib: u64) {
    expect_kib(exact(&enclave["heap"]), heap_kib..=heap_kib + 140);
    expect_kib(exact(&enclave["stack"]), 100..=108);
    assert_eq!(enclave["threads"]["peak"]["value"], 3, "{enclave}");
    assert_eq!(enclave["threads"]["peak"]["at_least"], false, "{enclave}");
}

mod intel_sdk {
    mod installed {
        use super::super::*;

        const FIXED: [(&str, u64); 3] =
            [("HeapInitSize", 3 << 20), ("StackMaxSize", 128 << 10), ("TCSNum", 5)];

        /// The enclave in `growing` adds its heap, its stacks and its threads with EDMM.
        fn lab(mode: &str) -> Lab {
            lab_with(&format!(
                r#""$TESTS/intel-sdk-app/build.sh" {mode} . memory
                sign() {{
                    mkdir $1
                    echo "<EnclaveConfiguration>$2<TCSNum>5</TCSNum><HeapMaxSize>0x400000</HeapMaxSize>
                        <StackMaxSize>0x20000</StackMaxSize></EnclaveConfiguration>" >$1.xml
                    "$SGX_SDK/bin/x64/sgx_sign" sign -key key.pem -config $1.xml -enclave enclave.so \
                        -out $1/enclave.signed.so
                }}
                sign fixed '<HeapInitSize>0x300000</HeapInitSize>'
                sign growing '<MiscSelect>1</MiscSelect><MiscMask>0xFFFFFFFE</MiscMask>
                    <HeapMinSize>0x1000</HeapMinSize><StackMinSize>0x2000</StackMinSize>
                    <TCSMaxNum>7</TCSMaxNum>'"#
            ))
        }

        #[test]
        #[ignore = "needs the emulated machine and the Intel SGX SDK: run with cargo xtask test"]
        fn peaks_right_before_the_end_are_exact_with_and_without_edmm() {
            let lab = lab("hardware");
            let [fixed, growing] = run(&lab, "fixed ../growing");
            expect_settings(&fixed, FIXED);
            expect_settings(&growing, [("HeapMaxSize", 4 << 20), FIXED[1], ("TCSMaxNum", 7)]);
            expect_settings(&only(&lab, "production.json"), FIXED);
            assert!(lab.read("report.txt").contains("HeapMaxSize"));
        }

        #[test]
        #[ignore = "needs root and the Intel SGX SDK: run with cargo xtask test"]
        fn a_simulation_has_its_peaks() {
            expect_simulation(&lab("simulation"), "fixed", FIXED);
        }
    }
}

mod open_enclave {
    mod installed {
        use super::super::*;

        const SETTINGS: [(&str, u64); 3] =
            [("NumHeapPages", 3 << 20), ("NumStackPages", 128 << 10), ("NumTCS", 5)];

        fn lab() -> Lab {
            lab_with(
                r#"PATH=$TOOLS; "$TESTS/open-enclave-app/build.sh" memory
                printf '%s\n' Debug=1 NumHeapPages=768 NumStackPages=32 NumTCS=5 >enclave.conf
                oesign sign --enclave-image enclave --key-file key.pem --config-file enclave.conf"#,
            )
        }

        #[test]
        #[ignore = "needs the emulated machine and Open Enclave: run with cargo xtask test"]
        fn peaks_right_before_the_end_are_exact() {
            let lab = lab();
            for enclave in run(&lab, ". .") {
                expect_settings(&enclave, SETTINGS);
                assert_eq!(exact(&enclave["threads"]), 3);
            }
            expect_settings(&only(&lab, "production.json"), SETTINGS);
            assert!(lab.read("report.txt").contains("NumHeapPages"));
        }

        #[test]
        #[ignore = "needs root and Open Enclave: run with cargo xtask test"]
        fn a_simulation_has_its_peaks() {
            expect_simulation(&lab(), ".", SETTINGS);
        }
    }
}
