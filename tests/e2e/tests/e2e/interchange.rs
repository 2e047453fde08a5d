//! Our files in readers that we did not write.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use e2e::{Lab, Recording, counted};
use serde_json::Value;
use xtask::process::Run;
use xtask::readers::Reader;
use xtask::workloads::Workloads;

const ODD: &str = "</script><b>&;x 1";
const FUNCTIONS: [&str; 4] = ["parse", "checksum.constprop.0", "copy", ODD];

/// Builds the enclave of `tests/enclaves/versions.c`, whose workload is `serve`.
pub fn build_version(lab: &Lab, file: &str, options: &[&str]) {
    let arguments = [&["versions.c", "-Wl,--wrap=find_portable_workload"], options].concat();
    Workloads::Enclave.build_as(&lab.path(file), &arguments).unwrap();
}

#[track_caller]
pub fn read_by(lab: &Lab, reader: Reader, arguments: &[&str]) -> String {
    let mut command = reader.command().unwrap();
    command.current_dir(lab.path("")).env("HOME", lab.path("")).args(arguments).capture().unwrap()
}

/// What xmllint makes of an XPath expression, in which `%name` is an element of that name.
#[track_caller]
pub fn in_svg(lab: &Lab, file: &str, path: &str) -> String {
    let expand =
        |path: String, name| path.replace(&format!("%{name}"), &format!("*[name()='{name}']"));
    let path = ["title", "rect", "script", "b"].into_iter().fold(path.to_owned(), expand);
    read_by(lab, Reader::Xmllint, &["--nonet", "--xpath", &path, file]).trim_end().to_owned()
}

/// An attribute of the first frame whose tooltip begins with these two lines.
#[track_caller]
pub fn frame(lab: &Lab, file: &str, [name, details]: [&str; 2], attribute: &str) -> String {
    let title = format!("//%title[starts-with(., '{name}\n{details}')]");
    let value = in_svg(lab, file, &format!("string({title}/../%rect/@{attribute})"));
    assert!(!value.is_empty(), "{file} has no frame {name}: {details}");
    value
}

/// Fails unless the renderer makes a picture of the right size, with more in it than its legend.
#[track_caller]
pub fn expect_rendered(lab: &Lab, file: &str) {
    let png = format!("{file}.png");
    read_by(lab, Reader::Resvg, &[file, &png]);
    let png = fs::read(lab.path(png)).unwrap();
    let size = [16, 20].map(|at| u32::from_be_bytes(png[at..at + 4].try_into().unwrap()));
    assert_eq!(
        format!("{size:?}"),
        in_svg(lab, file, "concat('[', /*/@width, ', ', /*/@height, ']')")
    );
    assert!(png.len() > 20_000, "{} bytes", png.len());
}

/// The nanoseconds of `cpu` by perf: in all, or with a function on the stack.
fn nanos(run: &Recording, function: Option<&str>) -> u64 {
    let cpu = run.profile.event("cpu-clock");
    let found = cpu.only(|sample| function.is_none_or(|it| sample.has(it))).at_least(50);
    found.samples.iter().map(|sample| sample.period_ns).sum()
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn outside_readers_agree_with_perf_on_every_format() {
    let lab = Lab::new();
    build_version(&lab, "app.elf", &[]);
    let runs = ["cpu", "all"]
        .map(|it| format!("-e {it} -F 1999 -- enclave-host app.elf serve --seconds 0.6"));
    for (n, run) in lab.record(counted(), runs.each_ref().map(String::as_str)).iter().enumerate() {
        lab.here(&format!("for format in folded svg pprof json; do sgxprof report {n}.data --format $format >out.$format; done"));
        folded(&lab, run);
        svg(&lab, run);
        pprof(&lab, run);
        json(&lab, run);
        samply(&lab, run, &format!("{n}.data"));
        hotspot(&lab, run, &format!("{n}.data"));
    }

    lab.here("sgxprof report 1.data -e aex -o aex.pprof; sgxprof report 1.data -e off-cpu -o waits.pprof");
    for (file, types) in [("aex", "aex/count"), ("waits", "off-cpu/nanoseconds")] {
        let raw = read_by(&lab, Reader::Pprof, &["-raw", &format!("{file}.pprof")]);
        assert!(raw.contains(&format!("samples/count {types}\n")), "{raw}");
    }
}

fn folded(lab: &Lab, run: &Recording) {
    assert!(lab.read("out.folded").lines().is_sorted());
    let picture = read_by(lab, Reader::FlameGraph, &["--minwidth", "0", "out.folded"]);
    let total = |name: &str| -> u64 {
        let start = format!("<title>{name} (");
        let figures = picture.split(&start).skip(1).map(|rest| rest.split(' ').next().unwrap());
        figures.map(|it| it.replace(',', "").parse::<u64>().unwrap()).sum()
    };
    assert_eq!(total("all"), nanos(run, None));
    assert_eq!(total("parse_[e]"), nanos(run, Some("parse")));
    assert_eq!(total("host_ecall"), nanos(run, Some("host_ecall")));
    // This copy of the script shows angle brackets as round ones.
    assert_eq!(total("(/script)(b)&amp;:x_1_[e]"), nanos(run, Some(ODD)));
}

fn svg(lab: &Lab, run: &Recording) {
    let of = |title, attribute| frame(lab, "out.svg", title, attribute);
    let width = |title| of(title, "width").parse::<f64>().unwrap();
    for name in FUNCTIONS {
        let by_perf = nanos(run, Some(name)) as f64 / nanos(run, None) as f64;
        let drawn = width([name, "enclave"]) / width(["all", ""]);
        assert!((drawn - by_perf).abs() < 1e-4, "{name}: {drawn}, and {by_perf} by perf");
    }
    let strongest = |title| (0..3).max_by_key(|at| of(title, "fill")[1 + 2 * at..][..2].to_owned());
    let titles = [["host_ecall", "host"], ["parse", "enclave"], ["do_syscall_64", "kernel"]];
    assert_eq!(titles.map(strongest), [0, 1, 2].map(Some), "not red, green and blue");
    assert_eq!(in_svg(lab, "out.svg", "concat(count(//%script), count(//%b))"), "10");
    expect_rendered(lab, "out.svg");
}

fn pprof(lab: &Lab, run: &Recording) {
    let show = |options: &[&str]| read_by(lab, Reader::Pprof, &[options, &["out.pprof"]].concat());
    let top = show(&["-top", "-lines", "-unit=ns", "-nodefraction=0"]);
    for part in [
        "File: app.elf\nRecording cost ",
        "\nType: cpu\nDuration: ",
        &format!("of {}ns total", nanos(run, None)),
    ] {
        assert!(top.contains(part), "no {part} in {top}");
    }
    for name in FUNCTIONS {
        let row = top.lines().find(|it| it.contains(&format!("  {name} /"))).expect(name);
        let total = format!("{}ns", nanos(run, Some(name)));
        assert!(
            row.split_whitespace().nth(3) == Some(&total) && row.contains("/versions.c:"),
            "{row}"
        );
    }
    let is_inlined = |row: &str| row.contains("/workload.h:") && row.ends_with("(inline)");
    assert!(top.lines().any(|row| row.contains("  spin ") && is_inlined(row)), "{top}");

    let workers = run.profile.event("cpu-clock").workers();
    let tid = workers.samples.iter().find(|it| it.has("serve")).unwrap().tid;
    let focused = show(&[
        "-top",
        "-sample_index=samples",
        "-nodefraction=0",
        &format!("-tagfocus=tid=^{tid}$"),
    ]);
    let samples = workers.count(|it| it.tid == tid);
    assert!(focused.contains(&format!("accounting for {samples}, ")), "not {samples}: {focused}");
}

fn json(lab: &Lab, run: &Recording) {
    let query = r#".version, (.events.cpu | .total.value, (.functions[] | select(.name == $name) | .total.value))"#;
    let found = read_by(lab, Reader::Jq, &["--arg", "name", ODD, query, "out.json"]);
    assert_eq!(found, format!("1\n{}\n{}\n", nanos(run, None), nanos(run, Some(ODD))));
}

/// Its file has an image and an offset for each frame, which its server would name. nm does here.
fn samply(lab: &Lab, run: &Recording, file: &str) {
    read_by(lab, Reader::Samply, &["import", "--save-only", "-o", "samply.json", file]);
    let profile: Value = serde_json::from_str(&lab.read("samply.json")).unwrap();
    let table =
        Command::new("nm").arg("--defined-only").arg(lab.path("app.elf")).capture().unwrap();
    let symbol =
        |line: &str| (u64::from_str_radix(&line[..16], 16).unwrap(), line[19..].to_owned());
    let symbols: BTreeMap<_, _> = table.lines().map(symbol).collect();
    let mut leaves = Vec::new();
    for thread in profile["threads"].as_array().unwrap() {
        let follow = |at: &Value, table: &str, column: &str| {
            at.as_u64().map_or(Value::Null, |at| thread[table][column][at as usize].clone())
        };
        for stack in thread["samples"]["stack"].as_array().unwrap() {
            let frame = follow(stack, "stackTable", "frame");
            let resource = follow(&follow(&frame, "frameTable", "func"), "funcTable", "resource");
            let image = follow(&resource, "resourceTable", "lib").as_u64();
            let is_ours = image.is_some_and(|it| {
                profile["libs"][it as usize]["path"] == lab.path("app.elf").to_str().unwrap()
            });
            let address = follow(&frame, "frameTable", "address").as_u64().filter(|_| is_ours);
            leaves.push(address.and_then(|it| Some(&**symbols.range(..=it).next_back()?.1)));
        }
    }
    let cpu = run.profile.event("cpu-clock");
    assert_eq!(leaves.len(), cpu.samples.len());
    for name in FUNCTIONS {
        let by_perf = cpu.count(|sample| sample.frames.last().unwrap().name == name);
        assert_eq!(leaves.iter().filter(|it| **it == Some(name)).count(), by_perf, "{name}");
    }
    println!("samply has {} samples in {file}", leaves.len());
}

fn hotspot(lab: &Lab, run: &Recording, file: &str) {
    let figures = read_by(lab, Reader::HotspotParser, &["--input", file, "--print-stats"]);
    let samples = format!("samples: {}\n", run.profile.samples.len());
    assert!(
        figures.starts_with(&samples) && figures.contains("samples time violations: 0"),
        "{figures}"
    );
    // Its stream defines each name that a sample needs, after the name's length.
    read_by(lab, Reader::HotspotParser, &["--input", file, "--output", "hotspot.stream"]);
    let stream = lab.read("hotspot.stream");
    let has = |name: &str| stream.contains(&format!("\0{}{name}", name.len() as u8 as char));
    // This version misplaces what lld has linked, as our loader is, so the host's frame is the vDSO's.
    for name in ["enclave_main", "parse", "checksum", "copy", "__vdso_sgx_enter_enclave"] {
        assert!(has(name), "hotspot has no {name} in {file}");
    }
    assert!(!has("share_60"), "a function that never ran is there too");
    print!("hotspot has in {file} {samples}");
}
