//! `report` and `diff` on files that Debian's perf records.

use std::collections::BTreeMap;

use e2e::Lab;
use serde_json::Value;
use xtask::tools::Perf;

const FLAGS: [&str; 4] = ["-O0", "-pthread", "-fno-omit-frame-pointer", "-Wl,--build-id"];

/// `record NAME OPTION...` leaves NAME.data.
const FUNCTIONS: &str = r#"
    perf() { ./perf --buildid-dir "$PERF_BUILDID_DIR" "$@"; }
    record() { perf record -q --no-bpf-event -o "$1.data" "${@:2}"; }
"#;

fn lab() -> Lab {
    let lab = Lab::new();
    let cache = lab.path("cache");
    Perf::usual().unwrap().write_launcher(&lab.path("perf")).unwrap();
    lab.compile("family.c", "family", &FLAGS);
    lab.with("PERF_BUILDID_DIR", cache)
}

fn json(lab: &Lab, name: &str) -> Value {
    serde_json::from_str(&lab.read(&format!("{name}.json"))).unwrap()
}

/// Samples and periods by a key.
type Sums = BTreeMap<String, [u64; 2]>;

fn add(sums: &mut Sums, key: &str, weight: [u64; 2]) {
    let sum = sums.entry(key.into()).or_default();
    *sum = [sum[0] + weight[0], sum[1] + weight[1]];
}

/// Those of each event of a `perf report`, by the text in `column`.
fn by_perf(report: &str, column: usize) -> Vec<Sums> {
    let of_event = |text: &str| {
        let mut sums = Sums::new();
        for line in text.lines().filter(|line| line.contains('|') && !line.starts_with('#')) {
            let cells = Vec::from_iter(line.split('|').map(str::trim));
            let key = cells[column].trim_start_matches("[.] ").replace(".kallsyms", "");
            add(&mut sums, &key, [0, 1].map(|index| cells[index].parse().unwrap()));
        }
        sums
    };
    report.split("# Samples: ").map(of_event).filter(|sums| !sums.is_empty()).collect()
}

fn by_us(event: &Value, key: &str) -> Sums {
    let mut sums = Sums::new();
    for function in event["functions"].as_array().unwrap() {
        let name = function[key].as_str().filter(|name| !name.is_empty()).unwrap_or("[unknown]");
        add(&mut sums, name, ["samples", "value"].map(|it| function["self"][it].as_u64().unwrap()));
    }
    sums.retain(|_, [samples, _]| *samples > 0);
    sums
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn each_kind_of_file_agrees_with_perf() {
    let lab = lab();
    let script = r#"
        record flat -e cpu-clock -c 500000 ./family
        record chains -g -e cpu-clock -F 999 -e page-faults/period=1/ ./family
        record dwarf --call-graph dwarf,2048 -e task-clock -F 999 ./family
        record packed -z -m 16 -g -e cpu-clock ./family
        record group -g -e '{cpu-clock,page-faults}:S' -F 999 bash -c 'for ((n = 0; n < 30000; n++)); do :; done'
        record threads --threads -g -e cpu-clock -F 999 ./family
        perf record -q --no-bpf-event -g -e cpu-clock -F 999 -o - ./family |
            tee piped.data | sgxprof report -i - --format json >live.json
        for name in flat chains dwarf packed threads piped group; do
            perf report -i $name.data --stdio --no-children --no-group -g none --max-stack 1 -t '|' \
                -F sample,period,dso,sym >$name.perf
            sgxprof report $name.data --format json >$name.json
            sgxprof report $name.data --format folded >$name.folded
        done
        sgxprof diff chains.data group.data -e page-faults --format json >faults.json
        sgxprof diff chains.data dwarf.data --format json >time.json
        sgxprof report chains.data -e page-faults -o faults.svg
        sgxprof report chains.data -e cycles 2>unknown || test $? = 1
    "#;
    lab.as_root(&[FUNCTIONS, script].concat());
    for name in ["flat", "chains", "dwarf", "packed", "threads", "piped", "group"] {
        let (ours, theirs) = (json(&lab, name), lab.read(&format!("{name}.perf")));
        let events = ours["events"].as_object().unwrap().values();
        let by_image = events.map(|event| by_us(event, "image")).filter(|sums| !sums.is_empty());
        assert_eq!(Vec::from_iter(by_image), by_perf(&theirs, 2), "{name}");
        assert_eq!(ours["recording"]["producer"], "perf");
        assert!(ours["time"]["enclave_nanos"].is_null() && ours["time"]["cpu_nanos"].is_u64());
        // Only the latest kernels let children inherit a group, so that has another program.
        if name == "group" {
            continue;
        }
        let work = by_us(&ours["events"]["cpu"], "name")["work"];
        assert!(work[0] >= 20 && work == by_perf(&theirs, 3)[0]["work"], "{name}: {work:?}");
        let threads = ours["events"]["cpu"]["threads"].as_array().unwrap();
        let is_busy = |thread: &&Value| thread["total"]["samples"].as_u64() > Some(work[0] / 5);
        let busy = Vec::from_iter(threads.iter().filter(is_busy).map(|it| &it["name"]));
        assert!(["helper", "family"].iter().all(|it| busy.iter().any(|own| own == it)), "{name}");
        let folded = lab.read(&format!("{name}.folded"));
        let has_callers =
            folded.contains("main;in_child;work ") && folded.contains("in_thread;work ");
        assert_eq!(has_callers, name != "flat", "{name}: {folded}");
    }
    assert!(lab.read("dwarf.folded").contains("_start;__libc_start_main"));
    assert_eq!(json(&lab, "live")["events"], json(&lab, "piped")["events"]);
    let faults = &json(&lab, "faults")["events"]["page-faults/period=1/"];
    assert!(faults["unit"] == "count" && faults["nanos"]["old"].is_null(), "{faults}");
    let counted = &json(&lab, "chains")["events"]["page-faults/period=1/"];
    assert_eq!(faults["count"]["old"].as_f64(), counted["total"]["value"].as_f64());
    assert_eq!(json(&lab, "time")["basis"], "per_run");
    assert!(lab.read("faults.svg").contains("page-faults/period=1/ in chains.data"));
    assert!(lab.read("unknown").contains("no event cycles, only cpu,page-faults"));
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn a_file_that_did_not_run_gives_no_names() {
    let lab = lab();
    lab.compile("family.c", "rebuilt", &[&FLAGS[..], &["-DWORK=else_"]].concat());
    let script = r#"
        mkdir kept
        cp family kept/app
        fresh() { rm -f app; cp family app; }
        report() { sgxprof report --format json "${@:2}" >"$1.json"; }
        fresh; record cached -e cpu-clock:u ./app
        fresh; record listed -N -e cpu-clock:u ./app
        fresh; record bare -B -e cpu-clock:u ./app
        report unchanged bare.data
        cp -p rebuilt app
        report cached cached.data
        rm -r cache
        report listed listed.data
        report overwritten bare.data
        report given bare.data --image kept
        fresh; record swapped -N -e cpu-clock:u sh -c './app; cp rebuilt new; mv new app'
        report swapped swapped.data
        fresh; record both -N -e cpu-clock:u sh -c './app; cp rebuilt new; mv new app; ./app'
        report both both.data
    "#;
    lab.as_root(&[FUNCTIONS, script].concat());
    for (name, expected, note) in [
        ("unchanged", &["work"][..], None),
        ("cached", &["work"], None),
        ("given", &["work"], None),
        ("listed", &["[unknown]"], Some("no file with the recorded build id")),
        ("overwritten", &["[unknown]"], Some("has no build id")),
        ("swapped", &["[unknown]"], Some("replaced while perf recorded")),
        ("both", &["[unknown]", "else_"], Some("replaced while perf recorded")),
    ] {
        let report = json(&lab, name);
        let mut functions = by_us(&report["events"]["cpu"], "name");
        let all: u64 = functions.values().map(|[samples, _]| samples).sum();
        functions.retain(|_, [samples, _]| *samples > all / 5);
        assert!(functions.keys().eq(expected), "{name}: {functions:?}");
        let notes = report["notes"].as_array().unwrap().iter().filter_map(Value::as_str);
        let found = Vec::from_iter(notes.filter(|note| note.starts_with("The frames in app")));
        assert_eq!(found.len(), usize::from(note.is_some()), "{name}: {found:?}");
        assert!(note.is_none_or(|note| found[0].contains(note)), "{name}: {found:?}");
        assert!(report["time"]["kernel_nanos"].is_null());
    }
}

mod long {
    use e2e::counted;

    use super::*;

    /// The emulated machine reads the host's files through modules.
    #[test]
    #[ignore = "needs the emulated machine: run with cargo xtask test --long"]
    fn a_whole_machine_with_modules_agrees_with_perf() {
        let lab = lab();
        std::fs::write(lab.path("input"), vec![1; 8 << 20]).unwrap();
        let script = r#"
            read_it='dd if=input of=/dev/null bs=4k iflag=direct count=1500'
            record listed -a -e cpu-clock -F 4999 -- $read_it
            perf record -q --no-bpf-event -a -e cpu-clock -F 4999 -o - -- $read_it >piped.data
            for name in listed piped; do
                perf report -i $name.data --stdio -t '|' -F sample,period,dso,sym >$name.perf
                sgxprof report $name.data --no-inline --format json >$name.json
            done
        "#;
        lab.in_guest(counted(), &[FUNCTIONS, script].concat());
        for name in ["listed", "piped"] {
            let (mut ours, theirs) = (json(&lab, name), lab.read(&format!("{name}.perf")));
            let cpu = &mut ours["events"]["cpu"];
            // A perf that can read /proc/kcore counts the modules as the kernel.
            let with_modules = |images: &Sums| {
                let mut sums = Sums::new();
                for (image, weight) in images {
                    let is_kernel = image.starts_with('[') && image != "[vdso]";
                    add(&mut sums, if is_kernel { "[kernel]" } else { image }, *weight);
                }
                sums
            };
            let images = [by_us(cpu, "image"), by_perf(&theirs, 2).remove(0)];
            assert_eq!(with_modules(&images[0]), with_modules(&images[1]), "{name}");
            cpu["functions"].as_array_mut().unwrap().retain(|it| it["image"] == "[9pnet]");
            let (in_module, all) = (by_us(cpu, "name"), by_perf(&theirs, 3).remove(0));
            let agrees = |(function, weight)| all.get(&format!("[k] {function}")) == Some(weight);
            assert!(!in_module.is_empty() && in_module.iter().all(agrees), "{in_module:?}");
        }
    }
}
