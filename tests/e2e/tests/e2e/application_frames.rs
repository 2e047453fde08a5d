//! What the commands show of an application's frames, and of frames without names.

use e2e::Lab;
use serde_json::Value;
use xtask::python::{DebianPython, service};

use crate::html::page::Page;
use crate::report::{functions, json, text};

const LACKS_SYMBOLS: &str = "lacks symbols";

/// The place in `service.py` of the line that has these words.
fn source_of(words: &str) -> String {
    let source = std::fs::read_to_string(service()).unwrap();
    format!("service.py:{}", 1 + source.lines().position(|line| line.contains(words)).unwrap())
}

/// The two hot spots of the workload `shares` must lead a table, with their lines.
#[track_caller]
fn expect_hot_spots(output: &str, title: &str) {
    println!("{output}");
    let table = output.split_once(title).unwrap().1;
    let row = |name: &str| table.lines().position(|line| line.contains(name)).unwrap();
    let (spin, compress) = (row(" spin "), row(" compress "));
    assert_eq!([spin, compress].into_iter().min(), Some(2));
    let lines = Vec::from_iter(table.lines());
    assert!(lines[spin].contains(&source_of("number * number % 7")));
    assert!(lines[compress].contains(&source_of("zlib.compress")));
    assert!(lines[compress..][..2].concat().contains(" in libz.so.1"));
    assert!(!output.contains("% in python3"), "the script explains the interpreter's time");
}

/// A function's own share of the CPU time.
fn percent_of(function: &Value, report: &Value) -> f64 {
    let [own, all] = [&function["self"], &report["events"]["cpu"]["total"]];
    100.0 * own["value"].as_f64().unwrap() / all["value"].as_f64().unwrap()
}

/// The names and shares of the first three functions in the summary and in the report must agree.
#[track_caller]
fn agreed_top_functions(lab: &Lab) -> Vec<String> {
    let (summary, report) = (lab.summary("summary.json"), json(lab, ""));
    let listed = report["events"]["cpu"]["functions"].as_array().unwrap();
    let mut names = Vec::new();
    for (live, read) in summary.top_functions.iter().zip(listed).take(3) {
        let difference = percent_of(read, &report) - live.percent;
        assert!(read["name"] == *live.name && difference.abs() < 0.01, "{live:?} {read}");
        names.push(live.name.clone());
    }
    names.sort();
    names
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn every_output_names_a_scripts_functions_and_lines() {
    let lab = Lab::new().with("SERVICE", service());
    DebianPython::v3_11().unwrap().write_launcher(&lab.path("python")).unwrap();
    lab.as_root(r#"sgxprof record --summary summary.json -- ./python "$SERVICE" shares 2 2>said"#);
    expect_hot_spots(&lab.read("said"), "Top functions");
    expect_hot_spots(&text(&lab, ""), "Top functions");
    agreed_top_functions(&lab);

    let [mixed, app, native] = ["mixed", "app", "native"].map(|frames| {
        let option = format!("--frames {frames}");
        (json(&lab, &option), text(&lab, &format!("{option} --format folded")))
    });
    assert!(mixed.0["time"] == app.0["time"] && mixed.0["time"] == native.0["time"]);
    let chain = "<module>_[i];main_[i];repeat_[i];shares_[i];timed_[i];Model.score_[i];spin_[i] ";
    assert!(mixed.1.contains(&format!(";_PyEval_EvalFrameDefault;{chain}")));
    assert!(app.1.lines().any(|line| line.starts_with(chain)) && !app.1.contains("_PyEval"));
    assert!(!native.1.contains("_[i]") && !functions(&native.0).contains_key("spin"));
    assert!(native.0["notes"].to_string().contains("% in python3.11"));
    let caller = &json(&lab, "--callers parse")["focus"][0]["entries"][0];
    assert_eq!(caller["name"], "timed");

    lab.here("sgxprof report -o page.html");
    let mut page = Page::open(&lab.path("page.html"));
    assert_eq!(page.text("#functions tbody tr:first-child .name"), "spin");
    let cells = page.texts("#functions tbody tr:first-child td");
    let shown: f64 = cells[0].trim_end_matches('%').parse().unwrap();
    assert!((shown - percent_of(functions(&mixed.0)["spin"], &mixed.0)).abs() < 0.051);
    assert_eq!(cells.last(), Some(&source_of("number * number % 7")));
    let frame = page.find("shares");
    assert_eq!(page.colour_at(frame), page.legend_colour("application"));
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn code_without_names_is_blamed_on_its_caller_and_its_file_is_named_once() {
    let lab = Lab::new();
    lab.compile(
        "nameless.c",
        "libwork.so",
        &["-O1", "-DLIBRARY", "-shared", "-fPIC", "-Wl,--build-id"],
    );
    let library = format!("-L{}", lab.path("").display());
    lab.compile(
        "nameless.c",
        "work",
        &["-O1", &library, "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lwork"],
    );
    lab.here("objcopy --only-keep-debug libwork.so names.debug; strip libwork.so");
    let record = "sgxprof record -F 1999 --summary summary.json -- ./work 2>said";
    lab.as_root(record);
    assert_eq!(agreed_top_functions(&lab), ["count", "exported", "run_generated"]);
    for output in [lab.read("said"), text(&lab, "")] {
        let once = [LACKS_SYMBOLS, "% in libwork.so.", "perf map", "└ in libwork.so", "└ in [jit]"];
        assert_eq!(once.map(|words| output.matches(words).count()), [1; 5], "{output}");
    }
    let followed = text(&lab, "--image names.debug");
    assert!(
        !followed.contains(LACKS_SYMBOLS) && !followed.contains("└ in libwork.so"),
        "{followed}"
    );

    // The C library has only started a stripped program, and is not to blame for it.
    lab.here("strip work");
    lab.as_root(record);
    let names = agreed_top_functions(&lab);
    assert!(names[..2] == ["[jit]", "exported"] && names[2].starts_with("work+0x"), "{names:?}");
    assert!(lab.read("said").contains("% in work") && text(&lab, "").contains("% in work"));
}

mod gramine {
    mod installed {

        use super::super::*;

        #[test]
        #[ignore = "needs Gramine, and root or the emulated machine: run with cargo xtask test"]
        fn top_names_a_scripts_functions_and_lines() {
            let lab = Lab::new().with_gramine();
            DebianPython::v3_11().unwrap().sign(&lab.path("")).unwrap();
            lab.as_root(
                r#"start app "$DIRECT" python /service.py shares 600
                await_work app 150
                top() { sgxprof top -p ${pid[app]} -F 1999 -n 1 -d 2 --functions 9 "$@"; }
                top >mixed
                top --frames native >native"#,
            );
            expect_hot_spots(&lab.read("mixed"), "samples in the last");
            let native = lab.read("native");
            assert!(native.contains("_PyEval_EvalFrameDefault") && !native.contains(" spin "));
            assert_eq!(native.matches(LACKS_SYMBOLS).count(), 1, "{native}");
        }
    }
}
