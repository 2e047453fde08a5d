use std::time::Duration;

use serde_json::json;
use sgxprof_core::ids::Pid;

use super::*;
use crate::model::example::PERIOD;
use crate::model::{Phase, Start, Until};

const MIB: u64 = 1 << 20;
const DECRYPT: &str = "e:main e:pf_read@libsysdb.so";
const ENCRYPT: &str = "e:main e:pf_write@libsysdb.so";
const VERIFY: &str = "e:main e:read_and_verify_trusted_file@libsysdb.so";
const OPEN: &str = "e:main e:load_trusted_file@libsysdb.so";
const LOAD: &str = "e:_dl_start@ld-linux-x86-64.so.2 e:load_trusted_file@libsysdb.so";
const ADD: &str = "e:main e:sgx_edmm_add_pages@libpal.so k:sgx_vma_fault";
const REMOVE: &str = "e:main e:sgx_edmm_remove_pages@libpal.so";

/// One second under Gramine, with `total` samples of 1 ms. Those that are not listed are the program's.
fn run(total: u64, stacks: &[(&str, u64)]) -> Profile {
    let own = ("e:main", total - stacks.iter().map(|(_, samples)| samples).sum::<u64>());
    let stacks = stacks.iter().copied().chain([own]);
    let stacks = Vec::from_iter(stacks.map(|(stack, n)| (Vec::from_iter(stack.split(' ')), n)));
    let stacks = Vec::from_iter(stacks.iter().map(|(stack, samples)| (&stack[..], *samples)));
    let mut profile = Profile::example(Event::Cpu, &stacks);
    let totals = json!({"enclaves": [{"pid": 7, "runtime": "gramine", "debug": true}]});
    profile.totals = Some(serde_json::from_value(totals).unwrap());
    profile.origin.has_stacks = true;
    profile
}

fn found(profile: &Profile) -> Vec<Finding> {
    Finding::all(profile, &Times::of(profile), &Attribution::new(&profile.stacks))
}

/// The kinds, with the milliseconds at stake.
fn stakes(profile: &Profile) -> Vec<(&'static str, Option<u64>)> {
    let stake = |it: Finding| (it.kind, it.at_stake_nanos.map(|nanos| nanos / PERIOD));
    found(profile).into_iter().map(stake).collect()
}

fn start(pid: u32, phase: Phase, samples: u64) -> Start {
    let phases = [(phase, Weight { samples, value: samples * PERIOD })].into();
    Start { pid: Pid(pid), phases, elapsed: Duration::from_millis(samples), until: Until::Main }
}

fn with_usage(mut profile: Profile, usage: Value, most_threads: u32) -> Profile {
    let totals = profile.totals.as_mut().unwrap();
    totals.memory.push(serde_json::from_value(usage).unwrap());
    totals.processes =
        serde_json::from_value(json!([{"pid": 7, "most_threads": most_threads}])).unwrap();
    profile
}

fn threads(runtime: &str, setting: &str, peak: Value) -> Value {
    let threads = json!({"peak": peak, "configured": {"value": 4}, "setting": setting});
    json!({"pid": 7, "runtime": runtime, "threads": threads})
}

#[test]
fn work_of_the_runtime_needs_a_tenth_of_the_cpu_time_and_fifty_milliseconds() {
    for (stack, kind) in [
        (DECRYPT, "encrypted_files"),
        (VERIFY, "trusted_files"),
        (OPEN, "trusted_files"),
        (ADD, "memory_growth"),
    ] {
        assert_eq!(stakes(&run(1000, &[(stack, 100)])), [(kind, Some(100))]);
        assert_eq!(stakes(&run(1000, &[(stack, 99)])), []);
        assert_eq!(stakes(&run(50, &[(stack, 50)])), [(kind, Some(50))]);
        assert_eq!(stakes(&run(50, &[(stack, 49)])), []);
        let idle = Profile { duration: Some(Duration::from_secs(6)), ..run(50, &[(stack, 50)]) };
        assert_eq!(stakes(&idle), []);
    }
}

#[test]
fn findings_are_ranked_by_the_time_at_stake_and_an_unknown_time_comes_last() {
    let fault = "e:main k:sgx_vma_fault";
    let profile = run(1000, &[(DECRYPT, 110), (VERIFY, 300), (ADD, 150), (fault, 210)]);
    let profile =
        with_usage(profile, threads("gramine", "sgx.max_threads", json!({"value": 4})), 5);
    let expected = [
        ("trusted_files", Some(300)),
        ("epc_paging", Some(210)),
        ("memory_growth", Some(150)),
        ("encrypted_files", Some(110)),
        ("too_few_threads", None),
    ];
    assert_eq!(stakes(&profile), expected);
    assert!(found(&profile)[0].sentences().contains(" At stake: 300.0 ms of CPU time. "));
}

#[test]
fn short_ocalls_stake_their_time_without_the_probes_and_their_part_of_the_transitions() {
    let row = |name, count: u64, each: u64| json!({"kind": "call", "name": name, "count": count, "nanos": count * each, "p50_nanos": each});
    let mut profile = run(1000, &[("e:main e:[eexit]", 40), (DECRYPT, 700)]);
    let rows = json!([row("pread", 9000, 3000), row("poll", 3000, 5_000_000)]);
    profile.events.entry(Event::Ocall).or_default().rows = serde_json::from_value(rows).unwrap();
    let probes = serde_json::from_value(json!({"count": 12000, "probe_nanos": 2000})).unwrap();
    profile.totals.as_mut().unwrap().events.insert(Event::Ocall, probes);
    assert_eq!(stakes(&profile), [("encrypted_files", Some(700)), ("short_ocalls", Some(9 + 30))]);
}

#[test]
fn hashing_a_program_counts_only_if_it_is_large_and_takes_two_seconds() {
    let cut = "[cut] e:load_trusted_file@libsysdb.so";
    assert_eq!(stakes(&run(3000, &[(cut, 1999)])), []);
    let own = "e:load_entrypoint@libpal.so e:_PalValidateEntrypoint@libpal.so";
    assert_eq!(stakes(&run(3000, &[(LOAD, 2000), (own, 500)])), [("trusted_files", Some(2500))]);
    assert_eq!(stakes(&run(3000, &[(LOAD, 2000), (own, 501)])), []);
    assert_eq!(stakes(&run(3000, &[(LOAD, 1999), (VERIFY, 299)])), []);
    assert_eq!(stakes(&run(3000, &[(LOAD, 1999), (VERIFY, 300)])), [("trusted_files", Some(300))]);
    assert_eq!(stakes(&run(3000, &[(LOAD, 2000), (VERIFY, 1)])), [("trusted_files", Some(2001))]);
}

#[test]
fn a_program_that_is_hashed_for_its_own_mount_counts_as_loaded() {
    let mount = "e:init_mount@libsysdb.so e:load_trusted_file@libsysdb.so";
    for (path, findings) in [("/bin/server", 0), ("/model.bin", 1)] {
        let mut profile = run(1000, &[(mount, 700), ("e:serve@server", 10)]);
        let cpu = profile.events.get_mut(&Event::Cpu).unwrap();
        let cell = cpu.cells.iter_mut().max_by_key(|cell| cell.weight.value).unwrap();
        cell.file = cpu.files.add(Ok(path.into()));
        assert_eq!(found(&profile).len(), findings, "{path}");
    }
}

#[test]
fn a_finding_names_its_file_and_a_weaker_remedy_comes_last_with_its_price() {
    for (stack, advice, weaker, price) in [
        (DECRYPT, "192 KiB", "sgx.allowed_files", "the host can then read and change it."),
        (ENCRYPT, "larger batches", "sgx.allowed_files", "the host can then read and change it."),
        (VERIFY, "Read it once", "sgx.allowed_files", "the host can then change it."),
        (OPEN, "split a large file", "sgx.allowed_files", "the host can then change it."),
        (REMOVE, "MALLOC_TRIM_THRESHOLD_", "sgx.edmm_enable = false", "easier to exploit."),
    ] {
        let mut profile = run(1000, &[(stack, 700)]);
        let cpu = profile.events.get_mut(&Event::Cpu).unwrap();
        let cell = cpu.cells.iter_mut().max_by_key(|cell| cell.weight.value).unwrap();
        cell.file = cpu.files.add(Ok("/a.db".into()));
        let Finding { text, remedy, numbers, .. } = found(&profile).remove(0);
        assert!(
            remedy.find(advice).unwrap() < remedy.find(weaker).unwrap() && remedy.ends_with(price)
        );
        if stack != REMOVE {
            assert!(text.contains("70% of the CPU time, mostly for /a.db."), "{text}");
            assert_eq!(numbers["files"], json!([{"path": "/a.db", "nanos": 700 * PERIOD}]));
        }
    }
}

#[test]
fn forks_count_from_three_or_from_two_seconds() {
    let forking = |count: u32, each| {
        let rehash = "e:receive_checkpoint_and_restore@libsysdb.so e:load_trusted_file@libsysdb.so";
        let mut profile = run(3000, &[(rehash, u64::from(count) * each)]);
        profile.phases.children.extend((0..count).map(|pid| start(pid, Phase::Hashing, each)));
        profile.phases.forks = Some(count.into());
        profile
    };
    assert_eq!(stakes(&forking(3, 100)), [("fork", Some(300))]);
    assert_eq!(stakes(&forking(1, 2000)), [("fork", Some(2000))]);
    assert_eq!([stakes(&forking(3, 99)), stakes(&forking(2, 999))], [[], []]);
    assert_eq!(found(&forking(3, 100))[0].numbers["cpu_nanos_per_fork"], 100 * PERIOD);
}

#[test]
fn an_enclave_is_oversized_if_much_of_it_is_unused_and_building_that_takes_time() {
    let sized = |size: u64, used: u64, building, total| {
        let heap = json!({"peak": {"value": used * MIB}, "configured": {"value": size * MIB}});
        let usage = json!({"pid": 7, "runtime": "gramine", "heap": heap});
        let mut profile = with_usage(run(total, &[]), usage, 1);
        profile.phases.starts.push(start(7, Phase::Building, building));
        profile
    };
    assert_eq!(stakes(&sized(1024, 256, 200, 1000)), [("oversized_enclave", Some(100))]);
    assert_eq!(stakes(&sized(8192, 2048, 4000, 100_000)), [("oversized_enclave", Some(2000))]);
    for healthy in
        [sized(1024, 257, 900, 1000), sized(256, 1, 900, 1000), sized(1024, 256, 190, 1000)]
    {
        assert_eq!(stakes(&healthy), []);
    }
    let remedy = found(&sized(1024, 40, 500, 1000)).remove(0).remedy;
    assert!(remedy.starts_with("Set `sgx.enclave_size = \"128M\"`"), "{remedy}");
}

#[test]
fn threads_are_too_few_only_where_one_is_seen_to_lack_a_slot() {
    let is_found =
        |stacks: &[_], usage, most| !found(&with_usage(run(1000, stacks), usage, most)).is_empty();
    let gramine = |peak| threads("gramine", "sgx.max_threads", peak);
    assert!(is_found(&[], gramine(json!({"value": 4})), 5));
    assert!(is_found(&[], gramine(json!({"value": 2, "at_least": true})), 5));
    assert!(!is_found(&[], gramine(json!({"value": 4})), 4));
    assert!(!is_found(&[], gramine(json!({"value": 3})), 5));
    assert!(!is_found(&[("rpc_thread_loop@loader", 500)], gramine(json!({"value": 4})), 8));

    let sdk = |peak: u64| threads("intel-sgx-sdk", "TCSNum", json!({"value": peak}));
    let search = [("main CTrustThreadPool::acquire_thread", 100)];
    assert!(is_found(&search, sdk(4), 9));
    assert!(is_found(&[("oe_ecall oe_log_message", 100)], sdk(4), 9));
    assert!(!is_found(&[("oe_ecall oe_enter oe_log_message", 100)], sdk(4), 9));
    assert!(
        !is_found(&search, sdk(3), 9) && !is_found(&search, sdk(4), 4) && !is_found(&[], sdk(4), 9)
    );
}
