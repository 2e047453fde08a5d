//! A Go program under `ego run`, with no flags, on the emulated machine and in simulation mode.

mod installed {
    use std::env;

    use e2e::{Lab, Profile, Sample, counted};
    use machine::{target_dir, workspace_root};

    const SETTINGS: &str = r#"{
        "exe": "app", "key": "key.pem", "debug": true,
        "heapSize": 32, "productID": 1, "securityVersion": 1
    }"#;

    /// A lab that holds `tests/go-app`, signed.
    fn lab_with_app() -> Lab {
        let inherited = |name| env::var_os(name).unwrap_or_default();
        let lab = Lab::new()
            .with("TOOLS", inherited("PATH"))
            .with("LD_LIBRARY_PATH", inherited("LD_LIBRARY_PATH"))
            .with("GOCACHE", target_dir().join("go-cache"))
            .with("APP", workspace_root().join("tests/go-app/main.go"))
            .with("SETTINGS", SETTINGS)
            // Older versions cannot read the vDSO's clock on Linux 6.10 and later.
            .with("ERT_DISABLE_VDSO_CLOCK", "1");
        lab.here(
            r#"PATH=$TOOLS; ego-go build -o app "$APP"; echo "$SETTINGS" >enclave.json; ego sign"#,
        );
        lab
    }

    /// Attaches with the options in `target`, once the enclave is loaded.
    fn script(rounds: u32, target: &str) -> String {
        format!(
            r#"PATH=$PATH:$TOOLS
            start app ego run app {rounds}
            await app ^ready
            start profiler sgxprof record -F 1999 {target}
            await profiler ^Recording
            finish app
            kill -INT ${{pid[profiler]}} || true
            finish profiler"#
        )
    }

    fn is_inside(file: &str) -> bool {
        file.ends_with("/app") || file.ends_with("/ego-enclave")
    }

    fn is_whole(sample: &Sample) -> bool {
        let unnamed = sample.frames.iter().any(|it| is_inside(&it.file) && it.name == "[unknown]");
        !unnamed && ["[cut]", "[enclave]", "[jit]"].iter().all(|marker| !sample.has(marker))
    }

    fn check(profile: &Profile) -> Profile {
        let inside = profile.only(|sample| {
            sample.has("[enclave]") || sample.frames.iter().any(|it| is_inside(&it.file))
        });
        let inside = inside.at_least(200);
        inside.expect(95.0, "whole and named", is_whole);
        let from_goroutine = |sample: &Sample, path: &[&str]| {
            sample.frames.iter().any(|it| it.name.starts_with("runtime.goexit"))
                && sample.user_chain().windows(path.len()).any(|it| it == path)
        };
        let in_leaf = inside.only(|it| it.user_leaf() == "main.(*mixer).work").at_least(30);
        in_leaf.expect(99.0, "below its caller", |it| {
            from_goroutine(it, &["main.compute", "main.(*mixer).work"])
        });
        let in_libc = inside.only(|it| it.has("time.now") && it.has("__clock_gettime"));
        in_libc.at_least(30).expect(95.0, "from Go into the main image", |it| {
            from_goroutine(it, &["time.Now", "time.now", "__clock_gettime"])
        });
        in_leaf
    }

    #[test]
    #[ignore = "needs EGo: run with cargo xtask test"]
    fn a_go_program_is_whole_from_the_hosts_thread_on() {
        let lab = lab_with_app();
        lab.in_guest(counted().epc_mib(256), &script(200, "-a"));
        check(&lab.profile("perf.data")).expect(99.0, "below the ECALL", |it| it.has("oe_ecall"));
    }

    #[test]
    #[ignore = "needs EGo: run with cargo xtask test"]
    fn a_simulated_go_program_is_whole() {
        let lab = lab_with_app().with("OE_SIMULATION", "1");
        lab.as_root(&script(1000, "-p ${pid[app]}"));
        check(&lab.profile("perf.data"));
    }

    #[test]
    #[ignore = "needs EGo: run with cargo xtask test"]
    fn calls_are_counted_with_their_go_callers() {
        let lab = lab_with_app();
        let options = "-a -e ocall,off-cpu --summary summary.json";
        lab.in_guest(counted().epc_mib(256), &script(20, options));
        let ocall = &lab.summary("summary.json").events["ocall"];
        assert_eq!(ocall.row("call", "oe_syscall_write_ocall").count, 1);
        // Each time.Now reads two clocks, and Go's scheduler reads them too.
        let readings = ocall.row("call", "ert_clock_gettime_ocall").count;
        println!("{readings} readings of a clock");
        assert!((8000..9000).contains(&readings), "{ocall:?}");

        let profile = lab.profile("perf.data");
        let reading = profile.event("ocall").only(|it| it.has("time.Now")).at_least(50);
        reading.expect(99.0, "from the ECALL through Go to the handler", |it| {
            ["oe_ecall", "main.readClock"].iter().all(|name| it.has(name))
                && it.user_chain().ends_with(&[
                    "oe_ocall",
                    "ert_clock_gettime_ocall",
                    "[ocall ert_clock_gettime_ocall]",
                ])
                && is_whole(it)
        });
        let sleeping = profile.only(|it| it.has("[sleeping in clock_nanosleep]")).at_least(5);
        sleeping.expect(95.0, "below its Go caller", |it| it.has("runtime.usleep.abi0"));
    }
}
