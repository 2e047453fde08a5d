//! The test enclaves by themselves, so that their faults are not taken for the profiler's.

use e2e::{Lab, printed};
use machine::Vm;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_demo_computes_the_same_in_every_layout() {
    let lab = Lab::new();
    let layouts = [
        "",
        "--production",
        "--own-enclu --rounds-per-ecall 7",
        "--ssa-frame-pages 3 --far-ssa --image-gap-pages 37",
        "--base-zero --image-gap-pages 16",
    ];
    let line =
        |(n, layout)| format!("enclave-host \"$ENCLAVE\" demo --rounds 200 {layout} >{n}.out\n");
    lab.in_guest(Vm::new().cpus(1), &layouts.iter().enumerate().map(line).collect::<String>());
    let checksum = |n: usize| printed::<u64>(&lab.read(&format!("{n}.out")), "checksum");
    for (n, layout) in layouts.iter().enumerate() {
        assert_eq!(checksum(n), checksum(0), "{layout}");
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_boundary_is_crossed_as_often_as_the_workloads_say() {
    let lab = Lab::new();
    let script = r#"
        for workload in ocalls exceptions page_faults; do
            enclave-host "$ENCLAVE" $workload --rounds 10
        done
        enclave-host "$ENCLAVE" heap_walk --heap-pages 8 --rounds 10 --rounds-per-ecall 1
    "#;
    let counters = lab.in_guest(Vm::new().cpus(1), script);
    // Each run makes a first visit. Three make one ECALL with ten more entries, and one makes ten.
    let entries = 4 + 3 * (1 + 10) + 10;
    assert_eq!((counters.eenter, counters.eexit), (entries, entries));
    assert!(counters.aex_page_faults >= 10 * 512, "{counters}");
}
