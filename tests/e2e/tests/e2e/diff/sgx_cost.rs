//! What SGX costs, for a program whose extra costs are known.

mod gramine {
    mod installed {
        use e2e::{Lab, counted};
        use machine::workspace_root;
        use serde_json::Value;
        use xtask::gramine::sign;

        /// Each instruction lasts a nanosecond.
        const TRANSITION_MILLIS: f64 = 4000.0 / 1e6;

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn the_extra_time_is_split_into_its_known_causes() {
            let lab = Lab::new().with_gramine();
            lab.compile("known_costs.c", "app", &["-O2", "-g", "-fno-optimize-sibling-calls"]);
            lab.here("touch scratch");
            let template = workspace_root().join("tests/gramine-app/app.manifest.template");
            // Gramine splits its free memory at a random place, and the heap must fit into one part.
            sign(&lab.path(""), "app", &template, &["-Dsize=128M"]).unwrap();
            // The emulator has no slower memory, so `varied` gets 100 ms more work in the enclave.
            // The heap of 27 MiB does not fit into the EPC.
            let script = r#"
                work="steady=25e6 call_host=20000 ask_parent=100000 walk_pages=7000"
                record() { HOME=/run sgxprof record -F 1999 -o /run/$1.data --summary $1.json -- "${@:2}"; }
                record ordinary ./app $work varied=25e6
                record enclave "$SGX" app $work varied=75e6
                cp -r /run/*.data /run/.debug .
            "#;
            let counters = lab.in_guest(counted().slow_transitions(4000).epc_mib(24), script);
            lab.here(
                "sgxprof diff ordinary.data enclave.data -n 8
                sgxprof diff ordinary.data enclave.data -o forward.json
                sgxprof diff enclave.data ordinary.data -o backward.json",
            );
            let [forward, backward] = ["forward.json", "backward.json"]
                .map(|file| serde_json::from_str::<Value>(&lab.read(file)).unwrap());
            let (parts, cpu) = (&forward["sgx_cost"]["parts"], &forward["events"]["cpu"]);
            let millis = |nanos: &Value| nanos.as_f64().unwrap_or(0.0) / 1e6;
            let extra = |part: &str| millis(&parts[part]["extra_nanos"]);
            let expect = |what: &str, found: f64, right: f64, within: f64| {
                println!("{what}: {found:.1} ms, and {right:.1} ms is right");
                assert!((found - right).abs() <= within, "{what}");
            };

            let names = || parts.as_object().unwrap().keys();
            let difference = millis(&cpu["nanos"]["new"]) - millis(&cpu["nanos"]["old"]);
            expect("all parts", names().map(|part| extra(part)).sum(), difference, 0.001);
            let other_way =
                |part: &str| millis(&backward["sgx_cost"]["parts"][part]["extra_nanos"]);
            assert!(names().all(|part| extra(part) == other_way(part)));

            let transitions = (counters.eenter + counters.eexit) as f64 * TRANSITION_MILLIS;
            expect("transitions", extra("transitions"), transitions, 0.25 * transitions);
            expect("same code", extra("same_code"), 100.0, 40.0);
            // The function walks its pages three times, and each step is a fault and a resume.
            let resumes = 3.0 * 7000.0 * TRANSITION_MILLIS;
            assert!((0.75 * resumes..2.0 * resumes).contains(&extra("code_that_pages")));
            assert!(extra("paging") > 100.0 && extra("runtime") > 20.0 && extra("startup") > 100.0);
            let most = ["same_code", "code_that_pages"].map(|part| &parts[part]["mostly_in"]);
            assert_eq!(most, ["varied", "walk_pages"]);

            let functions = cpu["functions"].as_array().unwrap();
            let steady = functions.iter().find(|function| function["name"] == "steady").unwrap();
            assert_eq!(steady["across_places"], true);
            for side in ["old", "new"] {
                expect("steady", millis(&steady["total"][side]), 50.0, 25.0);
            }
        }
    }
}
