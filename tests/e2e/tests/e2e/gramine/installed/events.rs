//! Calls, exits and waits of `tests/gramine-app/boundary.c`.

use std::collections::{BTreeMap, BTreeSet};

use e2e::{Event, Frame, Lab, Profile, Recording, Sample, counted};
use machine::Counters;

use super::{files, is_whole_and_named, lab};

/// Records each of `runs` in one boot.
fn record<const N: usize>(lab: &Lab, runs: [&str; N]) -> ([Recording; N], Counters) {
    let mut counters = None;
    let recordings = lab.record_by(runs, |script| {
        // A write to the host's folder would sleep.
        let script = format!("touch /run/scratch; mount --bind /run/scratch scratch\n{script}");
        counters = Some(lab.in_guest(counted().epc_mib(256), &script));
    });
    (recordings, counters.unwrap())
}

/// Each EEXIT is an OCALL, the end of an exception's first handler, or the end of a thread.
fn expect_totals(events: &BTreeMap<String, Event>, counters: &Counters) {
    let (ocall, aex) = (&events["ocall"], &events["aex"]);
    let calls = ocall.count.unwrap() + ocall.unfinished.as_ref().unwrap().count;
    let others = aex.row("exit", "exception").count + ocall.row("call", "exit").count;
    let exits = aex.count_of_all_rows();
    println!("{calls} OCALLs, {others} other EEXITs and {exits} AEXs, against {counters:?}");
    // A signal that finds a thread inside costs one more EEXIT.
    assert!((calls + others).abs_diff(counters.eexit) * 500 <= counters.eexit);
    assert!(exits.abs_diff(counters.aex) * 500 <= counters.aex);
    assert!(ocall.rows.iter().all(|row| !row.name.starts_with('#')), "{:#?}", ocall.rows);
}

/// No stack of any event that passes through the enclave has a label of the loader's assembly below
/// its last function. A signal's handler on the host calls `sgx_ecall` as it would any function.
fn expect_one_tower(profile: &Profile) {
    let is_entry = |name: &str| name.starts_with("async_exit_pointer") || name == "sgx_ecall";
    let is_inside = |frame: &Frame| frame.name == "[enclave]" || frame.file.ends_with("libpal.so");
    let through =
        profile.only(|it| it.frames.iter().any(is_inside) || it.has("libos_syscall_entry"));
    let through = through.only(|sample| !sample.has("syscall_rt_sigreturn")).at_least(100);
    through.expect(100.0, "without the loader's assembly below", |sample| {
        let is_events = |name: &&str| name.starts_with('[') && *name != "[enclave]";
        !sample.user_chain().into_iter().rev().skip_while(is_events).skip(1).any(is_entry)
    });
}

/// Each of eight threads holds the lock for 50 ms, while 3.5 to 7 others wait on average.
fn expect_lock_waits(profile: &Profile) {
    let sleeps = profile.event("off-cpu").only(|it| it.user_leaf() == "[sleeping in futex]");
    let under = |caller| {
        let path = format!("start_thread share_lock {caller} libos_syscall_entry _PalEventWait");
        sleeps.only(|sample| sample.passes(&path) && is_whole_and_named(sample)).seconds()
    };
    let [holding, blocked] = ["hold_lock", "take_lock"].map(under);
    println!("{holding:.3} s with the lock, {blocked:.3} s waiting for it");
    assert!(holding > 0.3 && blocked > 2.0 * holding, "{}", sleeps.commonest());
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn calls_exits_and_waits_are_counted_and_name_their_callers() {
    let lab = lab("boundary.c", "");
    let tasks = "count contend watch ask_cpuid ask_kernel branch";
    let ([run], counters) = record(&lab, [&format!(r#"-e all -F 1999 -- "$SGX" app {tasks}"#)]);
    let (profile, events) = (&run.profile, &run.summary.events);
    expect_totals(events, &counters);
    assert_eq!(events["ecall"].count, None);

    expect_one_tower(profile);

    // Four threads and a child make a thousand each.
    assert_eq!(events["ocall"].row("call", "pwrite").count, 5000);
    let calls = profile.event("ocall");
    let writes = calls.only(|sample| sample.user_leaf() == "[ocall pwrite]").at_least(100);
    writes.expect(
        99.0,
        "through the program, libc, the LibOS, the PAL and the handler",
        |sample| {
            let expected = ["app", "libc.so.6", "libsysdb.so", "libpal.so", "loader"];
            sample.passes("write_bytes libos_syscall_pwrite64 ocall_pwrite sgx_ocall_pwrite")
                && files(sample, "write_bytes").starts_with(&expected)
                && is_whole_and_named(sample)
        },
    );
    let writers: BTreeSet<_> =
        writes.samples.iter().map(|it| (it.pid, it.has("in_child"))).collect();
    assert_eq!(writers.len(), 2, "{writers:?}");
    let cloning = calls.only(|sample| sample.has("libos_syscall_clone")).at_least(10);
    cloning.expect(95.0, "whole through clone", is_whole_and_named);

    // Gramine and glibc ask for some CPUID leaves too. The model lets RDTSC run.
    let exceptions = events["aex"].row("exit", "exception").count;
    assert!((600..800).contains(&exceptions), "{exceptions}");
    for (task, instruction) in [("ask_cpuid", "[CPUID]"), ("ask_kernel", "[SYSCALL]")] {
        let exits = profile.only(|sample| sample.has(task) && sample.has("[aex exception]"));
        exits.at_least(5).expect(100.0, instruction, |sample| {
            sample.chain_from("main") == ["main", task, instruction, "[aex exception]"]
        });
    }

    expect_lock_waits(profile);
    let longest = &events["off-cpu"].longest;
    let watch = longest.iter().find(|wait| wait.stack.iter().any(|name| name == "watch"));
    let watch = watch.unwrap_or_else(|| panic!("{longest:#?}"));
    let poll = watch.poll.as_ref().unwrap();
    assert!(watch.name.contains("ppoll") && watch.nanos > 1_900_000_000, "{watch:?}");
    assert_eq!((&poll["count"], &poll["result"]), (&3.into(), &0.into()), "{poll}");
    for descriptor in [0, 1, 2].map(|index| &poll["descriptors"][index]) {
        assert_eq!(descriptor["kind"], "socket", "{poll}");
        assert_eq!(descriptor["asked"]["names"][0], "POLLIN", "{poll}");
    }
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn cpu_samples_in_an_ocall_have_the_enclaves_caller() {
    let lab = lab("boundary.c", "");
    let runs = ["cpu", "cpu,ocall"].map(|it| format!(r#"-e {it} -- "$SGX" app write_blocks"#));
    for run in record(&lab, runs.each_ref().map(String::as_str)).0 {
        let writing = run.profile.event("cpu-clock").only(|it| it.has("__x64_sys_pwrite64"));
        writing.at_least(20).expect(95.0, "from the program through the host", |sample| {
            sample.passes("_start main write_blocks ocall_pwrite")
                && files(sample, "ocall_pwrite") == ["libpal.so", "loader"]
        });
    }
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn transitions_and_the_hosts_handlers_stand_on_the_programs_frames() {
    let lab = lab("boundary.c", "-Dhashes=false").without_kernel_names();
    let script = r#"touch /run/scratch; mount --bind /run/scratch scratch
        sgxprof record -F 4999 -- "$SGX" app count count count $(yes ask_cpuid | head -12)"#;
    lab.in_guest(counted().epc_mib(256).slow_transitions(4000), script);
    let profile = lab.profile("perf.data");
    expect_one_tower(&profile);

    let writers = profile.workers().only(|sample| sample.has("write_bytes"));
    let threads = BTreeSet::from_iter(writers.samples.iter().map(|sample| sample.tid));
    let at_work =
        |tid| writers.only(|it| it.tid == tid).samples.iter().map(|it| it.seconds).collect();
    let times: BTreeMap<_, Vec<_>> = threads.into_iter().map(|tid| (tid, at_work(tid))).collect();
    let is_amid = |it: &Sample| {
        times.get(&it.tid).is_some_and(|all| (all[0]..all[all.len() - 1]).contains(&it.seconds))
    };
    let read = profile.only(|sample| is_amid(sample) && !sample.has("[unconfirmed]"));
    read.at_least(300)
        .expect(99.0, "on its thread's root", |it| it.passes("start_thread write_bytes"));
    for marker in ["[eenter]", "[eexit]"] {
        writers.only(|sample| sample.has(marker)).at_least(30).expect(100.0, marker, |sample| {
            sample.passes("start_thread write_bytes libos_syscall_pwrite64")
                && matches!(sample.user_chain()[..], [.., "ocall_pwrite" | "ocall_futex", leaf] if leaf == marker)
        });
    }
    let handling = profile.only(|sample| sample.has("syscall_rt_sigreturn")).at_least(5);
    handling.expect(80.0, "on the code that was interrupted", |it| it.user_chain()[0] == "_start");
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn a_production_enclave_gets_counts_and_host_frames() {
    let lab = lab("boundary.c", "-Ddebug=false");
    let ([run], counters) = record(&lab, [r#"-e all -- "$SGX" app count write_and_nap"#]);
    expect_totals(&run.summary.events, &counters);
    assert_eq!(run.summary.events["ocall"].row("call", "pwrite").count, 4032);
    expect_one_tower(&run.profile);
    let writes = run.profile.only(|sample| sample.has("[ocall pwrite]")).at_least(20);
    writes.expect(99.0, "with the handler", |sample| {
        sample.user_chain() == ["[enclave]", "sgx_ocall_pwrite", "[ocall pwrite]"]
    });
    let sleeps = run.profile.only(|sample| sample.has("[sleeping in futex]")).at_least(32);
    sleeps.expect(100.0, "with the enclave below all of the host", |sample| {
        sample.user_chain()[0] == "[enclave]" && sample.has("sgx_ocall_futex")
    });
}

#[test]
#[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
fn exitless_calls_get_counts_and_host_frames() {
    let lab = lab("boundary.c", "-Dexitless_threads=4");
    let ([run], _) = record(&lab, [r#"-e ocall -- "$SGX" app write_and_nap"#]);
    let ocall = &run.summary.events["ocall"];
    assert_eq!(ocall.row("switchless", "pwrite").count, 32);
    assert!(ocall.rows.iter().all(|row| (&*row.kind, &*row.name) != ("call", "pwrite")));
    let served = run.profile.only(|sample| sample.has("sgx_ocall_pwrite")).at_least(10);
    served.expect(100.0, "on a serving thread", |sample| {
        sample.passes("rpc_thread_loop sgx_ocall_pwrite") && sample.tid != sample.pid
    });
}

#[test]
#[ignore = "needs Gramine and root: run with cargo xtask test"]
fn gramine_direct_has_waits_and_says_why_it_has_no_calls() {
    let lab = lab("boundary.c", "");
    let runs = [r#"-e off-cpu,ocall -- "$DIRECT" app contend"#];
    let [run] = lab.record_by(runs, |script| lab.as_root(script));
    let ocall = &run.summary.events["ocall"];
    assert_eq!(ocall.count, None);
    assert!(ocall.not_measured.iter().any(|why| why.contains("gramine-direct")), "{ocall:?}");
    expect_lock_waits(&run.profile);
}
