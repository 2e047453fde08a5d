//! The page of a program under Gramine: system calls, files, start-up, memory and idle helpers.

mod installed {
    mod long {
        use e2e::{Lab, counted};
        use machine::workspace_root;
        use xtask::gramine::sign;

        use crate::html::figures::{Reports, expect_breakdown, expect_functions};
        use crate::html::page::Page;

        #[test]
        #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
        fn the_runtimes_views_are_the_reports() {
            let lab = Lab::new().with_gramine();
            lab.compile("../gramine-app/boundary.c", "app", &["-O2", "-pthread"]);
            lab.here("touch scratch");
            let template = workspace_root().join("tests/gramine-app/app.manifest.template");
            sign(&lab.path(""), "app", &template, &[]).unwrap();
            let script = r#"
            touch /run/scratch; mount --bind /run/scratch scratch
            sgxprof record -F 999 -e cpu,ocall,off-cpu,memory -- "$SGX" app count
        "#;
            lab.in_guest(counted().epc_mib(256), script);
            lab.here("sgxprof report -o page.html");
            let mut reports = Reports::new(&lab);
            let all = reports.json("");
            let end = (all["duration_seconds"].as_f64().unwrap() * 10.0).floor() / 10.0;
            for mut page in Page::in_each_browser(&lab.path("page.html")) {
                for (view, filter) in [String::new(), format!("0.1,{end}")].map(|range| {
                    let filter =
                        if range.is_empty() { "".into() } else { format!("--time {range}") };
                    (format!("rows=9999&time={range}"), filter)
                }) {
                    for by in ["layer", "syscall", "file"] {
                        page.ask_for(&format!("{view}&by={by}"));
                        let report = reports.json(&format!("{filter} --by {by}"));
                        expect_breakdown(&mut page, &report["breakdown"]);
                    }
                }
                page.ask_for("event=memory&rows=9999");
                expect_functions(&mut page, &all["events"]["memory"]);
                assert!(page.text("#total").ends_with("iB"), "{}", page.text("#total"));
                page.ask_for("event=ocall&rows=9999");
                expect_functions(&mut page, &all["events"]["ocall"]);
                assert!(page.text("#idle").starts_with("Set aside: "), "{}", page.text("#event"));
                let titles = page.text("#sections h2");
                assert!(titles.contains("Start-up") && titles.contains("Memory"), "{titles}");
            }
        }
    }
}
