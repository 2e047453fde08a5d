//! `-e off-cpu`, and events that a kernel or a runtime cannot give.

use e2e::{Lab, Summary, counted};
use serde_json::json;
use xtask::workloads::Workloads;

const MILLI: u64 = 1_000_000;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn sleeping_is_told_from_waiting_for_a_cpu_and_a_poll_keeps_its_descriptors() {
    let lab = Lab::new().with("WAITS", Workloads::Waits.build().unwrap());
    let script = r#"
        start app "$WAITS"
        await app ^ready
        start profiler sgxprof record -e cpu,off-cpu -p ${pid[app]} --summary summary.json
        await profiler ^Recording
        finish app
        finish profiler
    "#;
    lab.in_guest(counted(), script);
    let (profile, summary) =
        (lab.profile("perf.data").event("off-cpu"), lab.summary("summary.json"));
    let waits = &summary.events["off-cpu"];
    let naps = waits.row("sleeping", "clock_nanosleep");
    assert_eq!(naps.count, 11);
    assert!((499 * MILLI..505 * MILLI).contains(&naps.nanos.unwrap()), "{naps:?}");
    assert!(naps.p50_nanos.unwrap().abs_diff(20 * MILLI) < 2 * MILLI, "{naps:?}");
    // Every one is above --slow.
    let slept = profile.only(|it| it.has("[sleeping in clock_nanosleep]")).at_least(11);
    slept.expect(100.0, "below its caller", |it| it.has("nap") && !it.has("[cut]"));
    assert_eq!((slept.seconds() * 1e9).round() as u64, naps.nanos.unwrap());

    // Each of two threads works for 200 ms, on one CPU.
    let preempted = waits.row("runnable", "host code").nanos.unwrap();
    assert!((360 * MILLI..420 * MILLI).contains(&preempted), "{waits:?}");
    let preempted = profile.only(|it| it.has("[waiting for a CPU in host code]"));
    assert!(
        preempted.percent(|it| it.has("compete") && !it.has("[cut]")) > 95.0,
        "{}",
        preempted.commonest()
    );

    let poll = |name| {
        let long = waits.longest.iter().find(|it| it.name == name && it.poll.is_some()).unwrap();
        (long.stack.clone(), long.poll.clone().unwrap())
    };
    let (stack, many) = poll("poll");
    assert!(stack.contains(&"poll_many".into()), "{stack:?}");
    assert_eq!(
        [&many["timeout_nanos"], &many["count"], &many["result"], &many["overflow"]],
        [&json!(60_000 * MILLI), &json!(40), &json!(1), &json!(true)]
    );
    let descriptors = many["descriptors"].as_array().unwrap();
    assert_eq!(descriptors.len(), 32);
    assert_eq!([0, 1, 31].map(|index| &descriptors[index]["kind"]), ["file", "pipe", "socket"]);
    assert_eq!(descriptors[1]["returned"], json!({"raw": 1, "names": ["POLLIN"]}));
    assert_eq!(descriptors[31]["asked"], json!({"raw": 0x2001, "names": ["POLLIN", "POLLRDHUP"]}));
    assert_eq!(descriptors[31]["returned"], json!({"raw": 0, "names": []}));
    let nothing = json!({"timeout_nanos": 70 * MILLI, "count": 0, "result": 0, "descriptors": [], "overflow": false});
    assert_eq!(poll("ppoll").1, nothing);
}

#[track_caller]
fn expect_not_measured(summary: &Summary, event: &str, reason: &str) {
    let it = &summary.events[event];
    assert_eq!((it.count, it.nanos), (None, None), "{event}");
    assert!(it.not_measured.iter().any(|why| why.contains(reason)), "{event}: {it:?}");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn linux_5_10_says_what_it_cannot_measure_and_records_the_rest() {
    let lab = Lab::new();
    let [run] = lab.record(counted().kernel("5.10"), ["-e all -- program shares 0.5 2>said"]);
    run.profile.event("cpu-clock").at_least(200);
    for event in ["ocall", "ecall", "aex", "off-cpu"] {
        expect_not_measured(&run.summary, event, "Linux 5.15");
    }
    expect_not_measured(&run.summary, "epc", "SGX driver is not running");
    assert!(lab.read("said").contains("\nepc: not measured\n  Why: "), "{}", lab.read("said"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn under_lockdown_an_unknown_runtime_still_gets_exits_and_waits() {
    let lab = Lab::new();
    let run = r#"-e all -- enclave-host "$ENCLAVE" page_faults --seconds 0.3"#;
    let [run] = lab.record_by([run], |script| {
        let lock = "mount -t securityfs none /sys/kernel/security
            echo confidentiality >/sys/kernel/security/lockdown\n";
        lab.in_guest(counted(), &[lock, script].concat());
    });
    expect_not_measured(&run.summary, "epc", "lockdown");
    expect_not_measured(&run.summary, "ocall", "runtime");
    let [exits, waits] = ["aex", "off-cpu"].map(|event| &run.summary.events[event]);
    assert!(exits.row("exit", "page fault").count > 1000, "{exits:?}");
    assert!(waits.count > Some(0), "{waits:?}");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_cpu_recording_names_the_events_worth_recording_next() {
    let lab = Lab::new();
    let script = r#"
        sgxprof record -- enclave-host "$ENCLAVE" page_faults --seconds 0.3 2>said
        next=$(tail -n 1 said)
        eval "${next/record/record --summary next.json}"
    "#;
    lab.in_guest(counted(), script);
    assert!(lab.read("said").contains("of the CPU time is in the kernel"), "{}", lab.read("said"));
    assert!(lab.summary("next.json").events["aex"].row("exit", "page fault").count > 1000);
}
