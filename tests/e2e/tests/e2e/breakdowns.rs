//! `report --by` and `--weight`, on `tests/programs/known_calls.c`.

use std::collections::{BTreeMap, BTreeSet};

use e2e::Lab;
use serde_json::Value;

use crate::report::{json, text};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// The rows of a view by name, which must add up to its whole.
#[track_caller]
fn rows(lab: &Lab, arguments: &str) -> BTreeMap<String, Value> {
    let view = json(lab, arguments)["breakdown"].take();
    let rows = view["rows"].as_array().unwrap();
    let sum: u64 = rows.iter().map(|row| number(&row["total"]["value"])).sum();
    assert_eq!(sum, number(&view["total"]["value"]), "{view:#}");
    println!("{}", text(lab, arguments));
    rows.iter().map(|row| (row["name"].as_str().unwrap().into(), row.clone())).collect()
}

fn samples(row: &Value) -> u64 {
    number(&row["total"]["samples"])
}

/// Each stack that passes from the program's `make_CALL` through `entry` must begin with that call.
/// Returns the calls that have such a stack.
#[track_caller]
fn named_calls(lab: &Lab, event: &str, entry: &str) -> BTreeSet<String> {
    let folded = text(lab, &format!("-i 0.data -e {event} --by syscall --format folded"));
    let call_of = |line: &str| {
        let (_, below) = line.split_once(";make_").filter(|(_, below)| below.contains(entry))?;
        let call = below.split([';', '_', '.']).next()?;
        // The way into a call and out of it has no handler, and the C library may have no names.
        let is_named = line.starts_with(&format!("[{call}];"));
        assert!(is_named || line.starts_with("[unnamed system call];"), "{line}");
        is_named.then(|| call.into())
    };
    folded.lines().filter_map(call_of).collect()
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn the_views_of_an_ordinary_process_agree_with_perf() {
    let lab = Lab::new();
    lab.compile("known_calls.c", "app", &["-O2"]);
    let [run] = lab.record_by([r#"-F 4999 -- ./app "$file" 3000"#], |script| {
        lab.as_root(&format!("file=$(mktemp -p /dev/shm)\n{script}rm $file"));
    });
    let all = run.profile.samples.len();

    let images = rows(&lab, "-i 0.data --by image");
    let options = ["report", "-i", "0.data", "--stdio", "--no-children", "-g", "none"];
    let table = lab.perf_output(&[&options[..], &["--sort", "dso", "-F", "sample,dso"]].concat());
    let lines = table.lines().filter_map(|line| line.trim().split_once(' '));
    let by_perf = BTreeMap::from_iter(lines.filter_map(|(count, name)| {
        Some((name.trim().replace("[kernel.kallsyms]", "[kernel]"), count.parse::<u64>().ok()?))
    }));
    for name in ["app", "libc.so.6", "[kernel]"] {
        assert_eq!(samples(&images[name]), by_perf[name], "{name}\n{table}");
    }

    let layers = rows(&lab, "-i 0.data --by layer");
    assert_eq!(layers.values().map(samples).sum::<u64>(), all as u64);
    assert_eq!(samples(&layers["application"]), by_perf["app"]);
    assert!(samples(&layers["libraries"]) >= by_perf["libc.so.6"]);
    assert!(!layers.contains_key("host") && !layers.contains_key("library OS"), "{layers:?}");

    let calls = rows(&lab, "-i 0.data --by syscall");
    let named = named_calls(&lab, "cpu", "do_syscall_64");
    for call in ["pwrite64", "pread64", "newfstatat", "access"] {
        assert!(named.contains(call), "{call} is not in {named:?}");
    }

    let folded = text(&lab, "-i 0.data --by syscall --weight count --format folded");
    let count = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap();
    let in_pread = folded.lines().filter(|line| line.starts_with("[pread64];"));
    assert_eq!(in_pread.map(count).sum::<u64>(), samples(&calls["pread64"]));
    assert!(text(&lab, "-i 0.data --by syscall -n 1").contains(" more with "));
    lab.here(
        "! sgxprof report -i 0.data --by layer -f main 2>err || exit 1
        ! sgxprof report -i 0.data --by file --format folded 2>>err || exit 1",
    );
    let errors = lab.read("err");
    assert!(errors.contains("one function") && errors.contains("many files"), "{errors}");
}

mod gramine {
    mod installed {
        use e2e::{Lab, counted};
        use machine::workspace_root;
        use xtask::gramine::sign;

        use super::super::{named_calls, number, rows, samples};
        use crate::report::{json, text};

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn known_calls_have_their_names_and_ocalls_and_idle_helpers_are_set_aside() {
            let lab = Lab::new().with_gramine();
            lab.compile("known_calls.c", "app", &["-O2"]);
            lab.here("touch scratch");
            let template = workspace_root().join("tests/gramine-app/app.manifest.template");
            sign(&lab.path(""), "app", &template, &[]).unwrap();
            let runs = [r#"-e cpu,ocall,off-cpu -F 1999 -- "$SGX" app /scratch 1000 2>said"#];
            lab.record_by(runs, |script| {
                let in_memory = "touch /run/scratch; mount --bind /run/scratch scratch";
                lab.in_guest(counted(), &format!("{in_memory}\n{script}"));
            });

            let calls = rows(&lab, "-i 0.data --by syscall");
            let named = named_calls(&lab, "cpu", "libos_syscall_entry");
            assert!(named.contains("newfstatat") && named.contains("access"), "{named:?}");
            let named = named_calls(&lab, "ocall", "libos_syscall_entry");
            let with_ocalls = ["fdatasync", "fsync", "pread64", "pwrite64", "write"];
            assert!(with_ocalls.iter().all(|call| named.contains(*call)), "{named:?}");

            // Each pair makes one kind of OCALL, whose exact count they share with unreadable stacks.
            for (kind, pair, made) in
                [("pwrite", ["pwrite64", "write"], 4000), ("fsync", ["fsync", "fdatasync"], 2000)]
            {
                let rows = pair.iter().chain(&["[unknown]"]).filter_map(|call| calls.get(*call));
                let counts = rows.filter_map(|row| row["ocalls"]["by_name"][kind].as_u64());
                assert_eq!(counts.sum::<u64>(), made, "{kind}");
            }
            assert_eq!(calls["pread64"]["ocalls"]["exact"], false);
            assert!(calls.keys().all(|name| !name.contains(" or ")), "{:?}", calls.keys());

            let layers = rows(&lab, "-i 0.data --by layer");
            let images = rows(&lab, "-i 0.data --by image");
            assert_eq!(samples(&layers["application"]), samples(&images["app"]));
            for layer in ["application", "libraries", "library OS", "kernel"] {
                assert!(samples(&layers[layer]) > 0, "{layer}");
            }

            let (report, summary) = (json(&lab, "-i 0.data"), lab.read("0.json"));
            let summary: serde_json::Value = serde_json::from_str(&summary).unwrap();
            for event in ["ocall", "off-cpu"] {
                let (reported, counted) = (&report["events"][event], &summary["events"][event]);
                assert_eq!(reported["nanos"], counted["nanos"]);
                assert_eq!(reported["idle"]["rows"], counted["idle"]);
                assert!(number(&reported["idle"]["nanos"]) > 400_000_000, "{}", reported["idle"]);
                let folded = text(&lab, &format!("-i 0.data -e {event} --format folded"));
                let polls = folded.lines().filter(|line| line.contains("StreamsWaitEvents"));
                let mut asleep = polls.filter(|line| line.contains("poll]")).peekable();
                assert!(asleep.peek().is_some() && asleep.all(|line| line.contains(";main_[e];")));
            }
            let own_poll = number(&calls["poll"]["ocalls"]["nanos"]);
            assert!((190_000_000..300_000_000).contains(&own_poll), "{own_poll}");
            assert_eq!(lab.read("said").matches("Set aside: ").count(), 2, "{}", lab.read("said"));

            let by_count = json(&lab, "-i 0.data -e ocall --weight count");
            let ocalls = &by_count["events"]["ocall"];
            let [sampled, counted] = [&ocalls["total"]["value"], &ocalls["count"]].map(number);
            assert!(sampled.abs_diff(counted) < counted / 4, "{sampled} of {counted}");
            assert!(ocalls["functions"][0]["name"].as_str().unwrap().starts_with("sgx_ocall_p"));
        }
    }
}
