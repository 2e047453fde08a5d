//! CPUs that go offline and come online during a recording.

use e2e::Lab;

use super::{in_guest, notices, results, two_cpus};
use crate::parking::expect_whole_chains;

const TOUCHED_PAGES: u64 = 300;

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_cpu_is_followed_each_time_that_it_comes_online() {
    let lab = Lab::new();
    let script = format!(
        r#"
        plug() {{ echo $1 >/sys/devices/system/cpu/cpu1/online; }}
        reader() {{ grep -ls sgxprof-cpu1 /proc/${{pid[profiler]}}/task/*/comm || true; }}
        await_new_reader() {{ until [[ $(reader) && $(reader) != "${{1:-}}" ]]; do sleep 0.01; done; }}
        work() {{
            taskset --all-tasks --pid 3 ${{pid[app]}} >/dev/null
            cut -d ' ' -f 1 /proc/uptime >>spells
            sleep 0.3
        }}
        plug 0
        start app enclave-host "$ENCLAVE" trees --threads 2 --until-eof
        await app ^ready
        start profiler $(record all) -e cpu,epc
        await profiler ^Recording
        plug 1; await profiler 'CPU 1 has come online'; work
        plug 0; until [[ ! $(reader) ]]; do sleep 0.01; done
        plug 1; await_new_reader; work

        # It comes back before the profiler has seen it go.
        old=$(reader)
        kill -STOP ${{pid[profiler]}}; plug 0; plug 1; kill -CONT ${{pid[profiler]}}
        await_new_reader $old; work
        finish app

        taskset -c 1 enclave-host "$ENCLAVE_FP" heap_walk --heap-pages {TOUCHED_PAGES} --seconds 0.2 &
        echo $! >late
        wait $!
        kill -INT ${{pid[profiler]}}; finish profiler
        "#
    );
    in_guest(&lab, two_cpus(), &script);
    let (profile, summary) = results(&lab, "all");
    assert_eq!(notices(&summary, "come online"), 1, "{summary:?}");
    let lost: usize = summary.lost.values().sum();
    assert!(lost < profile.count(|it| it.cpu == 1) / 2, "{summary:?}");
    let late: i32 = lab.read("late").trim().parse().unwrap();
    let trees = profile.only(|it| it.pid != late);
    expect_whole_chains(&trees, 50.0);
    for spell in lab.read("spells").lines().map(|it| it.parse::<f64>().unwrap()) {
        let there = trees.only(|it| it.cpu == 1 && (spell..spell + 0.3).contains(&it.seconds));
        expect_whole_chains(&there.at_least(10), 70.0);
    }

    // Only that CPU has reported this process's mappings and faults.
    let walker = profile.only(|it| it.pid == late).at_least(10);
    walker.expect(50.0, "whole", |it| it.cpu == 1 && it.has("host_ecall") && it.has("heap_walk"));
    let touched = summary.events["epc"].row("fault", "first touch").count;
    assert!((TOUCHED_PAGES..TOUCHED_PAGES + 30).contains(&touched), "{touched}");
}
