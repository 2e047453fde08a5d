//! Java's frames, in HotSpot. The programs are in `tests/java-app`.

mod with_conda {
    use std::collections::BTreeSet;
    use std::path::PathBuf;
    use std::process::Command;

    use e2e::{Lab, Profile, Recording, Sample};
    use machine::workspace_root;
    use xtask::conda;
    use xtask::process::Run;

    const VERSIONS: [u32; 4] = [11, 17, 21, 25];

    /// The rate is high enough for shares within 3 points.
    const RECORD: &str = "-F 1999";

    fn sources() -> PathBuf {
        workspace_root().join("tests/java-app")
    }

    fn prefix(version: u32) -> PathBuf {
        conda::environment(&[&format!("openjdk={version}")]).unwrap()
    }

    /// A lab with the programs in `classes`, and that JDK's `$JAVA`.
    fn lab(version: u32) -> Lab {
        let programs = prefix(version).join("bin");
        let lab = Lab::new().with("JAVA", programs.join("java")).without_kernel_names();
        let mut javac = Command::new(programs.join("javac"));
        javac.args(["-J-XX:TieredStopAtLevel=1", "-d"]).arg(lab.path("classes"));
        javac.args(["Shares.java", "Situations.java"]).current_dir(sources()).capture().unwrap();
        lab
    }

    /// The program's own methods, without the name of their class.
    fn own_chain<'a>(sample: &'a Sample, class: &str) -> Vec<&'a str> {
        let own = |name: &'a str| name.strip_prefix(class)?.strip_prefix('.');
        sample.user_chain().into_iter().filter_map(own).collect()
    }

    fn is_whole(sample: &Sample, root: &str) -> bool {
        sample.passes(&format!("start_thread {root}"))
            && !sample.has("[cut]")
            && !sample.has("[jit]")
    }

    fn expect_shares(profile: &Profile) {
        // The time in sgxprof's own probes has no stack of the program's.
        let of_program = profile.event("cpu-clock").only(|sample| !sample.has("[sgxprof]"));
        let samples = of_program.during("Shares.round", 20).at_least(1500);
        samples.expect(99.0, "whole", |sample| is_whole(sample, "Shares.main"));
        let working = samples.only(|sample| sample.has("Shares.work"));
        working.expect(99.9, "under its true callers", |sample| {
            let chain = own_chain(sample, "Shares");
            matches!(chain[..], ["main", "round", "half" | "third" | "fifth", "work"])
        });
        for (method, expected) in [("half", 50.0), ("third", 30.0), ("fifth", 20.0)] {
            let found = working.percent(|sample| sample.has(&format!("Shares.{method}")));
            println!("{method}: {found:.1}%, and {expected}% by design");
            assert!((found - expected).abs() <= 3.0, "{method}: {found:.1}%, not {expected}%");
        }
    }

    /// `report.json` must give each method's file, and the line that ends with the comment.
    fn expect_lines(lab: &Lab, class: &str, lines: &[(&str, &str)]) {
        let file = format!("{class}.java");
        let source = std::fs::read_to_string(sources().join(&file)).unwrap();
        let report: serde_json::Value = serde_json::from_str(&lab.read("report.json")).unwrap();
        let functions = report["events"]["cpu"]["functions"].as_array().unwrap();
        for (method, comment) in lines {
            let line = 1 + source.lines().position(|line| line.ends_with(comment)).unwrap();
            let found =
                functions.iter().find(|it| it["name"] == format!("{class}.{method}")).unwrap();
            assert_eq!(
                (&found["file"], &found["line"]),
                (&file.clone().into(), &line.into()),
                "{found}"
            );
        }
    }

    fn record(lab: &Lab, command: &str) -> Recording {
        let [run] = lab.record_by([&format!("{RECORD} -- {command}")], |script| {
            lab.as_root(&format!("{script}sgxprof report -i 0.data --format json >report.json"));
        });
        run
    }

    /// `java` is a command that ends where the class's name goes.
    fn expect_hot_spots(lab: &Lab, java: &str) -> Recording {
        let run = record(lab, &format!("{java} Shares 7000"));
        expect_shares(&run.profile);
        expect_lines(lab, "Shares", &[("work", "// loops")]);
        run
    }

    /// Every call between two methods of `Situations`, through any others.
    const CALLS: &str = "lambda$main$4>repeat lambda$main$0>repeat \
        repeat>method repeat>calls repeat>compress \
        repeat>routines repeat>collections repeat>exceptions repeat>unloading repeat>deoptimised \
        calls>fibonacci fibonacci>fibonacci calls>lambda$static$0 calls>lambda$static$1 \
        calls>lambda$static$2 calls>lambda$static$3 exceptions>fail fail>fail unloading>loadsB \
        unloading>loadsC loadsB>plugin loadsC>plugin deoptimised>waits waits>rest waits>spin \
        spin>fibonacci <clinit>>method";

    fn expect_situations(lab: &Lab, java: &str) {
        let names = "unloading calls compress routines collections exceptions deoptimised";
        let profile = record(lab, &format!("{java} Situations 0.3 {names}")).profile;
        let root = "java.lang.Thread.run Situations.repeat";
        for name in names.split(' ').skip(1) {
            let samples = profile.during(&format!("Situations.{name}"), 20);
            samples.expect(90.0, name, |sample| is_whole(sample, root));
        }
        let calls = BTreeSet::from_iter(CALLS.split_whitespace());
        let in_java =
            profile.only(|sample| sample.has("Situations.repeat") && !sample.has("[jit]"));
        in_java.expect(100.0, "only calls that the program makes", |sample| {
            // A frame without a name may be one of the program's, so no call is claimed across it.
            sample.user_chain().split(|name| *name == "[unknown]").all(|part| {
                let own =
                    Vec::from_iter(part.iter().filter_map(|it| it.strip_prefix("Situations.")));
                own.windows(2).all(|pair| calls.contains(&*pair.join(">")))
            })
        });
        in_java.expect(99.0, "no unnamed frame between two of the program's", |sample| {
            own_chain(sample, "Situations").windows(2).all(|pair| calls.contains(&*pair.join(">")))
        });

        let in_zlib = profile.only(|sample| sample.has("deflate")).at_least(50);
        in_zlib.expect(90.0, "through JNI", |sample| {
            sample
                .passes("Situations.compress Java_java_util_zip_Deflater_deflateBytesBytes deflate")
        });
        let spinning = profile.only(|sample| sample.has("Situations.spin")).at_least(20);
        spinning.expect(90.0, "below a deoptimised frame", |it| {
            it.passes("Situations.waits Situations.spin")
        });

        let in_plugins = profile.only(|it| it.user_leaf().starts_with("Situations$Plugin"));
        in_plugins.at_least(5).expect(100.0, "named after the class that was loaded", |sample| {
            let is = |x| sample.passes(&format!("Situations.loads{x} Situations$Plugin{x}.run{x}"));
            is('B') || is('C') || sample.has("[cut]") || sample.has("[jit]")
        });
    }

    const JAVA: &str = r#""$JAVA" -cp classes"#;

    #[test]
    #[ignore = "needs root and conda-forge: run with cargo xtask test"]
    fn java_21_shows_its_methods_and_lines_in_every_situation() {
        let lab = lab(21);
        expect_hot_spots(&lab, JAVA);
        expect_situations(&lab, JAVA);
    }

    mod long {
        use super::*;

        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn every_version_shows_its_methods_with_each_compiler_and_with_none() {
            for version in VERSIONS {
                let lab = lab(version);
                for flags in ["", "-Xint", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"] {
                    println!("JDK {version} {flags}");
                    expect_hot_spots(&lab, &format!("{JAVA} {flags}"));
                    expect_situations(&lab, &format!("{JAVA} {flags}"));
                }
            }
        }

        #[test]
        #[ignore = "needs root and conda-forge: run with cargo xtask test --long"]
        fn an_unknown_version_gets_native_frames_and_one_notice() {
            let run = record(&lab(22), &format!("{JAVA} Shares 500"));
            run.profile
                .at_least(100)
                .expect(100.0, "native", |it| own_chain(it, "Shares").is_empty());
            let notices = run.summary.notices.iter().filter(|notice| notice.contains("HotSpot 22"));
            assert_eq!(notices.count(), 1, "{:?}", run.summary.notices);
        }
    }

    mod gramine {
        mod installed {

            use super::super::*;

            /// The JVM would otherwise reserve gigabytes.
            const SMALL_JAVA: &str = "java -Xmx32m -Xss256k -XX:+UseSerialGC -XX:-UsePerfData \
                -XX:ReservedCodeCacheSize=16m -XX:CompressedClassSpaceSize=16m \
                -XX:MaxMetaspaceSize=32m -cp /classes";

            fn signed(version: u32) -> Lab {
                let lab = lab(version).with_gramine();
                let libraries = prefix(version).join("lib").display().to_string();
                let settings: [&str; _] =
                    [&format!("-Djdk={libraries}/jvm"), &format!("-Dlibraries={libraries}")];
                let template = sources().join("java.manifest.template");
                xtask::gramine::sign(&lab.path(""), "java", &template, &settings).unwrap();
                lab
            }

            fn expect_hot_spots_under_gramine_direct(version: u32) {
                let run = expect_hot_spots(&signed(version), &format!(r#""$DIRECT" {SMALL_JAVA}"#));
                let top = &run.summary.top_functions[0];
                assert_eq!((&*top.name, &*top.place), ("Shares.work", "enclave"));
            }

            #[test]
            #[ignore = "needs Gramine, root and conda-forge: run with cargo xtask test"]
            fn gramine_direct_shows_the_methods_of_java_21() {
                expect_hot_spots_under_gramine_direct(21);
            }

            mod long {
                use e2e::counted;

                use super::*;

                #[test]
                #[ignore = "needs Gramine, root and conda-forge: run with cargo xtask test --long"]
                fn gramine_direct_shows_the_methods_of_every_version() {
                    VERSIONS.into_iter().for_each(expect_hot_spots_under_gramine_direct);
                }

                #[test]
                #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
                fn every_version_shows_its_hot_spots_and_the_callers_of_its_ocalls_in_an_enclave() {
                    for version in VERSIONS {
                        println!("JDK {version}");
                        let lab = signed(version);
                        let script = format!(
                            r#"start app "$SGX" {SMALL_JAVA} Shares 3000 wait
                            await app ^ready
                            start profiler sgxprof record -p ${{pid[app]}} {RECORD} -e cpu,ocall
                            await profiler ^Recording
                            tell app '\n'
                            finish app
                            finish profiler
                            sgxprof report --format json >report.json"#
                        );
                        lab.in_guest(counted().epc_mib(600), &script);
                        let profile = lab.profile("perf.data");
                        expect_shares(&profile);
                        expect_lines(&lab, "Shares", &[("work", "// loops")]);
                        let writes =
                            profile.event("ocall").only(|it| it.has("libos_syscall_write"));
                        writes.at_least(1).expect(90.0, "through every layer", |sample| {
                            is_whole(
                                sample,
                                "Shares.main java.io.PrintStream.println libos_syscall_write",
                            )
                        });
                    }
                }
            }
        }
    }
}
