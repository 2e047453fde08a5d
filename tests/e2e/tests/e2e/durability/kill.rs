//! SIGKILL to the profiler, and `sgxprof repair`.

use std::collections::BTreeSet;
use std::fs;

use e2e::{CpuMode, Lab, Profile, counted, printed};
use xtask::tools::Perf;

use super::{expect_text, fixtures, reported, with_bad_disk};
use crate::shares::whole_from;

const LEFTOVERS: [&str; 8] =
    ["programs", "maps", "links", "breakpoints", "statistics", "kprobes", "events", "mirrors"];

fn events(profile: &Profile) -> BTreeSet<&str> {
    profile.samples.iter().map(|it| &*it.event).collect()
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn nothing_stays_attached_and_repair_restores_the_names() {
    let lab = with_bad_disk();
    lab.compile("attached.c", "attached", &[]);
    let script = r#"
        # In a PID namespace there is always a mirror.
        [[ $$ == 1 ]] || exec unshare --pid --fork --mount-proc bash -c "$BASH_EXECUTION_STRING"
        mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug
        # A stopped target leaves the one CPU to this.
        attached() {
            kill -STOP ${pid[app]}
            ./attached $(ls /proc/${pid[app]}/task)
            echo kprobes $(wc -l </sys/kernel/debug/kprobes/list)
            echo events $(ls -l /proc/[0-9]*/fd 2>&1 | grep -c perf_event)
            echo mirrors $(cat /proc/[0-9]*/comm 2>&1 | grep -c sgxprof)
        }
        # The kernel frees some things a little later.
        killed() {
            finish $1 137
            for try in {1..20}; do
                sleep 0.05
                attached >$1.left
                grep -qv ' 0$' $1.left || break
            done
        }
        record=(sgxprof record -e all)
        grown() { until (($(stat -c %s $1) > $2)); do sleep 0.05; done; }

        # Under root, `repair` opens a recorded path only if every user can.
        cp "$(command -v enclave-host)" "$ENCLAVE" /run
        start app nice -n 19 /run/enclave-host /run/enclave.elf page_faults --until-eof
        await app ^ready
        kill -STOP ${pid[app]}
        start loading "${record[@]}" -p ${pid[app]} -o loading.data
        until ls -l /proc/${pid[loading]}/fd | grep -q bpf-prog; do sleep 0.002; done
        kill -KILL ${pid[loading]}
        killed loading
        kill -CONT ${pid[app]}

        echo earlier >perf.data
        start running "${record[@]}" -p ${pid[app]}
        await running ^Recording
        grown perf.data 60000
        attached >running.held
        sgxprof repair 2>in-use.log || echo status $? >>in-use.log
        kill -CONT ${pid[app]}
        grown perf.data $(stat -c %s perf.data)
        sleep 0.17
        read -r uptime _ </proc/uptime
        kill -KILL ${pid[running]}
        echo uptime $uptime >>running.held
        killed running

        cp perf.data killed.data
        rm -r .debug
        sgxprof repair 2>repair.log
        kill -CONT ${pid[app]}
        "${record[@]}" -p ${pid[app]} -d 0.1 -o next.data --summary next.json
        finish app
    "#;
    lab.in_guest(counted(), script);
    for what in LEFTOVERS {
        assert!(
            printed::<u32>(&lab.read("running.held"), what) > (what == "mirrors").into(),
            "{what}"
        );
        for moment in ["loading", "running"] {
            let left: u32 = printed(&lab.read(&format!("{moment}.left")), what);
            assert_eq!(left, 0, "{what} after a kill while {moment}");
        }
    }
    assert!(printed::<u64>(&lab.read("app.log"), "rounds") > 0);
    fixtures::expect_every_field(&lab.read("next.json"));
    assert_eq!(lab.read("perf.data.old"), "earlier\n");
    expect_text(&lab, "in-use.log", &["still being written", "status 1"]);

    let killed = lab.profile("killed.data").at_least(200);
    let missing = printed::<f64>(&lab.read("running.held"), "uptime")
        - killed.samples.last().unwrap().seconds;
    println!(
        "{}The last {missing:.2} s are missing.\n{}",
        lab.read("running.held"),
        lab.read("repair.log")
    );
    assert!(missing < 1.0 && !events(&killed).contains("aex"));
    assert!(
        fs::read(lab.path("perf.data.orig")).unwrap() == fs::read(lab.path("killed.data")).unwrap()
    );

    assert!(!lab.read("repair.log").contains("no names"));
    let repaired = lab.profile("perf.data");
    for profile in [&repaired, &lab.profile_by(&Perf::newest().unwrap(), "perf.data")] {
        assert_eq!(profile.samples.len(), killed.samples.len());
        assert!(events(profile).is_superset(&["cpu-clock", "aex", "off-cpu"].into()));
        let is_named = |it: &e2e::Sample| it.user_leaf().starts_with("[aex ");
        profile.event("aex").at_least(20).expect(100.0, "under their cause's name", is_named);
        profile.event("aex").at_least(20).expect(80.0, "named inside", |it| it.has("enclave_main"));
    }
    let in_kernel = repaired.only(|it| it.mode == CpuMode::Kernel).at_least(1);
    in_kernel.expect(90.0, "named in the kernel", |it| {
        it.frames.iter().any(|it| it.is_kernel() && it.name != "[unknown]")
    });
    let origin = &crate::report::json(&lab, "perf.data")["recording"];
    assert_eq!(
        (&origin["hostname"], &origin["command_line"][3]),
        (&"sgx-machine".into(), &"all".into())
    );
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_kill_within_any_write_leaves_a_file_that_reads_and_repairs() {
    let lab = with_bad_disk();
    lab.as_root(
        "
        start target program shares 1000
        await target ^ready
        for ((write = 0; ; write++)); do
            status=0
            KILL_AT=$write LD_PRELOAD=$BAD_DISK \
                sgxprof record -p ${pid[target]} -F 1999 -d 0.15 -o $write.data 2>log || status=$?
            ((status == 137)) || break
            ((write == 0)) || sgxprof repair $write.data -o $write.new 2>log
        done
        echo status $status >end
        echo writes $write >>end
        kill -0 ${pid[target]}
        ",
    );
    let (status, writes): (u32, u32) =
        (printed(&lab.read("end"), "status"), printed(&lab.read("end"), "writes"));
    println!("Killed in each of {writes} writes.");
    assert!(status == 0 && writes >= 7 && lab.read("0.data").is_empty());
    let mut saved = 0;
    for write in 1..writes {
        let [killed, repaired] = ["data", "new"].map(|it| format!("{write}.{it}"));
        let [before, after] = [&killed, &repaired].map(|it| lab.profile(it).samples.len());
        assert!(reported(&lab, &killed) == before && after >= before, "write {write}");
        saved += after - before;
    }
    assert!(saved > 0, "no sample lay beyond a header that lagged");
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn a_command_runs_on_and_the_open_file_of_a_series_is_finished() {
    let lab = Lab::new();
    lab.as_root(
        r#"
        cp "$(which program)" app
        start profiler sgxprof record -F 1999 --switch-output signal -- \
            bash -c './app shares 1000 & read -r; kill $! && echo still running'
        await profiler ^ready
        until (($(stat -c %s *.part) > 30000)); do sleep 0.05; done
        kill -KILL ${pid[profiler]}
        wait ${pid[profiler]} || true
        tell profiler '\n'
        await profiler '^still running'
        unset 'pid[profiler]'

        name=$(basename *.part .part)
        ln -s $name repaired
        cp $name.part killed
        mkdir elsewhere
        mv app elsewhere
        rm -r .debug
        sgxprof repair *.part 2>first.log
        sgxprof repair $name --image elsewhere 2>second.log
        cmp killed $name.orig
        ls perf.data* | sed "s/$name/NAME/" >names
        "#,
    );
    assert_eq!(lab.read("names"), "NAME\nNAME.orig\n");
    expect_text(&lab, "first.log", &["/app (build id ", "--image"]);
    expect_text(&lab, "second.log", &["needs no repair", "the names of 1 image"]);
    let profile = lab.profile("repaired").only(|it| it.command == "app").at_least(50);
    profile.expect(80.0, "whole", |it| whole_from("main", it));
}
