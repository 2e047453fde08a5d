//! The enclave's geometry and its image are found by the architecture alone.

use e2e::{Lab, Recording, counted, printed};

use crate::shares::whole_in_enclave;

const PAGE: u64 = 4096;

#[track_caller]
fn expect_found(run: &Recording, ssa_frame_pages: u64, image_gap_pages: u64) {
    let workers = run.profile.workers().at_least(150);
    workers.expect(99.0, "whole", whole_in_enclave);
    let [enclave] = &run.summary.enclaves[..] else { panic!("{:?}", run.summary) };
    let base = printed::<u64>(&run.output, "base");
    assert_eq!((enclave.pid, enclave.debug), (workers.samples[0].pid, true));
    assert_eq!(enclave.base, Some(format!("{base:#x}")));
    assert_eq!(enclave.ssa_frame_size, Some(ssa_frame_pages * PAGE));
    let [image] = &enclave.images[..] else { panic!("{enclave:?}") };
    assert_eq!(image.address, format!("{:#x}", base + image_gap_pages * PAGE));
    assert!(image.path.as_ref().is_some_and(|path| path.ends_with("enclave.elf")), "{image:?}");
    assert_eq!(image.build_id.as_ref().map(String::len), Some(40), "{image:?}");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn odd_layouts_give_whole_chains() {
    let lab = Lab::new().without_kernel_names();
    let runs = [
        "--ssa-frame-pages 3 --far-ssa --image-gap-pages 37 --threads 3",
        "--base-zero --image-gap-pages 16",
        "--own-enclu",
    ]
    .map(|layout| format!(r#"-F 1999 -- enclave-host "$ENCLAVE" shares --seconds 0.5 {layout}"#));
    let [far, at_zero, own_enclu] = lab.record(counted(), runs.each_ref().map(String::as_str));
    expect_found(&far, 3, 37);
    expect_found(&at_zero, 1, 16);
    expect_found(&own_enclu, 1, 0);
}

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
