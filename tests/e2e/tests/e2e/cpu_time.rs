//! The periods add up to the kernel's own account of CPU time. The clock counts instructions.

use e2e::{Lab, counted, printed};
use xtask::workloads::Workloads;

use crate::shares::expect_true_periods;
use crate::top::expect;

fn lab() -> Lab {
    Lab::new().without_kernel_names().with("CPU_TIME", Workloads::CpuTime.build().unwrap())
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn threads_and_children_get_their_time_beside_a_busy_process() {
    let lab = lab();
    // No sample can stand for what follows the last one, which here is up to 10 ms.
    let runs = ["threads 2 500000", "threads 50 10000", "children 150 3000", "children 2000 200"];
    let runs = runs.map(|it| format!(r#"-- "$CPU_TIME" {it}"#));
    let runs = lab.record_by(runs.each_ref().map(String::as_str), |script| {
        let busy = r#"cat "$CPU_TIME" >/dev/null; start busy program shares 1000"#;
        lab.in_guest(counted(), &format!("{busy}\n{script}"));
    });
    runs.iter().for_each(|run| expect_true_periods(&run.profile, &run.output));

    let threads =
        runs[0].output.lines().filter_map(|it| it.strip_prefix("thread ")?.split_once(' '));
    assert_eq!(threads.clone().count(), 2);
    for (tid, seconds) in threads {
        let own = runs[0].profile.only(|sample| sample.tid.to_string() == tid);
        expect_true_periods(&own, &format!("cpu_seconds {seconds}"));
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn two_profilers_and_top_agree_with_the_targets_clock() {
    let lab = lab();
    // While one profiler ticks just before the other, it takes the thread off the CPU before the other
    // finds it. So up to 25 ms can follow a profiler's last sample.
    let script = r#"
        start busy program shares 1000
        start app enclave-host "$ENCLAVE" recursion --parameter 100 --seconds 5 --on-input
        await app ^size
        for it in first second; do
            start $it sgxprof record -p ${pid[app]} -o $it.data
            await $it ^Recording
        done
        read before _ </proc/${pid[app]}/schedstat
        echo "before $before" >>app.log
        tell app '\n'
        finish app; finish first; finish second

        start watched enclave-host "$ENCLAVE" shares --until-eof
        await watched ^ready
        echo "pid ${pid[watched]}" >top.log
        start top sgxprof top -e cpu -d 1 -p ${pid[watched]}
        for _ in 1 2; do
            await top '^sgxprof top'
            # Another process would wait for the CPU between the two clocks.
            sum=0
            for it in /proc/${pid[watched]}/task/*/schedstat; do read ran _ <$it; sum=$((sum + ran)); done
            echo $sum $EPOCHREALTIME >>clock
        done
        finish watched; finish top
    "#;
    lab.in_guest(counted(), script);
    let output = lab.read("app.log");
    let seconds = printed::<f64>(&output, "cpu_seconds") - printed::<f64>(&output, "before") / 1e9;
    for file in ["first.data", "second.data"] {
        expect_true_periods(&lab.profile(file), &format!("cpu_seconds {seconds}"));
    }

    let clock =
        Vec::from_iter(lab.read("clock").split_whitespace().map(|it| it.parse::<f64>().unwrap()));
    let percent = (clock[2] - clock[0]) / 1e7 / (clock[3] - clock[1]);
    let log = lab.read("top.log");
    let second = log.split("sgxprof top").nth(2).unwrap();
    expect(second, &printed::<String>(&log, "pid"), "CPU%", percent * 0.97..percent * 1.03);
}
