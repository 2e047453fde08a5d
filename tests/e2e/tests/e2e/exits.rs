//! `-e aex` and `-e epc`, against the model's own counters.

use e2e::{Event, Lab, Profile, Sample, Summary, counted, printed};
use machine::{Counters, Vm};
use xtask::tools::Perf;

/// 23 MiB, in an EPC of 16.
const THRASHING: &str = "heap_walk --heap-pages 6000 --rounds 3";

/// Records a workload from its first entry, in a boot of its own.
fn attached(lab: &Lab, vm: Vm, events: &str, workload: &str) -> (Profile, Summary, Counters) {
    results(lab, vm, &attach(events, workload))
}

fn attach(events: &str, workload: &str) -> String {
    format!(
        r#"
        start app enclave-host "$ENCLAVE" {workload} --on-input
        await app ^size
        start profiler sgxprof record -e {events} -p ${{pid[app]}} --summary summary.json
        await profiler ^Recording
        finish app
        finish profiler
        "#
    )
}

fn results(lab: &Lab, vm: Vm, script: &str) -> (Profile, Summary, Counters) {
    let counters = lab.in_guest(vm, script);
    println!("{}", lab.read("profiler.log"));
    (lab.profile("perf.data"), lab.summary("summary.json"), counters)
}

#[track_caller]
fn within_1_percent(what: &str, ours: u64, truth: u64) {
    println!("{what}: {ours}, and the model has {truth}");
    assert!(truth >= 100 && ours.abs_diff(truth) * 100 <= truth, "{what}: {ours} of {truth}");
}

fn expect_the_models_totals(summary: &Summary, model: &Counters) {
    let (exits, epc) = (&summary.events["aex"], &summary.events["epc"]);
    within_1_percent("exits", exits.count_of_all_rows(), model.aex);
    within_1_percent("page faults", exits.row("exit", "page fault").count, model.aex_page_faults);
    let [enclave] = &epc.paging.as_ref().unwrap().enclaves[..] else { panic!("{epc:?}") };
    within_1_percent("page-ins", enclave.page_ins.values().sum(), model.page_ins);
    within_1_percent(
        "those of faults",
        epc.row("fault", "page-in").count,
        enclave.page_ins["running"],
    );
}

/// The user frames above the ENCLU, which must be below the markers `above`.
fn is_at(sample: &Sample, path: &str, above: &[&str]) -> bool {
    let expected = ["enclave_entry", "enclave_main"].into_iter().chain(path.split(' '));
    let chain = sample.above_whole_host_chain();
    chain.is_some_and(|chain| chain.into_iter().eq(expected.chain(above.iter().copied())))
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn paging_is_counted_as_the_model_does_and_charged_to_the_walker() {
    let lab = Lab::new();
    let (profile, summary, model) = attached(&lab, counted().epc_mib(16), "cpu,aex,epc", THRASHING);
    expect_the_models_totals(&summary, &model);
    let paging = summary.events["epc"].paging.as_ref().unwrap();
    assert_eq!(paging.epc_bytes, Some(16 << 20));
    assert!(paging.ksgxd_nanos > Some(0), "{paging:?}");
    let enclave = &paging.enclaves[0];
    assert!((6000..6020).contains(&enclave.distinct_pages), "{enclave:?}");
    assert!((6000..6020).contains(&enclave.repeated_pages), "{enclave:?}");

    let page_ins = profile.event("epc").only(|it| it.has("[epc page-in]")).at_least(100);
    page_ins.expect(85.0, "in the walker", |it| {
        is_at(it, "heap_walk touch_pages", &["[heap]", "[epc page-in]"])
    });
    let exits = profile.event("aex").only(|it| it.has("[aex page fault]")).at_least(100);
    exits.expect(85.0, "in the walker", |it| {
        is_at(it, "heap_walk touch_pages", &["[aex page fault]"])
    });
    for perf in [Perf::usual(), Perf::newest()] {
        let report = lab.report(&perf.unwrap(), "perf.data");
        for part in
            ["event 'cpu-clock'", "event 'aex'", "event 'epc'", "[epc page-in]", "[aex page fault]"]
        {
            assert!(report.contains(part), "no {part} in:\n{report}");
        }
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_pages_that_faulted_while_sgxprof_started_count_when_they_fault_again() {
    let script = r#"
        start app enclave-host "$ENCLAVE" heap_walk --heap-pages 4500 --seconds 600
        await app ^ready
        sgxprof record -e epc -F 19 -d 0.5 -p ${pid[app]} --summary summary.json
    "#;
    let lab = Lab::new();
    lab.in_guest(counted().epc_mib(16), script);
    let summary = lab.summary("summary.json");
    let (epc, page_ins) = (&summary.events["epc"], summary.events["epc"].row("fault", "page-in"));
    let enclave = &epc.paging.as_ref().unwrap().enclaves[0];
    assert!(enclave.distinct_pages >= enclave.repeated_pages.max(500), "{enclave:?}");
    assert!(enclave.distinct_pages >= page_ins.count.min(4500) / 2, "{enclave:?} {page_ins:?}");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_production_enclave_gets_the_same_totals_on_two_cpus() {
    let (lab, vm) = (Lab::new(), Vm::new().kernel("7").cpus(2).epc_mib(16));
    let workload = "heap_walk --heap-pages 4500 --rounds 1 --production --threads 2 --own-enclu";
    let (profile, summary, model) = attached(&lab, vm, "aex,epc -F 19 --slow 10s", workload);
    expect_the_models_totals(&summary, &model);
    let exits = profile.event("aex").at_least(20);
    exits.expect(100.0, "below [enclave]", |it| it.has("[enclave]") && it.has("host_ecall"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_enclave_that_fits_does_not_page_and_building_is_shown_apart() {
    let lab = Lab::new();
    let script = r#"
        record() { sgxprof record -e epc --summary $1.json -- enclave-host "$ENCLAVE" heap_walk --rounds 3 --heap-pages $2; }
        record small 1000
        record large 6000
    "#;
    let model = lab.in_guest(counted().kernel("6.1").epc_mib(16), script);
    let [small, large] = ["small.json", "large.json"].map(|file| lab.summary(file));
    let [small, large]: [&Event; 2] = [&small.events["epc"], &large.events["epc"]];

    let fits = &small.paging.as_ref().unwrap().enclaves[0];
    assert_eq!((fits.page_ins["running"], fits.repeated_pages), (0, 0));
    assert_eq!(small.count, Some(fits.distinct_pages));
    assert_eq!(small.row("fault", "first touch").count, fits.distinct_pages);
    assert_eq!(small.row("building", "add pages").count, fits.pages_built);

    let evictions = large.paging.as_ref().unwrap().enclaves[0].evictions.as_ref().unwrap();
    assert!(evictions["building"] > 1900 && evictions["running"] > 12_000, "{evictions:?}");
    within_1_percent("evictions", evictions.values().sum(), model.evictions);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_fault_has_its_kind_its_region_and_its_function() {
    let lab = Lab::new();
    let workload = "regions --parameter 30 --image-gap-pages 30 --map-gap --rounds 1";
    let (profile, summary, _) = attached(&lab, counted(), "epc --slow 1ns", workload);
    assert_eq!(summary.events["epc"].row("fault", "dynamic add").count, 30);
    for (function, pages, region, kind) in [
        ("touch_stack", 39, "[stack]", "[epc first touch]"),
        ("touch_image", 19, "[image]", "[epc first touch]"),
        ("accept_page", 30, "[heap]", "[epc dynamic add]"),
    ] {
        let faults = profile.only(|it| it.has(function)).at_least(pages);
        faults.expect(100.0, function, |it| {
            is_at(it, &format!("regions {function}"), &[region, kind])
        });
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn an_exit_has_its_cause_and_an_exception_its_instruction() {
    let lab = Lab::new();
    // Linux 7 also ends each time slice by a timer. Without that, only the tick is left.
    let only_ticks = "f=/sys/kernel/debug/sched/features; [[ ! -e $f ]] || echo NO_HRTICK >$f";
    // Near a multiple of the kernel's 250 Hz, its tick would keep falling into our reader's turn.
    let script = attach("cpu,aex -F 4655", "illegal_instructions --rounds 20");
    let (profile, summary, model) = results(&lab, counted(), &[only_ticks, &script].concat());
    let exits = &summary.events["aex"];
    within_1_percent("exits", exits.count_of_all_rows(), model.aex);
    assert_eq!(exits.row("exit", "exception").count, 60);
    let ours = exits.row("profiler", "timer").count;
    assert!(ours.abs_diff(summary.samples.enclave as u64) * 100 <= ours, "{summary:?}");
    let ticks = 250.0 * profile.event("cpu-clock").workers().seconds();
    let kernels = exits.row("exit", "timer").count as f64;
    println!("{kernels} exits by the kernel's timer, in the time of {ticks:.0} ticks");
    assert!((0.75..1.25).contains(&(kernels / ticks)), "{exits:?}");
    assert!(exits.rows.iter().all(|row| row.name != "unknown"), "{exits:?}");

    let exceptions = profile.only(|it| it.has("[aex exception]")).at_least(30);
    exceptions.expect(100.0, "at the instruction", |it| {
        is_at(it, "illegal_instructions ask_cpu", &["[CPUID]", "[aex exception]"])
            || is_at(it, "illegal_instructions call_kernel", &["[SYSCALL]", "[aex exception]"])
    });
    assert!(exits.details["CPUID"].count > exits.details["SYSCALL"].count, "{exits:?}");
}

/// Read in the process itself, such an enclave deadlocks with ksgxd within half a second.
#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_thrashing_enclave_whose_host_maps_memory_runs_on() {
    let lab = Lab::new();
    let script = r#"
        start app enclave-host "$ENCLAVE" heap_walk --heap-pages 2300 --beside "$ENCLAVE_FP" --churn --until-eof
        await app ^ready; await app ^ready
        # A read of an unmapped address comes here, and queues for the mmap_lock as a writer.
        tracer=/sys/kernel/tracing
        echo 'p:unmapped expand_stack' >$tracer/kprobe_events
        echo 1 >$tracer/events/kprobes/unmapped/enable
        writers() { echo $1 $(awk '{print $2}' $tracer/kprobe_profile) >>writers; }
        start profiler sgxprof record -F 999 -d 0.6 --summary summary.json
        await profiler ^Recording
        sgxprof list --json >list.json
        finish profiler
        writers ours
        dd if=/proc/$$/mem bs=8 count=1 of=/dev/null 2>/dev/null || writers control
        finish app
        while pgrep sgxprof-mirror; do sleep 0.01; done
    "#;
    let model = lab.in_guest(counted().epc_mib(16), script);
    let summary = lab.summary("summary.json");
    assert!(model.page_ins > 5000 && summary.enclaves.len() == 2, "{summary:?}");
    assert_eq!(["ours", "control"].map(|key| printed::<u32>(&lab.read("writers"), key)), [0, 1]);
    assert_eq!(lab.read("list.json").matches(r#""pid""#).count(), 2);
    for image in ["/enclave.elf", "/enclave-fp.elf"] {
        let inside =
            lab.profile("perf.data").only(|it| it.frames.iter().any(|it| it.file.ends_with(image)));
        inside.at_least(30).expect(90.0, "whole", |it| {
            it.has("host_ecall") && it.has("heap_walk") && !it.has("[cut]")
        });
    }
}
