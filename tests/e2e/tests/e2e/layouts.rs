//! Enclaves that hide their memory or their file. `tests/replays` has the odd layouts.

use e2e::{Lab, counted};

use crate::shares::whole_in_enclave;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_production_enclave_is_one_frame_under_its_host_caller() {
    let lab = Lab::new().without_kernel_names();
    let [run] = lab.record(
        counted(),
        [r#"-F 1999 -- enclave-host "$ENCLAVE" shares --seconds 1 --production"#],
    );
    crate::shares::expect_true_periods(&run.profile, &run.output);
    run.profile.workers().at_least(400).expect(99.0, "[enclave] on the host's chain", |sample| {
        sample.above_whole_host_chain().is_some_and(|chain| chain == ["[enclave]"])
    });
    assert!(matches!(&run.summary.enclaves[..], [enclave] if !enclave.debug), "{:?}", run.summary);
    assert!(run.summary.notices.iter().any(|notice| notice.contains("debug")), "{:?}", run.summary);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_image_that_nothing_names_is_given_with_image() {
    let lab = Lab::new().without_kernel_names();
    let script = r#"
        cp "$ENCLAVE" loaded.elf
        start host enclave-host loaded.elf shares --until-eof
        await host ^ready
        mv loaded.elf 'kept elsewhere.elf'
        sgxprof record -p ${pid[host]} -F 1999 -d 0.4 -o wrong.data --image "$ENCLAVE_FP"
        sgxprof record -p ${pid[host]} -F 1999 -d 0.4 -o right.data --image "$ENCLAVE_FP" --image 'kept elsewhere.elf'
        finish host
    "#;
    lab.in_guest(counted(), script);
    lab.profile("right.data").workers().at_least(100).expect(99.0, "whole", whole_in_enclave);
    lab.profile("wrong.data").workers().at_least(100).expect(
        100.0,
        "no name from another build",
        |sample| sample.frames.iter().all(|frame| !frame.file.ends_with("enclave-fp.elf")),
    );
}
