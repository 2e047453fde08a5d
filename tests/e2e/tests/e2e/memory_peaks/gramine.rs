//! `tests/memory-app` under Gramine.

mod installed {
    use std::process::Command;

    use e2e::{Lab, counted, printed};
    use machine::workspace_root;
    use xtask::gramine::sign;
    use xtask::process::Run;

    use super::super::*;

    const SETTINGS: [(&str, u64); 3] =
        [("sgx.enclave_size", 32 << 20), ("sys.stack.size", 384 << 10), ("sgx.max_threads", 8)];

    /// `order JOB LINE` waits until the program has obeyed.
    const ORDER: &str = r#"
        order() { tell $1 "$2\n"; await $1 ^ready; }
    "#;

    /// Each manifest has a name, and settings for the template.
    fn lab(manifests: &[(&str, &[&str])]) -> Lab {
        let lab = Lab::new().with_gramine().without_kernel_names();
        let sources = workspace_root().join("tests/memory-app");
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-Wall", "-pthread", "-o", "app"]).arg(sources.join("app.c"));
        cc.current_dir(lab.path("")).capture().unwrap();
        for (name, settings) in manifests {
            sign(&lab.path(""), name, &sources.join("app.manifest.template"), settings).unwrap();
        }
        lab
    }

    /// Gramine has threads of its own beside the main one.
    fn idle_threads(lab: &Lab) -> u64 {
        printed(&lab.read("idle"), "threads")
    }

    #[test]
    #[ignore = "needs the emulated machine and Gramine: run with cargo xtask test"]
    fn peaks_from_before_the_recording_and_from_right_before_the_end_are_exact() {
        let lab = lab(&[("app", &[])]);
        let script = r#"
            start app "$SGX" app; await app ^ready
            echo threads $(ls /proc/${pid[app]}/task | wc -l) >idle
            order app 'heap 4096'; order app 'stack 200'; order app 'threads 3'
            sgxprof stat -p ${pid[app]} -d 0.1 --json -o late.json
            attach end app
            order app 'fork 2048'
            tell app 'exit 16384\n'; finish app; finish end
            sgxprof report -i end.data >report.txt
        "#;
        lab.in_guest(counted(), &[SHELL, ORDER, script].concat());
        let late = only(&lab, "late.json");
        expect_settings(&late, SETTINGS);
        expect_kib(exact(&late["stack"]), 200..=204);
        assert_eq!(exact(&late["threads"]), idle_threads(&lab) + 3);

        let [parent, child] = memory(&lab, "end.json").try_into().unwrap();
        expect_settings(&child, SETTINGS);
        let [first, ours, childs] = [&late, &parent, &child].map(|it| exact(&it["heap"]));
        // The threads' stacks have stayed mapped since the first peak.
        expect_kib(ours - first, 12288..=12288 + 1024);
        expect_kib(childs + (14336 << 10), ours / 1024 - 1024..=ours / 1024 + 1024);
        assert!(lab.read("report.txt").contains("sgx.enclave_size"));
    }

    #[test]
    #[ignore = "needs the emulated machine and Gramine: run with cargo xtask test"]
    fn on_a_short_epc_no_page_is_brought_back_and_the_stack_is_a_bound() {
        let lab = lab(&[("app", &[])]);
        lab.compile("../memory-app/counters.c", "counters", &[]);
        let script = r#"
            start app "$SGX" app; await app ^ready
            order app 'stack 200'; order app 'heap 16384'
            sleep 0.5; ./counters >before
            sgxprof stat -p ${pid[app]} -d 0.5 --json -o short.json
            ./counters >after
        "#;
        lab.in_guest(
            counted().epc_mib(16).kernel_arg("preempt=voluntary"),
            &[ORDER, script].concat(),
        );
        let counts = |name| ["before", "after"].map(|file| printed::<u64>(&lab.read(file), name));
        let ([before, after], words) = (counts("page_ins"), counts("edbgrd"));
        assert!(before > 0 && words[1] > words[0], "{before} {words:?}");
        assert_eq!(after, before);
        let enclave = only(&lab, "short.json");
        expect_settings(&enclave, SETTINGS);
        expect_reason(&enclave["stack"], "evicted");
        expect_kib(exact(&enclave["heap"]), 16384..=32768);
    }

    #[test]
    #[ignore = "needs root and Gramine: run with cargo xtask test"]
    fn without_an_enclave_a_threads_stack_counts_and_an_ended_process_leaves_bounds() {
        let lab = lab(&[("app", &[])]);
        let script = r#"
            start app "$DIRECT" app; await app ^ready
            order app 'heap 65536'; order app 'deep 300'
            attach living app -d 0.1; finish living
            attach ended app; finish app; finish ended
        "#;
        lab.as_root(&[SHELL, ORDER, script].concat());
        let (living, ended) = (only(&lab, "living.json"), only(&lab, "ended.json"));
        expect_kib(exact(&living["heap"]), 65536..=65536 + 16384);
        expect_kib(at_least(&living["stack"], "glibc clears"), 300..=308);
        assert_eq!(at_least(&ended["heap"], "ended after"), exact(&living["heap"]));
    }

    mod long {
        use super::*;

        #[test]
        #[ignore = "needs the emulated machine and Gramine: run with cargo xtask test"]
        fn production_has_its_settings_and_a_series_its_bounds() {
            let lab = lab(&[("closed", &["-Ddebug=false"]), ("app", &[])]);
            let script = r#"
                start closed "$SGX" closed; await closed ^ready
                echo threads $(ls /proc/${pid[closed]}/task | wc -l) >idle
                sgxprof stat -p ${pid[closed]} -d 0.1 --json -o closed.json; finish closed
                start app "$SGX" app; await app ^ready
                order app 'threads 3'; order app 'heap 8192'
                attach series app --switch-output 0.3s
                # A file ends only once it has a sample.
                until (($(ls series.data.2* | wc -l) > 1)); do order app 'heap 8192'; done
                order app 'stack 200'; kill -INT ${pid[series]}; finish series
                sgxprof report -i $(ls series.data.2* | head -1) --format json -o first.json
            "#;
            lab.in_guest(counted(), &[SHELL, ORDER, script].concat());
            let closed = only(&lab, "closed.json");
            expect_settings(&closed, SETTINGS);
            expect_production(&closed);
            assert_eq!(at_least(&closed["threads"], "production"), idle_threads(&lab));

            let (first, all) = (only(&lab, "first.json"), only(&lab, "series.json"));
            assert_eq!(at_least(&first["heap"], "went on running"), exact(&all["heap"]));
            expect_kib(exact(&all["stack"]), 200..=204);
            assert_eq!(exact(&all["threads"]), idle_threads(&lab) + 3);
        }
    }
}
