//! Names of generated code, from perf maps and jitdump files.

use std::collections::BTreeMap;

use e2e::Lab;
use xtask::tools::Perf;

/// `named RUN ARGUMENTS...` records into `RUN.data`, deletes the program's perf map, and then folds
/// the stacks into `RUN.folded`.
const NAMED: &str = r#"
named() {
    local run=$1
    shift
    sgxprof record -o $run.data --summary $run.json "$@" >$run.out
    rm -f /tmp/perf-$(head -1 $run.out).map jit-*.dump
    sgxprof report -i $run.data --format folded -o $run.folded
}
"#;

fn lab() -> Lab {
    let lab = Lab::new().without_kernel_names();
    lab.compile("named_code.c", "app", &["-O1"]);
    lab
}

/// The share of each function that `run` has called, among the samples in generated code.
fn shares(lab: &Lab, file: &str) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::new();
    for line in lab.read(file).lines() {
        let (stack, value) = line.rsplit_once(' ').unwrap();
        let mut frames = stack.split(';').map(|frame| frame.split("_[").next().unwrap());
        let callee = frames.find(|frame| *frame == "run").and_then(|_| frames.next());
        if let Some(name @ ("first" | "second" | "[jit]" | "stale")) = callee {
            *sums.entry(name.to_owned()).or_insert(0.0) += value.parse::<f64>().unwrap();
        }
    }
    let all: f64 = sums.values().sum();
    println!("{file}: {sums:?}");
    sums.into_iter().map(|(name, sum)| (name, 100.0 * sum / all)).collect()
}

#[track_caller]
fn expect_names(lab: &Lab, file: &str, expected: &[&str]) {
    assert_eq!(Vec::from_iter(shares(lab, file).keys()), expected, "{file}");
}

/// The summary and the report must have the two functions, in their proportion.
#[track_caller]
fn expect_both(lab: &Lab, run: &str) {
    expect_names(lab, &format!("{run}.folded"), &["first", "second"]);
    let first = shares(lab, &format!("{run}.folded"))["first"];
    assert!((60.0..73.0).contains(&first), "{run}: {first}%");
    let top = lab.summary(&format!("{run}.json")).top_functions;
    assert_eq!([&top[0].name, &top[1].name], ["first", "second"], "{run}");
}

fn has_notice(lab: &Lab, run: &str, words: &str) -> bool {
    lab.summary(&format!("{run}.json")).notices.iter().any(|notice| notice.contains(words))
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn a_map_names_code_whenever_it_is_written_and_after_it_is_gone() {
    let lab = lab();
    lab.as_root(&format!(
        "{NAMED} for way in map exit fork dump reuse; do named $way -- ./app $way; done
        named contained -- unshare --pid --mount --fork sh -c 'mount -t tmpfs none /tmp; exec ./app exit'
        sgxprof report -i dump.data --format json -o dump.report"
    ));
    for run in ["map", "exit", "fork", "dump", "contained"] {
        expect_both(&lab, run);
    }
    for run in ["map", "fork", "contained"] {
        let profile = lab.profile(&format!("{run}.data")).only(|sample| sample.has("run"));
        profile.expect(50.0, "named by perf", |sample| sample.passes("main run first"));
        profile.expect(25.0, "named by perf", |sample| sample.passes("main run second"));
    }
    let lines = lab.report_with(&Perf::usual().unwrap(), "map.data", &["--sort", "symbol,srcline"]);
    assert!(
        lines.lines().any(|row| row.contains("first") && row.contains("rules.src:10")),
        "{lines}"
    );
    let report: serde_json::Value = serde_json::from_str(&lab.read("dump.report")).unwrap();
    let hottest = &report["events"]["cpu"]["functions"][0];
    assert_eq!((&hottest["file"], &hottest["line"]), (&"/app/rules.src".into(), &11.into()));

    // A map does not tell when its second line began to hold.
    let reused = shares(&lab, "reuse.folded");
    assert!(!reused.contains_key("first") && reused["[jit]"] > 60.0, "{reused:?}");
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn a_file_elsewhere_takes_the_option_and_an_old_or_foreign_one_is_not_used() {
    let lab = lab();
    lab.as_root(&format!(
        r#"{NAMED} named given --perf-map given.txt -- ./app map given.txt
        named later -- ./app dump later.bin
        sgxprof report -i later.data --perf-map later.bin --format folded -o supplied.folded
        if sgxprof report -i later.data --perf-map app 2>refused.txt; then exit 1; fi
        if sgxprof report -i later.data --perf-map 1=later.bin 2>>refused.txt; then exit 1; fi
        start late sh -c 'echo $$; read line; exec ./app exit'
        await late '^[0-9]+$'
        start recorder sgxprof record -p ${{pid[late]}} -o ended.data
        await recorder Recording
        tell late 'go\n'
        until sgxprof report -i ended.data --format folded -o - | grep -q jit; do sleep 0.05; done
        kill -INT ${{pid[recorder]}}
        finish recorder
        wait ${{pid[late]}}
        sgxprof report -i ended.data --format folded -o ended.folded
        rm /tmp/perf-${{pid[late]}}.map
        plant='map=/tmp/perf-$$.map; echo "0 7fffffffffff stale" >$map; $0 $map; exec ./app map /dev/null'
        named old -- sh -c "$plant" 'touch -d 2020-01-01'
        named foreign -- sh -c "$plant" 'chown 1234'"#
    ));
    expect_both(&lab, "given");
    expect_names(&lab, "supplied.folded", &["first", "second"]);
    let ended = shares(&lab, "ended.folded");
    assert!(ended.contains_key("first") && !ended.contains_key("[jit]"), "{ended:?}");
    for run in ["later", "old", "foreign"] {
        expect_names(&lab, &format!("{run}.folded"), &["[jit]"]);
    }
    assert!(has_notice(&lab, "old", "older than the process"));
    assert!(has_notice(&lab, "foreign", "belongs to another user"));
    let refused = lab.read("refused.txt");
    assert!(refused.contains("ADDRESS SIZE NAME") && refused.contains("these have"), "{refused}");
}

#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn names_outlast_the_cache_in_a_series_in_a_pack_and_after_a_kill() {
    let lab = lab();
    lab.as_root(&format!(
        r#"{NAMED} sgxprof record -o series --switch-output 300ms -- ./app map >series.out
        PERF_BUILDID_DIR=limited sgxprof record -o latest --switch-output 200ms --switch-max-files 2 --perf-map own.map -- ./app map own.map
        start killed sgxprof record -o killed.data -- sh -c './app map >killed.out; echo done; read line'
        await killed done
        until sgxprof report -i killed.data --format folded -o - | grep -q second; do sleep 0.1; done
        kill -9 ${{pid[killed]}}
        wait ${{pid[killed]}} || true
        rm -r /tmp/perf-$(cat series.out).map /tmp/perf-$(cat killed.out).map .debug/'[jit]'
        for file in series.*[0-9]; do sgxprof report -i $file --format folded -o - || true; done >series.folded
        sgxprof pack killed.data -o killed.tar.gz
        tar xf killed.tar.gz
        sgxprof repair killed.data"#
    ));
    expect_names(&lab, "series.folded", &["first", "second"]);
    assert!((1..=2).contains(&std::fs::read_dir(lab.path("limited/[jit]")).unwrap().count()));
    let mut from_pack = Perf::usual().unwrap().command();
    from_pack.arg("--buildid-dir").arg(lab.path("killed.pack/symbols"));
    let repaired = lab.profile("killed.data");
    std::fs::remove_dir_all(lab.path(".debug")).unwrap();
    for profile in [repaired, lab.profile_by_command(from_pack, "killed.pack/perf.data")] {
        profile.expect(40.0, "named by perf", |sample| sample.passes("main run first"));
        assert!(profile.count(|sample| sample.has("second")) > 0);
    }
}

/// The guest reads the host's files through modules.
#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn functions_of_kernel_modules_have_names_in_a_report_in_a_pack_and_for_perf() {
    let lab = Lab::new();
    lab.in_guest(
        e2e::counted(),
        "sgxprof record -F 9999 -o io.data --summary io.json -- bash -c 'for n in {1..600}; do echo >file; done'
        sgxprof pack io.data",
    );
    let in_module = |sample: &e2e::Sample| {
        sample
            .frames
            .iter()
            .any(|frame| frame.name == "p9_client_rpc" && frame.file.ends_with("[9pnet]"))
    };
    for perf in [Perf::usual(), Perf::newest()] {
        lab.profile_by(&perf.unwrap(), "io.data").expect(5.0, "in a module", in_module);
    }
    lab.here("rm -r .debug; tar xf io.data.tar.gz; sgxprof report -i io.data.tar.gz --format json -o io.report");
    let mut from_pack = Perf::usual().unwrap().command();
    from_pack.arg("--buildid-dir").arg(lab.path("io.data.pack/symbols"));
    lab.profile_by_command(from_pack, "io.data.pack/perf.data").expect(
        5.0,
        "in a module",
        in_module,
    );
    let report: serde_json::Value = serde_json::from_str(&lab.read("io.report")).unwrap();
    let functions = report["events"]["cpu"]["functions"].as_array().unwrap();
    let rpc = functions.iter().find(|function| function["name"] == "p9_client_rpc").unwrap();
    assert_eq!((&rpc["image"], &rpc["place"]), (&"[9pnet]".into(), &"kernel".into()));
    let top = lab.summary("io.json").top_functions;
    assert!(top.iter().all(|sum| sum.name != "[unknown]" || sum.place != "kernel"), "{top:?}");
}

mod gramine {
    mod installed {
        use e2e::counted;
        use xtask::gramine::sign;

        use super::super::*;

        const TEMPLATE: &str = r#"
            libos.entrypoint = "/app"
            loader.insecure__use_cmdline_argv = true
            loader.env.LD_LIBRARY_PATH = "/lib"
            fs.mounts = [
              { path = "/lib", uri = "file:{{ gramine.runtimedir() }}" },
              { path = "/app", uri = "file:app" },
              { path = "/tmp", {{ tmp }} },
            ]
            sgx.debug = true
            sgx.enclave_size = "64M"
            sgx.trusted_files = ["file:app", "file:{{ gramine.runtimedir() }}/"]
            sgx.allowed_files = ["file:maps/"]
        "#;

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn the_manifest_leads_to_the_map_or_a_notice_says_what_to_change() {
            let lab = lab().with_gramine();
            std::fs::write(lab.path("template"), TEMPLATE).unwrap();
            std::fs::create_dir(lab.path("maps")).unwrap();
            for (name, tmp) in
                [("app", r#"-Dtmp=uri = "file:maps""#), ("hidden", r#"-Dtmp=type = "tmpfs""#)]
            {
                sign(&lab.path(""), name, &lab.path("template"), &[tmp]).unwrap();
            }
            lab.as_root(&format!(
                "{NAMED} named late -- $DIRECT app exit
                named dump -- $DIRECT app dump /tmp/jit-1.dump
                named hidden -F 2000 -- $DIRECT hidden map"
            ));
            lab.in_guest(counted(), &format!("{NAMED} rm maps/*; named sgx -- $SGX app map"));

            // Gramine's CPU time is the time of day, so the shares are not known.
            expect_names(&lab, "sgx.folded", &["first", "second"]);
            let top = lab.summary("sgx.json").top_functions;
            assert!(top.iter().any(|sum| sum.name == "first" && sum.place == "enclave"), "{top:?}");
            let in_sgx = lab.profile("sgx.data");
            in_sgx.expect(10.0, "named by perf", |sample| sample.passes("main run first"));
            expect_names(&lab, "late.folded", &["first", "second"]);
            let reused = shares(&lab, "dump.folded");
            assert!(reused["first"] + reused["second"] > 85.0, "{reused:?}");
            expect_names(&lab, "hidden.folded", &["[jit]"]);
            assert!(has_notice(&lab, "hidden", "tmpfs") && !has_notice(&lab, "late", "/tmp"));
        }
    }
}

mod with_conda {
    use super::*;

    #[test]
    #[ignore = "needs micromamba, and root or the emulated machine: run with cargo xtask test"]
    fn node_gets_its_functions_from_a_map_and_its_lines_from_a_jitdump() {
        let node = xtask::conda::environment(&["nodejs=26"]).unwrap().join("bin/node");
        let script = machine::workspace_root().join("tests/programs/recursion.js");
        let lab = Lab::new().without_kernel_names().with("NODE", node).with("SCRIPT", script);
        lab.as_root(
            r#"for flag in perf-basic-prof perf-prof; do
                sgxprof record -o $flag.data -- sh -c 'echo $$ >pid; exec "$NODE" --$0 "$SCRIPT" 1.5' $flag
                rm -f /tmp/perf-$(cat pid).map jit-*.dump
                sgxprof report -i $flag.data --format json -o $flag.json
            done"#,
        );
        for (flag, lines) in [("perf-basic-prof", 2..=2), ("perf-prof", 2..=3)] {
            let report: serde_json::Value =
                serde_json::from_str(&lab.read(&format!("{flag}.json"))).unwrap();
            let hottest = &report["events"]["cpu"]["functions"][0];
            let [name, file] = ["name", "file"].map(|field| hottest[field].as_str().unwrap());
            println!("{flag}: {hottest}");
            assert!(name.starts_with("JS:") && name.ends_with("fib"), "{hottest}");
            assert!(
                file.ends_with("recursion.js")
                    && lines.contains(&hottest["line"].as_u64().unwrap())
            );
        }
    }
}
