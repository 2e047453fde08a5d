//! The same and more under `gramine-sgx`, where each start takes the emulated machine seconds.

use e2e::counted;
use machine::Vm;

use super::*;

fn run(lab: &Lab, body: &str) {
    run_on(lab, counted(), body);
}

fn run_on(lab: &Lab, vm: Vm, body: &str) {
    // A write to the host's folder would sleep.
    let body = format!("mount -t tmpfs tmpfs plain; mount -t tmpfs tmpfs secret\n{body}");
    lab.in_guest(vm.epc_mib(1000).memory_mib(3072), &script("SGX", &body));
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn encrypted_and_trusted_files_are_found_and_a_cache_helps() {
    let lab = lab(&[("sqlite", &[SQLITE])]);
    run(&lab, &file_runs(1500));
    expect_files(&lab);
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn a_large_enclave_is_found_and_a_smaller_one_is_built_sooner() {
    let lab = lab(&[
        ("large", &[SQLITE, "-Dsize=512M"]),
        ("small", &[SQLITE]),
        ("growing", &[SQLITE, "-Dsize=512M", "-Dedmm=true"]),
        ("production", &[SQLITE, "-Dsize=512M", "-Ddebug=false"]),
    ]);
    let runs = r#"for name in large small growing production; do
        record $name $name :memory: "$FILL $(look_up 2000 20000)"
    done"#;
    run(&lab, runs);
    let [large, small, growing, production] =
        ["large", "small", "growing", "production"].map(|name| Report::of(&lab, name));
    let finding = large.expect("oversized_enclave", r#"sgx.enclave_size = "64M""#);
    assert_eq!(finding["numbers"]["configured_bytes"], 512 << 20);
    for after in [&small, &growing] {
        large.expect_saving(after, 0.7);
        after.expect_healthy();
    }

    println!("{}", report::text(&lab, "-i large.data"));
    let [shown, hidden] = [&large, &production].map(|report| &report.0["startup"]);
    assert_eq!([&shown["until"], &hidden["until"]], ["main", "built"]);
    for name in ["building", "hashing", "loading"] {
        assert!(phase(&shown["phases"], name) > 0.0, "{shown}");
    }
    let ratio = phase(&hidden["phases"], "building") / phase(&shown["phases"], "building");
    assert!((0.8..1.25).contains(&ratio) && phase(&hidden["phases"], "hashing") == 0.0, "{hidden}");
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn forks_show_their_phases_and_fewer_or_smaller_ones_cost_less() {
    let lab = lab(&[("large", &[BASH, "-Dsize=256M"]), ("small", &[BASH])]);
    let (large, small, none) =
        (forking("large", 3), forking("small", 3), without_forks("large", 3));
    run(&lab, &format!("record large {large}; record small {small}; record built-in {none}"));
    let [large, small, built_in] = ["large", "small", "built-in"].map(|it| Report::of(&lab, it));
    assert_eq!(large.expect("fork", "sgx.enclave_size")["numbers"]["forks"], 3);
    large.expect_saving(&built_in, 0.9);
    built_in.expect_healthy();

    println!("{}", report::text(&lab, "-i large.data"));
    let forks = &large.0["forks"];
    let parent = ["collecting", "connecting", "sending"].map(|name| phase(&forks["parent"], name));
    let child =
        ["building", "connecting", "receiving", "hashing"].map(|name| phase(&forks["child"], name));
    assert!(parent.iter().chain(&child).all(|nanos| *nanos > 0.0), "{forks}");
    assert!(phase(&small.0["forks"]["child"], "building") < child[0] / 2.0);
    // The phases hold all that the forks have added, but for the children's ends.
    let added = large.cpu_nanos() - built_in.cpu_nanos();
    assert!(forks["cpu_nanos"].as_f64().unwrap() > 0.9 * added, "{added} ns, {forks}");
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn memory_that_comes_and_goes_under_edmm_is_found_and_keeping_it_helps() {
    let lab = lab(&[
        ("growing", &[SQLITE, "-Dsize=256M", "-Dedmm=true"]),
        ("keeping", &[SQLITE, "-Dsize=256M", "-Dedmm=true", "-Dkeep_memory=1"]),
        ("fixed", &[SQLITE, "-Dsize=128M"]),
    ]);
    let runs = r#"for i in {1..30}; do query+="select length(zeroblob(34000000) || '');"; done
        for name in growing keeping fixed; do record $name $name :memory: "$query"; done"#;
    run(&lab, &format!("query=\n{runs}"));
    let growing = Report::of(&lab, "growing");
    growing.expect("memory_growth", "loader.env.MALLOC_TRIM_THRESHOLD_");
    let peak = |report: &Report| report.0["memory"][0]["heap"]["peak"]["value"].as_f64().unwrap();
    let peaks = [peak(&growing), peak(&Report::of(&lab, "fixed"))];
    println!("heap peaks with and without EDMM: {peaks:?}");
    assert!(peaks[0] > 2.0 * 34e6 && (peaks[0] - peaks[1]).abs() < 2e6, "{peaks:?}");
    for name in ["keeping", "fixed"] {
        let after = Report::of(&lab, name);
        assert!(!after.kinds().contains(&"memory_growth"));
        growing.expect_saving(&after, 0.2);
        assert_eq!(lab.read(&format!("{name}.out")), lab.read("growing.out"));
    }
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn memcached_with_too_few_threads_is_found_and_serves_with_more() {
    let memcached = ["-Dprogram=/usr/bin/memcached", "-Dsize=256M"];
    let [few, enough] = ["-Dthreads=6", "-Dthreads=16"].map(|it| [&memcached[..], &[it]].concat());
    let lab = lab(&[("few", &few), ("enough", &enough)]);
    let runs = r#"options='-l 127.0.0.1 -p 11211 -t 4 -m 8 -c 64 --enable-shutdown'
        if record few few $options 2>few.err; then exit 1; fi
        record enough enough $options & recorder=$!
        until exec 3<>/dev/tcp/127.0.0.1/11211; do kill -0 $recorder; sleep 0.2; done 2>/dev/null
        printf 'set k 0 0 1\r\nv\r\n' >&3; head -1 <&3 >answer
        printf 'shutdown\r\n' >&3; wait $recorder"#;
    run(&lab, runs);
    assert!(lab.read("few.err").contains("no available TCS pages"));
    let few = Report::of(&lab, "few");
    assert_eq!(
        few.expect("too_few_threads", "sgx.max_threads")["numbers"]["configured_threads"],
        6
    );
    assert_eq!(lab.read("answer").trim(), "STORED");
    Report::of(&lab, "enough").expect_healthy();
}

/// Both runs are `MANIFEST DATABASE`. Their starts differ, so only what follows is compared.
fn expect_remedy_for_calls(lab: &Lab, vm: Vm, event: &str, runs: [&str; 2], finding: [&str; 2]) {
    let trace = format!(
        r#"trace() {{
            sgxprof record -e cpu,{event} -o $1.data -- "$SGX" $2 $3 "$FILL $(look_up 20 20000)"
        }}
        trace before {}; trace after {}"#,
        runs[0], runs[1]
    );
    run_on(lab, vm, &trace);
    let [before, after] = ["before", "after"].map(|name| Report::of(lab, name));
    before.expect(finding[0], finding[1]);
    after.expect_healthy();
    let own = |it: &Report| it.cpu_nanos() - it.0["startup"]["cpu_nanos"].as_f64().unwrap();
    println!("after the start: {:.0} ms and {:.0} ms", own(&before) / 1e6, own(&after) / 1e6);
    assert!(own(&after) < own(&before));
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn emulated_system_calls_are_found_and_gramines_c_library_makes_none() {
    let lab = lab(&[("sqlite", &[SQLITE]), ("debian", &[SQLITE, "-Dlibc=/lib/x86_64-linux-gnu"])]);
    let finding = ["emulated_instruction", "loader.env.LD_LIBRARY_PATH"];
    let runs = ["debian /tmp/a.db", "sqlite /tmp/a.db"];
    expect_remedy_for_calls(&lab, counted(), "aex", runs, finding);
}

/// An OCALL is dearer than a copy in the enclave only if its transitions take time.
#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test --long"]
fn short_ocalls_are_found_and_a_file_in_the_enclave_needs_none() {
    let (lab, vm) = (lab(&[("sqlite", &[SQLITE])]), counted().slow_transitions(4000));
    let runs = ["sqlite /plain/a.db", "sqlite /tmp/a.db"];
    expect_remedy_for_calls(&lab, vm, "ocall", runs, ["short_ocalls", "tmpfs"]);
}
