//! Too few threads under the Intel SGX SDK and Open Enclave, and their start-up.

use std::env;

use e2e::{Lab, counted};
use machine::workspace_root;

use super::expect_none;
use crate::report::json;

/// `build` makes `host`, and defines `sign THREADS`, which signs the enclave in the working folder.
fn expect_more_slots_to_help(build: &str, setting: &str) {
    let inherited = ["SGX_SDK", "PKG_CONFIG_PATH", "LD_LIBRARY_PATH"].into_iter();
    let lab = inherited
        .fold(Lab::new(), |lab, name| lab.with(name, env::var_os(name).unwrap_or_default()))
        .with("TOOLS", env::var_os("PATH").unwrap())
        .with("TESTS", workspace_root().join("tests"))
        .without_kernel_names();
    lab.here(&format!(
        "PATH=$TOOLS\n{build}
        for slots in 2 10; do sign $slots; mkdir $slots; cp enclave.signed* $slots; done"
    ));
    let record = "for slots in 2 10; do
        (cd $slots; sgxprof record -o ../$slots.data -- ../host >/dev/null)
    done";
    lab.in_guest(counted(), record);
    let [few, enough] = [2, 10].map(|slots| json(&lab, &format!("-i {slots}.data")));
    let [before, after] = [&few, &enough].map(|it| it["time"]["cpu_nanos"].as_u64().unwrap());
    println!("{before} ns, then {after} ns\n{}\n{}", few["findings"], enough["startup"]);
    let finding = &few["findings"][0];
    assert_eq!(finding["kind"], "too_few_threads");
    assert!(finding["remedy"].as_str().unwrap().contains(setting));
    assert_eq!(finding["numbers"]["configured_threads"], 2);
    assert!(after < before / 2);
    expect_none(&lab, "10.data");
    assert_eq!(enough["startup"]["until"], "built");
}

mod intel_sdk {
    mod installed {
        #[test]
        #[ignore = "needs the emulated machine and the Intel SGX SDK: run with cargo xtask test"]
        fn callers_that_try_again_are_found_and_more_slots_help() {
            // With a smaller heap, the start would be too short for a sample.
            let build = r#"app=$TESTS/intel-sdk-app; "$app/build.sh" hardware . calls
                cc -O2 -I. -I"$app/calls" -I"$SGX_SDK/include" -L"$SGX_SDK/lib64" -o host \
                    "$TESTS/programs/retrying_host.c" calls_u.c -lsgx_urts \
                    -Wl,--disable-new-dtags,-rpath,"$SGX_SDK/lib64"
                sign() {
                    sed "s/Num>10/Num>$1/; /Heap/s/0x10000/0x800000/" enclave.xml >slots.xml
                    "$SGX_SDK/bin/x64/sgx_sign" sign -key key.pem -config slots.xml \
                        -enclave enclave.so -out enclave.signed.so
                }"#;
            super::super::expect_more_slots_to_help(build, "TCSNum");
        }
    }
}

mod open_enclave {
    mod installed {
        #[test]
        #[ignore = "needs the emulated machine and Open Enclave: run with cargo xtask test"]
        fn callers_that_try_again_are_found_and_more_slots_help() {
            let build = r#"app=$TESTS/open-enclave-app; "$app/build.sh" calls
                cc -O2 -I. -I"$app/calls" -o host "$TESTS/programs/retrying_host.c" calls_u.c \
                    $(pkg-config --cflags --libs oehost-gcc)
                sign() {
                    printf '%s\n' Debug=1 NumTCS=$1 >slots.conf
                    oesign sign --enclave-image enclave --key-file key.pem --config-file slots.conf
                }"#;
            super::super::expect_more_slots_to_help(build, "NumTCS");
        }
    }
}
