//! The recorder's measure of its own cost, and the limits on it. The clock counts instructions.

use e2e::{Lab, Recording, counted, printed};

use crate::shares::{expect_true_periods, whole_in_enclave};

fn cost(run: &Recording, field: &str) -> f64 {
    run.summary.cost[field].as_f64().unwrap()
}

#[track_caller]
fn expect_lowered(run: &Recording, reason: &str, words: &str) {
    assert!(
        run.summary.cost["lowered_for"].as_array().unwrap().contains(&reason.into()),
        "{}",
        run.summary.cost
    );
    assert!(run.summary.notices.iter().any(|it| it.contains(words)), "{:?}", run.summary.notices);
    expect_true_periods(&run.profile, &run.output);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_rate_gives_way_to_each_limit_and_the_periods_stay_true() {
    let runs = [
        r#"-F 4999 -- enclave-host "$ENCLAVE" shares --seconds 2"#,
        r#"-F 4999 --max-overhead 5% -- enclave-host "$ENCLAVE" shares --seconds 3"#,
        r#"-F 10000 -- enclave-host "$ENCLAVE" recursion --seconds 1.5"#,
    ];
    let [free, limited, deep] = Lab::new().record(counted(), runs);
    assert!(
        free.summary.notices.is_empty() && cost(&free, "lowest_frequency") == 4999.0,
        "{:?}",
        free.summary
    );
    // The one CPU is never idle, so all that the target did not get is ours.
    let taken = free.summary.duration_seconds - printed::<f64>(&free.output, "cpu_seconds");
    println!("{} against {taken:.4} s", free.summary.cost);
    assert!((0.8..1.4).contains(&(cost(&free, "nanos") / 1e9 / taken)));
    let parked = ["p50_nanos", "p99_nanos", "max_nanos"]
        .map(|it| free.summary.cost["parked"][it].as_u64().unwrap());
    assert!(parked[0] > 0 && parked.is_sorted() && cost(&free, "ebpf_nanos") > 0.0);

    expect_lowered(&limited, "max_overhead", "--max-overhead");
    let last = limited.profile.samples.last().unwrap().seconds;
    let settled = limited.profile.only(|it| it.seconds + 1.0 > last).workers().at_least(100);
    let each = cost(&free, "nanos") / cost(&free, "samples");
    println!("{} samples of {each:.0} ns in the last second", settled.samples.len());
    assert!(settled.samples.len() as f64 * each / 1e9 < 0.05);
    settled.expect(99.0, "whole", whole_in_enclave);

    expect_lowered(&deep, "starvation", "half of a CPU");
    assert!(printed::<f64>(&deep.output, "cpu_seconds") > 0.3 * deep.summary.duration_seconds);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_cost_of_probes_is_stated_within_a_fifth_and_kept_out_of_the_programs_functions() {
    let app = e2e::fortanix_app();
    let lab = Lab::new().with("RUNNER", app.runner).with("SGXS", app.sgxs);
    let script = r#"
        cache_program "$RUNNER"
        for events in none ocall all; do
            start $events "$RUNNER" --signature dummy "$SGXS"
            await $events ^ready
            if [[ $events != none ]]; then
                start record-$events sgxprof record -e $events -p ${pid[$events]} \
                    -o /run/$events.data --summary /run/$events.json
                await record-$events ^Recording
            fi
            began=${EPOCHREALTIME/.}
            tell $events 'count 50000\n'
            read -r -u ${output[$events]}
            took=$((${EPOCHREALTIME/.} - began))
            if [[ $events != none ]]; then
                kill -INT ${pid[record-$events]}
                finish record-$events
            fi
            finish $events
            echo "$events $took" >>times
        done
        cp /run/*.json /run/all.data .
        sgxprof report -i all.data >report.txt
    "#;
    lab.in_guest(counted(), script);
    let took = |events| printed::<f64>(&lab.read("times"), events);
    let stated = |events| lab.summary(&format!("{events}.json")).cost["percent"].as_f64().unwrap();
    for events in ["ocall", "all"] {
        let (stated, slowdown) = (stated(events), 100.0 * (took(events) / took("none") - 1.0));
        println!("-e {events}: {stated:.1}% is stated, and the slowdown is {slowdown:.1}%");
        assert!((stated / slowdown - 1.0).abs() <= 0.2);
    }
    let head = format!("Recording cost {:.1}%", stated("all"));
    assert!(lab.read("report.txt").lines().nth(1).unwrap().contains(&head));

    let ticks = lab.profile("all.data").event("cpu-clock").at_least(200);
    ticks.expect(8.0, "ours, with no other frame", |it| it.user_chain() == ["[sgxprof]"]);
    let at_breakpoints = ["[eexit]", "__vdso_sgx_enter_enclave"];
    ticks.expect(98.0, "not where a breakpoint is", |it| !at_breakpoints.contains(&it.user_leaf()));
    ticks.expect(100.0, "in no eBPF program", |it| !it.has("bpf_trace_run2"));
}
