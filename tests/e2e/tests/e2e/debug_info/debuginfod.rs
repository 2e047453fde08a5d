//! Debian's debuginfod server, on loopback.

use super::*;

/// The server listens on every address, so this runs in a network namespace that has only loopback.
const SCRIPT: &str = r#"
    busybox ip link set lo up
    export DEBUGINFOD_URLS=http://127.0.0.1:8002
    DEBUGINFOD_URLS= debuginfod -p 8002 -d "$PWD/index" -F "$PWD/served" >server.log 2>&1 &
    server=$!
    trap 'kill -KILL $server 2>/dev/null || true' EXIT
    for file in served/*; do
        id=$(readelf -n "$file" 2>/dev/null | sed -n 's/.*Build ID: //p')
        kind=$([[ $file == */linked ]] && echo executable || echo debuginfo)
        until busybox wget -q -O /dev/null "$DEBUGINFOD_URLS/buildid/$id/$kind" 2>/dev/null; do
            kill -0 $server
            sleep 0.1
        done
    done
    all() { for form in $FORMS; do report "$form-$1" --comm "$form" "${@:2}"; done; }

    record_forms $FORMS
    (unset DEBUGINFOD_URLS; all unset)
    cp server.log before.log
    all served
    rm -r .cache .debug/"$PWD"/forms/linked forms/linked
    report lost --comm linked
    rm -r .cache
    sgxprof pack
    kill -KILL $server
    wait $server || true
    all kept
    rm -r .cache
    all down
    rm -r .cache .debug forms
    DEBUGINFOD_URLS= all pack -i perf.data.tar.gz
"#;

#[test]
#[ignore = "needs root or the emulator: run with cargo xtask test"]
fn report_and_pack_fetch_what_is_missing_and_record_does_not() {
    let lab = lab_with_tools().with("FORMS", "dwz_separate linked mini");
    let packages = Packages::of(Suite::Bookworm).newest("debuginfod").newest("busybox");
    let tree = packages.with_dependencies().unpack().unwrap();
    for (name, program) in [("debuginfod", "usr/bin/debuginfod"), ("busybox", "bin/busybox")] {
        write_launcher(&lab.path("tools").join(name), &tree.command_line(program)).unwrap();
    }
    run(
        &lab,
        "build_forms $FORMS; mkdir served; cp forms/linked/linked served
        mv forms/{dwz_separate/.d*/*,linked/*.debug,mini/*.full} served",
    );
    fs::write(lab.path("script"), [FUNCTIONS, SCRIPT].concat()).unwrap();
    lab.as_root("unshare --net bash -eu script");

    let asked = |log| lab.read(log).contains("UA:sgxprof");
    assert!(!asked("before.log") && asked("server.log"));
    for form in ["dwz_separate", "linked", "mini"] {
        for source in ["served", "kept", "pack"] {
            expect_stacks(&lab, &format!("{form}-{source}"), WITH_INLINED);
        }
        let notes = lab.read(&format!("{form}-down.notes"));
        assert!(notes.contains(form) && notes.contains("8002 cannot be reached"), "{notes}");
        assert!(!notes.contains("[vdso]"), "{notes}");
    }
    expect_stacks(&lab, "lost", WITH_INLINED);
    expect_stacks(&lab, "mini-unset", WITHOUT_INLINED);
}
