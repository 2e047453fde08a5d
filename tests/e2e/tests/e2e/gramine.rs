//! An ordinary C program under whichever Gramine is on PATH: a release or a debug build, with glibc.

mod installed {
    mod events;
    mod files;
    mod names;
    mod with_profiler;

    use std::collections::BTreeSet;
    use std::process::Command;

    use e2e::{Lab, Profile, Sample, counted};
    use machine::workspace_root;
    use xtask::gramine::sign;
    use xtask::process::Run;

    /// A lab that holds a program of `tests/gramine-app`, built and signed. `settings` are for the
    /// manifest's template.
    fn lab(program: &str, settings: &str) -> Lab {
        signed(program, "app.manifest.template", "touch scratch", settings)
    }

    /// The same with files of each kind, and with a copy of the program called `second`.
    fn lab_with_files(program: &str, settings: &str) -> Lab {
        let prepare = r#"
            cp app second
            mkdir -p "trusted/a folder" work/secret work/plain
            truncate -s 32K trusted/first trusted/mapped "trusted/a folder/second"
            truncate -s 2M trusted/opened
        "#;
        signed(program, "files.manifest.template", prepare, settings)
    }

    fn signed(program: &str, template: &str, prepare: &str, settings: &str) -> Lab {
        let lab = Lab::new().with_gramine();
        let sources = workspace_root().join("tests/gramine-app");
        let build = r#"
            ${CC:-cc} -O2 -Wall -Wextra -pthread -fno-optimize-sibling-calls -o app "$0"
        "#;
        let mut sh = Command::new("sh");
        sh.args(["-ec", &[build, prepare].concat()]).arg(sources.join(program));
        sh.current_dir(lab.path("")).capture().unwrap();
        let settings = Vec::from_iter(settings.split_whitespace());
        sign(&lab.path(""), "app", &sources.join(template), &settings).unwrap();
        lab
    }

    /// The names of the files that the chain goes through, from the frame `root` on.
    fn files<'a>(sample: &'a Sample, root: &str) -> Vec<&'a str> {
        let frames = sample.frames.iter().skip_while(|frame| frame.name != root);
        let user = frames.filter(|frame| !frame.is_kernel());
        let mut files: Vec<_> = user.filter_map(|frame| frame.file.rsplit('/').next()).collect();
        files.dedup();
        files
    }

    fn is_whole_and_named(sample: &Sample) -> bool {
        let flaws = ["[cut]", "[enclave]", "[jit]", "[unknown]"];
        !sample.user_chain().iter().any(|name| flaws.contains(name))
    }

    /// The samples of the one thread that runs `task`, whatever the profiler made of them.
    fn thread(profile: &Profile, task: &str) -> Profile {
        let seen = profile.workers().only(|sample| sample.has(task));
        let threads: BTreeSet<_> = seen.samples.iter().map(|sample| sample.tid).collect();
        assert_eq!(threads.len(), 1, "threads in {task}:\n{}", profile.commonest());
        profile.only(|sample| threads.contains(&sample.tid)).at_least(50)
    }

    fn expect_tasks(profile: &Profile) {
        thread(profile, "compute").expect(90.0, "in the program", |sample| {
            sample.chain_from("start_thread") == ["start_thread", "compute", "spin"]
        });
        let random = thread(profile, "draw_random");
        random.expect(50.0, "through the program, libc, the LibOS and the PAL", |sample| {
            sample.passes("draw_random libos_syscall_entry libos_syscall_getrandom")
                && files(sample, "draw_random") == ["app", "libc.so.6", "libsysdb.so", "libpal.so"]
        });
        let switching = thread(profile, "switch_stacks");
        switching.expect(90.0, "whole across the switch of stacks", |sample| {
            sample.passes("start_thread switch_stacks") && is_whole_and_named(sample)
        });
        switching.expect(1.0, "on the way back", |sample| sample.has("_return_from_syscall"));
        thread(profile, "call_host").expect(
            90.0,
            "whole around calls to the host",
            is_whole_and_named,
        );

        let parent = switching.samples[0].pid;
        let child = profile.only(|sample| sample.has("in_child")).at_least(50);
        child.expect(99.0, "whole, in another process", |sample| {
            sample.pid != parent
                && sample.passes("_start main in_child")
                && is_whole_and_named(sample)
        });
    }

    fn expect_enclaves(lab: &Lab, count: usize) {
        let summary = lab.summary("summary.json");
        assert_eq!(summary.enclaves.len(), count, "{summary:?}");
        for enclave in &summary.enclaves {
            let paths = || enclave.images.iter().filter_map(|image| image.path.as_ref());
            for name in ["app", "libc.so.6", "libsysdb.so"] {
                assert!(paths().any(|path| path.ends_with(name)), "no {name} in {enclave:?}");
            }
        }
        assert!(summary.samples.enclave > 200, "{summary:?}");
    }

    #[test]
    #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
    fn a_running_enclave_and_its_fork_get_whole_stacks() {
        let lab = lab("app.c", "");
        let script = r#"
            start app "$SGX" app 200
            await app ^ready
            start profiler sgxprof record -a -F 1999 --summary summary.json
            await profiler ^Recording
            tell app '\n'
            await app ^done
            finish app
            kill -INT ${pid[profiler]}
            finish profiler
        "#;
        lab.in_guest(counted().epc_mib(256), script);
        expect_tasks(&lab.profile("perf.data"));
        expect_enclaves(&lab, 2);
    }

    #[test]
    #[ignore = "needs Gramine and root: run with cargo xtask test"]
    fn generated_code_under_gramine_direct_is_the_enclaves() {
        let lab = lab("generated.c", "");
        lab.as_root(r#"sgxprof record -F 1999 --summary summary.json -- "$DIRECT" app"#);
        let in_user =
            lab.profile("perf.data").only(|it| it.mode == e2e::CpuMode::User).at_least(100);
        // Gramine's start and end are left out. At its end it spins for as long as the host's load has it.
        let is_generated = |sample: &Sample| sample.user_leaf() == "[jit]";
        let generated = in_user.only(is_generated).at_least(100).samples;
        let span = generated[0].seconds..=generated[generated.len() - 1].seconds;
        in_user.only(|sample| span.contains(&sample.seconds)).expect(
            99.0,
            "generated",
            is_generated,
        );
        let samples = lab.summary("summary.json").samples;
        assert!(samples.enclave > 4 * samples.host, "{samples:?}");
    }

    #[test]
    #[ignore = "needs Gramine and root: run with cargo xtask test"]
    fn gramine_direct_gets_names_for_anonymous_code() {
        let lab = lab("app.c", "");
        lab.as_root(r#"sgxprof record -F 4999 --summary summary.json -- "$DIRECT" app 1000"#);
        expect_tasks(&lab.profile("perf.data"));
        expect_enclaves(&lab, 2);
    }
}
