//! `sgxprof stat`, against programs with known counts and the model's own counters.

mod gramine;
mod touches;

use std::collections::BTreeMap;

use e2e::{Event, Lab, counted, printed};
use serde::Deserialize;
use serde_json::Value;

const PAGE: u64 = 4096;

/// The part that the JSON of `stat` and the summary of `record` have in common.
#[derive(Debug, Deserialize)]
struct Counts {
    events: BTreeMap<String, Event>,
    memory: Vec<Memory>,
    #[serde(default)]
    time: BTreeMap<String, Option<u64>>,
    notices: Vec<String>,
}

#[derive(Debug, Deserialize)]
struct Memory {
    size: Figure,
    touched: Figure,
    resident: Figure,
}

#[derive(Debug, Deserialize)]
struct Figure {
    value: Option<u64>,
    at_least: bool,
    reason: Option<String>,
}

impl Figure {
    #[track_caller]
    fn pages(&self) -> u64 {
        assert!(!self.at_least, "{self:?}");
        self.value.unwrap_or_else(|| panic!("{self:?}")) / PAGE
    }
}

impl Counts {
    #[track_caller]
    fn read(lab: &Lab, file: &str) -> Self {
        serde_json::from_value(json(lab, file)).unwrap()
    }

    #[track_caller]
    fn only_enclave(&self) -> &Memory {
        let [only] = &self.memory[..] else { panic!("{:#?}", self.memory) };
        only
    }
}

#[track_caller]
fn json(lab: &Lab, file: &str) -> Value {
    let text = lab.read(file);
    serde_json::from_str(&text).unwrap_or_else(|error| panic!("{file}: {error}\n{text}"))
}

/// How far one of the model's counters has risen between the two lines of a file.
#[track_caller]
fn risen(lab: &Lab, file: &str, counter: &str) -> u64 {
    let text = lab.read(file);
    let values = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
    let values =
        Vec::from_iter(values.map(|counters| counters.unwrap()[counter].as_u64().unwrap()));
    let [before, after] = values[..] else { panic!("{text}") };
    after - before
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_production_enclave_that_pages_is_counted_as_the_model_does() {
    let lab = Lab::new();
    let script = r#"
        start app enclave-host "$ENCLAVE" heap_walk --heap-pages 4500 --rounds 2 --production --on-input
        await app ^size
        start stat sgxprof stat -F 1999 -p ${pid[app]} --json -o stat.json
        await stat ^Counting
        PATH+=:/run/machine/bin
        sgx-counters >model
        finish app
        sgx-counters >>model
        finish stat
        test ! -e perf.data -a ! -e ~/.debug
    "#;
    lab.in_guest(counted().kernel("7").epc_mib(16), script);
    let counts = Counts::read(&lab, "stat.json");
    let (exits, epc) = (&counts.events["aex"], &counts.events["epc"]);
    let [paged] = &epc.paging.as_ref().unwrap().enclaves[..] else { panic!("{epc:?}") };
    for (counter, ours) in [
        ("aex", exits.count_of_all_rows()),
        ("aex_page_faults", exits.row("exit", "page fault").count),
        ("page_ins", paged.page_ins["running"]),
        ("evictions", paged.evictions.as_ref().unwrap()["running"]),
    ] {
        let truth = risen(&lab, "model", counter);
        println!("{counter}: {ours}, and the model has {truth}");
        assert!(
            truth > 4000 && ours.abs_diff(truth) * 100 <= truth,
            "{counter}: {ours} of {truth}"
        );
    }
    assert!(counts.events.values().all(|event| event.samples == 0));
    assert_eq!(counts.events["ocall"].count, None);
    assert!(counts.events["ocall"].not_measured[0].contains("runtime"));
    let [paging, cpu] = ["paging_nanos", "cpu_nanos"].map(|place| counts.time[place].unwrap());
    assert!(paging > cpu / 10, "{:?}", counts.time);
    assert!((3000..4096).contains(&counts.only_enclave().resident.pages()), "{:?}", counts.memory);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_time_of_a_debug_enclave_is_told_from_its_hosts_without_a_read() {
    let lab = Lab::new().without_kernel_names();
    let script = r#"
        sgxprof stat -F 1999 -e cpu --json -- enclave-host "$ENCLAVE" ocalls --seconds 0.3 >stat.json 2>said
    "#;
    let model = lab.in_guest(counted(), script);
    let (counts, said) = (Counts::read(&lab, "stat.json"), lab.read("said"));
    let [enclave, host, cpu] = ["enclave_nanos", "host_nanos", "cpu_nanos"]
        .map(|place| counts.time[place].unwrap() as f64);
    let truth = printed::<f64>(&said, "cpu_seconds") * 1e9;
    println!("{:?}, and the process's clock has {truth}; {model:?}", counts.time);
    assert!((0.85..1.1).contains(&(cpu / truth)) && enclave > 0.15 * cpu && host > 0.3 * cpu);
    assert_eq!(counts.time["paging_nanos"], None);
    assert_eq!(counts.only_enclave().size.pages(), printed::<u64>(&said, "size") / PAGE);
    assert!(counts.events.is_empty() && model.edbgrd == 0, "{model:?}");
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn a_command_keeps_its_status_and_its_output_and_only_the_named_file_is_written() {
    let lab = Lab::new();
    lab.as_root(
        r#"
        status() { local status=0; "$@" || status=$?; echo $status >>../statuses; }
        mkdir empty; cd empty; HOME=$PWD
        status sgxprof stat --json -- sh -c 'echo hello; exit 7' >../piped 2>../said
        status sgxprof stat -e cpu -o ../result.txt -- sh -c 'echo hello; kill -9 $$' >../output
        status sgxprof stat -e cpu -d 0.1 -o ../result.json -- sleep 100
        status sgxprof stat -o ../result.txt -- no-such-program
        status sgxprof stat -e cpu -o no/folder -- touch started
        status sgxprof stat -p 1 -- true
        rmdir ../empty
        "#,
    );
    assert_eq!(lab.read("statuses"), "7\n137\n0\n127\n1\n2\n");
    assert!(lab.read("said").contains("\nhello\n"));
    assert_eq!(lab.read("output"), "hello\n");
    assert!(lab.read("result.txt").contains("Where the time went"));
    assert_eq!(json(&lab, "result.json")["events"], serde_json::json!({}));
    let counts = Counts::read(&lab, "piped");
    assert!(counts.events.keys().eq(["aex", "ecall", "epc", "ocall", "off-cpu"]));
    for event in ["aex", "ecall", "epc", "ocall"].map(|name| &counts.events[name]) {
        assert!(event.count.is_none() && !event.not_measured.is_empty(), "{event:?}");
    }
    assert!(counts.memory.is_empty() && counts.notices.contains(&"No enclave ran.".into()));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn what_a_kernel_refuses_is_not_measured_and_says_why() {
    let lab = Lab::new().without_kernel_names();
    let script = r#"
        mount -t securityfs none /sys/kernel/security 2>/dev/null || true
        echo confidentiality >/sys/kernel/security/lockdown
        sgxprof stat -- enclave-host "$ENCLAVE" shares --seconds 0.1 >text
    "#;
    lab.in_guest(counted(), script);
    let text = lab.read("text");
    for part in [
        "not measured",
        "epc: not measured\n  Why: under the kernel's confidentiality lockdown",
        "pages are not measured: under",
    ] {
        assert!(text.contains(part), "no {part} in:\n{text}");
    }
}
