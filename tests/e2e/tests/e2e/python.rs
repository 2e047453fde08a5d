//! Python's frames, in CPython. The program is `tests/python-app/service.py`.

use std::collections::BTreeMap;

use e2e::{CpuMode, Lab, Profile, Recording, Sample};
use xtask::python::{DebianPython, service};

const RECORD: &str = "-F 1999";

fn python_chain(sample: &Sample) -> Vec<&str> {
    let python = sample.frames.iter().filter(|frame| frame.file.contains("[python]"));
    python.map(|frame| frame.name.as_str()).collect()
}

#[track_caller]
fn during(profile: &Profile, function: &str) -> Profile {
    profile.event("cpu-clock").during(function, 100)
}

fn is_whole(sample: &Sample) -> bool {
    let chain = python_chain(sample);
    chain.starts_with(&["<module>", "main"])
        && !chain.contains(&"[unknown]")
        && !sample.has("[cut]")
}

/// Before 3.11 a function's name has no class.
fn has_function(sample: &Sample, name: &str) -> bool {
    python_chain(sample).iter().any(|own| own.rsplit('.').next() == Some(name))
}

/// Compares the shares of three functions under `workload` with the program's own clock.
fn expect_shares(run: &Recording, workload: &str, functions: [&str; 3]) {
    let spent: BTreeMap<String, f64> =
        serde_json::from_str(run.output.lines().last().unwrap()).unwrap();
    let total: f64 = functions.iter().map(|function| spent[*function]).sum();
    let samples = during(&run.profile, workload).at_least(400);
    samples.expect(99.0, "whole", is_whole);
    let timed = samples.only(|sample| functions.iter().any(|it| has_function(sample, it)));
    for function in functions {
        let found = timed.percent(|sample| has_function(sample, function));
        let expected = 100.0 * spent[function] / total;
        println!("{function}: {found:.1}%, and {expected:.1}% by the program's clock");
        assert!((found - expected).abs() <= 3.0, "{function}: {found:.1}%, not {expected:.1}%");
    }
}

fn expect_hot_spots(run: &Recording) {
    expect_shares(run, "shares", ["parse", "score", "compress"]);
    // zlib releases the GIL.
    let in_zlib = during(&run.profile, "shares").only(|sample| sample.has("deflate")).at_least(20);
    in_zlib.expect(97.0, "called by Python", |sample| {
        python_chain(sample) == ["<module>", "main", "repeat", "shares", "timed", "compress"]
    });
}

fn expect_control_flow(run: &Recording) {
    expect_shares(run, "control_flow", ["generator", "callback", "coroutine"]);
    let spinning = during(&run.profile, "control_flow").only(|sample| sample.has("spin"));
    spinning.at_least(100).expect(99.9, "under its true callers", |sample| {
        let chain = python_chain(sample);
        chain.ends_with(&["timed", "generator", "produce", "spin"])
            || chain.ends_with(&["timed", "callback", "compare", "spin"])
            || chain.ends_with(&["serve", "respond", "spin"]) && chain.contains(&"coroutine")
    });
}

fn expect_threads_and_forks(profile: &Profile) {
    let main = profile.only(|sample| sample.has("main")).samples[0].pid;
    for (function, work) in [("in_first_thread", "parse"), ("in_second_thread", "compress")] {
        during(profile, function).expect(97.0, "in its own thread's work", |sample| {
            let chain = python_chain(sample);
            chain.contains(&function) && !chain.contains(&"main") && sample.tid != main
        });
        let working = profile.workers().only(|sample| sample.has(work));
        working.expect(100.0, "in that thread alone", |sample| sample.has(function));
    }
    during(profile, "in_child").expect(97.0, "whole, in the child", |sample| {
        sample.pid != main && python_chain(sample).starts_with(&["<module>", "main", "fork"])
    });
}

/// The native function shows which kind of Python function really runs.
fn expect_no_stale_names(profile: &Profile) {
    let made = |sample: &Sample| {
        let chain = python_chain(sample);
        let at = chain.iter().position(|name| name.starts_with("native_of_"))?;
        Some((chain[at - 1].to_owned(), chain[at]["native_of_".len()..].to_owned()))
    };
    let working = profile.only(|sample| made(sample).is_some()).at_least(200);
    let named = working.only(|sample| !python_chain(sample).contains(&"[unknown]"));
    named.clone().at_least(working.samples.len() * 8 / 10).expect(
        100.0,
        "rightly named",
        |sample| made(sample).is_some_and(|(name, kind)| name.starts_with(&kind)),
    );
    // Each function runs once, so the numbers in their names can only rise.
    let numbers =
        Vec::from_iter(named.samples.iter().map(|it| made(it).unwrap().0[5..].to_owned()));
    assert!(numbers.is_sorted(), "{numbers:?}");
}

fn line_of(function: &str) -> usize {
    let source = std::fs::read_to_string(service()).unwrap();
    1 + source.lines().position(|line| line.ends_with(&format!("the line of {function}"))).unwrap()
}

/// Writes the file that [`expect_line_of_parse`] reads, once `-i FILE` is added.
const REPORT_CALLERS: &str = "sgxprof report --callers spin --format json -o callers.json";

fn expect_line_of_parse(lab: &Lab) {
    let report: serde_json::Value = serde_json::from_str(&lab.read("callers.json")).unwrap();
    let callers = report["focus"][0]["entries"].as_array().unwrap();
    let found = callers.iter().find(|it| it["name"] == "parse").unwrap();
    assert!(found["file"].as_str().unwrap().ends_with("service.py"), "{found}");
    assert_eq!(found["line"], line_of("parse"), "{found}");
}

/// Everything that an ordinary process can show. The lab's `$PYTHON` runs it.
fn expect_all(lab: Lab) {
    let lab = lab.with("SERVICE", service());
    let arguments = format!(
        r#"{RECORD} -- "$PYTHON" "$SERVICE" shares,control_flow,replaced,threads,fork 0.8"#
    );
    let [run] = lab.record_by([&arguments], |script| {
        lab.as_root(&format!("{script}{REPORT_CALLERS} -i 0.data"));
    });
    expect_hot_spots(&run);
    expect_control_flow(&run);
    expect_threads_and_forks(&run.profile);
    expect_no_stale_names(&run.profile);
    expect_line_of_parse(&lab);
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn debians_stripped_pythons_show_their_functions_and_lines() {
    for python in [DebianPython::v3_11(), DebianPython::v3_13()] {
        let lab = Lab::new().with("PYTHON", "./python");
        python.unwrap().write_launcher(&lab.path("python")).unwrap();
        expect_all(lab);
    }
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_system_call_that_writes_to_the_stack_keeps_its_python_callers() {
    let lab = Lab::new().with("SERVICE", service());
    DebianPython::v3_11().unwrap().write_launcher(&lab.path("python")).unwrap();
    let arguments = format!(r#"{RECORD} -- ./python "$SERVICE" call_kernel 1.5"#);
    let [run] = lab.record_by([&arguments], |script| lab.as_root(script));
    let in_kernel = during(&run.profile, "call_kernel").only(|it| it.mode == CpuMode::Kernel);
    in_kernel.at_least(100).expect(95.0, "whole", is_whole);
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn the_other_call_graphs_read_no_python() {
    let lab = Lab::new().with("SERVICE", service());
    DebianPython::v3_11().unwrap().write_launcher(&lab.path("python")).unwrap();
    let runs = ["none", "fp", "dwarf"]
        .map(|mode| format!(r#"-F 1999 --call-graph {mode} -- ./python "$SERVICE" shares 0.1"#));
    for run in lab.record_by(runs.each_ref().map(String::as_str), |script| lab.as_root(script)) {
        run.profile.at_least(20).expect(100.0, "native", |it| python_chain(it).is_empty());
        assert!(run.summary.degraded.keys().all(|cause| !cause.starts_with("interpreter")));
    }
}

mod with_conda {
    use xtask::conda;

    use super::*;

    fn lab(packages: &[&str]) -> Lab {
        Lab::new().with("PYTHON", conda::environment(packages).unwrap().join("bin/python"))
    }

    /// Debian's builds stand for the two later kinds of frames.
    #[test]
    #[ignore = "needs root and conda-forge: run with cargo xtask test"]
    fn a_python_whose_frames_are_objects_shows_them() {
        expect_all(lab(&["python=3.9"]));
    }

    mod long {
        use super::*;

        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn every_version_shows_its_functions_and_lines() {
            for minor in 8..=15 {
                println!("CPython 3.{minor}");
                expect_all(lab(&[&format!("python=3.{minor}")]));
            }
        }

        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn py_spy_finds_the_same_shares_and_lines_in_every_version() {
            let py_spy = conda::pip_package("py-spy==0.4.4").unwrap().join("bin/py-spy");
            for minor in 8..=15 {
                // py-spy goes by the wall clock, so nothing else may take the CPU.
                let python = conda::environment(&[&format!("python=3.{minor}")]).unwrap();
                let lab = Lab::alone().with("PYTHON", python.join("bin/python"));
                let lab = lab.with("PY_SPY", &py_spy).with("SERVICE", service());
                lab.as_root(
                    r#"start app "$PYTHON" "$SERVICE" wait,shares 5
                    await app ^ready
                    start spy "$PY_SPY" record --nonblocking -r 499 -f raw -o spy.txt -p ${pid[app]}
                    start profiler sgxprof record -p ${pid[app]}
                    await profiler ^Recording
                    tell app '\n'
                    finish app; finish spy; finish profiler"#,
                );
                lab.here(REPORT_CALLERS);
                let spied = lab.read("spy.txt");
                let spied = |frame: &str| -> f64 {
                    let stacks = spied.lines().filter(|line| line.contains(frame));
                    stacks
                        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
                        .sum()
                };
                let functions = ["parse", "score", "compress"];
                let is_timed =
                    |sample: &Sample| functions.iter().any(|it| has_function(sample, it));
                let ours = lab.profile("perf.data").only(is_timed).at_least(1000);
                let spied_in = |function| spied(&format!("{function} (service.py"));
                for function in functions {
                    let found = ours.percent(|sample| has_function(sample, function));
                    let theirs =
                        100.0 * spied_in(function) / functions.map(spied_in).iter().sum::<f64>();
                    println!("3.{minor} {function}: {found:.1}%, and {theirs:.1}% by py-spy");
                    assert!((found - theirs).abs() <= 3.0);
                }
                assert!(spied(&format!("service.py:{});spin (", line_of("parse"))) > 100.0);
                expect_line_of_parse(&lab);
            }
        }

        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn numpy_keeps_its_python_callers() {
            let lab = lab(&["python=3.12", "numpy"]).with("OPENBLAS_NUM_THREADS", "1");
            let program = "import numpy\n\
                def multiply(matrix):\n    for _ in range(300): matrix @ matrix\n\
                multiply(numpy.ones((500, 500)))";
            let arguments = format!(r#"{RECORD} -- "$PYTHON" -c '{program}'"#);
            let [run] = lab.record_by([&arguments], |script| lab.as_root(script));
            let in_blas = run.profile.only(|sample| sample.user_leaf().starts_with("dgemm"));
            in_blas.at_least(200).expect(99.0, "called by Python", |sample| {
                python_chain(sample) == ["<module>", "multiply"]
            });
        }

        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn an_unknown_version_or_build_gets_native_frames_and_one_notice() {
            for (packages, what) in [
                (&["python=3.7"][..], "is CPython 3.7"),
                (&["python=3.14", "python-freethreading"], "a free-threaded build of CPython 3.14"),
            ] {
                let lab = lab(packages);
                let program = "import os; os.fork(); sum(n for n in range(5000000))";
                let arguments = format!(r#"{RECORD} -- "$PYTHON" -c '{program}'"#);
                let [run] = lab.record_by([&arguments], |script| lab.as_root(script));
                run.profile.at_least(100).expect(100.0, "native", |it| python_chain(it).is_empty());
                let notices = run.summary.notices.iter().filter(|notice| notice.contains(what));
                assert_eq!(notices.count(), 1, "{:?}", run.summary.notices);
            }
        }
    }
}

mod gramine {
    mod installed {
        use e2e::counted;

        use super::super::*;

        fn lab(python: DebianPython) -> Lab {
            let lab = Lab::new().with_gramine();
            python.sign(&lab.path("")).unwrap();
            lab.without_kernel_names()
        }

        /// One chain leads from the host through Python and the library OS back to the host.
        fn expect_one_chain_in_an_enclave(
            python: DebianPython,
            workloads: &str,
            hz: u32,
        ) -> Recording {
            let (lab, seconds) = (lab(python), 480.0 / f64::from(hz));
            let script = format!(
                r#"export HOME=/run/home; cache_program $(command -v sgxprof)
                start app "$SGX" python /service.py wait,{workloads},wait,call_host {seconds:.1}
                # record NAME OPTIONS...: records the program's work up to its next line.
                record() {{
                    start $1 sgxprof record -p ${{pid[app]}} -o /run/$1.data --summary $1.json "${{@:2}}"
                    await $1 ^Recording
                    tell app '\n'; await app '^(ready|[{{])'
                    kill -INT ${{pid[$1]}} || true
                    finish $1
                }}
                await app ^ready
                # The program's clock includes its pauses, which are longer in a deep stack.
                record cpu -F {hz}
                record ocall -e ocall
                finish app
                {REPORT_CALLERS} -i /run/cpu.data
                sgxprof report -i /run/ocall.data >ocall.txt
                cp -r /run/*.data ~/.debug ."#
            );
            lab.in_guest(counted().epc_mib(512), &script);
            let (profile, summary) = (lab.profile("cpu.data"), lab.summary("cpu.json"));
            let run = Recording { profile, summary, output: lab.read("app.log") };
            expect_hot_spots(&run);
            let top = &run.summary.top_functions[0];
            assert_eq!([&*top.name, &*top.place], ["spin", "enclave"]);

            let reads = lab.profile("ocall.data").only(|it| it.has("libos_syscall_read"));
            let reads = reads.only(|sample| !sample.has("wait")).at_least(5);
            reads.expect(99.0, "through every layer", |sample| {
                is_whole(sample) && sample.passes("<module> call_host libos_syscall_read")
            });
            expect_line_of_parse(&lab);
            let calls = lab.read("ocall.txt");
            assert!(
                calls.contains(&format!("call_host at service.py:{}", line_of("call_host"))),
                "{calls}"
            );
            run
        }

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn python_3_11_shows_its_hot_spots_and_the_callers_of_its_ocalls() {
            expect_one_chain_in_an_enclave(DebianPython::v3_11().unwrap(), "shares", 399);
        }

        #[test]
        #[ignore = "needs Gramine and root: run with cargo xtask test"]
        fn gramine_direct_shows_pythons_threads_and_forks() {
            let lab = lab(DebianPython::v3_11().unwrap());
            let arguments =
                format!(r#"{RECORD} -- "$DIRECT" python /service.py shares,threads,fork 1"#);
            let [run] = lab.record_by([&arguments], |script| lab.as_root(script));
            during(&run.profile, "shares").expect(99.0, "whole", is_whole);
            expect_threads_and_forks(&run.profile);
            assert_eq!(run.summary.top_functions[0].place, "enclave");
        }

        mod long {
            use super::*;

            #[test]
            #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
            fn both_versions_show_every_kind_of_frame_in_an_enclave() {
                for python in [DebianPython::v3_11(), DebianPython::v3_13()] {
                    let workloads = "shares,control_flow,replaced,threads";
                    let run = expect_one_chain_in_an_enclave(python.unwrap(), workloads, 149);
                    expect_control_flow(&run);
                    expect_no_stale_names(&run.profile);
                    let workers =
                        run.profile.workers().only(|sample| sample.has("repeat_in_thread"));
                    workers.expect(97.0, "in a thread's function", |sample| {
                        sample.has("in_first_thread") != sample.has("in_second_thread")
                    });
                    for (thread, work) in
                        [("in_first_thread", "parse"), ("in_second_thread", "compress")]
                    {
                        let working = workers.only(|sample| sample.has(work)).at_least(10);
                        working.expect(100.0, "in that thread alone", |sample| sample.has(thread));
                    }
                }
            }
        }
    }
}
