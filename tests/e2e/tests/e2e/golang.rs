//! Go's frames, which have no `.eh_frame`.

mod installed {
    use std::env;

    use e2e::{CpuMode, Lab, Sample};
    use machine::{target_dir, workspace_root};

    /// Whether the chain leads from a goroutine's start to `path`: names with spaces between them.
    fn runs_through(sample: &Sample, path: &str) -> bool {
        let path: Vec<_> = path.split(' ').collect();
        sample.frames[0].name.starts_with("runtime.goexit")
            && sample.user_chain().windows(path.len()).any(|it| it == path)
    }

    #[test]
    #[ignore = "needs Go: run with cargo xtask test"]
    fn a_go_program_is_whole_and_named_even_if_it_is_stripped() {
        let lab = Lab::new()
            .with("TOOLS", env::var_os("PATH").unwrap_or_default())
            .with("GOCACHE", target_dir().join("go-cache"))
            .with("APP", workspace_root().join("tests/go-app/main.go"));
        lab.here(
            r#"PATH=$TOOLS
            go build -o plain "$APP"
            go build -o stripped -ldflags '-s -w' "$APP""#,
        );
        let runs = ["-F 1999 -- ./plain 5000", "-F 1999 -- ./stripped 5000"];
        for run in lab.record_by(runs, |script| lab.as_root(script)) {
            let profile = run.profile.only(|it| it.mode == CpuMode::User).at_least(200);
            profile.expect(95.0, "whole and named", |it| {
                let unnamed = it
                    .frames
                    .iter()
                    .any(|it| it.name == "[unknown]" && !it.file.ends_with("[vdso]"));
                !it.has("[cut]") && !unnamed
            });
            let in_leaf = profile.only(|it| it.user_leaf() == "main.(*mixer).work").at_least(50);
            in_leaf.expect(99.0, "below its caller", |it| {
                runs_through(it, "main.compute main.(*mixer).work")
            });
            let in_vdso = profile.only(|it| it.frames.iter().any(|it| it.file.ends_with("[vdso]")));
            in_vdso.at_least(10).expect(50.0, "across the switch of stacks", |it| {
                runs_through(it, "main.repeat main.readClock")
            });
        }
    }
}
