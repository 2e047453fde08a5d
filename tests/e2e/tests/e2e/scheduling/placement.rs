//! Targets that no reader can get in front of: real-time ones, and those outside our cpuset.

use e2e::{Lab, Sample, Summary};

use super::{degraded, in_guest, notices, results, two_cpus};
use crate::parking::{expect_no_wrong_chain, expect_whole_chains};

/// Whether the only notice with these words came before the recording began.
fn came_first(lab: &Lab, name: &str, summary: &Summary, words: &str) -> bool {
    let log = lab.read(&format!("{name}.log"));
    assert_eq!((log.matches(words).count(), notices(summary, words)), (1, 1), "{log}");
    log.find(words) < log.find("Recording ")
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_real_time_target_and_a_narrow_cpuset_get_a_notice_whose_fix_works() {
    let lab = Lab::new().without_kernel_names();
    let script = r#"
        trees() { start app taskset -c $1 enclave-host "$ENCLAVE" trees --until-eof; await app ^ready; }
        policies() { chrt --all-tasks --pid ${pid[app]}; taskset --all-tasks --pid ${pid[app]}; }
        stop() { await_work app 40; kill -INT ${pid[$1]}; finish $1; }
        ordinary() { chrt --all-tasks --other --pid 0 ${pid[app]}; }
        taskset --pid 1 $$

        trees 1
        chrt --all-tasks --fifo --pid 10 ${pid[app]}
        policies >before
        $(record realtime) -p ${pid[app]} -d 0.4 2>realtime.log
        policies >after
        ordinary; end app

        start turned $(record turned)
        await turned ^Recording
        trees 1
        chrt --all-tasks --fifo --pid 1 ${pid[app]}
        await turned real-time
        ordinary
        # The profiler has this long, and 0.3 s below, to notice the fix.
        sleep 1.2; cut -d ' ' -f 1 /proc/uptime >turned.mended
        stop turned

        group narrow cpuset.cpus 0
        start narrow $in narrow $(record narrow) -p ${pid[app]}
        await narrow ^Recording
        await_work app 20
        group narrow cpuset.cpus 0-1
        sleep 0.3; cut -d ' ' -f 1 /proc/uptime >narrow.mended
        stop narrow
        end app

        group narrow cpuset.cpus 0
        trees 0
        start moved $in narrow $(record moved) -p ${pid[app]}
        await moved ^Recording
        taskset --all-tasks --pid 2 ${pid[app]}
        await moved cpuset
        kill -INT ${pid[moved]}; finish moved
        end app
    "#;
    in_guest(&lab, two_cpus(), script);
    let is_hidden = |it: &Sample| it.has("[enclave]") && it.has("host_ecall");

    let (profile, summary) = results(&lab, "realtime");
    assert!(came_first(&lab, "realtime", &summary, "chrt --all-tasks"));
    let hidden = profile.count(is_hidden);
    assert!(hidden >= 20 && hidden == degraded(&summary, "realtime_thread"), "{summary:?}");
    assert_eq!(profile.count(|it| it.has("enclave_entry")), 0);
    assert_eq!(lab.read("before"), lab.read("after"));

    for (name, words, first, cause) in [
        ("turned", "chrt --all-tasks", false, "realtime_thread"),
        ("narrow", "may not run on CPU 1", true, "reader_elsewhere"),
        ("moved", "may not run on CPU 1", false, "reader_elsewhere"),
    ] {
        let (profile, summary) = results(&lab, name);
        assert_eq!(came_first(&lab, name, &summary, words), first, "{name}");
        assert!(degraded(&summary, cause) > 0, "{summary:?}");
        expect_no_wrong_chain(&profile);
        if name != "moved" {
            let mended: f64 = lab.read(&format!("{name}.mended")).trim().parse().unwrap();
            expect_whole_chains(&profile.only(|it| it.seconds > mended).at_least(20), 80.0);
        }
    }
}
