//! Touched and resident pages, and the code that touched them first.

use std::collections::BTreeMap;

use e2e::{Lab, counted};
use xtask::workloads::Workloads;

use super::{Counts, PAGE, json, risen};

/// The most pages that the test enclave touches besides its heap: code, stack, TCS and SSA.
const OTHER_PAGES: u64 = 20;

const PARTS: [(&str, u64); 4] =
    [("write_one_part", 1), ("read_two_parts", 2), ("write_five_parts", 5), ("write_all_again", 0)];

/// A lab that holds the test enclave with the workload `first_touches`, as `touches.elf`.
fn lab() -> Lab {
    let lab = Lab::new();
    Workloads::Enclave.build_as(&lab.path("touches.elf"), &["-DTOUCHES", "touches.c"]).unwrap();
    lab
}

/// The pages in a recording's folded stacks: below each of [`PARTS`], and in all.
fn folded_pages(lab: &Lab, name: &str) -> (BTreeMap<&'static str, u64>, u64) {
    lab.here(&format!("sgxprof report -i {name}.data -e memory -o {name}.folded"));
    let folded = lab.read(&format!("{name}.folded"));
    let pages = |function: &str| {
        let lines = folded.lines().filter(|line| line.contains(function));
        let bytes: u64 =
            lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
        assert_eq!(bytes % PAGE, 0, "{folded}");
        bytes / PAGE
    };
    (PARTS.map(|(function, _)| (function, pages(function))).into(), pages(""))
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn each_function_gets_the_bytes_that_it_touched_first_in_every_format() {
    let lab = lab();
    let script = r#"
        export PERF_BUILDID_DIR=$PWD/.debug
        run=(enclave-host touches.elf first_touches --parameter 64 --heap-pages 1024 --rounds 2)
        start app "${run[@]}" --on-input
        await app ^size
        start profiler sgxprof record -e memory -p ${pid[app]} -o debug.data --summary debug.json
        await profiler ^Recording
        finish app
        finish profiler
        sgxprof record -o default.data --summary default.json -- "${run[@]}" --production
    "#;
    lab.in_guest(counted(), script);
    let [debug, default] = ["debug.json", "default.json"].map(|file| Counts::read(&lab, file));
    let touched = debug.only_enclave().touched.pages();
    assert!((512..512 + OTHER_PAGES).contains(&touched), "{touched}");
    assert_eq!(debug.events["memory"].count, Some(touched));
    assert_eq!(default.only_enclave().touched.pages(), touched);
    for enclave in [debug.only_enclave(), default.only_enclave()] {
        assert!(
            (1024 + 80..enclave.size.pages()).contains(&enclave.resident.pages()),
            "{enclave:?}"
        );
    }
    let expected = PARTS.map(|(function, parts)| (function, 64 * parts));
    assert_eq!(folded_pages(&lab, "debug"), (expected.into(), touched));
    let by_perf = lab.profile("debug.data").event("memory");
    assert_eq!(by_perf.samples.iter().map(|sample| sample.period_ns).sum::<u64>(), touched * PAGE);

    lab.here(
        "for form in txt json svg; do sgxprof report -i debug.data -e memory -o report.$form; done
        sgxprof report -i debug.data -e memory --format pprof | gzip -d >report.pb
        sgxprof report -i default.data -o default.txt",
    );
    let event = &json(&lab, "report.json")["events"]["memory"];
    assert_eq!(
        (&event["unit"], &event["total"]["value"]),
        (&"bytes".into(), &(touched * PAGE).into())
    );
    for (file, part) in [
        ("report.txt", "1.2 MiB"),
        ("report.svg", "512 KiB"),
        ("report.pb", "bytes"),
        ("default.txt", "touched pages"),
    ] {
        assert!(lab.read(file).contains(part), "no {part} in {file}:\n{}", lab.read(file));
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_time_in_the_probe_for_touches_is_the_profilers_with_cpu_alone() {
    let lab = lab();
    let script = r#"
        PERF_BUILDID_DIR=$PWD/.debug sgxprof record -F 4999 -o cpu.data -- \
            enclave-host touches.elf first_touches --parameter 4000 --heap-pages 32000 --rounds 1
    "#;
    lab.in_guest(counted().epc_mib(256), script);
    let ticks = lab.profile("cpu.data").event("cpu-clock").at_least(200);
    assert!(ticks.samples.iter().any(|tick| tick.user_chain() == ["[sgxprof]"]));
    for entry in ["kprobe_ftrace_handler", "optimized_callback"] {
        ticks.expect(100.0, "outside the probe", |tick| !tick.has(entry));
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_page_counts_once_however_often_it_is_evicted_and_sampled_pages_add_up() {
    let lab = lab().without_kernel_names();
    let script = r#"
        PERF_BUILDID_DIR=$PWD/.debug sgxprof record -e memory -o paged.data --summary paged.json -- \
            enclave-host touches.elf first_touches --parameter 1100 --heap-pages 8800 --rounds 1
    "#;
    let model = lab.in_guest(counted().kernel("6.1").epc_mib(32), script);
    let counts = Counts::read(&lab, "paged.json");
    let (enclave, event) = (counts.only_enclave(), &counts.events["memory"]);
    let (by_function, all) = folded_pages(&lab, "paged");
    println!("{by_function:?} of {all} pages in {} samples; {model:?}", event.samples);
    assert!(model.page_ins > 8800 && enclave.resident.pages() < 8192, "{enclave:?}");
    assert!((8800..8800 + OTHER_PAGES).contains(&all) && (event.samples as u64) < all);
    assert_eq!([Some(enclave.touched.pages()), event.count], [Some(all); 2]);
    assert_eq!(by_function["write_all_again"], 0);
    for (function, parts) in PARTS {
        // Under paging, some stacks cannot be confirmed.
        assert!(
            (550 * parts..=1100 * parts + 4).contains(&by_function[function]),
            "{by_function:?}"
        );
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_enclave_that_has_been_running_is_measured_without_paging_it_in() {
    let lab = lab();
    let script = r#"
        start app enclave-host touches.elf first_touches --parameter 64 --heap-pages 1024 --until-eof
        await app ^ready
        await_work app 5
        kill -STOP ${pid[app]}
        sgxprof stat -e cpu -a -d 0.1 -o resident.json

        enclave-host "$ENCLAVE" heap_walk --heap-pages 4500 --rounds 1
        PATH+=:/run/machine/bin
        sgx-counters >model
        sgxprof stat -p ${pid[app]} -d 0.2 -o evicted.json
        sgx-counters >>model
    "#;
    lab.in_guest(counted().epc_mib(16), script);
    let [resident, evicted] =
        ["resident.json", "evicted.json"].map(|file| Counts::read(&lab, file));
    let (resident, evicted) = (resident.only_enclave(), evicted.only_enclave());
    assert!((512..512 + OTHER_PAGES).contains(&resident.touched.pages()), "{resident:?}");
    assert!(resident.resident.pages() > 1024, "{resident:?}");

    assert_eq!(risen(&lab, "model", "page_ins"), 0);
    assert!(evicted.resident.pages() < 512, "{evicted:?}");
    assert!(
        evicted.touched.at_least && evicted.touched.value <= evicted.resident.value,
        "{evicted:?}"
    );
    assert!(evicted.touched.reason.as_ref().unwrap().contains("evicted"), "{evicted:?}");
}
